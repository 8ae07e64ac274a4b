#!/usr/bin/env bash
# Run the demo's gate as an older CPU would: other kernels in torch, MKL and oneDNN, and another thread count.
source "$(dirname "$0")/venv.sh"
ATEN_CPU_CAPABILITY=default MKL_CBWR=COMPATIBLE ONEDNN_MAX_CPU_ISA=SSE41 OMP_NUM_THREADS=1 \
  python -m evals.regression --baseline results/baselines/demo
