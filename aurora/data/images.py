"""Finding a user's training images in one split of a source, and cropping them."""

import logging
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from aurora.common.errors import InputError, format_list, is_out_of_memory
from aurora.common.image_io.archives import is_archive_file, is_webdataset
from aurora.common.image_io.collection import ImageCollection, exclude_refusals, open_image_collection
from aurora.common.image_io.directories import CAPTION_SUFFIXES
from aurora.common.image_io.entries import Columns, ImageEntry, has_captions
from aurora.common.image_io.file_discovery import find_split_name, has_image_suffix, normalize_split_name
from aurora.common.image_io.formats import decode_image
from aurora.common.image_io.headers import ImageHeader, read_entry_headers
from aurora.common.image_io.manifests import resolve_path, stream_rows, stream_split
from aurora.common.tables import TABLE_SUFFIXES, Row

logger = logging.getLogger(__name__)

TrainingImages = list[ImageEntry] | Iterator[ImageEntry]


def crop_center(entry: ImageEntry, size: int) -> np.ndarray:
    """Return the center crop, (size, size, 3), with the EXIF rotation applied and transparency composited on white."""
    if entry.error:
        raise InputError(entry.error)
    if not entry.captions:
        raise InputError(f"{entry.location} has no caption.")
    if not isinstance(entry.image, Path | bytes | Image.Image):
        raise InputError(f"{entry.location} has no image.")
    try:
        crop = ImageOps.fit(decode_image(entry.image).convert("RGBA"), (size, size), Image.Resampling.LANCZOS)
    except Exception as error:  # A corrupt header or EXIF block can raise nearly anything.
        if is_out_of_memory(error):
            raise
        raise InputError(f"Can't read the image of {entry.location}: {error}.") from error
    background = Image.new("RGBA", crop.size, "white")
    return np.asarray(Image.alpha_composite(background, crop).convert("RGB"))


def find_training_images(source: str, columns: Columns, subset: str | None, split: str) -> TrainingImages:
    """Return a list for local files, which can be validated in advance, or an iterator for a streamed dataset."""
    path = Path(source)

    def parse_rows(rows: Iterable[Row], directory: Path) -> Iterator[ImageEntry]:
        return columns.parse_rows(rows, lambda name: resolve_path(name, directory, [directory]))

    def is_streamed(archive: Path) -> bool:
        if columns.image or columns.captions:  # They name WebDataset's fields.
            return archive.suffix.lower() == ".tar"
        return archive != path and is_webdataset(archive)

    if not path.exists():
        return parse_rows(stream_split(source, subset, split), path)
    is_manifest = path.suffix.lower() in TABLE_SUFFIXES or has_image_suffix(path.name)
    if path.is_file() and not (is_manifest or is_archive_file(path)):
        return parse_rows(stream_rows([path]), path.parent)
    collection = open_image_collection(path, columns, lambda _, entries: has_captions(entries), is_streamed)
    root = collection.root
    if collection.shards:
        rows = stream_rows([path]) if path in collection.shards else _stream_shards(collection, subset, split)
        return parse_rows(rows, root)
    if collection.directory and not collection.entries:
        return parse_rows(stream_split(str(root), subset, split), root)
    entries = collection.exclude_unlisted()
    headers = read_entry_headers(entries)
    entries = [_add_embedded_caption(entry, headers) for entry in exclude_refusals(entries, headers)]
    if collection.directory and not has_captions(entries):
        raise InputError(
            f"None of the {len(entries)} images in {root} has a caption. Put one beside each image, in a file of the "
            f"same name that ends in {' or '.join(CAPTION_SUFFIXES[:2])}, or add a metadata.csv with the columns "
            f"file_name and text.{format_list(list(collection.directory.table_errors.values()))}"
        )
    return _select_split(entries, _infer_splits(entries, root, split), root, split, "images")


def _add_embedded_caption(entry: ImageEntry, headers: Mapping[Path, ImageHeader]) -> ImageEntry:
    """Use the prompt in the image's file, if it has exactly one and no caption is given elsewhere."""
    if entry.captions or not entry.path:
        return entry
    prompts = headers[entry.path].prompts
    return entry._replace(captions=prompts) if len(prompts) == 1 else entry


def _stream_shards(source: ImageCollection, subset: str | None, split: str) -> Iterator[Row]:
    """Let `datasets` divide the directory into splits, unless it would read other files than `source.shards`."""
    root = source.root
    # It doesn't follow links to directories, and it infers the format from all files, such as img2dataset's statistics.
    is_linked = any(path.parent.resolve() != root.resolve() / path.parent.relative_to(root) for path in source.shards)
    has_statistics = source.shards[0].with_name(f"{source.shards[0].stem}_stats.json").exists()
    has_other_data = source.directory is not None and len(source.directory.packed) > len(source.shards)
    if subset or not (is_linked or has_statistics or has_other_data):
        return stream_split(str(root), subset, split)
    splits = [find_split_name(path.relative_to(root).parts) for path in source.shards]
    return stream_rows(_select_split(source.shards, splits, root, split, "files"))


def _infer_splits(entries: Sequence[ImageEntry], root: Path, requested_split: str) -> list[str | None]:
    """Return each entry's split: the one that its table gives, or else the one that names a directory above it."""
    parent_names = [
        entry.path.relative_to(root).parts[:-1] if entry.path and entry.path.is_relative_to(root) else ()
        for entry in entries
    ]
    # crash_test is a subject and not a split, unless something like crash_train exists too.
    has_train_directory = any(find_split_name(names) == "train" for names in parent_names)
    splits = []
    for entry, names in zip(entries, parent_names, strict=True):
        candidates = [name for name in names if has_train_directory or name.rstrip(string.digits).isalpha()]
        custom_split = requested_split if requested_split in names else None
        splits.append(entry.split or find_split_name(candidates) or custom_split)
    return splits


def _select_split[T](items: Sequence[T], splits: Sequence[str | None], root: Path, split: str, unit: str) -> list[T]:
    """Return the items of one split. Items without a split belong to "train"."""
    names = [normalize_split_name(name or "train") for name in splits]
    counts = Counter(names)
    selected = normalize_split_name(split)
    if items and selected not in counts:
        raise InputError(f"{root} has no split {split!r}. Choose among {', '.join(counts)} with --split.")
    for name, count in counts.items():
        if name != selected:
            logger.warning(
                "Not used, because --split is %s: the %s %s of the split %s.", split, f"{count:,}", unit, name
            )
    return [item for item, name in zip(items, names, strict=True) if name == selected]
