"""The prompt schema: a prompt, the questions that test it, and the accepted spellings of their answers."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import Field

from aurora.common.errors import InputError
from aurora.common.files import parse_json
from aurora.common.records import parse_record
from geneval2.prompts.dependencies import parse_dependencies

SKILLS = ("object", "attribute", "count", "position", "verb")
NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_COUNTS = {form: count for count, word in enumerate(NUMBER_WORDS) for form in (word, str(count))}


def _normalize_keyword(text: str) -> str:
    """Normalize the case, width and surrounding punctuation of `text`, for comparison with a known keyword."""
    return unicodedata.normalize("NFKC", text).lower().strip("\"'.! ")


@dataclass(frozen=True)
class Atom:
    """One question about an image.

    Attributes:
        question: The question's text.
        answer: The expected answer: Yes, No, a count, an option's letter, or other text.
        skill: The skill that it tests, for the scores by skill.
        instruction: The text that follows the question. The default depends on the form of `answer`.
        parents: The indices in `Prompt.atoms` of the questions that it depends on.
    """

    question: str
    answer: str
    skill: str | None = None
    instruction: str | None = None
    parents: tuple[int, ...] = ()

    @property
    def bare_answer(self) -> str:
        """The answer without extra whitespace or a final period. The option "(B)" is B, and a table's "3.0" is 3."""
        answer = " ".join(unicodedata.normalize("NFC", str(self.answer)).split()).rstrip(".! ")
        keyword = _normalize_keyword(answer)
        if keyword in _COUNTS or keyword in ("yes", "no"):
            return keyword
        if option := re.fullmatch(r"\(?([a-z])\)?", keyword):
            return option[1].upper()
        return re.sub(r"^(\d+)\.0$", r"\1", answer)

    @property
    def count(self) -> int | None:
        """The answer as a number, if it is one from zero to twenty."""
        return _COUNTS.get(self.bare_answer)

    @property
    def is_yes_or_no(self) -> bool:
        return self.bare_answer in ("yes", "no")

    @property
    def is_letter(self) -> bool:
        return bool(re.fullmatch("[A-Z]", self.bare_answer))


@dataclass(frozen=True)
class Prompt:
    """A text prompt and its questions.

    Attributes:
        text: The text that the image is generated from.
        atomicity: The number of concepts. It can be below len(atoms): "a dog" has a count question, but "a" is no atom.
        atoms: The questions.
        id: The benchmark's identifier, which is unique within `category`.
        category: The part of the benchmark that the prompt belongs to.
    """

    text: str
    atomicity: int | None
    atoms: tuple[Atom, ...]
    id: str | None = None
    category: str | None = None

    @property
    def has_skills(self) -> bool:
        return all(atom.skill is not None for atom in self.atoms)

    @property
    def has_dependencies(self) -> bool:
        return any(atom.parents for atom in self.atoms)

    def to_record(self) -> dict[str, Any]:
        """Return the prompt as a line of the official file, omitting keys that have no value."""
        dependency = [[parent + 1 for parent in atom.parents] or [0] for atom in self.atoms]
        record = {
            "id": self.id,
            "category": self.category,
            "prompt": self.text,
            "atom_count": self.atomicity,
            "vqa_list": [[atom.question, atom.answer] for atom in self.atoms],
            "skills": [atom.skill for atom in self.atoms] if self.has_skills else None,
            "dependency": dependency if self.has_dependencies else None,
        }
        return {key: value for key, value in record.items() if value is not None}


def apply_dependencies(atoms: Sequence[Atom], scores: Sequence[float], cascades: bool = False) -> list[float]:
    """Limit each question's score to its parents' lowest. With scores of 0 and 1, a failed parent makes it 0.

    If the limit `cascades`, it is applied in place and in order, so an earlier parent passes on its own limit.
    """
    limited = list(scores)
    parent_scores = limited if cascades else scores
    for index, atom in enumerate(atoms):
        for parent in atom.parents:
            limited[index] = min(limited[index], parent_scores[parent])
    return limited


def _validate_answer(atom: Atom) -> None:
    """Reject an answer that no judge would give to its question, because every image would score zero."""
    question = atom.question.strip().lower()
    answer = atom.bare_answer.lower()
    if not answer:
        raise InputError(f"The question {atom.question!r} has no answer.")
    if atom.is_yes_or_no and question.startswith("how many"):
        raise InputError(f"{atom.question!r} asks for a count, such as zero to twenty, not {atom.answer!r}.")
    asks_yes_or_no = re.fullmatch(r"(is|are|does|do|has|have) [^?]*\??", question) and " or " not in question
    if asks_yes_or_no and answer in ("true", "false", "y", "n", "1", "0"):
        raise InputError(f"{atom.question!r} asks for Yes or No. Use one of those instead of {atom.answer!r}.")


def list_answer_variants(atom: Atom) -> tuple[str, ...]:
    """Return the accepted spellings of the answer. Those for Yes and for counts match the official script."""
    answer = atom.bare_answer
    _validate_answer(atom)
    if atom.count is not None:
        word = NUMBER_WORDS[atom.count]
        return (word, word.title(), f" {word}", f" {word.title()}", f"{atom.count}", f" {atom.count}")
    lower = answer.lower()
    if atom.is_yes_or_no:
        return (lower.title(), lower, f" {lower}", f" {lower.title()}")
    if atom.is_letter:
        forms = [answer, lower, f"Answer: {answer}"]  # SmolVLM is trained to reply in the last form.
    else:
        forms = [answer, lower, lower.capitalize(), lower.title()]
    return tuple(dict.fromkeys(space + form for form in forms for space in ("", " ")))


Text = Annotated[str, Field(pattern=r"\S")]
WholeNumber = Annotated[float, Field(multiple_of=1, allow_inf_nan=False)]  # pandas writes 3 as 3.0.


@dataclass(frozen=True)
class _PromptLine:
    """A line of a prompt file, in the official schema."""

    prompt: Text
    vqa_list: Annotated[list[tuple[Text, str | WholeNumber]], Field(min_length=1)]
    atom_count: Annotated[WholeNumber, Field(ge=1)] | None = None
    skills: list[Text] | None = None
    dependency: Any = None
    id: Any = None  # These two are validated by the benchmarks that use them.
    category: Any = None


def _extract_schema_keys(record: dict[Any, Any], location: str) -> dict[str, Any]:
    """Extract the schema's keys, ignoring case and separators: "VQA List" and "vqaList" are both vqa_list."""
    names = {field.name.replace("_", ""): field.name for field in fields(_PromptLine)} | {"dependencies": "dependency"}
    values = {}
    for key, value in record.items():
        name = names.get(re.sub(r"[\W_]", "", str(key).lower()))
        if name in values:
            raise InputError(f"{location} has the key {name!r} twice, in different spellings.")
        if name:
            values[name] = value
    return values


def _normalize_skill(name: str) -> str:
    """Normalize the name of a skill or a category, so that different spellings do not become different metrics."""
    keyword = _normalize_keyword(name)
    return keyword if keyword in SKILLS else unicodedata.normalize("NFC", name).strip().lower()


def parse_prompt(value: object, location: str) -> Prompt:
    """Validate one JSON value of a prompt file. Error messages start with `location`."""
    if not isinstance(value, dict):
        raise InputError(f"{location} is {value!r:.80}. A prompt is a JSON object with the keys prompt and vqa_list.")
    record = _extract_schema_keys(value, location)
    for key in ("prompt", "vqa_list"):
        if key not in record:
            raise InputError(f"{location}: {key} is missing. Its keys are {list(value)!r:.120}.")
    for key in ("vqa_list", "skills"):
        if isinstance(record.get(key), str):  # A table stores a list as a JSON string.
            record[key] = parse_json(record[key].strip() or "null", f"{location}: the text in {key}")
    line = parse_record(_PromptLine, record, location)

    skills = [None] * len(line.vqa_list) if line.skills is None else list(map(_normalize_skill, line.skills))
    if len(skills) != len(line.vqa_list):
        raise InputError(f"{location}: skills must name one skill for each of the {len(line.vqa_list)} questions.")
    dependencies = parse_dependencies(line.dependency, len(line.vqa_list), location)
    atoms = tuple(
        Atom(question, answer if isinstance(answer, str) else str(int(answer)), skill, parents=parents)
        for (question, answer), skill, parents in zip(line.vqa_list, skills, dependencies, strict=True)
    )
    try:
        for atom in atoms:
            _validate_answer(atom)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    prompt_id = None if line.id is None else unicodedata.normalize("NFC", str(line.id)).strip() or None
    category = None if line.category is None else _normalize_skill(str(line.category)) or None
    return Prompt(line.prompt, None if line.atom_count is None else int(line.atom_count), atoms, prompt_id, category)
