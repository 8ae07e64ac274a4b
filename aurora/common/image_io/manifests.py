"""Reading the files that list images with their captions: tables, JSON maps, and anything that `datasets` loads."""

import filecmp
import glob
import math
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any

from aurora.common.errors import InputError, RetryableError
from aurora.common.files import MAX_TEXT_BYTES, read_text
from aurora.common.hub import is_transient_error
from aurora.common.image_io.entries import Columns, ImageEntry, merge_entries
from aurora.common.image_io.file_discovery import has_image_suffix
from aurora.common.tables import (
    TABLE_SUFFIXES,
    Row,
    is_json,
    normalize_column_name,
    parse_json_records,
    read_table,
    to_row,
)

DATASET_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".tar": "webdataset"}


def read_manifest(path: Path, columns: Columns) -> list[ImageEntry]:
    """Read a table or a map whose path the user gave."""
    if has_image_suffix(path.name):
        raise InputError(f"{path} is one image. Give the directory that holds them all.")
    # The official script resolves a map's paths from the working directory. Many maps are relative to their file.
    base_directories = [Path(), path.parent] if columns.is_expected else [path.parent]
    try:
        rows = read_rows(path, columns)
    except InputError as error:
        if isinstance(error.__cause__, UnicodeDecodeError) and path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"{path} is not a readable zip, tar, Parquet file or Unicode table. If it is an archive of another "
                "format, unpack it and give the directory. If it is a table, save it as UTF-8 CSV."
            ) from error
        raise
    return merge_entries(columns.parse_rows(rows, lambda name: resolve_path(name, path, base_directories)))


def read_rows(path: Path, columns: Columns) -> list[Row]:
    if path.suffix.lower() == ".parquet":
        return list(stream_rows([path]))
    max_bytes = MAX_TEXT_BYTES if columns.is_expected else math.inf  # A table of training captions can be any size.
    text = read_text(path, max_bytes)
    if is_json(path, text) and path.suffix.lower() != ".jsonl":
        records = parse_json_records(path, text)
        if len(records) == 1 and _is_map(records[0][1], columns):
            return _convert_map_to_rows(records[0][1], path, columns)
    rows = read_table(path, columns.image_names, columns.caption_names, max_bytes=max_bytes)
    return _transpose_columns(rows[0], columns) if len(rows) == 1 else rows


def _transpose_columns(record: Row, columns: Columns) -> list[Row]:
    """Split a record of equally long lists of images and captions, as from `Dataset.to_dict`, into rows."""
    lists = {name: cell for name, cell in record.cells.items() if isinstance(cell, list)}
    images = next((cell for cell in lists.values() if cell and has_image_suffix(cell[0])), [])
    table = {name: cell for name, cell in lists.items() if len(cell) == len(images)}
    if len(images) < 2 or table.keys().isdisjoint(columns.caption_names):
        return [record]
    return [
        Row(f"{record.location}, item {index + 1}", record.cells | {name: cell[index] for name, cell in table.items()})
        for index in range(len(images))
    ]


def _is_map(record: Any, columns: Columns) -> bool:
    """Return whether a JSON object's keys are captions or file names, and not column names."""
    if not isinstance(record, dict):
        return False
    values = (value[0] if isinstance(value, list) and value else value for value in record.values())
    column_names = {*columns.image_names, *columns.caption_names}
    return column_names.isdisjoint(map(normalize_column_name, record)) or all(map(has_image_suffix, values))


def _convert_map_to_rows(mapping: dict[str, Any], path: Path, columns: Columns) -> list[Row]:
    image_column = columns.image_names[0]
    caption_column = columns.caption_names[0]
    is_keyed_by_file = all(map(has_image_suffix, mapping))
    rows = []
    for key, value in mapping.items():
        location = f"{path}, key {key!r}"
        if is_keyed_by_file:
            cells = to_row(value, location).cells if isinstance(value, dict) else {caption_column: value}
            rows.append(Row(location, cells | {image_column: key}))
        elif all(isinstance(name, str) for name in (value if isinstance(value, list) else [value])):
            rows.append(Row(location, {image_column: value, caption_column: key}))
        else:
            raise InputError(
                f"{path} must map each prompt to an image's path, or to a list of them. {key!r} has {value!r:.80}."
            )
    return rows


def resolve_path(name: str, manifest: Path, base_directories: Sequence[Path]) -> Path:
    """Resolve a path from `manifest`. It may be relative to any of `base_directories`, and use / or \\."""
    if "\0" in name:
        raise InputError(f"{name!r} in {manifest} is not a valid file name.")
    posix_name = name.replace("\\", "/")
    variants = [name, unicodedata.normalize("NFC", posix_name), unicodedata.normalize("NFD", posix_name), posix_name]
    base_directories = [Path.home()] if name.startswith("~/") else base_directories
    candidates = [base / variant.removeprefix("~/") for base in base_directories for variant in variants]
    existing = list(filter(_path_exists, dict.fromkeys(candidates)))
    if not existing:
        return candidates[-1]  # It is reported as missing later, with all the other errors.
    first, *others = existing
    for other in others:
        if not other.samefile(first):
            raise InputError(f"{name!r} in {manifest} could be {first.absolute()} or {other}. Use absolute paths.")
    return first


def resolve_trailing_path(name: str, table: Path, root: Path) -> Path | None:
    """Find the longest trailing part of the path `name` that exists under the table's directory or under `root`."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    candidates = (resolve_path(tail, table, [base]) for tail in tails for base in (table.parent, root))
    return next(filter(_path_exists, candidates), None)


def resolve_metadata_path(name: str, table: Path) -> Path:
    """Resolve a path from the table's directory. An absolute path may predate a move or a copy of that directory."""
    declared = resolve_path(name, table, [table.parent])
    if not PureWindowsPath(name).root:
        normalized = Path(os.path.normpath(declared))  # a/../0.png must equal the 0.png that the directory lists.
        return normalized if normalized != declared and _is_same_file(declared, normalized) else declared
    local = resolve_trailing_path(name, table, table.parent) or declared
    if _path_exists(declared) and not (_is_same_file(declared, local) or filecmp.cmp(declared, local, shallow=False)):
        raise InputError(f"{name!r} in {table} could be {declared} or {local}. Use paths relative to the table.")
    return local


def _is_same_file(first: Path, second: Path) -> bool:
    return _path_exists(first) and _path_exists(second) and first.samefile(second)


def _path_exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  Path.exists raises on a name that is too long.


def stream_rows(files: Sequence[Path]) -> Iterator[Row]:
    """Stream the rows of `files`, in order, through `datasets`."""
    import datasets

    for path in files:
        builder = DATASET_BUILDERS.get(path.suffix.lower(), str(path.parent))  # For a directory, it infers the format.
        pattern = glob.escape(str(path.absolute()))
        load = partial(datasets.load_dataset, builder, data_files=pattern, split="train", streaming=True)
        yield from _stream_dataset(load, str(path), f"Can't read {path}")


def stream_split(source: str, subset: str | None, split: str) -> Iterator[Row]:
    """Stream one split of a directory or of a Hub dataset, as `datasets` divides it."""
    import datasets

    def load_split() -> Any:
        if not any(Path(source, name).exists() for name in ("state.json", "dataset_dict.json")):
            return datasets.load_dataset(source, subset, split=split, streaming=True)
        saved = datasets.load_from_disk(source)
        if isinstance(saved, dict) and split not in saved:
            raise InputError(f"{source} has no split {split!r}. Choose among {', '.join(saved)} with --split.")
        return saved[split] if isinstance(saved, dict) else saved

    return _stream_dataset(load_split, source, f"{source} is not a directory of images, and datasets can't load it")


def has_encoded_images(path: Path) -> bool:
    """Return whether a data file's rows hold encoded images. Its first rows may be failed downloads without any."""

    def is_encoded(cell: Any) -> bool:
        if isinstance(cell, list):
            return any(map(is_encoded, cell))
        return isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes)

    return any(is_encoded(cell) for row in islice(stream_rows([path]), 100) for cell in row.cells.values())


def _stream_dataset(load: Callable[[], Any], source: str, error_prefix: str) -> Iterator[Row]:
    import datasets

    try:
        dataset = load()
        # Images are decoded later, so that a corrupt image's error names its row.
        encoded = datasets.Image(decode=False)
        for name, feature in (dataset.features or {}).items():
            if isinstance(feature, datasets.Image):
                dataset = dataset.cast_column(name, encoded)
            elif isinstance(getattr(feature, "feature", None), datasets.Image):
                dataset = dataset.cast_column(name, datasets.List(encoded))
        for number, record in enumerate(dataset, start=1):
            yield to_row(record, f"{source}, row {number}")
    except InputError:
        raise
    except Exception as error:  # datasets, its file formats and its HTTP client share no narrower base class.
        error_type = RetryableError if is_transient_error(error) else InputError
        raise error_type(f"{error_prefix}: {error!r:.300}") from error
