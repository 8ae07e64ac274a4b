"""Reading labels.csv as a person, a spreadsheet or the labelling page saved it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from aurora.common.errors import InputError
from aurora.common.tables import Row, read_table
from evals.auditing.items import Item, get_answer_kind
from geneval2.prompts.schema import Atom

LabelFormat = Literal["answers", "correctness"]

CANT_TELL = "can't tell"
TEXT_PREFIX = "answer:"  # The labelling page puts it before free text, which is then never read as a keyword.
# These keys have no punctuation or spaces: see `_normalize_text`. Punctuation alone, such as "?", is the empty key.
SKIP_KEYS = {"canttell", "cannottell", "skip", "skipped", "unsure", "notsure", "unclear", "unknown", "na", ""}
CORRECTNESS_WORDS = {"true": True, "false": False, "correct": True, "incorrect": False, "wrong": False}
ANSWER_SYNONYMS = {"yes_no": {"y": "yes", "n": "no"}, "count": {"none": "zero"}}
EXPECTED_LABELS = {"yes_no": "yes, no", "count": "a count", "letter": "an option's letter", "text": "the answer"}


class Label(NamedTuple):
    text: str
    holds: bool | None  # Whether the expected answer holds. None for CANT_TELL.


class _Readings(NamedTuple):
    """Whether the expected answer holds, in each format. A field is None if the label is invalid in that format."""

    answers: bool | None
    correctness: bool | None


def read_rows(path: Path) -> list[Row]:
    rows = read_table(path, ["item"], ["prompt"], ["question"], ["label"])
    if rows and not any("label" in row.cells for row in rows):
        raise InputError(f"{path} has no column label. Its columns are: {', '.join(rows[0].cells)}.")
    return rows


def get_cell(row: Row, column: str) -> str:
    value = row.cells.get(column)
    return "" if value is None else str(value).strip()


def read_labels(path: Path, items: Sequence[Item], label_format: LabelFormat | None) -> dict[Item, Label]:
    """Return the label of each item that has one. Rows may be in any order, and rows without a label may be missing."""
    items_by_key = defaultdict(list)
    for item in items:
        items_by_key[item.id].append(item)
        items_by_key[_normalize_cell(item.cells.get("prompt", ""))].append(item)
    labelled = [(row, _find_item(row, items_by_key)) for row in read_rows(path) if get_cell(row, "label")]
    if not labelled:
        raise InputError(f"{path} has no labels. Fill in its column label, or pass the file that the page saved.")
    readings = [_read_label(row, item.atom) for row, item in labelled]
    label_format = label_format or _infer_format(labelled, readings)
    labels: dict[Item, Label] = {}
    for (row, item), reading in zip(labelled, readings, strict=True):
        text = get_cell(row, "label")
        if reading is None:
            holds = None
        elif reading.answers is None or (reading.correctness is not None and label_format == "correctness"):
            holds = reading.correctness
        else:
            holds = reading.answers
        if labels.setdefault(item, Label(text, holds)).holds != holds:
            raise InputError(f"{row.location} has the label {text!r}, but an earlier row has {labels[item].text!r}.")
    return labels


def _normalize_text(text: str) -> str:
    """Keep only letters and digits, which a spreadsheet preserves."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _normalize_cell(text: str) -> str:
    return _normalize_text(text.removesuffix(".0"))  # pandas can write the seed 3 as 3.0.


def _find_item(row: Row, items_by_key: Mapping[str, Sequence[Item]]) -> Item:
    """Find the row's item by its ID or, if that column was deleted, by its prompt and its other cells."""
    item_id = get_cell(row, "item").lower()
    columns = ["prompt", "question"] if item_id else ["prompt", "question", "seed", "run"]
    cells = {column: _normalize_cell(text) for column in columns if (text := get_cell(row, column))}
    if not (item_id or {"prompt", "question"} <= cells.keys()):
        raise InputError(f"{row.location} has a label, but neither an item nor a prompt and a question.")
    candidates = items_by_key.get(item_id or cells["prompt"], [])
    matches = [item for item in candidates if _has_cells(item, cells)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{row.location} matches {len(matches)} drawn questions. Restore the column item.")
    if item_id and candidates:
        raise InputError(
            f"{row.location} has another prompt or question than the item {item_id}, which asks "
            f"{candidates[0].atom.question!r}. If only some columns were sorted, undo that."
        )
    raise InputError(
        f"{row.location} is not a question of this draw. If it is a total or a note, remove it. If the file is for "
        "another run or another --sample, pass the run and the --out that it was drawn with."
    )


def _has_cells(item: Item, cells: Mapping[str, str]) -> bool:
    return all(_normalize_cell(item.cells[column]) == text for column, text in cells.items())


def _read_label(row: Row, atom: Atom) -> _Readings | None:
    """Return None for a skipped question."""
    text = get_cell(row, "label")
    if text.lower().startswith(TEXT_PREFIX):
        readings = _Readings(bool(_compare_answer(text[len(TEXT_PREFIX) :], atom)), None)
    elif _normalize_text(text) in SKIP_KEYS and _normalize_text(text) != _normalize_text(atom.answer):
        return None
    elif (digit := re.fullmatch(r"([01])(?:[.,]0+)?", text)) is not None:
        answer = {"yes_no": ("no", "yes")[int(digit[1])], "count": digit[1]}.get(get_answer_kind(atom))
        readings = _Readings(None if answer is None else _compare_answer(answer, atom), digit[1] == "1")
    elif (word := text.lower()) in CORRECTNESS_WORDS:
        is_boolean = word in ("true", "false")
        if is_boolean and atom.is_yes_or_no:
            readings = _Readings(_compare_answer("yes" if word == "true" else "no", atom), CORRECTNESS_WORDS[word])
        else:
            is_answer = atom.bare_answer.lower() in CORRECTNESS_WORDS
            readings = _Readings(_compare_answer(word, atom) if is_answer else None, CORRECTNESS_WORDS[word])
    else:
        readings = _Readings(_compare_answer(text, atom), None)
    if readings == (None, None):
        raise InputError(
            f"{row.location}: {text!r:.80} is not a label for {atom.question!r}. Write "
            f"{EXPECTED_LABELS[get_answer_kind(atom)]}, {CANT_TELL}, or 1 or 0 for whether the expected answer holds."
        )
    return readings


def _compare_answer(text: str, atom: Atom) -> bool | None:
    """Return whether `text` is the expected answer, or None if it is not an answer to this kind of question."""
    kind = get_answer_kind(atom)
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text.strip())
    answer = Atom(atom.question, ANSWER_SYNONYMS.get(kind, {}).get(text.lower(), text))
    if kind == "text":
        return _normalize_text(answer.bare_answer) == _normalize_text(atom.bare_answer)
    if get_answer_kind(answer) != kind:
        return None
    return _get_count(answer) == _get_count(atom) if kind == "count" else answer.bare_answer == atom.bare_answer


def _get_count(atom: Atom) -> int:
    return int(atom.bare_answer) if atom.count is None else atom.count


def _infer_format(labelled: Sequence[tuple[Row, Item]], readings: Sequence[_Readings | None]) -> LabelFormat:
    """Decide what 1 and 0 mean where that changes the result, from the file's other labels."""
    ambiguous = []
    has_answers = has_digit_counts = has_correctness = False
    for (row, item), reading in zip(labelled, readings, strict=True):
        if reading is None:
            continue
        if reading.correctness is None:
            has_answers = True
            has_digit_counts |= get_answer_kind(item.atom) == "count" and get_cell(row, "label")[0].isdigit()
        elif reading.answers is None or item.atom.is_yes_or_no:
            has_correctness = True
        if None not in reading and reading.answers != reading.correctness:
            ambiguous.append((row, item))
    if not ambiguous or (has_digit_counts and not has_correctness):
        return "answers"
    if has_correctness and not has_answers:
        return "correctness"
    row, item = ambiguous[0]
    raise InputError(
        f"{row.location}: the label {get_cell(row, 'label')!r} for {item.atom.question!r} may be the answer, or say "
        "whether the expected answer holds, and the other labels don't settle which. "
        "Pass --label-format answers or --label-format correctness."
    )
