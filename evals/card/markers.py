"""Finding the marked sections of a Markdown file, replacing their text, and naming the plots that they link to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, zip_longest
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

from aurora.common.errors import InputError

FRONT_MATTER = re.compile(r"(?s)\ufeff?\s*---[ \t]*(?:\r\n|\r|\n)(?P<yaml>.*?)(?<=[\r\n])---[ \t]*(?=[\r\n]|\Z)")
LINE_END = re.compile(r"\r\n|\r|\n")
CODE_INDENT = 4  # After a blank line, this many spaces start a code block.
MARKDOWN_SUFFIXES = {".md", ".markdown", ".mdx"}

_MARKER = re.compile(r"(?i)<!--\s*(?P<slash>/?)\s*geneval2\s*:\s*(?P<name>\S+?)\s*-->")
# An HTML comment, or an element whose content is shown as code or not at all.
_COMMENT_OR_VERBATIM = re.compile(r"(?is)<!--.*?(?:-->|\Z)|<(pre|code|script|style|textarea)[\s>].*?(?:</\1>|\Z)")


@dataclass(frozen=True, kw_only=True)
class Marker:
    text: str
    name: str
    is_closing: bool
    line_number: int  # 1-based.
    line_start: int
    start: int
    margin: str  # The prefix that keeps a following line in the same list item or block quote.
    indent: int  # The number of spaces between the margin and the marker.

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def format_marker_pair(name: str) -> tuple[str, str]:
    return f"<!-- geneval2:{name} -->", f"<!-- /geneval2:{name} -->"


def detect_newline(text: str, start: int = 0) -> str:
    """Return the first line ending at or after `start`."""
    line_end = LINE_END.search(text, start)
    return line_end[0] if line_end else "\n"


def find_sections(text: str, names: Sequence[str]) -> dict[str, tuple[Marker, Marker]]:
    """Pair the markers, in file order. Markers in code and in the front matter are ignored."""
    markers = list(_find_markers(text))
    expected = ", ".join(" … ".join(format_marker_pair(name)) for name in names)
    if not markers:
        raise InputError(
            "Your model card has no markers outside code. "
            f"Put any of these pairs in it, each marker on its own line: {expected}"
        )

    sections: dict[str, tuple[Marker, Marker]] = {}
    for opening, closing in zip_longest(markers[::2], markers[1::2]):
        is_pair = closing and closing.is_closing and not opening.is_closing and closing.name == opening.name
        if not is_pair or opening.name not in names or opening.name in sections:
            raise InputError(
                f"Line {opening.line_number} of your model card: {opening.text} is unknown, repeated or unpaired. "
                f"Use {expected}"
            )
        sections[opening.name] = (opening, closing)
    return sections


def replace_sections(text: str, contents: Mapping[str, str]) -> str:
    names = list(contents)
    sections = find_sections(text, names)
    # Replace from the end, so that the earlier offsets stay valid.
    for name, (opening, closing) in reversed(sections.items()):
        lines = [(opening.margin + line).rstrip() for line in f"\n{contents[name]}".split("\n")]
        # Inside other HTML a marker can have any indent, but after a blank line a deep indent would make it code.
        before_closing = text[closing.line_start : closing.start] if closing.indent < CODE_INDENT else closing.margin
        between = detect_newline(text, opening.end).join(["", *lines, before_closing])
        text = text[: opening.end] + between + text[closing.start :]
    if find_sections(text, names).keys() != sections.keys():
        raise InputError("The new tables would turn markers into code. Put each marker at the start of its line.")
    return text


def _find_markers(text: str) -> Iterator[Marker]:
    front_matter = FRONT_MATTER.match(text)
    body_start = front_matter.end() if front_matter else len(text) - len(text.removeprefix("\ufeff"))
    lines_before_body = len(LINE_END.findall(text, 0, body_start))
    line_starts = [0, *(line_end.end() for line_end in LINE_END.finditer(text))]
    line_starts[lines_before_body] = body_start

    for token in MarkdownIt().enable("table").parse(text[body_start:]):
        for match in _match_markers(token):
            # The parser gives a block's lines without the margin of the lists and quotes around it.
            before = token.content[: match.start()].split("\n")
            line = lines_before_body + (token.map or [0])[0] + len(before) - 1
            after = token.content[match.end() :].partition("\n")[0]
            if token.type == "inline" or before[-1].strip() or after.strip() or "\n" in match[0]:
                raise InputError(
                    f"Line {line + 1} of your model card: {match[0]} needs a line of its own, without an indent. "
                    "If it is only an example, put it between backticks."
                )
            start = text.index(match[0], line_starts[line])
            prefix = text[line_starts[line] : start].expandtabs(CODE_INDENT)
            indent = len(before[-1].expandtabs(CODE_INDENT))
            yield Marker(
                text=match[0],
                name=match["name"].lower(),
                is_closing=bool(match["slash"]),
                line_number=line + 1,
                line_start=line_starts[line],
                start=start,
                margin=re.sub(r"[^>]", " ", prefix[: len(prefix) - indent]),
                indent=indent,
            )


def _match_markers(token: Token) -> list[re.Match[str]]:
    """Return the markers in the token's content that are parsed as HTML comments."""
    if token.type == "html_block":
        spans = [part.span() for part in _COMMENT_OR_VERBATIM.finditer(token.content)]
        return [match for span in spans if (match := _MARKER.fullmatch(token.content, *span))]
    if token.type == "inline":
        tags = {child.content for child in token.children or [] if child.type == "html_inline"}
        return [match for match in _MARKER.finditer(token.content) if match[0] in tags]
    return []


def choose_plot_prefix(card: Path, text: str, names: Sequence[str], benchmark_name: str) -> str:
    """Return a prefix for the card's plot files that no other card uses, since cards in a directory share plots/.

    A card keeps its current prefix if possible. The first card needs none, and later ones use their file name.
    """
    link = re.compile(rf"\(plots/([\w.-]*){re.escape(benchmark_name)}-[\w-]+\.png\)", re.ASCII)
    used: set[str] = set()
    for path in card.parent.glob("*"):
        is_markdown = path.suffix.lower() in MARKDOWN_SUFFIXES or path.suffix == card.suffix
        if is_markdown and path.is_file() and path.resolve() != card.resolve():
            used.update(map(str.lower, _find_prefixes(path.read_text("utf-8", errors="replace"), names, link)))
    stem = re.sub(r"[^\w-]+", "-", card.stem, flags=re.ASCII).strip("-") or "card"
    numbered = (f"{stem}-{number}-" for number in count(2))
    candidates = chain(_find_prefixes(text, names, link), ["", f"{stem}-"], numbered)
    return next(prefix for prefix in candidates if prefix.lower() not in used)


def _find_prefixes(text: str, names: Sequence[str], link: re.Pattern[str]) -> list[str]:
    """Return the prefixes of the plot links between markers. A link elsewhere only embeds another card's plot."""
    if "geneval2:" not in text.lower():
        return []
    try:
        spans = [(opening.end, closing.start) for opening, closing in find_sections(text, names).values()]
    except InputError:  # A card whose markers are broken still owns its plots.
        spans = [(0, len(text))]
    return [prefix for span in spans for prefix in link.findall(text, *span)]
