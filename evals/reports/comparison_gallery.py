"""The changes in each prompt and question between two runs, and the images that illustrate them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evals.records.run import Run
from evals.reports.gallery import Json, assemble_gallery, get_counted_scores, get_scored_images, serialize_image
from evals.reports.labels import add_qualifiers

ROUNDING_TOLERANCE = 1e-9  # In points. Averaging over a different number of seeds can change a score by this much.
STORED_DECIMALS = 10  # The page subtracts the stored scores, so their rounding error must be below the tolerance.

SeedPair = tuple[int, int]  # The indices of a seed of the baseline and a seed of the other run.


@dataclass(frozen=True)
class ScoreChange:
    """The change in one score from a baseline to another run."""

    before: float  # In percent, averaged over seeds.
    after: float
    seed_indices: SeedPair  # The two images that show the change.

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def is_nonzero(self) -> bool:
        return abs(self.difference) > ROUNDING_TOLERANCE


@dataclass(frozen=True)
class PromptChange(ScoreChange):
    """The change in one prompt's headline score."""

    prompt_index: int
    atom_index: int  # The question that changed most between the two images, in the direction of the prompt's change.


def find_prompt_changes(baseline: Run, run: Run, metric: str) -> list[PromptChange]:
    """Return every prompt whose `metric` changed, from the largest drop to the largest gain."""
    changes = (_compare_prompt(baseline, run, metric, index) for index in range(len(baseline.prompts)))
    return sorted((change for change in changes if change.is_nonzero), key=lambda change: change.difference)


def _list_scored_seeds(run: Run, prompt_index: int) -> list[int]:
    return [index for index in range(len(run.seeds)) if not run.was_omitted(index, prompt_index)]


def _select_seed_pair(baseline: Run, run: Run, prompt_index: int, pair_changes: np.ndarray) -> SeedPair:
    """Return the argmax of `pair_changes`, of shape (baseline's seeds, run's seeds), among the scored images.

    Two images from the same noise take precedence if their entry is positive.
    """
    old_seeds, new_seeds = (_list_scored_seeds(each, prompt_index) for each in (baseline, run))
    pairs = [(old, new) for old in old_seeds for new in new_seeds]
    same_seed = [
        (old, new) for old, new in pairs if baseline.seeds[old] == run.seeds[new] and pair_changes[old, new] > 0
    ]
    return max(same_seed or pairs, key=lambda pair: pair_changes[pair])


def _compare_prompt(baseline: Run, run: Run, metric: str, prompt_index: int) -> PromptChange:
    before, after = (100 * each.prompt_scores[metric].totals[:, prompt_index] for each in (baseline, run))  # (seeds,)
    direction = np.sign(after.mean() - before.mean())
    old, new = _select_seed_pair(baseline, run, prompt_index, direction * (after - before[:, None]))
    differences = np.subtract(
        get_counted_scores(run, new, prompt_index), get_counted_scores(baseline, old, prompt_index)
    )
    atom_index = int(np.argmax(direction * differences))
    return PromptChange(float(before.mean()), float(after.mean()), (old, new), prompt_index, atom_index)


def _get_atom_scores(run: Run, prompt_index: int) -> np.ndarray:
    """Return the scores in percent, before dependencies, as (atoms, seeds). An omitted image has NaN."""
    scores = np.full((len(run.prompts[prompt_index].atoms), len(run.seeds)), np.nan)
    for seed_index in _list_scored_seeds(run, prompt_index):
        scores[:, seed_index] = run.benchmark.binarize_scores(run.scores[seed_index][prompt_index])
    return 100 * scores


def _compare_atoms(baseline: Run, run: Run, prompt_change: PromptChange) -> list[ScoreChange]:
    """Return the change in each of a prompt's questions.

    A question reuses an earlier pair of images in which it changed by at least its mean change. This reduces the
    number of thumbnails, which share one budget.
    """
    prompt_index = prompt_change.prompt_index
    before, after = (_get_atom_scores(each, prompt_index) for each in (baseline, run))
    means = zip(np.nanmean(before, 1).tolist(), np.nanmean(after, 1).tolist(), strict=True)
    pairs = [prompt_change.seed_indices]
    changes = []
    for atom_index, (mean_before, mean_after) in enumerate(means):
        pair_changes = np.sign(mean_after - mean_before) * (after[atom_index] - before[atom_index, :, None])
        min_change = abs(mean_after - mean_before) - ROUNDING_TOLERANCE
        pair = next((pair for pair in pairs if min_change <= 0 or pair_changes[pair] >= min_change), None)
        pairs.append(pair or _select_seed_pair(baseline, run, prompt_index, pair_changes))
        changes.append(ScoreChange(mean_before, mean_after, pairs[-1]))
    return changes


def build_comparison_gallery(runs: Mapping[str, Run], metric: str, output_directory: Path) -> Json:
    """Return a card for each later run and each prompt in which `metric` or any question differs from the first run."""
    (baseline_name, baseline), *others = runs.items()
    paths = {name: get_scored_images(run) for name, run in runs.items()}
    labels = {name: add_qualifiers(name, run.record) for name, run in runs.items()}

    def serialize_pair(name: str, prompt_index: int, pair: SeedPair) -> list[Json]:
        return [
            serialize_image(runs[each], paths[each], seed_index, prompt_index, output_directory) | {"run": labels[each]}
            for each, seed_index in zip((baseline_name, name), pair, strict=True)
        ]

    cards: list[Json] = []
    for name, run in others:
        for index in range(len(baseline.prompts)):
            change = _compare_prompt(baseline, run, metric, index)
            atom_changes = _compare_atoms(baseline, run, change)
            if not any(each.is_nonzero for each in (change, *atom_changes)):
                continue
            pairs = list(dict.fromkeys(each.seed_indices for each in (change, *atom_changes)))
            cards.append(
                {
                    "promptIndex": index,
                    "run": name,
                    "imagePairs": [serialize_pair(name, index, pair) for pair in pairs],
                    "change": _serialize_change(change, pairs) | {"atomIndex": change.atom_index},
                    "atomChanges": [_serialize_change(each, pairs) for each in atom_changes],
                }
            )
    images = [image for card in cards for pair in card["imagePairs"] for image in pair]
    return assemble_gallery(baseline, cards, images, output_directory) | {
        "view": "comparison",
        "baseline": baseline_name,
        "runs": [name for name, _ in others],
        "metric": baseline.benchmark.get_label(metric),
        "tolerance": ROUNDING_TOLERANCE,
    }


def _serialize_change(change: ScoreChange, pairs: list[SeedPair]) -> Json:
    return {
        "before": round(change.before, STORED_DECIMALS),
        "after": round(change.after, STORED_DECIMALS),
        "pairIndex": pairs.index(change.seed_indices),
    }
