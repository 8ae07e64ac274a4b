"""Matching captions, file names and free text to prompts."""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import PurePath

from geneval2.prompts.files import normalize_prompt_text

MIN_PREFIX_LENGTH = 20  # A truncated file name must keep this many characters of its prompt.
_NUMBERING = r"(?:seed|sample|img|image|prompt|[psv])?[\W_]?\d+"


def strip_to_alphanumeric(text: str) -> str:
    """Keep only the characters that any file name preserves: letters and digits, in lowercase."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", text).casefold()))


def _fold_case_and_spacing(text: str) -> str:
    return " ".join(normalize_prompt_text(text).casefold().split())


def _to_ascii(text: str) -> str:
    return text.encode("ascii", errors="ignore").decode().lower()


class PromptMatcher:
    """Finds prompts by their text. A prompt is identified by its index in `texts`."""

    def __init__(self, texts: Sequence[str], rewrites: Mapping[str, str] | None = None) -> None:
        """Index `texts`. With `rewrites`, a prompt's rewrite also matches that prompt."""
        self.texts = texts
        rewritten = {
            normalize_prompt_text(rewrites[text]): [index]
            for index, text in enumerate(texts)
            if rewrites and text in rewrites
        }
        self._exact = rewritten | self._build_index(normalize_prompt_text)
        self._loose = self._build_index(_fold_case_and_spacing)
        self._by_letters = self._build_index(strip_to_alphanumeric)
        self._sorted_letters = sorted(self._by_letters)

    def _build_index(self, key: Callable[[str], str]) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, text in enumerate(self.texts):
            indices[key(text)].append(index)
        return dict(indices)

    def find_by_text(self, text: str) -> int | None:
        """Find the prompt equal to `text`, ignoring case and spacing unless only they distinguish two prompts."""
        indices = self._exact.get(normalize_prompt_text(text)) or self._loose.get(_fold_case_and_spacing(text), [])
        return indices[0] if len(indices) == 1 else None

    def find_by_file_name(self, name: PurePath) -> int | None:
        """Find the prompt that a file or a parent directory is named after, ignoring numbering around it."""
        for part in [name.stem, *reversed(name.parent.parts)]:
            without_suffix = re.sub(rf"(?:[\W_]{{1,3}}{_NUMBERING}){{1,3}}[\W_]*$", "", part, flags=re.IGNORECASE)
            start = rf"^(?:{_NUMBERING}[\W_]+)+"
            forms = [part, without_suffix]
            forms += [re.sub(start, "", form, flags=re.IGNORECASE) for form in forms]
            # In "2_cats.png", the 2 could be a number or a word. So exactly one prompt must match.
            indices = {index for form in forms for index in self._find_by_prefix(strip_to_alphanumeric(form))}
            if len(indices) == 1:
                return indices.pop()
        return None

    def _find_by_prefix(self, fragment: str) -> list[int]:
        if not any(map(str.isalpha, fragment)):
            return []
        if fragment in self._by_letters or len(fragment) < MIN_PREFIX_LENGTH:
            return self._by_letters.get(fragment, [])
        first = bisect_left(self._sorted_letters, fragment)
        longer = [key for key in self._sorted_letters[first : first + 2] if key.startswith(fragment)]
        return [index for key in longer for index in self._by_letters[key]]

    def is_prefix_of(self, index: int, other_index: int) -> bool:
        """Return whether one prompt is a prefix of another, which makes a truncated file name ambiguous."""
        return strip_to_alphanumeric(self.texts[other_index]).startswith(strip_to_alphanumeric(self.texts[index]))

    @cached_property
    def _by_ascii(self) -> dict[str, int]:
        return {key: indices[0] for key, indices in self._build_index(_to_ascii).items() if key.strip()}

    @cached_property
    def _any_prompt(self) -> re.Pattern[str]:
        longest_first = sorted(self._by_ascii, key=len, reverse=True)
        return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def find_all_in_text(self, text: str) -> list[int]:
        """Find the prompts that occur in the ASCII `text`, in order of first occurrence."""
        matches = filter(None, self._any_prompt.findall(text.lower()))
        return list(dict.fromkeys(self._by_ascii[key] for key in matches))
