"""A simulated model, defined by real scores of several images per prompt. A run samples one image per prompt."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq

from geneval2.benchmarks.geneval2.metrics import compute_metrics
from geneval2.prompts.schema import Prompt
from geneval2.scores.metrics import PromptScores, split_metric_name
from geneval2.scores.score_lists import ScoreLists

PROMPT_COUNT = 800
FAILURE_FACTOR = 1e-5  # A simulated failure multiplies the atom's score by this.


class Population:
    def __init__(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> None:
        self.prompts = prompts
        self.scores = scores
        self.seed_count = len(scores)
        self.true_scores = compute_metrics(prompts, scores)
        atomicities = np.array([prompt.atomicity for prompt in prompts])
        self._strata = [np.flatnonzero(atomicities == value) for value in np.unique(atomicities)]
        self._columns = {}  # For each metric, each prompt's column in its scores, or -1 if it has none.
        for metric in self.true_scores:
            _, member = split_metric_name(metric)
            has_metric = [
                member in {"", str(prompt.atomicity), *(atom.skill for atom in prompt.atoms)} for prompt in prompts
            ]
            self._columns[metric] = np.where(has_metric, np.cumsum(has_metric) - 1, -1)

    def create_weakened(
        self, metric: str, value: float, rng: np.random.Generator, every_seed: bool = False
    ) -> "Population":
        """Fail random atoms until `metric` equals `value`. With `every_seed`, the same atoms fail in all seeds."""
        atoms = np.array([np.concatenate(lists) for lists in self.scores])  # (seeds, atoms)
        failure_draws = rng.random(atoms.shape[1:] if every_seed else atoms.shape)
        ends = np.cumsum([len(prompt.atoms) for prompt in self.prompts])[:-1]

        def fail_atoms(rate: float) -> list[ScoreLists]:
            failing = np.where(failure_draws < rate, FAILURE_FACTOR * atoms, atoms)
            return [[part.tolist() for part in np.split(seed_scores, ends)] for seed_scores in failing]

        rate = brentq(
            lambda rate: compute_metrics(self.prompts, fail_atoms(rate))[metric].value - value, 0, 1, xtol=1e-5
        )
        return Population(self.prompts, fail_atoms(rate))

    def draw_prompts(self, rng: np.random.Generator) -> np.ndarray:
        """Sample prompt indices, equally from each atomicity. They are interleaved, so every prefix is stratified."""
        return np.array([rng.choice(rows, PROMPT_COUNT // len(self._strata)) for rows in self._strata]).T.ravel()

    def draw_seeds(self, rng: np.random.Generator) -> np.ndarray:
        """Permute each prompt's seeds, as (seeds, prompts). Runs that use different rows never share an image."""
        return rng.random((self.seed_count, PROMPT_COUNT)).argsort(0)

    def get_metric_scores(self, metric: str, rows: np.ndarray, seeds: np.ndarray) -> PromptScores:
        """Return a run's scores. `rows` indexes the real prompts, and `seeds` (seeds, prompts) their images."""
        true_scores = self.true_scores[metric]
        columns = self._columns[metric][rows]
        has_metric = columns >= 0
        columns = columns[has_metric]
        return PromptScores(
            true_scores.totals[seeds[:, has_metric], columns], true_scores.weights[columns], true_scores.strata[columns]
        )

    def get_all_scores(self, rows: np.ndarray, seeds: np.ndarray) -> dict[str, PromptScores]:
        return {metric: self.get_metric_scores(metric, rows, seeds) for metric in self.true_scores}
