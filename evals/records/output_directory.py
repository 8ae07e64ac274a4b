"""Output directories: their file names, locking one without overwriting user files, and replacing its results."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

from aurora.common.errors import InputError
from aurora.common.files import lock_directory, read_json, read_text, write_atomically, write_file, write_json
from aurora.common.hashing import hash_file
from aurora.common.image_io.directories import IMAGE_MAP_PATTERNS, OUTPUT_MARKER_FILE
from geneval2.judges.cache import ANSWER_KEYS_FILE

logger = logging.getLogger(__name__)

SUMMARY_FILE = "summary.json"
PROMPTS_FILE = "benchmark.jsonl"
ATOMS_FILE = "atoms.csv"
REWRITES_FILE = "rewritten_prompts.json"
REPLICATE_SCORES_FILE = "second_image_scores.json"
FUNCTION_VALUES_FILE = "metric_values.json"
AUDIT_FILE = "audit.json"  # In an audit's directory, and in that of each audited run.
TWIN_DIRECTORY = "twin"  # The run directory of the twin prompts, inside the main one.
ARCHIVE_DIRECTORY = "earlier"
PREVIEWS_DIRECTORY = "previews"
PREVIEW_MAP_FILE = "previews.json"
SCORE_LIST_PATTERNS = ("score_lists.json", "score_lists.seed*.json")
REPORT_FILES = ("report.md", "report.html")


class DirectoryKind(StrEnum):
    """The command that owns a directory. The values are stored in its marker file."""

    RUN = "run"
    COMPARISON = "comparison"
    SWEEP = "sweep"
    CURVE = "curve"
    STUDY = "study"
    JUDGE_CHECK = "judge check"
    AUDIT = "audit"


# Each kind's main record, and keys that distinguish it from a user file of the same name.
RECORDS = {
    DirectoryKind.RUN: (SUMMARY_FILE, {"format_version", "provenance"}),
    DirectoryKind.COMPARISON: ("comparison.json", {"format_version", "differences"}),
    DirectoryKind.SWEEP: ("sweep.json", {"format_version", "ranking"}),
    DirectoryKind.CURVE: ("curve.json", {"format_version", "points"}),
    DirectoryKind.STUDY: (SUMMARY_FILE, {"format_version", "varied"}),
    DirectoryKind.JUDGE_CHECK: ("judge_check.json", {"scenes", "not_tested"}),
    DirectoryKind.AUDIT: (AUDIT_FILE, {"format_version", "labelled_by"}),
}
RUN_DATA_PATTERNS = (
    *(PROMPTS_FILE, REWRITES_FILE, REPLICATE_SCORES_FILE, FUNCTION_VALUES_FILE, PREVIEW_MAP_FILE),
    *SCORE_LIST_PATTERNS,
)
OUTPUT_PATTERNS = (
    *(name for name, _ in RECORDS.values()),
    *(*RUN_DATA_PATTERNS, *IMAGE_MAP_PATTERNS, ATOMS_FILE, *REPORT_FILES, "plots"),
)


def get_record_path(directory: Path, kind: DirectoryKind) -> Path:
    return directory / RECORDS[kind][0]


def get_default_directory(name: str, key: str) -> Path:
    """Return the default --out. `key` is a checksum, so different models and settings get different directories."""
    return Path("runs") / f"{name}-{key[:8]}"


def get_unique_names(directories: Sequence[Path]) -> list[str]:
    """Return each directory's name, with enough parent components to make the names unique."""
    paths = [Path(os.path.normpath(directory.absolute())) for directory in directories]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def glob_files(directory: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in directory.glob(pattern)]


def detect_directory_kind(directory: Path) -> str | None:
    """Return the `DirectoryKind` from the marker file, or else from the record: a copy may lack hidden files."""
    if (directory / OUTPUT_MARKER_FILE).exists():
        return read_text(directory / OUTPUT_MARKER_FILE)
    for kind, (name, keys) in RECORDS.items():
        with suppress(InputError):
            record = read_json(directory / name)
            if isinstance(record, dict) and keys <= record.keys():
                return kind
    return DirectoryKind.RUN if (directory / ANSWER_KEYS_FILE).exists() else None


@contextmanager
def lock_output_directory(
    directory: Path, kind: DirectoryKind = DirectoryKind.RUN, inputs: Sequence[Path] = ()
) -> Iterator[None]:
    """Lock `directory` for one command's output. Raise an InputError if that would overwrite user files or `inputs`."""
    overwritten = glob_files(directory, *OUTPUT_PATTERNS)
    if overwritten and detect_directory_kind(directory) != kind:
        raise InputError(f"{overwritten[0]} would be overwritten, and no {kind} here made it. Choose another --out.")
    for path in inputs:
        if path.resolve() in map(Path.resolve, overwritten):
            raise InputError(f"{path} is an input, and would be overwritten. Choose another --out.")
    with lock_directory(directory):
        write_file(directory / OUTPUT_MARKER_FILE, kind)
        yield


@contextmanager
def replace_results(path: Path, record: object, derived: Sequence[str] = REPORT_FILES) -> Iterator[None]:
    """Write `record` to `path` after the block has written the other files, so that it marks a finished directory.

    If the record changes, the old one and the files that match `derived` are removed first. So the files never
    disagree, even if the process is killed.
    """
    if not file_contains_record(path, record):
        for stale in glob_files(path.parent, *derived, path.name):
            stale.unlink()
    yield
    write_json(path, record)


def file_contains_record(path: Path, record: object) -> bool:
    return path.exists() and read_json(path) == json.loads(json.dumps(record))


def archive_results(path: Path, patterns: Sequence[str], prefix: str = "") -> Path:
    """Copy the record at `path`, and the sibling files that match `patterns`, to a new directory in earlier/."""
    directory = path.parent / ARCHIVE_DIRECTORY / f"{prefix}{hash_file(path)[:8]}"
    if not (directory / path.name).exists():
        with write_atomically(directory) as staging_directory:
            for file in glob_files(path.parent, *patterns, path.name):
                copy = staging_directory / file.relative_to(path.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    logger.warning("Archived the previous results in %s", directory)
    return directory
