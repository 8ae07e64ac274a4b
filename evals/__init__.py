"""The commands that join the benchmark and the model, and their reports."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evals.api import evaluate, load_run

__all__ = ["evaluate", "load_run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` never waits for pandas and matplotlib.
    if name not in __all__:
        raise AttributeError(f"module 'evals' has no attribute {name!r}")
    return getattr(import_module("evals.api"), name)
