"""Reading files, locking directories, and atomic writes that survive a kill, a full disk or a power failure."""

import gzip
import json
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from aurora.common.errors import InputError

MAX_TEXT_BYTES = 256 << 20


def read_text(path: Path, max_bytes: float = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or UTF-32 with any line endings, or a .gz file of those. Code pages are ambiguous."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes / 2**20:.0f} MiB for a text file.")
        data = _read_gzip(path) if path.suffix.lower() == ".gz" else path.read_bytes()
        return TextIOWrapper(BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _read_gzip(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file: {error}.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} has over {MAX_TEXT_BYTES >> 20} MiB of text. Decompress it first.")
    return data


def create_json_decoder(location: object) -> json.JSONDecoder:
    """Create a decoder that rejects a duplicate key, because one of its values would be dropped silently."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{location} has the key {key!r} twice.")
        return result

    return json.JSONDecoder(object_pairs_hook=build_object)


def parse_json(text: str, location: object) -> Any:
    """Parse one JSON value. `location` names its origin in error messages."""
    try:
        return create_json_decoder(location).decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {error}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def append_log_lines(file: TextIO, values: Iterable[Any]) -> None:
    """Append `values` for `read_log_lines`. The newline comes first, so that none can merge with a truncated line."""
    file.write("".join(f"\n{json.dumps(value)}" for value in values))
    file.flush()


def read_log_lines(path: Path) -> Iterator[Any]:
    """Yield the values in an append-only JSON Lines file. A line truncated by a kill or a full disk is skipped."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except (ValueError, RecursionError):
                continue


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Let one command at a time write to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is using {directory}. Wait for it, or choose another --out.") from None
    with lock:
        yield


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory. After the block, sync it to disk and rename it `path`."""
    path = path.resolve()  # This writes through a symbolic link, and preserves the link.
    partial = _get_partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _delete_path(partial)
        try:
            yield partial
            for written in [*partial.rglob("*"), partial]:
                _sync_to_disk(written)
            if path.is_file():
                shutil.copymode(path, partial)
            partial.replace(path)
            _sync_to_disk(path.parent)
        finally:
            _delete_path(partial)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Can't write {path}: {cause}. Finished work is saved.") from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, such as /dev/stdout, which must be written and not replaced."""
    return path.is_char_device() or path.is_fifo()


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` atomically, or directly if `path` is a stream."""
    data = content.encode() if isinstance(content, str) else content
    if is_stream(path):
        path.write_bytes(data)
        return
    with write_atomically(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_file(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with write_atomically(target) as partial:
        shutil.copyfile(source, partial)


def remove_directory(directory: Path) -> None:
    """Delete `directory`. It is renamed first, so that a kill can't leave part of it under its original name."""
    if directory.exists():
        _delete_path(_get_partial_path(directory))
        _delete_path(directory.rename(_get_partial_path(directory)))


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of interrupted writes."""
    for path in directory.glob(_get_partial_path(Path("*")).name):
        _delete_path(path)


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    if os.name == "posix":  # Windows can't open a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
