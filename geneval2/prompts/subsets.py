"""Stratified subsets of the prompts. The official file is sorted by difficulty, so its first lines would be biased."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from geneval2.prompts.schema import Prompt


@dataclass(frozen=True)
class PromptSubset:
    """All the prompts of a file, and the subset that `limit` selects."""

    all_prompts: Sequence[Prompt]
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(f"--limit must be at least 1, not {self.limit}.")

    @cached_property
    def indices(self) -> list[int]:
        if self.limit is None:
            return list(range(len(self.all_prompts)))
        return sorted(compute_stratified_order(self.all_prompts)[: self.limit])

    @property
    def prompts(self) -> list[Prompt]:
        return [self.all_prompts[index] for index in self.indices]


def compute_stratified_order(prompts: Sequence[Prompt]) -> list[int]:
    """Order the indices so that every prefix is a stratified sample, regardless of the order of `prompts`.

    A greedy cover of the skills comes first. Then each stratum contributes in proportion to its size. A prompt's
    stratum is its category, or else its atomicity, or else its number of questions.
    """
    shuffled = sorted(range(len(prompts)), key=lambda index: hash_json(prompts[index].text))
    skills = [{atom.skill for atom in prompt.atoms if atom.skill} for prompt in prompts]
    uncovered = set().union(*skills)
    cover = []
    while uncovered:
        best = max(shuffled, key=lambda index: len(skills[index] & uncovered))
        cover.append(best)
        uncovered -= skills[best]

    strata = [prompt.category or prompt.atomicity or len(prompt.atoms) for prompt in prompts]
    sizes = Counter(strata)
    taken_counts = Counter(strata[index] for index in cover)
    quantiles = {}  # Each prompt's position in its stratum, from 0 to 1. Sorting by it interleaves the strata.
    for index in shuffled:
        if index not in cover:
            stratum = strata[index]
            quantiles[index] = (taken_counts[stratum] + 0.5) / sizes[stratum]
            taken_counts[stratum] += 1
    return cover + sorted(quantiles, key=quantiles.__getitem__)
