#!/usr/bin/env bash
# Install the last commit outside the checkout, as a wheel and by its git URL, and use each as the README says.
# $1 is a new directory for it. Further arguments go to pip, such as 'torch==2.11.*' 'transformers==5.17.*'.
set -euo pipefail
url="git+file://$(cd "$(dirname "$0")/.." && pwd)"
mkdir "$1" && cd "$1"
"${PYTHON:-python3}" -m venv venv
source venv/bin/activate
pip wheel --quiet --no-deps "$url"
for source in ./*.whl "$url"; do
  pip uninstall --quiet --yes aurora-geneval2
  pip install --quiet --no-compile "$source" "${@:2}"
  rm -rf runs
  python -m evals.geneval2 --ckpt ema0.999 --preset demo --limit 2 --out runs/demo
  python -m evals.model_card --card runs/card.md --results runs/demo
  geneval2 train --preset smoke
  geneval2 export --run runs/train-smoke --out runs/exported
  geneval2 table runs --out runs/table.csv
  test -s runs/demo/report.html
done
