"""Finding the images at a path. --images, evals.fid and aurora.prepare all start at `open_image_collection`."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aurora.common.errors import InputError
from aurora.common.image_io.archives import is_archive_file, is_data_file, is_webdataset, unpack_archives
from aurora.common.image_io.directories import ImageDirectory, is_metadata, is_output_directory, read_run_images
from aurora.common.image_io.entries import Columns, ImageEntry
from aurora.common.image_io.file_discovery import log_unused_files
from aurora.common.image_io.headers import ImageHeader
from aurora.common.image_io.manifests import has_encoded_images, read_manifest
from aurora.common.tables import TABLE_SUFFIXES

MAX_ARCHIVE_DEPTH = 3
_GRID_STEM = re.compile(r"grid(-\d{4}.*)?", re.IGNORECASE)  # GenEval's grid.png, and AUTOMATIC1111's grid-0000.png


class ImageCollection(NamedTuple):
    root: Path
    entries: list[ImageEntry]
    directory: ImageDirectory | None = None  # None if a table, a map or a run lists the images.
    shards: Sequence[Path] = ()  # Data files that hold the images. They are unread, so that a caller can stream them.

    def exclude_unlisted(self) -> list[ImageEntry]:
        """Return the entries without those that a metadata table omits and that have no caption elsewhere."""
        if not (self.directory and self.directory.metadata_tables):
            return self.entries
        listed = [entry for entry in self.entries if not _is_unlisted(entry)]
        if listed:
            log_unused_files([entry.image for entry in self.entries if _is_unlisted(entry)], "no table lists them")
        return listed or self.entries


def open_image_collection(
    source: Path,
    columns: Columns,
    accepts_loose: Callable[[ImageDirectory, list[ImageEntry]], bool],
    is_streamed: Callable[[Path], bool] = lambda archive: False,
) -> ImageCollection:
    """Find the images of a directory, a run directory, an archive, a data file, a table or a map.

    Args:
        source: The path that the user gave.
        columns: The columns that hold images and captions.
        accepts_loose: Whether the loose images beside archives or data files are enough for the caller. If they are
            not, they count as illustrations, and the packed images are read.
        is_streamed: Whether the caller streams this archive as a shard, so that it is not unpacked.
    """
    if source.is_dir():
        directory = ImageDirectory.from_path(source)
    elif is_data_file(source) or is_archive_file(source):
        directory = ImageDirectory(source.parent, packed=[source])
    else:
        return ImageCollection(source.parent, read_manifest(source, columns))
    for _ in range(MAX_ARCHIVE_DEPTH + 1):
        has_user_files = directory.images or directory.packed or directory.metadata_tables
        if not has_user_files and is_output_directory(directory.root):
            return ImageCollection(directory.root, read_run_images(directory.root))
        entries = _exclude_contact_sheets(directory, directory.read_entries(columns))
        if not directory.packed or accepts_loose(directory, entries):
            log_unused_files(directory.packed, "the directory has loose images")
            return ImageCollection(directory.root, entries, directory)
        packed = _select_packed_files(directory.packed)
        unused = directory.images + [path for path in directory.packed if path not in packed]
        log_unused_files(unused, f"the images are read from {packed[0]}{' and others' * (len(packed) > 1)}")
        if any(is_data_file(path) or is_streamed(path) for path in packed):
            return ImageCollection(directory.root, [], directory, packed)
        # A table beside the archives may list the files in them.
        tables = [path for path in directory.other_files if path.suffix.lower() in TABLE_SUFFIXES]
        directory = ImageDirectory.from_path(unpack_archives(packed, directory.root))
        directory.other_files += [path for path in tables if not is_metadata(path)]
    raise InputError(f"{source} nests archives more than {MAX_ARCHIVE_DEPTH} deep. Unpack it, and give the directory.")


def exclude_refusals(entries: Sequence[ImageEntry], headers: Mapping[Path, ImageHeader]) -> list[ImageEntry]:
    """Remove the gray placeholders that a run saved for refused prompts."""
    refusals = {path for path, header in headers.items() if header.is_refusal}
    log_unused_files(sorted(refusals), "they are placeholders for refused prompts")
    return [entry for entry in entries if entry.path not in refusals]


def _select_packed_files(paths: Sequence[Path]) -> list[Path]:
    """Prefer data files that store images, then WebDataset shards, then any archives.

    img2dataset writes a Parquet file without images beside each tar.
    """
    data_files = list(filter(is_data_file, paths))
    archives = [path for path in paths if not is_data_file(path)]
    if not archives or (data_files and has_encoded_images(data_files[0])):
        return data_files
    tars = [path for path in archives if path.suffix.lower() == ".tar"]
    return tars if any(map(is_webdataset, tars)) else archives


def _exclude_contact_sheets(directory: ImageDirectory, entries: list[ImageEntry]) -> list[ImageEntry]:
    """Remove contact sheets (grids of samples) from `directory.images` and from `entries`.

    A sheet is named `grid`, or is beside a `samples` directory that holds at least as many images. It has no caption,
    or that of its samples, so an image with a unique caption is never one.
    """
    image_counts = Counter(path.parent for path in directory.images)
    sample_counts = {parent.parent: count for parent, count in image_counts.items() if parent.name.lower() == "samples"}
    sample_counts.pop(directory.root, None)
    caption_counts = Counter(caption for entry in entries for caption in entry.captions[:1])
    uniquely_captioned = {entry.path for entry in entries if entry.captions and caption_counts[entry.captions[0]] == 1}
    sheets = {
        path
        for path in set(directory.images) - uniquely_captioned
        if _GRID_STEM.fullmatch(path.stem) or image_counts[path.parent] <= sample_counts.get(path.parent, 0)
    }
    log_unused_files([path for path in directory.images if path in sheets], "their paths are those of contact sheets")
    directory.images = [path for path in directory.images if path not in sheets]
    return [entry for entry in entries if entry.path not in sheets]


def _is_unlisted(entry: ImageEntry) -> bool:
    return entry.location == str(entry.image) and not entry.has_caption_data
