"""The exceptions that end a job without a traceback. `cli.py` maps each to an exit status."""

from collections.abc import Sequence


class InputError(Exception):
    """Bad input or a missing resource. The message names the cause and the fix."""


class RetryableError(Exception):
    """A transient failure, such as a dead worker, a failing server or a timeout. The same call may succeed later."""


class CheckFailed(Exception):
    """A result can't be trusted, or misses a required threshold."""


class Stopped(Exception):
    """A signal stopped the job, after it saved its state."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On a CPU, torch raises a plain RuntimeError, so its message is checked."""
    if isinstance(error, RuntimeError):
        return "out of memory" in str(error) or "allocate memory" in str(error)
    return isinstance(error, MemoryError)


def format_list(items: Sequence[str], max_item_count: int = 20) -> str:
    """Format items as indented lines, to append to a message."""
    remainder = [f"and {len(items) - max_item_count} more"] if len(items) > max_item_count else []
    return "".join(f"\n  {item}" for item in [*items[:max_item_count], *remainder])
