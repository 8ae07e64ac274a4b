"""Unpacking zip, tar and Parquet files into a content-addressed cache, so that equal contents get the same paths."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock
from PIL import Image
from platformdirs import user_cache_path

from aurora.common.errors import InputError
from aurora.common.files import remove_directory, write_atomically, write_file
from aurora.common.hashing import hash_each_file, hash_json
from aurora.common.image_io.entries import Columns, ImageEntry
from aurora.common.image_io.file_discovery import has_image_suffix, is_hidden
from aurora.common.image_io.manifests import has_encoded_images, resolve_path, stream_rows

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
DATA_FILE_SUFFIXES = (".parquet", ".arrow")
MAX_BYTES = 64 << 30
MAX_FILES = 1_000_000


def has_archive_suffix(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def is_archive_file(path: Path) -> bool:
    """Recognize an archive by suffix or content. Directory scans use only the suffix: .npz and .xlsx are zips too."""
    with suppress(OSError, EOFError):
        return path.is_file() and (has_archive_suffix(path) or _is_zip(path) or tarfile.is_tarfile(path))
    return False


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() in DATA_FILE_SUFFIXES


def is_webdataset(path: Path) -> bool:
    """Return whether a plain tar starts with several files of one sample, such as 0.jpg and 0.txt."""
    if path.suffix.lower() != ".tar":
        return False
    with _translate_archive_errors(path):
        keys = [name.split(".")[0] for name in islice(_list_names(path), 2)]
    return len(keys) == 2 and keys[0] == keys[1]


def count_packed_images(paths: Sequence[Path], max_count: int) -> int:
    """Count the images in archives and data files up to `max_count`, and skip unreadable files."""
    image_count = 0
    for path in paths:
        with suppress(InputError), _translate_archive_errors(path):
            if is_data_file(path):
                images: Iterable[object] = stream_rows([path]) if has_encoded_images(path) else ()
            else:
                images = filter(has_image_suffix, _list_names(path))
            image_count += sum(1 for _ in islice(images, max_count - image_count))
    return image_count


def unpack_archives(archives: Sequence[Path], root: Path) -> Path:
    """Return a directory with the archives' files. Each of several goes in a subdirectory: its path under `root`."""
    subdirectories = [path.relative_to(root).as_posix() for path in archives] if len(archives) > 1 else [""]
    directory = _get_cache_directory(archives, *subdirectories)
    with _open_cache_entry(directory) as writer:
        if writer:
            for archive, subdirectory in zip(archives, subdirectories, strict=True):
                _extract_archive(archive, subdirectory, writer)
    # An archive often contains the directory itself, and not just its contents.
    while len(children := list(directory.iterdir())) == 1 and children[0].is_dir():
        directory = children[0]
    return directory


def unpack_rows(files: Sequence[Path], columns: Columns) -> list[ImageEntry]:
    """Read the entries of Parquet or Arrow files. Images that are stored as bytes become files in the cache."""
    entries = []
    for path in files:
        resolve = partial(resolve_path, manifest=path, base_directories=[path.parent])
        directory = _get_cache_directory([path], path.stem)
        with _open_cache_entry(directory) as writer:
            for number, entry in enumerate(columns.parse_rows(stream_rows([path]), resolve), start=1):
                if isinstance(entry.image, bytes):
                    name = PurePosixPath(f"picture-{number}{_detect_suffix(entry.image)}")
                    if writer:
                        writer.write_member(name, len(entry.image), BytesIO(entry.image), entry.location)
                    entry = entry._replace(image=directory / name)
                entries.append(entry._replace(data_file=path))
    return entries


def _detect_suffix(data: bytes) -> str:
    try:
        with Image.open(BytesIO(data)) as image:
            return f".{image.format}".lower()
    except Exception:  # A corrupt image is reported when it is loaded.
        return ""


class _CacheWriter:
    """Writes regular files under one directory, within MAX_FILES and MAX_BYTES."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.file_count = 0
        self.byte_count = 0

    def write_member(self, name: PurePosixPath, size: int, content: IO[bytes], source: object) -> None:
        self.file_count += 1
        self.byte_count += size
        if self.file_count > MAX_FILES or self.byte_count > MAX_BYTES:
            raise InputError(
                f"{source} unpacks to over {MAX_BYTES >> 30} GiB or {MAX_FILES:,} files. Unpack it yourself."
            )
        target = self.directory / name
        if target.exists():
            raise InputError(f"{source} holds {name} twice. Pack it again.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


def _get_cache_directory(files: Sequence[Path], *names: str) -> Path:
    try:
        return user_cache_path("geneval2") / "pictures" / hash_json([hash_each_file(files), names])[:16]
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from error


@contextmanager
def _open_cache_entry(directory: Path) -> Iterator[_CacheWriter | None]:
    """Lock `directory`, and yield a writer, or None if it is complete. A cache cleaner may have deleted some files."""
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory.with_suffix(".lock")).acquire()
    except OSError as error:
        raise InputError(f"Can't unpack into {directory.parent}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    count_path = directory.with_suffix(".count")
    with lock:
        file_count = sum(path.is_file() for path in directory.rglob("*"))
        if file_count and count_path.exists() and count_path.read_text() == str(file_count):
            yield None
            return
        remove_directory(directory)
        with write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            writer = _CacheWriter(temporary_directory)
            yield writer
        write_file(count_path, str(writer.file_count))


def _extract_archive(archive: Path, subdirectory: str, writer: _CacheWriter) -> None:
    with _translate_archive_errors(archive):
        for name, size, content in _read_members(archive):
            path = PurePosixPath(name.replace("\\", "/").lstrip("/"))
            if ".." in path.parts or ":" in path.parts[0][1:2]:
                raise InputError(f"{archive} holds {name!r}, which leads outside it. Pack it with relative paths.")
            if not any(map(is_hidden, path.parts)):
                writer.write_member(subdirectory / path, size, content, archive)


@contextmanager
def _translate_archive_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The archive formats and their decompressors share no narrower base class.
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 report corruption as an OSError without errno.
            raise
        cause = str(error).split("\n")[0].rstrip(":")
        raise InputError(
            f"Can't unpack {archive}: {cause}. It may be damaged, truncated or encrypted, or use a compression that "
            "this Python lacks (Zstandard needs 3.14)."
        ) from error


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")  # A first member, or the end of an empty zip.


def _list_names(archive: Path) -> Iterator[str]:
    paths = (PurePosixPath(name) for name, _, _ in _read_members(archive))
    return (path.as_posix() for path in paths if not any(map(is_hidden, path.parts)))


def _read_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield each file's name, size and content. A link within a tar gives the content of its target."""
    if _is_zip(archive):
        with zipfile.ZipFile(archive) as zip_file:
            for entry in zip_file.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    with zip_file.open(entry) as stream:
                        yield entry.filename, entry.file_size, stream
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            try:
                content = tar.extractfile(member)
            except KeyError:
                raise InputError(f"{archive} holds only a link for {member.name}. Pack it with tar -h.") from None
            if content:
                size = member.size
                if not member.isfile():
                    size = content.seek(0, 2)
                    content.seek(0)
                yield member.name, size, content
        while tar.fileobj.read(1 << 20):  # gzip's checksum is at the very end, and tarfile stops before it.
            pass
