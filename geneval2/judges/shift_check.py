"""Detecting supplied images that are shifted by one against their prompts, which would get a plausible low score.

On a sample of the images, the judge looks for the objects of each image's prompt and of the two neighboring prompts.
Those questions share a pass with the image's own, so the check costs only their tokens.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from aurora.common.errors import InputError
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.prompts.schema import Atom, Prompt
from geneval2.prompts.subsets import PromptSubset

PREVIOUS, CURRENT, NEXT = -1, 0, 1
SHIFTS = (PREVIOUS, CURRENT, NEXT)
FIRST_SAMPLE_SIZE = 12  # The check ends early unless two of these images match the same neighbor.
FULL_SAMPLE_SIZE = 36
# An image matches the prompt whose objects have a mean probability this much higher than those of both others.
# Seeing one more object out of three is enough.
MATCH_MARGIN = 0.2
BINARY_MATCH_MARGIN = 0.5  # The margin if every answer is 0 or 1, since those differ more by chance.
MAX_GRAPH_ATOMS = 6  # Of a prompt with dependencies, which can have 50 questions.
MIN_IMAGE_COUNT = 5
# A smaller run is screened first, with one question about each neighbor, and one such question per image of the run.
# That adds about 8% to its tokens at 256². The check ends there unless an image matches a neighbor.
MIN_UNSCREENED_IMAGE_COUNT = 128
MIN_SCREEN_SIZE = 4
SIGNIFICANCE_LEVEL = 0.001
LABEL = "Scoring and checking the order"

QuestionBuilder = Callable[[Prompt], Sequence[Atom]]
AtomsByShift = dict[int, list[Atom]]
Sample = dict[int, AtomsByShift]  # By the image's index in the run.
Matches = dict[int, list[int]]  # For each shift, the indices of the images that match the prompt at that offset.


def check_for_shift(
    items: Sequence[ImageQuestions],
    subset: PromptSubset,
    judge: CachedJudge,
    cache_directory: Path,
    build_questions: QuestionBuilder = lambda prompt: prompt.atoms,
) -> None:
    """Raise InputError if `items`, one for each prompt of `subset`, have images that match their neighbors' prompts.

    `build_questions` gives the questions as the benchmark asks them. A judge function is never asked any: it may know
    only each image's own questions, or charge for each.
    """
    if judge.spec.backend == "function":
        return
    orderings = [subset]
    if len(subset.indices) < len(subset.all_prompts):  # Images generated for a subset would be shifted within it.
        orderings.append(PromptSubset(subset.prompts))
    suspects = [
        (ordering, sample)
        for ordering in orderings
        if len(sample := _draw_sample(ordering, build_questions)) >= MIN_IMAGE_COUNT
    ]

    def match_suspects(select: Callable[[Sample], Sample]) -> list[Matches]:
        return _match_images([select(sample) for _, sample in suspects], items, judge, cache_directory)

    def keep_suspects(select: Callable[[Sample], Sample], min_match_count: int) -> None:
        counts = [max(len(matches[PREVIOUS]), len(matches[NEXT])) for matches in match_suspects(select)]
        suspects[:] = [suspect for suspect, count in zip(suspects, counts, strict=True) if count >= min_match_count]

    first_samples = [_sample_evenly(sample, FIRST_SAMPLE_SIZE) for _, sample in suspects]
    probes = [_build_probe(items[index], atoms) for sample in first_samples for index, atoms in sample.items()]
    # The screen only saves work, and there is none to save if the next step's answers are cached.
    if len(items) < MIN_UNSCREENED_IMAGE_COUNT and judge.has_unscored_items(cache_directory, probes):
        size = min(max(len(items) // (2 * len(orderings)), MIN_SCREEN_SIZE), FIRST_SAMPLE_SIZE)
        keep_suspects(lambda sample: _keep_one_question(_sample_evenly(sample, size)), min_match_count=1)
    keep_suspects(lambda sample: _sample_evenly(sample, FIRST_SAMPLE_SIZE), min_match_count=2)
    for (ordering, sample), matches in zip(suspects, match_suspects(lambda sample: sample), strict=True):
        _validate_matches(matches, len(sample), items, ordering)


def _validate_matches(
    matches: Matches, sample_size: int, items: Sequence[ImageQuestions], subset: PromptSubset
) -> None:
    prompts = subset.all_prompts
    for shift, direction in ((PREVIOUS, "previous"), (NEXT, "next")):
        if is_shifted(len(matches[shift]), len(matches[-shift]), sample_size):
            example = matches[shift][0]
            index = subset.indices[example]
            raise InputError(
                f"The images are shifted by one: {len(matches[shift])} of the {sample_size} that were checked clearly "
                f"show the objects of the {direction} prompt, and {len(matches[CURRENT])} those of their own.\n"
                f"{items[example].path} is matched to {prompts[index].text!r}, "
                f"but fits {prompts[(index + shift) % len(prompts)].text!r}.\n"
                "Correct their numbering or their map. If they are matched correctly, add --trust-order."
            )


def is_shifted(match_count: int, opposite_count: int, sample_size: int) -> bool:
    """Return whether most images match the neighbor on one side, or significantly more than on the opposite side.

    A poor model's image may match a neighbor by chance, but equally often on both sides. So the sign test also detects
    a shift that starts partway through the set.
    """
    if match_count < MIN_IMAGE_COUNT:
        return False
    total = match_count + opposite_count
    p_value = sum(math.comb(total, count) for count in range(match_count, total + 1)) / 2**total
    return match_count > 0.6 * sample_size or p_value < SIGNIFICANCE_LEVEL


def _draw_sample(subset: PromptSubset, build_questions: QuestionBuilder) -> Sample:
    atoms_by_prompt = [_select_atoms(prompt, build_questions(prompt)) for prompt in subset.all_prompts]
    selected = (_select_distinctive_atoms(atoms_by_prompt, index) for index in subset.indices)
    return _sample_evenly(
        {index: atoms for index, atoms in enumerate(selected) if all(atoms.values())}, FULL_SAMPLE_SIZE
    )


def _sample_evenly(sample: Sample, count: int) -> Sample:
    pairs = list(sample.items())
    return dict(pairs[index] for index in np.linspace(0, len(pairs) - 1, min(count, len(pairs))).round().astype(int))


def _keep_one_question(sample: Sample) -> Sample:
    """Keep one question of each neighbor, preferably one that the image's own prompt lacks."""
    return {
        index: atoms | {shift: [min(atoms[shift], key=atoms[CURRENT].__contains__)] for shift in (PREVIOUS, NEXT)}
        for index, atoms in sample.items()
    }


def _select_atoms(prompt: Prompt, questions: Sequence[Atom]) -> list[Atom]:
    """Select the `questions` about the prompt's objects. With dependencies, those are the ones without a parent."""
    pairs = list(zip(prompt.atoms, questions, strict=True))
    if objects := [question for atom, question in pairs if atom.skill == "object"]:
        return objects
    pairs.sort(key=lambda pair: bool(pair[0].parents))
    affirmative = [question for atom, question in pairs if atom.bare_answer == "yes"]
    return affirmative[:MAX_GRAPH_ATOMS] if prompt.has_dependencies else affirmative


def _select_distinctive_atoms(atoms_by_prompt: Sequence[list[Atom]], index: int) -> AtomsByShift:
    """Return the atoms of a prompt and its two neighbors, except those that all three share."""
    selected = {shift: atoms_by_prompt[(index + shift) % len(atoms_by_prompt)] for shift in SHIFTS}
    shared = set(selected[PREVIOUS]) & set(selected[CURRENT]) & set(selected[NEXT])
    return {shift: [atom for atom in atoms if atom not in shared] for shift, atoms in selected.items()}


def _build_probe(item: ImageQuestions, atoms_by_shift: AtomsByShift) -> ImageQuestions:
    """Return an item that asks about the objects of all three prompts, on the image of `item`."""
    return item._replace(atoms=list(dict.fromkeys(atom for atoms in atoms_by_shift.values() for atom in atoms)))


def _match_images(
    samples: Sequence[Sample], items: Sequence[ImageQuestions], judge: CachedJudge, cache_directory: Path
) -> list[Matches]:
    """Score the sampled images, and ask the samples' questions in the same passes."""
    # A small run is scored whole, because an additional partial batch would cost a streamed judge more than the check.
    is_small = bool(samples) and len(items) <= FULL_SAMPLE_SIZE
    indices = range(len(items)) if is_small else sorted({index for sample in samples for index in sample})
    groups = [
        [items[index], *(_build_probe(items[index], each[index]) for each in samples if index in each)]
        for index in indices
    ]
    probabilities: dict[tuple[int, Atom], float] = {}
    for index, group, group_answers in zip(
        indices, groups, judge.score_groups(cache_directory, groups, LABEL), strict=True
    ):
        for item, answers in zip(group, group_answers, strict=True):
            probabilities |= {
                (index, atom): answer.probability for atom, answer in zip(item.atoms, answers, strict=True)
            }
    return [_find_matches(sample, probabilities) for sample in samples]


def _find_matches(sample: Sample, probabilities: Mapping[tuple[int, Atom], float]) -> Matches:
    matches: Matches = {shift: [] for shift in SHIFTS}
    margin = BINARY_MATCH_MARGIN if set(probabilities.values()) <= {0, 1} else MATCH_MARGIN
    for index, atoms in sample.items():
        means = {shift: fmean(probabilities[index, atom] for atom in atoms[shift]) for shift in SHIFTS}
        best, second, _ = sorted(means, key=means.__getitem__, reverse=True)
        if means[best] - means[second] >= margin:
            matches[best].append(index)
    return matches
