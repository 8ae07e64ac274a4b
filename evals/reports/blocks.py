"""The blocks of a report, and their terminal and Markdown renderers. Blocks hold plain text, which renderers escape."""

import html
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*|$~]"  # Escapes, code, emphasis, table cells, math and strikethrough.
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore that isn't inside a word.
    r"|(?<=\])[(\[:]"  # A character that would turn the preceding brackets into a link.
    r"|^[#+\-](?![\d.])"  # A heading or a bullet, but not a number's sign.
    r"|(?<=^\d)[.)](?= )"  # An item of a numbered list.
)


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Notice:
    """A highlighted warning, with optional bullet points."""

    text: str
    points: Sequence[str] = ()


@dataclass(frozen=True)
class Headline:
    scores: Sequence[tuple[str, str, str]]  # (label, value, interval) for each headline metric.
    verdict: str


@dataclass(frozen=True)
class Bullets:
    points: Sequence[str]


@dataclass(frozen=True)
class ImageCell:
    link: str  # Relative to the report.


@dataclass(frozen=True)
class Link:
    """A link that sets the gallery's filters in HTML. Other formats show a table cell's text, and omit a block."""

    text: str
    filters: Mapping[str, str]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Link | ImageCell]]
    collapsed_label: str = ""  # If set, HTML shows the table collapsed under this label.
    name_column_count: int = 1  # The leading columns that hold names, which CSV must not turn into numbers.
    hidden_indices: Collection[int] = ()  # The rows that HTML hides at first, because they have too few prompts.


@dataclass(frozen=True)
class Series:
    name: str
    values: Sequence[float | None]
    intervals: Sequence[tuple[float, float] | None] | None = None
    published: bool = False


@dataclass(frozen=True)
class Footnote:
    legend: str = ""
    caveats: str = ""  # For a plot that is shared alone. HTML crops them off, since the page states them once.


@dataclass(frozen=True)
class Plot:
    name: str  # The stem of the plot's files.
    title: str
    # "bars": grouped columns. "rows": a row of points per label. "curve": lines over numeric labels.
    # "points": the second series against the first. "grid": a heat map, with a row per series and a column per label.
    kind: Literal["bars", "rows", "curve", "points", "grid"]
    axis: str  # The title of the value axis.
    labels: Sequence[str]
    series: Sequence[Series]
    note: Footnote = Footnote()
    label_axis: str = ""
    bands: Series | None = None  # For "rows": a shaded interval behind each row.

    @property
    def size(self) -> tuple[float, float]:
        """The width and height in inches, without the caveats beneath the plot."""
        return 6.4, 1.5 + len(self.labels) * (0.12 + 0.1 * len(self.series)) if self.kind == "rows" else 3.6


@dataclass(frozen=True)
class Gallery:
    """The HTML page's filterable list of prompts and images. It must be the last block, since it grows on scroll."""

    data: Mapping[str, Any]
    text_blocks: Sequence["Block"] = ()  # These replace the gallery in the terminal and in Markdown.


@dataclass(frozen=True)
class ImageCard:
    data_url: str | None
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class ImageCards:
    """A grid of captioned images. Markdown lists only the captions, and the terminal omits it."""

    cards: Sequence[ImageCard]


Block = str | Heading | Headline | Notice | Bullets | Link | Table | Plot | Gallery | ImageCards


def collapse_whitespace(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)


def _join_scores(headline: Headline, separator: str) -> str:
    return separator.join(" ".join(score).strip() for score in headline.scores)


def _format_terminal_table(table: Table) -> str:
    """Align the columns, omitting those that contain images."""
    columns = [i for i in range(len(table.header)) if not any(isinstance(row[i], ImageCell) for row in table.rows)]
    cells = [[collapse_whitespace(str(row[i])) for i in columns] for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_terminal(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case str(text) | Heading(text):
                parts.append(collapse_whitespace(text))
            case Notice(text, points):
                parts.append("\n  - ".join(map(collapse_whitespace, [text, *points])))
            case Table():
                parts.append(_format_terminal_table(block))
            case Headline(_, verdict):
                parts.append(f"{_join_scores(block, '    ')}\n{collapse_whitespace(verdict)}".strip())
            case Bullets(points):
                parts.append("\n".join(f"- {collapse_whitespace(point)}" for point in points))
            case Gallery(_, text_blocks):
                parts.append(to_terminal(text_blocks))
    return "\n\n".join(filter(None, parts))


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown shows it literally, not as HTML, a table cell, math, a link or emphasis."""
    without_html = html.escape(collapse_whitespace(text), quote=False)
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", without_html)


def _format_markdown_cell(value: str | Link | ImageCell) -> str:
    if isinstance(value, ImageCell):
        return f'<img src="{quote(value.link)}" width="160" alt="">'
    return escape_markdown(str(value))


def _format_markdown_table(table: Table) -> str:
    rows = [[_format_markdown_cell(value) for value in row] for row in [table.header, *table.rows]]
    rows.insert(1, ["---"] * len(table.header))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def to_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case str(text):
                parts.append(escape_markdown(text))
            case Heading(text, level):
                parts.append(f"{'#' * level} {escape_markdown(text)}")
            case Notice(text, points):
                bullets = "".join(f"\n> - {escape_markdown(point)}" for point in points)
                parts.append(f"> **{escape_markdown(text)}**" + (f"\n>{bullets}" if points else ""))
            case Table():
                parts.append(_format_markdown_table(block))
            case Headline(_, verdict):
                parts += [f"**{escape_markdown(line)}**" for line in (_join_scores(block, " · "), verdict) if line]
            case Bullets(points):
                parts.append("\n".join(f"- {escape_markdown(point)}" for point in points))
            case Gallery(_, text_blocks):
                parts.append(to_markdown(text_blocks).strip())
            case ImageCards(cards):
                parts.append("\n".join(f"- {escape_markdown(' '.join([card.title, *card.lines]))}" for card in cards))
            case Plot(name, title):
                parts.append(f"![{escape_markdown(title)}](plots/{quote(name)}.png)")
    return "\n\n".join(filter(None, parts)) + "\n"
