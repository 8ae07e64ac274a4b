"""The entry point of every command: flag parsing, logging to stderr, and the exit status."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import TextIOWrapper
from typing import NoReturn

import tyro

from aurora.common.errors import CheckFailed, InputError, RetryableError, Stopped, is_out_of_memory
from aurora.common.hub import DEMO_HINT
from aurora.common.logs import log_to_stderr

MEMORY_HINT = "Free some memory, or use a larger device."


def run_command[T](main: Callable[[T], None], options: type[T], args: Sequence[str] | None = None) -> int:
    """Parse the flags into `options`, call `main`, and return the exit status. --help shows the module's docstring."""
    description = sys.modules[main.__module__].__doc__
    config = [tyro.conf.FlagCreatePairsOff]
    parsed = tyro.cli(options, prog=get_program_name(), args=args, description=description, config=config)

    def run_main() -> None:
        try:
            main(parsed)
        except SystemExit as request:  # This project's code never raises it.
            raise InputError(f"Code that this command loaded called sys.exit({request.code!r}).") from request

    statuses: list[int] = []
    if main.__module__ == "__main__":  # Otherwise the process belongs to a caller.
        _guard_immediate_exit(statuses)
    statuses.append(run_with_exit_status(run_main, _get_memory_hint(parsed)))
    return statuses[0]


def get_program_name() -> str:
    """Return the command as the user typed it, for usage lines. `python -m` sets sys.argv[0] to the module's path."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return f"python -m {spec.name}" if spec and spec.origin == sys.argv[0] else sys.argv[0]


def run_with_exit_status(work: Callable[[], None], memory_hint: str = MEMORY_HINT) -> int:
    """Call `work` with logging to stderr, and return the exit status.

    It is 0 on success, 1 if a check failed, and 2 for bad input, a missing resource or a transient failure.
    """
    if isinstance(sys.stdout, TextIOWrapper):  # Results must print even if the console's encoding lacks a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_stderr():
            work()
    except CheckFailed as error:
        return _report_failure(1, f"failed: {error}")
    except KeyboardInterrupt:
        return _report_failure(130, "Interrupted.")
    except Stopped as stop:  # The status is nonzero, so that a script doesn't use the unfinished run.
        return _report_failure(128 + stop.signal_number, str(stop))
    except (InputError, RetryableError, OSError) as error:
        return _report_failure(2, f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_failure(2, f"error: out of memory. {memory_hint}")
    return 0


def _get_memory_hint(options: object) -> str:
    """Return advice for an out-of-memory error that names only flags that `options` has."""
    if not hasattr(options, "batch_size"):
        return MEMORY_HINT
    hint = "Use a smaller --batch-size or a larger device. Finished work is saved."
    evaluates_model = hasattr(options, "ckpt") and hasattr(options, "preset")
    return f"{hint}\n{DEMO_HINT}" if evaluates_model else hint


def _guard_immediate_exit(statuses: list[int]) -> None:
    """Make os._exit end this process with the command's status, which is 2 while `statuses` is empty.

    A user's function or pipeline may call it, even from an atexit handler, and status 0 would pass a CI gate.
    """
    original_exit = os._exit
    process_id = os.getpid()

    def exit_with_command_status(status: int) -> NoReturn:
        if os.getpid() == process_id:  # A forked child keeps the status that it passes.
            message = f"error: Code that this command loaded called os._exit({status})."
            status = statuses[0] if statuses else _report_failure(2, message)
            with suppress(OSError, ValueError):
                sys.stdout.flush()
        original_exit(status)

    os._exit = exit_with_command_status


def _report_failure(status: int, message: str) -> int:
    """Write `message` to stderr, whatever the log level, and return `status`."""
    with suppress(OSError):  # stderr may be a file on a full disk.
        sys.stderr.write(f"{message}\n")
    return status
