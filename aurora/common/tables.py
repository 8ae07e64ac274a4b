"""Reading tables: CSV with any common separator and optional title lines, JSON Lines, or JSON."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aurora.common.errors import InputError
from aurora.common.files import MAX_TEXT_BYTES, create_json_decoder, read_text

logger = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
BINARY_TABLE_SUFFIXES = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".npy", ".npz", ".pkl", ".pt")
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
_VALUE_START = re.compile(r"[^\s\ufeff]")  # Concatenated files keep their byte order marks.


class Row(NamedTuple):
    location: str  # The file and line, for messages.
    cells: dict[str, Any]  # Keyed by normalized column name.


def normalize_column_name(text: str) -> str:
    """Convert "File Name" and "file-name" to "file_name"."""
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def read_table(path: Path, *expected_columns: Collection[str], max_bytes: float = MAX_TEXT_BYTES) -> list[Row]:
    """Read the rows that aren't blank. A CSV file's cells stay strings.

    Each of `expected_columns` lists the possible names of one column. They only distinguish the header from title
    lines: the caller must check that the table has those columns.
    """
    text = read_text(path, max_bytes)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if is_json(path, text):
        rows = [to_row(value, location) for location, value in parse_json_records(path, text)]
    else:
        rows = list(_parse_csv_rows(path, text, expected_columns))
    return [row for row in rows if any(cell not in (None, "") for cell in row.cells.values())]


def is_json(path: Path, text: str) -> bool:
    if path.suffix.lower() in TABLE_SUFFIXES:
        return "json" in path.suffix.lower()
    return text.lstrip().startswith(("{", "["))


def parse_json_values(text: str, path: Path, hint: str = "") -> list[tuple[str, Any]]:
    """Return (location, value) for each top-level JSON value, whether they are one per line, indented or adjacent."""
    values = []
    line_number = 1
    previous_start = end = 0
    while match := _VALUE_START.search(text, end):
        line_number += text.count("\n", previous_start, match.start())
        previous_start = match.start()
        location = f"{path}, line {line_number}"
        try:
            value, end = create_json_decoder(location).raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{location} is not valid JSON: {error}. {hint}".rstrip()) from error
        values.append((location, value))
    return values


def parse_json_records(path: Path, text: str) -> list[tuple[str, Any]]:
    """Return (location, value) for each top-level value or, if the file is one list, for each of its items."""
    match parse_json_values(text, path):
        case []:
            raise InputError(f"{path} is empty.")
        case [(_, list(items))]:
            return [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
        case [(_, value)]:
            return [(str(path), value)]
        case values:
            return values


def read_json_values(path: Path, hint: str) -> list[tuple[str, Any]]:
    """Read a file of JSON lists or objects, after an optional title. `hint` describes the expected format in errors."""
    if path.suffix.lower() in BINARY_TABLE_SUFFIXES:
        raise InputError(f"{path} is a {path.suffix} file, not JSON. {hint}")
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. {hint}")
    first = re.search(r"^[^\S\n]*[\[{]", text, re.MULTILINE)
    if not first:
        raise InputError(f"{path} is a table or plain text, not JSON: it starts with {text.strip()!r:.60}. {hint}")
    title = text[: first.start()]
    if title.strip() and not re.search(r"[\[\]{}]", title):  # With a bracket, it would be a corrupt value.
        logger.warning("%s: skipped the title %.80r.", path, title.strip())
        text = "\n" * title.count("\n") + text[first.start() :]  # This preserves line numbers.
    return parse_json_values(text, path, hint)


def to_row(record: Any, location: str) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"{location} must be a JSON object.")
    return Row(location, dict(zip(_normalize_header(record, location), record.values(), strict=True)))


def _normalize_header(header: Iterable[str], location: str) -> list[str]:
    names = [normalize_column_name(name) for name in header]
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{location} has the column {duplicates[0]!r} twice. Rename or remove one.")
    return names


def _find_header_index(lines: Sequence[str], expected_columns: Sequence[Collection[str]]) -> int:
    """Find the first line that names the most expected columns. In a tie, prefer a line with several cells."""

    def score_line(index: int) -> tuple[int, int]:
        cells = re.split(f"[{SEPARATORS}]", lines[index])
        names = {normalize_column_name(cell.strip().strip('"')) for cell in cells} - {""}
        match_count = sum(not names.isdisjoint(map(normalize_column_name, column)) for column in expected_columns)
        return match_count, min(len(names), 2)

    return max(range(min(len(lines), MAX_TITLE_LINES + 1)), key=score_line)


def _parse_csv_rows(path: Path, text: str, expected_columns: Sequence[Collection[str]]) -> Iterator[Row]:
    lines = [line + "\n" for line in text.split("\n")]
    start = _find_header_index(lines, expected_columns)
    has_separator = any(separator in lines[start] for separator in SEPARATORS)
    location = f"{path}, line {start + 1}"
    try:
        separator = csv.Sniffer().sniff(lines[start], SEPARATORS).delimiter if has_separator else ","
        reader = csv.reader(lines[start:], delimiter=separator, strict=True, skipinitialspace=True)
        names = _normalize_header(_strip_cells(next(reader)), location)
        location = f"{path}, line {start + reader.line_num + 1}"
        for cells in map(_strip_cells, reader):
            if len(cells) > len(names):
                raise InputError(
                    f"{location} doesn't fit the columns ({', '.join(names)}): it has {len(cells)} cells. "
                    f"Put quotes around text that contains {separator!r}."
                )
            yield Row(location, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False)))
            location = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{location} is not valid CSV: {error}. Check its quotes.") from error


def _strip_cells(cells: Sequence[str]) -> list[str]:
    """Strip whitespace from each cell, and drop trailing empty cells."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped
