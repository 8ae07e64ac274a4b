#!/usr/bin/env bash
# Set up if needed, and run the demo. Arguments go to evals.geneval2.
source "$(dirname "$0")/venv.sh"
python -m evals.geneval2 --ckpt ema0.999 --preset demo "$@"
