"""Image entries (an image with its captions and metadata fields), and parsing them from a table's or dataset's row."""

import ast
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aurora.common.errors import InputError
from aurora.common.image_io.file_discovery import has_image_suffix
from aurora.common.tables import Row, normalize_column_name

Field = tuple[str, str]  # (name, value)
PathResolver = Callable[[str], Path]  # Finds a file by the name in a cell.

IMAGE_COLUMNS = ("image", "file_name", "jpg", "png", "webp")
FALLBACK_IMAGE_COLUMNS = ("filename", "file", "path", "file_path", "image_path", "images", "img", "jpeg")
CAPTION_COLUMNS = ("prompt", "text", "caption", "captions", "txt")
NEGATIVE_CELLS = {"", "none", "null", "nan", "false", "no", "n", "0", "off"}
MAX_FIELD_LENGTH = 300  # A longer value is a text or a serialized object, which is not compared as a setting.
# Matches column names such as revised_prompt or "prompt enhancement".
REWRITE_COLUMN_PATTERN = re.compile(
    r"rewrit|(revis|enhanc|expan|upsampl|refin|exten)\w*\W*prompt|prompt\W*_?(revis|enhanc|expan|upsampl|refin|exten)",
    re.IGNORECASE,
)
_PROMPT_COLUMN_PATTERN = re.compile(r"^(?!.*(neg|system|template|judge)).*(prompt|recaption|enhanced)", re.IGNORECASE)
_IDENTIFIER = "name|id|key|hash|path|version|revision"
_SETTING_NAME = re.compile(
    r"(?:(?:base|sd|num|n|true|distilled|global|train|training|inference|sampling|sample|denoising)_)*"
    r"(?:model|checkpoint|ckpt|unet|pipeline|lora|adapter|vae|guidance|cfg|steps?|epoch|sampler|scheduler|solver|shift)"
    rf"(?:_?(?:{_IDENTIFIER}|scale|strength|weight|hashes))?"
)
_STRING_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# pandas writes a list as ['a', 'b'], and an array as ['a' 'b'], which Python would read as one string.
_LIST_LITERAL = re.compile(rf"\[\s*(?:{_STRING_LITERAL}[\s,]*)+\]")


class ImageEntry(NamedTuple):
    location: str  # The file or row, for messages.
    image: Any  # A path, encoded bytes, a PIL image, or None if the row has no image.
    captions: list[str]
    split: str | None = None  # The split that its row or its table names.
    error: str | None = None  # Why its captions couldn't be read.
    data_file: Path | None = None  # The Parquet or Arrow file that it was unpacked from.
    is_rewritten: bool = False  # Whether its row shows that it was generated from a rewrite of an expected text.
    fields: Mapping[str, str] = {}  # The scalar fields of its records, if the caller expects texts.

    @property
    def path(self) -> Path | None:
        return self.image if isinstance(self.image, Path) else None

    @property
    def has_caption_data(self) -> bool:
        """Whether captions were given, readable or not."""
        return bool(self.captions or self.error)

    def merge_fields(self, other: "ImageEntry") -> "ImageEntry":
        """Add the fields and the rewrite flag from another entry for the same image."""
        is_rewritten = self.is_rewritten or other.is_rewritten
        return self._replace(is_rewritten=is_rewritten, fields={**other.fields, **self.fields})


def get_image_path(entry: ImageEntry) -> Path:
    if not entry.path:
        raise InputError(f"{entry.location} has no image. Add it, or remove the row.")
    return entry.path


def has_captions(entries: Iterable[ImageEntry]) -> bool:
    return any(entry.has_caption_data for entry in entries)


def merge_entries(entries: Iterable[ImageEntry]) -> list[ImageEntry]:
    """Merge the entries for each image into one entry that has all their captions."""
    merged: dict[Path | str, ImageEntry] = {}
    for entry in entries:
        key = entry.path or entry.location
        first = merged.get(key, entry)
        captions = list(dict.fromkeys(first.captions + entry.captions))
        merged[key] = first.merge_fields(entry)._replace(captions=captions, error=first.error or entry.error)
    return list(merged.values())


class Columns(NamedTuple):
    """The image and caption columns that the user named, if any. Names are case-insensitive."""

    image: str | None = None
    captions: Sequence[str] = ()
    # A caller that knows which texts to expect, such as a benchmark's prompts, finds them in a column of any name.
    is_expected: Callable[[str], bool] | None = None
    requires_captions: bool = True  # If False, an unreadable metadata table is not an error.

    @property
    def image_names(self) -> Sequence[str]:
        return [normalize_column_name(self.image)] if self.image else IMAGE_COLUMNS + FALLBACK_IMAGE_COLUMNS

    @property
    def caption_names(self) -> Sequence[str]:
        return [normalize_column_name(name) for name in self.captions] or CAPTION_COLUMNS

    def parse_rows(self, rows: Iterable[Row], resolve_path: PathResolver) -> Iterator[ImageEntry]:
        """Yield an entry for each row's image, or for each image in its list."""
        for row in rows:
            cell = row.cells[self._find_image_column(row)]
            if cell is None and str(row.cells.get("status")).startswith("failed_to_"):  # img2dataset's failed downloads
                continue
            images = cell if isinstance(cell, list) else [cell]
            setting_lists = {
                name: values
                for name, values in row.cells.items()
                if isinstance(values, list) and len(values) == len(images) and is_setting_name(name)
            }
            for index, image in enumerate(images):
                if isinstance(image, Mapping):  # This is how `datasets` stores an image.
                    image = image.get("bytes") or image.get("path")
                if isinstance(image, str):
                    image = resolve_path(image.strip()) if image.strip() else None
                settings = {name: values[index] for name, values in setting_lists.items()}
                yield self.create_entry(image, Row(row.location, row.cells | settings))

    def create_entry(self, image: Any, row: Row) -> ImageEntry:
        split = row.cells.get("split")
        fields = normalize_fields(flatten_record(row.cells)) if self.is_expected else {}
        entry = ImageEntry(row.location, image, [], split if isinstance(split, str) else None, fields=fields)
        try:
            return entry._replace(captions=self._read_captions(row), is_rewritten=self.has_rewrite(row))
        except ValueError as error:
            return entry._replace(error=f"{row.location}: {error}.")

    def has_rewrite(self, row: Row) -> bool:
        """Return whether `row` has a rewrite column, or a prompt column that is longer than the expected text."""
        if not self.is_expected:
            return False
        record = row.cells.get("json")  # WebDataset's record
        cells = row.cells | (dict(record) if isinstance(record, Mapping) else {})
        texts = [str(cell) for name, cell in cells.items() if REWRITE_COLUMN_PATTERN.search(name)]
        if any(text.strip().lower() not in NEGATIVE_CELLS and not self.is_expected(text) for text in texts):
            return True
        word_counts = {name: len(cell.split()) for name, cell in cells.items() if isinstance(cell, str)}
        longest = max((count for name, count in word_counts.items() if self.is_expected(cells[name])), default=math.inf)
        return any(count > longest for name, count in word_counts.items() if _PROMPT_COLUMN_PATTERN.search(name))

    def _find_image_column(self, row: Row) -> str:
        if any(map(has_image_suffix, row.cells)):
            raise InputError(f"{row.location} has no header above it. Add a first line such as file_name,prompt.")
        present = [name for name in self.image_names if name in row.cells]
        if self.image:
            names = present
        else:
            with_images = [name for name, cell in row.cells.items() if _contains_image(cell)]
            standard = [name for name in present if name in IMAGE_COLUMNS]
            # A column of encoded images takes priority over a column of their original file names.
            encoded = [name for name in with_images if not isinstance(row.cells[name], str)]
            names = _filter_preferred(standard, encoded, with_images) or encoded
            names = names or _filter_preferred(with_images, present) or present
        if len(names) != 1:
            flag_hint = "" if self.is_expected else ", or be chosen with --image-column"
            raise InputError(
                f"{row.location} has the columns {', '.join(row.cells)}. "
                f"The one with the images must be called file_name{flag_hint}."
            )
        return names[0]

    def _read_captions(self, row: Row) -> list[str]:
        cells = row.cells
        record = cells.get("json")  # WebDataset's record
        if isinstance(record, Mapping) and cells.keys().isdisjoint(self.caption_names):
            cells = cells | {normalize_column_name(name): cell for name, cell in record.items()}
        names = [name for name in self.caption_names if name in cells]
        texts = [text for name in names for text in parse_captions(cells[name])]
        if self.is_expected:
            all_texts = texts + [cell for cell in cells.values() if isinstance(cell, str)]
            return list(dict.fromkeys(filter(self.is_expected, all_texts))) or texts
        # img2dataset's Parquet files have each caption twice, in `txt` and in `caption`.
        if not self.captions and len({tuple(parse_captions(cells[name])) for name in names}) == 1:
            return list(dict.fromkeys(texts))
        if len(names) != (len(self.captions) or 1):
            raise InputError(
                f"{row.location} has the columns {', '.join(cells)}. Choose among them with --caption-columns."
            )
        return texts


def _contains_image(cell: Any) -> bool:
    if isinstance(cell, list) and cell:
        cell = cell[0]
    return has_image_suffix(cell) or isinstance(cell, bytes) or (isinstance(cell, Mapping) and "bytes" in cell)


def _filter_preferred(names: list[str], *preferences: Sequence[str]) -> list[str]:
    """Intersect `names` with the first of `preferences` that has any of them. If none has, return all `names`."""
    for preferred in preferences:
        if matches := [name for name in names if name in preferred]:
            return matches
    return names


def to_python(value: Any) -> Any:
    """Convert arrays, bytes, and JSON or Python literals to plain lists, dicts and strings."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            if _LIST_LITERAL.fullmatch(value.strip()):
                return [ast.literal_eval(text) for text in re.findall(_STRING_LITERAL, value)]
            if isinstance(parsed := ast.literal_eval(value.strip()), list | dict):
                return parsed
    return value


def parse_captions(cell: Any) -> list[str]:
    """Return one image's distinct captions, longest first. Raise ValueError if they can't be read."""
    try:
        distinct = dict.fromkeys(_collect_texts(to_python(cell)))
    except RecursionError:
        raise ValueError("its captions are nested too deeply") from None
    return sorted(distinct, key=len, reverse=True)


def _collect_texts(value: Any) -> list[str]:
    """Collect the non-blank strings in a nested value."""
    if isinstance(value, dict):
        named = [part for key, part in value.items() if re.search("caption|text|prompt", str(key).lower())]
        value = named or list(value.values())  # Prefer those keys, so that an ID or a label isn't read as a caption.
    if isinstance(value, list | tuple | np.ndarray):
        return [text for part in value for text in _collect_texts(part)]
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str) and value.strip():
        return [value.encode(errors="replace").decode()]  # This replaces lone surrogates, which aren't valid UTF-8.
    return []


def is_setting_name(name: str) -> bool:
    """Return whether a field such as `model_id` or `num_inference_steps` identifies a model or a sampler setting."""
    return bool(_SETTING_NAME.fullmatch(name))


def flatten_record(record: Mapping[Any, Any], parent: str = "", max_depth: int = 3) -> Iterator[Field]:
    """Yield the scalar fields of a nested record. `{"model": {"name": "a"}}` gives `("model_name", "a")`."""
    for key, value in record.items():
        name = normalize_column_name(str(key))
        with suppress(RecursionError):
            value = to_python(value) if isinstance(value, str) else value
        if isinstance(value, Mapping):
            if max_depth > 1:
                yield from flatten_record(value, name, max_depth - 1)
        elif value is None or isinstance(value, str | int | float):
            is_identifier = parent and re.fullmatch(_IDENTIFIER, name)
            yield f"{parent}_{name}" if is_identifier else name, "" if value is None else str(value)


def normalize_fields(fields: Iterable[Field]) -> dict[str, str]:
    """Return one comparable value for each name. "7.0" becomes "7", and a repeated name's values are joined."""
    values = defaultdict(set)
    for name, value in fields:
        if len(value) <= MAX_FIELD_LENGTH:
            values[name].add(re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", value).strip()))
    return {name: " + ".join(sorted(distinct)) for name, distinct in values.items()}
