"""Logging to stderr, and progress bars that follow the loggers' levels."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, override

from tqdm import tqdm

PACKAGE_LOGGERS = ("aurora", "geneval2", "evals")
# Batches are sized to take no longer than this, because killing the process loses the current batch.
MAX_BATCH_SECONDS = 240


class _StderrHandler(logging.Handler):
    """Writes each message to the current `sys.stderr`, above any progress bars."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # stderr may be a file on a full disk.
            tqdm.write(self.format(record), file=sys.stderr)


_STDERR_HANDLER = _StderrHandler()


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Write this project's log messages to stderr, at INFO unless the caller has set a level. Blocks can be nested."""
    with ExitStack() as cleanup:
        # Under `python -m`, a command module's logger is named `__main__`.
        for logger in map(logging.getLogger, (*PACKAGE_LOGGERS, "__main__")):
            if _STDERR_HANDLER in logger.handlers:
                continue
            cleanup.callback(logger.removeHandler, _STDERR_HANDLER)
            cleanup.callback(logger.setLevel, logger.level)
            cleanup.callback(setattr, logger, "propagate", logger.propagate)
            logger.addHandler(_STDERR_HANDLER)
            logger.setLevel(logger.level or logging.INFO)
            logger.propagate = False  # A root handler that a library installs would repeat each message.
        yield


@contextmanager
def disable_logging() -> Iterator[None]:
    """Drop all log records below CRITICAL, from every library."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous_level)


def create_progress_bar(iterable: Iterable[Any] | None = None, description: str = "", **options: Any) -> tqdm:
    """Create a tqdm bar that appears after 2 seconds, unless `options` sets another `delay`.

    The bar is hidden if one of the package loggers is set above INFO or drops warnings. The root logger's default level
    of WARNING doesn't hide it, so a caller who configured nothing sees progress. A hidden bar doesn't update `n`.
    """
    loggers = map(logging.getLogger, PACKAGE_LOGGERS)
    if any(logger.level > logging.INFO or not logger.isEnabledFor(logging.WARNING) for logger in loggers):
        options["disable"] = True
    options.setdefault("delay", 2)
    return tqdm(iterable, description, **options)


class ImageProgress:
    """A progress bar that counts completed images, and fractions of the images in the current batch."""

    def __init__(self, label: str, total: int, done: int = 0, quiet: bool = False) -> None:
        self._bar = create_progress_bar(
            description=label,
            total=total,
            initial=done,
            bar_format="{l_bar}{bar}| {n:.1f}/{total} images [{elapsed}<{remaining}]",
            smoothing=0,
            miniters=0,
            delay=0,
            disable=quiet,
        )
        self._total = total
        self._completed_count = done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def set_batch_progress(self, image_count: float) -> None:
        """Show the current batch's progress in images: 2.5 is half of a batch of 5."""
        position = min(self._completed_count + image_count, self._total)
        self._bar.update(max(0, position - self._bar.n))

    def add_completed(self, image_count: int = 1) -> None:
        self._completed_count += image_count
        self.set_batch_progress(0)


def format_duration(seconds: float) -> str:
    """Format a time estimate, such as "about 4 minutes"."""
    if seconds < 60:
        return "under a minute"
    if seconds < 90:
        return "about a minute"
    if seconds < 90 * 60:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"
