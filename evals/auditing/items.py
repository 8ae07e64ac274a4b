"""The items of a draw, which are the rows of labels.csv."""

from dataclasses import dataclass, field
from typing import Literal

from geneval2.prompts.schema import Atom

AnswerKind = Literal["yes_no", "count", "letter", "text"]


@dataclass(frozen=True)
class Item:
    id: str  # Specific to the draw, so that labels for another draw match no item.
    run_index: int
    question_index: int  # Into the run's `QuestionTable`.
    atom: Atom
    cells: dict[str, str] = field(compare=False)  # Its run, prompt, seed and question, by column.


def get_answer_kind(atom: Atom) -> AnswerKind:
    if atom.is_yes_or_no:
        return "yes_no"
    if atom.count is not None or atom.bare_answer.isdecimal():
        return "count"
    return "letter" if atom.is_letter else "text"
