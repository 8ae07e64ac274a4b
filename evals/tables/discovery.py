"""Finding and reading the runs in directory trees. Whatever looks like a run and is omitted gets a log message."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from aurora.common.errors import InputError, format_list
from aurora.common.logs import create_progress_bar
from evals.records.output_directory import (
    ARCHIVE_DIRECTORY,
    PROMPTS_FILE,
    SUMMARY_FILE,
    TWIN_DIRECTORY,
    DirectoryKind,
    detect_directory_kind,
)
from evals.records.reading import ScoredSummary, read_scored_summary
from geneval2.prompts.schema import Prompt

logger = logging.getLogger(__name__)


def read_runs(paths: Sequence[Path]) -> dict[Path, ScoredSummary]:
    """Read each of `paths` that is a run, and every run under the others, without duplicates.

    Raises:
        InputError: If one of `paths` is an invalid run, or contains no valid one.
    """
    problems: list[str] = []
    members = {path: list(_walk_tree(path, problems)) if _is_tree(path) else [path] for path in paths}
    directories: dict[str, Path] = {}
    for directory in (directory for found in members.values() for directory in found):
        directories.setdefault(os.path.realpath(directory), directory)

    runs = {}
    prompt_cache: dict[str, list[Prompt]] = {}
    explicit_paths = set(map(os.path.realpath, paths))
    # A run without a prompt file is read last, so that another run's prompts can verify it.
    order = sorted(directories, key=lambda real_path: not Path(real_path, PROMPTS_FILE).exists())
    for real_path in create_progress_bar(order, "Reading", unit="run"):
        try:
            runs[real_path] = read_scored_summary(directories[real_path], prompt_cache)
        except (InputError, OSError) as error:
            if real_path in explicit_paths:
                raise
            problems.append(str(error))

    if problems:
        logger.warning(f"The table omits these directories:{format_list(sorted(problems), len(problems))}")
    for path, found in members.items():
        if runs.keys().isdisjoint(map(os.path.realpath, found)):
            raise InputError(f"{path} is not a finished run, and contains none. Pass a run, or a directory of runs.")
    return {directory: runs[real_path] for real_path, directory in directories.items() if real_path in runs}


def _is_run(directory: Path) -> bool:
    """Return whether `directory` is a run, even an unfinished or damaged one. A study also has a summary.json."""
    kind = detect_directory_kind(directory)
    if kind in DirectoryKind:
        return kind == DirectoryKind.RUN
    return (directory / SUMMARY_FILE).exists() or (directory / "score_lists.json").exists()


def _is_tree(path: Path) -> bool:
    return path.is_dir() and not _is_run(path)


def _walk_tree(root: Path, problems: list[str]) -> Iterator[Path]:
    """Yield the runs under `root`, and append a message to `problems` for each directory that can't be searched."""
    visited: set[Path] = set()
    secondary_directories = []
    pending = deque([root])
    while pending:
        directory = pending.popleft()
        if directory.resolve() in visited:
            logger.info(f"{directory} is listed once, as {directory.resolve()}.")
            continue
        visited.add(directory.resolve())
        try:
            is_run = _is_run(directory)
            children = _list_subdirectories(directory, root, problems)
        except (InputError, OSError) as error:
            problems.append(f"Can't search {directory}: {error}")
            continue
        if is_run:
            yield directory
        secondary = [child for child in children if is_run and child.name in (ARCHIVE_DIRECTORY, TWIN_DIRECTORY)]
        secondary_directories += secondary
        children = [child for child in children if child not in secondary]
        # Links are followed last, so that a run that also has a link, such as `latest`, keeps its own name.
        pending.extendleft(child for child in reversed(children) if not child.is_symlink())
        pending.extend(filter(Path.is_symlink, children))
    if secondary_directories:
        logger.info(
            f"The table omits twin runs and replaced results, in {len(secondary_directories)} directories such as "
            f"{secondary_directories[0]}. Pass one to include it."
        )


def _list_subdirectories(directory: Path, root: Path, problems: list[str]) -> list[Path]:
    with os.scandir(directory) as entries:  # Unlike Path.iterdir, this needs no stat call for each image.
        paths = sorted(Path(entry.path) for entry in entries if entry.is_symlink() or entry.is_dir())
    subdirectories = []
    for path in paths:
        if not path.exists():
            problems.append(f"{path} is a broken link.")
        elif not path.is_dir():
            continue
        elif path.resolve() in root.resolve().parents:
            problems.append(f"{path} is a link to a parent of {root}.")
        elif not path.name.startswith("."):
            subdirectories.append(path)
        elif (path / SUMMARY_FILE).exists():
            problems.append(f"{path} is hidden. Pass it to include it.")
    return subdirectories
