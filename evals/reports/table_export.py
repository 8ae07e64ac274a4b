"""A page's tables as LaTeX and CSV, for its copy buttons. A copy carries the caveats, since it leaves the page."""

import re
from collections.abc import Sequence

from evals.reports.blocks import Block, Heading, Headline, Notice, Table
from evals.reports.latex import escape_latex, format_latex_float, format_latex_row
from evals.reports.spreadsheet import format_csv_rows

_NUMBER = r"[+-]?\d+(?:\.\d+)?(?:e[+-]\d+)?"
# A value, optionally with an interval "[low, high]" or a range over seeds "(low–high)".
_MEASUREMENT = re.compile(rf"({_NUMBER})(?: [\[(]({_NUMBER})(?:, |–)({_NUMBER})[\])])?", re.ASCII)
_PERCENTAGE = re.compile(rf"{_NUMBER}%", re.ASCII)
# A name that a spreadsheet displays unchanged as a number: 1000 or 1.5, but not 007 or 1.10.
_NUMERIC_NAME = re.compile(r"0|[1-9]\d{0,7}(?:\.\d?[1-9])?", re.ASCII)


def export_tables(blocks: Sequence[Block]) -> dict[int, dict[str, str]]:
    """Return the text of each table, as [index in `blocks`][format's name].

    A table gets the heading and caveats of the first section, which apply to the whole page, and those of its own.
    """
    starts = [index for index, block in enumerate(blocks) if isinstance(block, Heading)]
    sections = [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(blocks)], strict=True)]
    exports: dict[int, dict[str, str]] = {}
    for section in sections:
        context = [blocks[index] for index in sorted({*sections[0], *section})]
        title = " ".join(f"{block.text}." for block in context if isinstance(block, Heading))
        caveats = " ".join(dict.fromkeys(text for block in context for text in _list_caveats(block) if text))
        for index in section:
            if isinstance(table := blocks[index], Table):
                label = "-".join([*re.findall("[a-z0-9]+", title.lower()), str(len(exports) + 1)])
                latex = _format_latex(table, f"{title} {caveats}", label)
                exports[index] = {"LaTeX": latex, "CSV": _format_csv(table, caveats)}
    return exports


def _list_caveats(block: Block) -> list[str]:
    match block:
        case Headline(_, verdict):
            return [verdict]
        case Notice(text, points):
            return [text, *points]
    return []


def _format_latex(table: Table, caption: str, label: str) -> str:
    header = list(map(escape_latex, table.header))
    lines = [format_latex_row(header[0], header[1:]), r"\midrule"]
    for row in table.rows:
        names = [escape_latex(str(cell)) for cell in row[: table.name_column_count]]
        values = [_format_latex_value(str(cell)) for cell in row[table.name_column_count :]]
        lines.append(format_latex_row(names[0], [*names[1:], *values]))
    return format_latex_float(caption, label, len(header) - 1, lines, {})


def _format_latex_value(text: str) -> str:
    escaped = escape_latex(text)
    return escaped.replace("-", "$-$") if _MEASUREMENT.fullmatch(text) else escaped


def _format_csv(table: Table, caveats: str) -> str:
    columns: list[list[object]] = []
    for index, title in enumerate(table.header):
        cells = [str(row[index]) for row in table.rows]
        if index >= table.name_column_count:
            columns += _split_value_column(title, cells)
        elif all(map(_NUMERIC_NAME.fullmatch, cells)):
            columns.append([title, *map(_parse_number, cells)])
        else:
            columns.append([title, *cells])
    if caveats:
        columns.append(["Note", *[caveats] * len(table.rows)])
    return format_csv_rows(zip(*columns, strict=True))


def _split_value_column(title: str, cells: Sequence[str]) -> list[list[object]]:
    """Return a column of numbers, and two more if it has intervals. Each starts with its title. Other text is kept."""
    if cells and all(map(_PERCENTAGE.fullmatch, cells)):
        return _split_value_column(f"{title} (%)", [cell.removesuffix("%") for cell in cells])
    rows: list[Sequence[object]] = []
    for cell in cells:
        match = _MEASUREMENT.fullmatch(cell)
        rows.append([_parse_number(part) if part else None for part in match.groups()] if match else [cell, None, None])
    columns = [list(column) for column in zip([title, f"{title}, low", f"{title}, high"], *rows, strict=True)]
    return columns if any(low is not None for _, low, _ in rows) else columns[:1]


def _parse_number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)
