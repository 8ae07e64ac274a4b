"""Listing a directory's files through symbolic links, and recognizing images and dataset splits among them."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePath

from PIL import Image

from aurora.common.errors import InputError, format_list

logger = logging.getLogger(__name__)

# Pillow needs a plugin for these. They still count as images, so that an error message names them.
PLUGIN_SUFFIXES = {".heic", ".heif", ".jxl", ".exr", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
DATA_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow recognizes these, but has no decoder for them.
# Files with these suffixes are never opened to check for an image.
NON_IMAGE_SUFFIXES = (".txt", ".caption", ".json", ".jsonl", ".csv", ".npz", ".npy", ".bak", ".tmp", ".part", "~")
IGNORE_MARKER_FILE = "not-samples.txt"  # Marks a directory of previews, which must not be read as samples.
# Each split's aliases, which are those that `datasets` accepts.
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def get_natural_sort_key(path: PurePath) -> list[str]:
    """Return a sort key that puts 2.png before 10.png."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts]


def log_unused_files(paths: Sequence[Path], reason: str) -> None:
    if paths:
        logger.warning("Not used, because %s:%s", reason, format_list(list(map(str, paths))))


def list_files(root: Path) -> list[Path]:
    """List the files under `root` in natural order, except hidden ones.

    Links to directories are followed. Each directory is read once, under its real name if that is within `root`.
    """
    files = []
    duplicate_links = []
    broken_links = []
    visited = set(root.resolve().parents)  # A link to a parent would add all the siblings of `root`.
    queue = deque([root])
    while queue:
        directory = queue.popleft()
        if directory.resolve() in visited:
            duplicate_links.append(directory)
            continue
        visited.add(directory.resolve())
        try:
            children = sorted(path for path in directory.iterdir() if not is_hidden(path.name))
        except OSError as error:
            raise InputError(f"Can't read the directory {directory}: {error.strerror}.") from error
        for path in children:
            if (path / IGNORE_MARKER_FILE).is_file():
                continue
            if path.is_dir() and path.is_symlink():
                queue.append(path)
            elif path.is_dir():
                queue.appendleft(path)
            elif path.is_file() or has_image_suffix(path.name):
                files.append(path)
            elif path.is_symlink():
                broken_links.append(path)
    log_unused_files(duplicate_links, "these links point to a parent, or to a directory that is already read")
    log_unused_files(broken_links, "these links are broken")
    return sorted(files, key=get_natural_sort_key)


@cache
def get_image_suffixes() -> tuple[str, ...]:
    formats = Image.registered_extensions()
    readable = {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in DATA_FORMATS}
    return tuple(sorted(readable | PLUGIN_SUFFIXES))


def has_image_suffix(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().endswith(get_image_suffixes())


def is_image_file(path: Path) -> bool:
    """Return whether a file has an image's suffix or, failing that, an image's header."""
    if has_image_suffix(path.name):
        return True
    if path.name.lower().endswith(NON_IMAGE_SUFFIXES):
        return False
    try:
        with Image.open(path) as image:
            return image.format not in DATA_FORMATS
    except Exception:  # Pillow's header parsers can raise nearly anything on a file of another type.
        return False


def normalize_split_name(split: str) -> str:
    return _SPLITS.get(split.strip().lower(), split.strip().lower())


def find_split_name(names: Iterable[str]) -> str | None:
    """Find the first split among the words of `names`, as in train, val2017 or metadata_test."""
    words = (word for name in names for word in re.split(r"[-._\d]+", name.lower()))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)
