"""Prompts rewritten by a language model. An image is generated from the rewrite, and judged on the original."""

import re
from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from aurora.common.errors import InputError, format_list
from aurora.common.files import read_text
from aurora.common.tables import Row, is_json, normalize_column_name, parse_json_records, read_table
from geneval2.prompts.matching import PromptMatcher
from geneval2.prompts.schema import NUMBER_WORDS
from geneval2.prompts.subsets import PromptSubset

PROMPT_COLUMNS = ("original", "original_prompt", "prompt")
REWRITE_COLUMNS = (
    *("rewrite", "rewritten", "rewritten_prompt", "revised_prompt"),
    *("enhanced_prompt", "expanded_prompt", "upsampled_prompt"),
)

STEM_LENGTH = 4  # "wooden" matches "wood", and "zebras" matches "zebra".
MIN_OVERLAP = 0.5
# Words that a rewrite often changes, or that most prompts share.
FUNCTION_WORDS = {
    *NUMBER_WORDS,
    *("an", "and", "are", "at", "behind", "by", "for", "from", "front", "in"),
    *("is", "left", "of", "on", "right", "the", "to", "top", "under", "with"),
}
# A rewriter's error message or refusal may quote the prompt, and so pass the overlap test.
ERROR_PREFIX_PATTERN = re.compile(
    r"\W*(\w*error|exception|traceback|sorry|i\W?m sorry|i am sorry|i can\W?(no)?t|as an ai)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Rewrites:
    path: Path
    texts: dict[str, str]  # From each selected prompt to its rewrite.


def read_rewrites(path: Path, subset: PromptSubset, trusted: bool = False) -> Rewrites:
    """Read a JSON map from prompt to rewrite, or a table of the two. Every selected prompt needs one rewrite.

    Unless the file is `trusted`, each rewrite must also share words with its prompt.
    """
    matcher = PromptMatcher([prompt.text for prompt in subset.all_prompts])
    rewrites: dict[int, str] = {}
    unmatched = []
    for location, prompt, rewrite in _read_entries(path):
        if not (isinstance(prompt, str) and isinstance(rewrite, str | None)):
            raise InputError(f"{location}: a prompt and its rewrite must each be a string. Got {rewrite!r:.80}.")
        index = matcher.find_by_text(prompt)
        if index is None:
            unmatched.append(prompt)
        elif rewrite and rewrite.strip() and rewrites.setdefault(index, rewrite.strip()) != rewrite.strip():
            raise InputError(f"{location} gives {prompt!r} a second rewrite. Keep one.")

    if missing := [matcher.texts[index] for index in subset.indices if index not in rewrites]:
        hint = ""
        if unmatched:
            [nearest] = get_close_matches(missing[0], unmatched, n=1, cutoff=0)
            hint = f"\n{len(unmatched)} of its entries match no prompt. The closest to the first one is {nearest!r}."
        raise InputError(f"{path} has no rewrite for {len(missing)} prompts:{format_list(missing, 5)}{hint}")
    texts = {matcher.texts[index]: rewrites[index] for index in subset.indices}
    if all(matcher.find_by_text(rewrites[index]) == index for index in subset.indices):
        raise InputError(f"Every rewrite in {path} is its prompt, unchanged. Check its columns, or omit --rewrites.")
    [(most_common, use_count)] = Counter(texts.values()).most_common(1)
    if use_count > 1:  # A repeated rewrite is usually the rewriter's error message or refusal.
        raise InputError(f"{path} gives {use_count} prompts the same rewrite: {most_common!r:.200}")
    misaligned = [
        f"{prompt!r}: {rewrite!r:.120}" for prompt, rewrite in texts.items() if not is_aligned(prompt, rewrite)
    ]
    if misaligned and not trusted:
        raise InputError(
            f"{len(misaligned)} of the {len(texts)} rewrites in {path} read as an error message, or have under half of "
            f"their prompt's objects and attributes, as when rows are shifted or sorted:{format_list(misaligned, 5)}\n"
            "Correct them. If they are right, add --trust-rewrites, or trust_rewrites=True in Python."
        )
    return Rewrites(path, texts)


def _read_entries(path: Path) -> list[tuple[str, object, object]]:
    """Return the location, the prompt and the rewrite of each entry."""
    text = read_text(path)
    if is_json(path, text):
        (_, first), *others = parse_json_records(path, text) or [("", {})]
        if not others and isinstance(first, dict) and set(PROMPT_COLUMNS).isdisjoint(map(normalize_column_name, first)):
            return [(str(path), prompt, rewrite) for prompt, rewrite in first.items()]
    return [(row.location, *_get_pair(row)) for row in read_table(path, PROMPT_COLUMNS, REWRITE_COLUMNS)]


def _get_pair(row: Row) -> tuple[object, object]:
    """Return the prompt and its rewrite. If there is an "original" column, "prompt" can be the rewrite."""
    originals = [name for name in PROMPT_COLUMNS if name in row.cells]
    rewrites = [name for name in REWRITE_COLUMNS if name in row.cells] or originals[1:]
    if not originals or len(rewrites) != 1:
        raise InputError(
            f"{row.location} has the columns {', '.join(row.cells):.200}. It needs two called prompt and rewrite."
        )
    return row.cells[originals[0]], row.cells[rewrites[0]]


def _list_stems(text: str) -> set[str]:
    words = re.findall(r"[^\W\d_]{2,}", text.casefold())
    return {word.removesuffix("s")[:STEM_LENGTH] for word in words if word not in FUNCTION_WORDS}


def is_aligned(prompt: str, rewrite: str) -> bool:
    """Return whether `rewrite` has at least half of the content words of `prompt`.

    Most rewrites fail this if a table's rows were shifted or sorted. One in a non-Latin script always passes.
    """
    if ERROR_PREFIX_PATTERN.match(rewrite) and not ERROR_PREFIX_PATTERN.match(prompt):
        return False
    letters = [character for character in rewrite if character.isalpha()]
    if 2 * sum(map(str.isascii, letters)) < len(letters):
        return True
    stems = _list_stems(prompt)
    return len(stems & _list_stems(rewrite)) >= MIN_OVERLAP * len(stems)
