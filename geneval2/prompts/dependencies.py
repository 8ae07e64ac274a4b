"""Dependencies between a prompt's questions: "Is the kite red?" earns nothing if the judge sees no kite.

Files number the questions from 1, and write the parent 0 for none. `Atom.parents` has indices from 0.
"""

import re
from collections.abc import Mapping, Sequence

from aurora.common.errors import InputError
from aurora.common.files import parse_json

Parents = tuple[int, ...]

DEPENDENCY_HINT = (
    "dependency has a list of parents for each question, such as [[0], [1], [1, 2]]. "
    "Questions are numbered from 1, and [0] means none."
)


def parse_question_numbers(value: object, location: str) -> list[int]:
    """Parse [1, 2], "1, 2" or a single number. None and blank text have no numbers."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
    texts = [text for item in items if item is not None and (text := str(item).strip())]
    if not all(re.fullmatch(r"[0-9]{1,9}(\.0)?", text) for text in texts):  # pandas writes 3 as 3.0.
        raise InputError(f"{location} is {value!r:.80}. Expected question numbers, such as 1 or 1, 2.")
    return [int(float(text)) for text in texts]


def parse_dependencies(value: object, question_count: int, location: str) -> list[Parents]:
    """Parse a prompt's `dependency`: a list with an entry for each question, or a map from a question's number."""
    if isinstance(value, str):  # A table stores a list as a JSON string.
        value = parse_json(value.strip() or "null", f"{location}: the text in dependency")
    numbers = [str(number) for number in range(1, question_count + 1)]
    if value is None:
        return [()] * question_count
    if isinstance(value, dict) and set(map(str, value)) <= set(numbers):
        by_number = {str(number): parents for number, parents in value.items()}
        value = [by_number.get(number, [0]) for number in numbers]
    if not isinstance(value, list) or len(value) != question_count:
        raise InputError(f"{location} has {question_count} questions, and dependency {value!r:.80}. {DEPENDENCY_HINT}")
    entries = [parse_question_numbers(entry, f"{location}: an entry of dependency") for entry in value]
    if any(0 in entry and (len(entry) > 1 or [] in entries) for entry in entries):
        raise InputError(f"{location}: dependency {value!r:.80} seems to number questions from 0. {DEPENDENCY_HINT}")
    renumbered = renumber_parents(dict(enumerate(entries, start=1)), location)
    return [tuple(number - 1 for number in entry) for entry in renumbered]


def renumber_parents(parents_by_id: Mapping[int, Sequence[int]], location: str) -> list[list[int]]:
    """Replace each parent's ID with its position in `parents_by_id`, from 1, and drop the parent 0."""
    numbers = {question_id: number for number, question_id in enumerate(parents_by_id, start=1)}
    for question_id, parents in parents_by_id.items():
        if unknown := set(parents) - {0, *numbers}:
            raise InputError(f"{location}: question {question_id} depends on question {min(unknown)}, which is absent.")
    return [[numbers[parent] for parent in parents if parent] for parents in parents_by_id.values()]
