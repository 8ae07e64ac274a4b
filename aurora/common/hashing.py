"""SHA-256 hashes of data and files, and cache keys.

A cache key lists everything that can change an output, such as {"weights": "9f2c…", "steps": 50, "torch": "2.14.1"}.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from platformdirs import user_cache_path

from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.logs import create_progress_bar

logger = logging.getLogger(__name__)

PACKAGE = "aurora-geneval2"
MIN_CACHED_FILE_BYTES = 64 << 20
CacheKey = Mapping[str, object]

version = cache(metadata.version)  # Each lookup parses a whole METADATA file, and a run makes dozens.


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file. A large file's hash is cached until the file changes."""
    status = path.stat()
    if status.st_size <= MIN_CACHED_FILE_BYTES:
        return _compute_sha256(path)
    # A copy can preserve a file's size and mtime, but no program can set its ctime.
    state = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    cache_file = user_cache_path("geneval2") / "checksums" / f"{hash_json(state)}.json"
    with suppress(InputError):
        return read_json(cache_file)
    checksum = _compute_sha256(path)
    with suppress(InputError):  # With a read-only cache directory, each run hashes the file.
        write_json(cache_file, checksum)
    return checksum


def hash_each_file(paths: Iterable[Path]) -> list[str]:
    files = list(paths)
    with ThreadPoolExecutor(4) as pool:
        return list(create_progress_bar(pool.map(hash_file, files), "Hashing", total=len(files), unit="file"))


def hash_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 for the contents of several files, in order."""
    return hash_json(hash_each_file(paths))


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_cache_key(history_path: Path, key: CacheKey, description: str, has_cached_items: bool) -> None:
    """Append a new `key` to the list in `history_path`, and log why the cached items, if any, can't be reused."""
    history = read_json(history_path) if history_path.exists() else []
    new_key = json.loads(json.dumps(key))
    if new_key in history:
        return
    if has_cached_items:
        reason = _describe_changes(history[-1], new_key) if history else "an earlier version didn't record their key"
        logger.warning("The cached %s can't be reused, because %s. They are kept.", description, reason)
    write_json(history_path, [*history, new_key])


def _describe_changes(old: CacheKey, new: CacheKey) -> str:
    changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return ", and ".join(f"{name} changed from {old.get(name)!s:.24} to {new.get(name)!s:.24}" for name in changed)


def get_library_versions(*libraries: str) -> dict[str, str | None]:
    """Return versions for a cache key. This package's is omitted, because most releases change no output."""
    versions: dict[str, str | None] = dict.fromkeys(libraries)
    for name in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = version(name)
    return versions


def get_provenance_versions(*libraries: str) -> dict[str, str | None]:
    """Return the versions of this package and of `libraries`, to record with a result."""
    return get_library_versions(PACKAGE, *libraries)
