"""Score lists, the official score format: reading them, and detecting hard, rounded and duplicated scores."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from aurora.common.errors import InputError
from aurora.common.tables import read_json_values
from geneval2.prompts.subsets import PromptSubset

ScoreLists = list[list[float]]  # [prompt][atom]. The list of an image that --allow-missing omitted is empty.
SeenLists = Sequence[Sequence[int | None]]  # The judge's predicted counts, [prompt][atom]. None for other questions.

MAX_SCORE = 1.001  # A sum of probabilities can round to just above 1.
MAX_DECIMALS = 12  # Scores with more decimals are treated as unrounded.
SCORE_FILE_HINT = "A score file is a JSON list with one list of scores for each prompt."
ZERO_CAUSES = (
    "Possible causes are rounding, a judge that reports only its top-k log-probabilities, and failed requests."
)


def read_score_lists(
    path: Path, subset: PromptSubset, max_score: float = MAX_SCORE, allows_omitted: bool = False
) -> ScoreLists:
    """Read the scores of `subset` from a file that covers either the subset or all the prompts.

    With `allows_omitted`, the list of an image that --allow-missing omitted is empty.
    """
    values = [value for _, value in read_json_values(path, SCORE_FILE_HINT)]
    lists = values[0] if len(values) == 1 else values  # JSON Lines has one prompt's list on each line.
    for scores in lists if isinstance(lists, list) else [lists]:
        if not isinstance(scores, list):
            raise InputError(f"{path}: expected a list, got {scores!r:.80}. {SCORE_FILE_HINT}")
    covers_all_prompts = len(lists) == len(subset.all_prompts)
    if not covers_all_prompts and len(lists) != len(subset.indices):
        raise InputError(
            f"{path} scores {len(lists)} prompts, but the benchmark has {len(subset.all_prompts)}. "
            "The file may be incomplete, cover a subset (pass the same --limit), or be for other prompts "
            "(pass --benchmark-data)."
        )
    prompts = subset.all_prompts if covers_all_prompts else subset.prompts
    for number, (prompt, scores) in enumerate(zip(prompts, lists, strict=True), start=1):
        location = f"{path}, list {number} ({prompt.text!r})"
        for score in scores:
            if type(score) not in (int, float) or not 0 <= score <= max_score:
                raise InputError(
                    f"{location} has the score {score!r:.80}. Scores are probabilities from 0 to 1, as JSON numbers."
                )
        if len(scores) != len(prompt.atoms) and (scores or not allows_omitted):
            raise InputError(
                f"{location} has {len(scores)} scores for {len(prompt.atoms)} questions. "
                "It must have one score for each question, in the order of the prompt file."
            )
    return [lists[index] for index in subset.indices] if covers_all_prompts else lists


def is_hard(lists: ScoreLists) -> bool:
    """Return whether every score is 0 or 1, as in TIFA."""
    return all(score in (0, 1) for scores in lists for score in scores)


def has_rounded_zeros(lists: ScoreLists) -> bool:
    """Return whether soft scores contain exact zeros. A judge's probability is never 0: see ZERO_CAUSES."""
    return not is_hard(lists) and any(score == 0 for scores in lists for score in scores)


def _find_rounding_unit(lists: ScoreLists) -> float:
    """Return the step to which all the scores were rounded, such as 0.0001."""
    scores = np.concatenate(lists)
    for decimals in range(MAX_DECIMALS):
        if np.allclose(scores, scores.round(decimals), rtol=1e-7, atol=0):  # The rounded scores may be float32.
            return 10.0**-decimals
    return 10.0**-MAX_DECIMALS


def _compute_duplicate_fraction(first: ScoreLists, second: ScoreLists, tolerance: float) -> float:
    """Return the fraction of prompts whose scores are equal in both lists, apart from rounding.

    `tolerance` is relative to a score's distance from 0 or 1, whichever is nearer. Prompts whose scores all round to
    0 or 1 are excluded, because different images often have those scores.
    """
    unit = max(_find_rounding_unit(first), _find_rounding_unit(second))
    is_equal = []
    for scores, other_scores in zip(map(np.array, first), map(np.array, second), strict=True):
        distance = np.minimum(scores, 1 - scores).clip(0)
        rounding = unit / 2 + 0.005 * scores  # The second term covers a few significant digits, or bfloat16.
        if len(other_scores) and (distance > 4 * rounding).any():
            is_equal.append((abs(scores - other_scores) <= rounding + tolerance * distance).all())
    return float(np.mean(is_equal)) if is_equal else float(first == second)


def is_duplicate(first: ScoreLists, second: ScoreLists, min_fraction: float = 0.5) -> bool:
    """Return whether two score lists differ only in precision on more than `min_fraction` of the prompts."""
    return _compute_duplicate_fraction(first, second, tolerance=0.01) > min_fraction


def has_duplicate_seeds(seeds: Sequence[ScoreLists]) -> bool:
    """Return whether any two seeds agree too often to measure the noise between images.

    The tolerance is wide, to also detect the same images after lossy compression, or judged on another device.
    """
    return any(_compute_duplicate_fraction(*pair, tolerance=0.5) > 0.25 for pair in combinations(seeds, 2))
