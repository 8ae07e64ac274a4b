"""The text of each question, and which replies count as the expected answer."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from geneval2.prompts.schema import NUMBER_WORDS, Atom, Prompt, list_answer_variants

OFFICIAL_JUDGE = "Qwen/Qwen3-VL-8B-Instruct"
OFFICIAL_REVISION = "0c351dd01ed87e9c1b53cbc748cba10e6187ff3b"
# Increment this whenever the same judge, image and question give a different score, to invalidate cached answers.
# tests/test_goldens.py fails if the scores change and this number doesn't.
JUDGE_VERSION = 2

DEMO_JUDGE = "HuggingFaceTB/SmolVLM-500M-Instruct"

# The official rule sums the probabilities of the first token of each answer variant. " 4" is tokenized as a space and
# then "4", so the rule credits the space. A judge that answers with a space and a digit would get credit for any
# count, so other judges are scored on the whole answer.
AnswerRule = Literal["first-token", "whole-answer", "exact-reply"]
OFFICIAL_RULE: AnswerRule = "first-token"
EXACT_RULE: AnswerRule = "exact-reply"  # Scores 1 if the judge's whole reply equals the answer, and otherwise 0.
# Increment a rule's version whenever its definition changes. The gate checks for drift only within one version.
RULE_VERSIONS = {"first-token": 1, "whole-answer": 2, "exact-reply": 1}


@lru_cache(maxsize=1 << 14)  # Each cache lookup formats all of a run's questions.
def format_question(atom: Atom) -> str:
    """Return the question and its instruction, as sent to the judge. This text is hashed into the answer cache key."""
    instruction = _get_instruction(atom)
    return f"{atom.question} {instruction}" if instruction else atom.question


def _get_instruction(atom: Atom) -> str:
    """The official instruction asks for one word, which would bias the judge against a letter or a phrase."""
    if atom.instruction is not None:
        return atom.instruction
    if atom.is_letter:
        return "Answer with the letter."
    return "Answer in a few words." if " " in atom.bare_answer else "Answer in one word."


def build_vqascore_atom(prompt: Prompt) -> Atom:
    """Build the single question that VQAScore asks about a whole prompt."""
    return Atom(f'Does this image show "{prompt.text}"?', "Yes", "prompt", "Answer the question with Yes or No.")


def is_correct_reply(greedy: str, atom: Atom) -> bool:
    """Return TIFA's binary score: whether the judge's greedy reply is a variant of the expected answer."""
    return greedy.lower() in (variant.lower() for variant in list_answer_variants(atom))


def _starts_with_any(reply: str, variants: Iterable[str], is_letter: bool = False) -> bool:
    """Leading punctuation is skipped, as in "**Yes**". A letter must not start a phrase, as in "A cat"."""
    words = "|".join(re.escape(variant.strip()) for variant in variants)
    continuation = r" *[\w-]" if is_letter else r"[\w-]|[.,]\d"
    return bool(re.match(rf"[\s*_\"'(`]*(?:{words})(?!{continuation}|['\u2019]\w)", reply, re.IGNORECASE))


def starts_with_answer(reply: str, atom: Atom) -> bool:
    """Apply the whole-answer rule to a reply's text: "yes" and " Yes, it is." match Yes, but "Yesterday" doesn't."""
    return _starts_with_any(reply, list_answer_variants(atom), atom.is_letter)


def find_count(reply: str) -> int | None:
    """Return the count that `reply` starts with, if any."""
    return next((count for count, texts in list_count_variants().items() if _starts_with_any(reply, texts)), None)


def is_count_question(atom: Atom) -> bool:
    """Return whether the question asks for a count. "Which digit is shown?" has a numeric answer, but doesn't."""
    return atom.count is not None and bool(re.search(r"\bhow\s+many\b", atom.question, re.IGNORECASE))


def list_count_variants() -> dict[int, tuple[str, ...]]:
    """Map each count to the replies that express it. "None" and "No" express zero, although they earn no score."""
    variants = {count: list_answer_variants(Atom("How many?", word)) for count, word in enumerate(NUMBER_WORDS)}
    variants[0] += tuple(space + word for word in ("none", "None", "no", "No") for space in ("", " "))
    return variants


def select_answer_rule(atom: Atom, rule: AnswerRule) -> AnswerRule:
    """Return `rule` for Yes, No and one-digit counts, and whole-answer for any other answer.

    The first-token rule would credit "1" for 10, or "light" for "light blue".
    """
    is_one_digit = atom.count is not None and atom.count < 10
    return rule if atom.is_yes_or_no or is_one_digit else "whole-answer"
