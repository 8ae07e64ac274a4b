# Sourced by the other scripts: enter the repository, and make or update .venv where that is needed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! cmp -s pyproject.toml .venv/installed.toml; then
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --editable '.[dev]' >&2
  cp pyproject.toml .venv/installed.toml
fi
export PATH="$PWD/.venv/bin:$PATH"
