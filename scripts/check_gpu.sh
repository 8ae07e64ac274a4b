#!/usr/bin/env bash
# Run the GPU tests and benchmarks within 9 minutes, without a network. Pass --help for the flags.
# It installs nothing: it uses $PYTHON, else .venv if that exists, else python3.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH" PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
exec "${PYTHON:-python3}" scripts/check_gpu.py "$@"
