"""Reading a directory's images with their caption files and tables, or the images of an evaluation's run directory."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Self

from aurora.common.errors import InputError
from aurora.common.files import read_json, read_text
from aurora.common.image_io.archives import has_archive_suffix, is_data_file
from aurora.common.image_io.entries import Columns, ImageEntry, merge_entries, normalize_fields
from aurora.common.image_io.file_discovery import (
    find_split_name,
    get_image_suffixes,
    get_natural_sort_key,
    has_image_suffix,
    is_image_file,
    list_files,
)
from aurora.common.image_io.headers import parse_infotext
from aurora.common.image_io.manifests import read_rows, resolve_metadata_path, resolve_trailing_path, stream_rows
from aurora.common.records import parse_record
from aurora.common.tables import TABLE_SUFFIXES, to_row

CAPTION_SUFFIXES = (".txt", ".caption", ".prompt", ".text")
DIRECTORY_CAPTION_STEMS = ("prompt", "caption")  # prompt.txt describes every image in its directory.
MAX_PREFIX_BYTES = 1 << 20
OUTPUT_MARKER_FILE = ".geneval2"  # Marks an output directory, and holds its kind.
IMAGE_MAP_PATTERNS = ("image_paths.json", "image_paths.seed*.json")
_OUTPUT_PATH = re.compile(r"(plots|previews|earlier|twin)/.*|images/[0-9a-f]{12}/.*")


@dataclass
class ImageDirectory:
    root: Path
    images: list[Path] = field(default_factory=list)
    packed: list[Path] = field(default_factory=list)  # Archives and data files, which may hold more images.
    other_files: list[Path] = field(default_factory=list)
    table_errors: dict[Path, str] = field(default_factory=dict)  # For tables that name images but can't be used.

    @classmethod
    def from_path(cls, root: Path) -> Self:
        directory = cls(root)
        for path in _exclude_outputs(list_files(root), root):
            if (has_archive_suffix(path) or is_data_file(path)) and not is_metadata(path):
                directory.packed.append(path)
            else:
                (directory.images if is_image_file(path) else directory.other_files).append(path)
        return directory

    @property
    def metadata_tables(self) -> list[Path]:
        return list(filter(is_metadata, self.other_files))

    def read_entries(self, columns: Columns) -> list[ImageEntry]:
        """Return an entry for every image, with or without captions.

        An image's captions come from the first of these that has any: a metadata table, its caption file, another table
        or map, and its directory's prompt.txt. Expected texts are collected from all four, so that the caller sees any
        disagreement.
        """
        caption_files = self._find_caption_files()
        used_files = {path for paths in caption_files.values() for path in paths}
        remaining = [path for path in self.other_files if path not in used_files]
        other_tables = [path for path in remaining + self.packed if not is_metadata(path)]
        sources = [
            (entry for path in self.metadata_tables for entry in self._read_metadata(path, columns)),
            (_read_caption_files(image, paths, columns) for image, paths in caption_files.items()),
            (entry for path in other_tables for entry in self._read_other_table(path, columns)),
            (entry for path in remaining for entry in self._read_directory_caption(path, columns)),
            (ImageEntry(str(image), image, []) for image in self.images),
        ]
        entries: dict[Path | str, ImageEntry] = {}
        for source in sources:
            for entry in merge_entries(source):
                key = entry.path or entry.location
                first = entries.setdefault(key, entry)
                if entry.has_caption_data and not first.has_caption_data:
                    entries[key] = entry.merge_fields(first)._replace(split=first.split or entry.split)
                elif columns.is_expected:
                    new = [text for text in entry.captions if columns.is_expected(text) and text not in first.captions]
                    entries[key] = first.merge_fields(entry)._replace(captions=first.captions + new)
        return list(entries.values())

    def _find_caption_files(self) -> dict[Path, list[Path]]:
        """Map cat.png to cat.txt or cat.png.txt. Letter case is ignored if no name matches exactly."""
        by_stem = defaultdict(list)
        for path in self.other_files:
            if path.suffix.lower() in (*CAPTION_SUFFIXES, ".json"):
                by_stem[path.parent, path.stem.lower()].append(path)
        files = {}
        for image in self.images:
            stems = dict.fromkeys([image.stem, image.name])
            if candidates := [path for stem in stems for path in by_stem[image.parent, stem.lower()]]:
                files[image] = [path for path in candidates if path.stem in stems] or candidates
        return files

    @cached_property
    def _images_by_ancestor(self) -> dict[Path, list[Path]]:
        images = defaultdict(list)
        for image in self.images:
            for parent in image.parents:
                images[parent].append(image)
        return images

    def _read_metadata(self, table: Path, columns: Columns) -> list[ImageEntry]:
        with nullcontext() if columns.requires_captions else suppress(InputError):
            rows = read_rows(table, columns)
            if not rows:
                raise InputError(f"{table} has no rows. Fill it in, or remove it.")
            names_image = any(has_image_suffix(rows[0].cells.get(name)) for name in columns.image_names)
            if len(rows) == 1 and table.parent != self.root and not names_image:
                # GenEval writes one record in each prompt's directory, which describes all the images there.
                return [columns.create_entry(image, rows[0]) for image in self._images_by_ancestor[table.parent]]
            entries = merge_entries(columns.parse_rows(rows, partial(resolve_metadata_path, table=table)))
            return _add_table_split(entries, table)
        return []

    def _read_other_table(self, table: Path, columns: Columns) -> list[ImageEntry]:
        """Read a table or map that isn't named metadata. Only its rows for this directory's images are kept."""
        if not (self.images and table.suffix.lower() in (*TABLE_SUFFIXES, ".parquet")):
            return []

        def resolve_name(name: str) -> Path:
            return resolve_trailing_path(name, table, self.root) or Path(name)

        try:
            if not _has_image_names(table):
                return []
            entries = merge_entries(columns.parse_rows(read_rows(table, columns), resolve_name))
        except InputError as error:
            self.table_errors[table] = str(error)
            return []
        images = set(self.images)
        local_entries = [entry for entry in entries if entry.path in images]
        if not local_entries:
            self.table_errors[table] = f"{table} lists images that are not in {self.root}."
        elif table in self.packed:
            self.packed.remove(table)
        return _add_table_split(local_entries, table)

    def _read_directory_caption(self, path: Path, columns: Columns) -> Iterator[ImageEntry]:
        is_text = path.stem.lower() in DIRECTORY_CAPTION_STEMS and path.suffix.lower() in CAPTION_SUFFIXES
        is_record = path.name.lower() == "metadata.json" and not _has_image_names(path)
        if (is_text or is_record) and path.parent != self.root:
            for image in self._images_by_ancestor[path.parent]:
                yield _read_caption_files(image, [path], columns)


def is_metadata(path: Path) -> bool:
    """Return whether a file must be a table of its directory's images. A metadata.json may hold only settings."""
    return path.stem.lower() == "metadata" and path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet")


def read_ascii_prefix(path: Path) -> str:
    """Return the ASCII characters at the start of a file in any encoding, for a search without parsing it."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_PREFIX_BYTES).replace(b"\0", b"").decode("ascii", errors="ignore")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error


def _has_image_names(path: Path) -> bool:
    """Return whether a table refers to images by file name, and doesn't store the images themselves."""
    if is_data_file(path):
        cells = [cell for row in islice(stream_rows([path]), 1) for cell in row.cells.values()]
        return any(map(has_image_suffix, cells)) and not any(isinstance(cell, bytes | dict) for cell in cells)
    suffixes = "|".join(map(re.escape, get_image_suffixes()))
    return bool(re.search(rf"(?:{suffixes})\b", read_ascii_prefix(path), re.IGNORECASE))


def _add_table_split(entries: Iterable[ImageEntry], table: Path) -> list[ImageEntry]:
    return [entry._replace(split=entry.split or find_split_name([table.stem])) for entry in entries]


def _read_caption_files(image: Path, files: Sequence[Path], columns: Columns) -> ImageEntry:
    """Read text files, with one caption per line, and JSON files, each one record that usually repeats the text."""
    text_files = [path for path in files if path.suffix.lower() != ".json"]
    json_files = [path for path in files if path not in text_files and (columns.is_expected or not text_files)]
    try:
        lines = [line.strip() for path in text_files for line in read_text(path, math.inf).split("\n") if line.strip()]
        rows = [to_row(record, str(path)) for path in json_files if isinstance(record := read_json(path), dict)]
        rows = [row for row in rows if columns.is_expected or not row.cells.keys().isdisjoint(columns.caption_names)]
        json_entries = [columns.create_entry(image, row) for row in rows]
    except InputError as error:
        return ImageEntry(str(image), image, [], error=str(error))
    fields = normalize_fields(parse_infotext("\n".join(lines)))
    [entry] = merge_entries([ImageEntry(str(image), image, lines, fields=fields), *json_entries])
    return entry


def is_output_directory(directory: Path) -> bool:
    """Return whether an evaluation wrote `directory`. A copy or an archive may lack the hidden marker."""
    has_results = all((directory / name).exists() for name in ("summary.json", "report.html"))
    return has_results or (directory / OUTPUT_MARKER_FILE).exists()


def _exclude_outputs(paths: Sequence[Path], root: Path) -> list[Path]:
    """Remove the plots and caches of each output directory at or under `root`. The user's files beside them stay."""
    directories = {parent for path in {path.parent for path in paths} for parent in (path, *path.parents)}
    outputs = {path for path in directories if path.is_relative_to(root) and is_output_directory(path)}

    def is_output(path: Path) -> bool:
        enclosing = outputs.intersection(path.parents)
        return any(_OUTPUT_PATH.fullmatch(path.relative_to(directory).as_posix()) for directory in enclosing)

    return [path for path in paths if not (outputs and is_output(path))]


def resolve_run_image(run_directory: Path, stored: Path) -> Path:
    """Resolve an image map's absolute path. The run directory may have moved, so its local copy takes priority."""
    local = run_directory / "images" / stored.parent.name / stored.name
    return local if local.is_file() else stored


def read_run_images(run_directory: Path) -> list[ImageEntry]:
    """Return the images that the run scored, with their prompts as captions."""
    image_maps = [path for pattern in IMAGE_MAP_PATTERNS for path in run_directory.glob(pattern)]
    if not image_maps:
        raise InputError(
            f"{run_directory} is an output directory without {IMAGE_MAP_PATTERNS[0]}. It may be an unfinished run, a "
            "run of --scores, or a sweep or comparison. Give one finished run that has images."
        )
    entries = []
    for image_map in sorted(image_maps, key=get_natural_sort_key):
        for prompt, name in parse_record(dict[str, str], read_json(image_map), image_map).items():
            path = resolve_run_image(run_directory, Path(name))
            entries.append(ImageEntry(f"{image_map}, key {prompt!r}", path, [prompt], fields={"seed": image_map.name}))
    return entries
