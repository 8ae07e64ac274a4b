"""Simulate the gate and the sweep under each pattern of regression, on real scores adjusted to several levels of GM."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from geneval2.benchmarks.geneval2.metrics import AM, GM
from geneval2.prompts.schema import Prompt
from geneval2.scores.score_lists import ScoreLists
from geneval2.scores.sequential import (
    MarginTest,
    SequentialTestResult,
    combine_results,
    find_trailing_points,
    list_gate_sizes,
    list_sweep_sizes,
)
from geneval2.scores.significance import SEED_VARIANCE_FRACTION, SIGNIFICANCE_LEVEL
from simulations.population import FAILURE_FACTOR, PROMPT_COUNT

# These names, and the figures' names below, are keys in results/simulations.json.
PATTERNS = ("every score", "scattered atoms", "one skill", "one word", "whole images")
SEED_COUNT = 5
SWEEP_GAP = 0.005  # The best point's lead in GM, on a scale of 1.


class GateResult(NamedTuple):
    outcome: SequentialTestResult
    image_count: int


def run_gate(baseline: Mapping[str, np.ndarray], candidate: Mapping[str, np.ndarray], margin: float) -> GateResult:
    """Run the gate's sequential tests on each metric of `candidate`. The prompts must be in random order."""
    tests = {metric: MarginTest(baseline[metric], margin, SIGNIFICANCE_LEVEL / len(candidate)) for metric in candidate}
    drops = {metric: baseline[metric] - candidate[metric] for metric in candidate}
    for size in list_gate_sizes(PROMPT_COUNT):
        outcome = combine_results(test.run_interim_analysis(drops[metric][:size]) for metric, test in tests.items())
        if outcome != SequentialTestResult.UNDECIDED:
            break
    return GateResult(outcome, size)


def run_sweep(points: np.ndarray) -> np.ndarray:
    """Return how many prompts each point gets. `points` is (points, prompts), with the prompts in random order."""
    sizes = np.full(len(points), PROMPT_COUNT)
    for size in list_sweep_sizes(PROMPT_COUNT):
        running = np.flatnonzero(sizes == PROMPT_COUNT)
        sizes[running[find_trailing_points(points[running, :size], PROMPT_COUNT, len(points))]] = size
    return sizes


def _add_seeds(prompts: Sequence[Prompt], atoms: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Synthesize seeds from one image per prompt, by sometimes taking the scores of a prompt with the same skills.

    Two seeds then share the same fraction of their variance as real ones do.
    """
    similar_rows = defaultdict(list)
    for row, prompt in enumerate(prompts):
        similar_rows[tuple(atom.skill for atom in prompt.atoms)].append(row)
    seeds = np.repeat(atoms, SEED_COUNT, axis=0)
    for rows in similar_rows.values():
        shape = (SEED_COUNT, len(rows))
        is_replaced = rng.random(shape) > np.sqrt(1 - SEED_VARIANCE_FRACTION)
        seeds[:, rows] = atoms[0, np.where(is_replaced, rng.choice(rows, shape), rows)]
    return seeds


class Scenario:
    """800 prompts with real scores, of which random atoms are set to fail or pass until GM is `target_gm`."""

    def __init__(
        self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists], target_gm: float, rng: np.random.Generator
    ) -> None:
        self.rng = rng
        rows = [index % len(prompts) for index in range(PROMPT_COUNT)]
        self.prompts = [prompts[row] for row in rows]
        self.atom_counts = np.array([len(prompt.atoms) for prompt in self.prompts])
        self.is_atom = np.arange(self.atom_counts.max()) < self.atom_counts[:, None]  # (prompts, atoms)
        atoms = np.ones((len(scores), *self.is_atom.shape))
        atoms[:, self.is_atom] = [np.concatenate([lists[row] for row in rows]) for lists in scores]
        # A hosted judge gives exact zeros, which the publisher of those scores floors at 1e-12.
        atoms = atoms.clip(1e-12, 1)
        self.atoms = self._move_gm(_add_seeds(self.prompts, atoms, rng) if len(scores) == 1 else atoms, target_gm)

        self.skills = np.full(self.is_atom.shape, "", object)
        self.skills[self.is_atom] = [atom.skill for prompt in self.prompts for atom in prompt.atoms]
        words = [set(prompt.text.replace(",", "").split()) for prompt in self.prompts]
        has_word = np.array([[word in prompt_words for prompt_words in words] for word in sorted(set().union(*words))])
        self.has_word = has_word[has_word.mean(1) < 0.1]  # (words, prompts), without words such as "a" and "and"

    def _move_gm(self, atoms: np.ndarray, target_gm: float) -> np.ndarray:
        change_draws = self.rng.random(self.is_atom.shape)

        def change_atoms(rate: float) -> np.ndarray:
            return np.where(
                (change_draws < abs(rate)) & self.is_atom, 0.999 if rate > 0 else FAILURE_FACTOR * atoms, atoms
            )

        return change_atoms(
            brentq(lambda rate: 100 * self.aggregate_atoms(change_atoms(rate), GM).mean() - target_gm, -1, 1)
        )

    def aggregate_atoms(self, atoms: np.ndarray, metric: str) -> np.ndarray:
        if metric == AM:
            return (atoms * self.is_atom).sum(-1) / self.atom_counts
        return np.exp((np.log(atoms) * self.is_atom).sum(-1) / self.atom_counts)

    def draw_pair(self, has_new_noise: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return two runs' atom scores. With new noise they never share an image."""
        first = self.rng.integers(len(self.atoms), size=PROMPT_COUNT)
        second = (first + has_new_noise * self.rng.integers(1, len(self.atoms), PROMPT_COUNT)) % len(self.atoms)
        return self.atoms[first, np.arange(PROMPT_COUNT)], self.atoms[second, np.arange(PROMPT_COUNT)]

    def apply_pattern(self, atoms: np.ndarray, pattern: str, metric: str, target_mean: float) -> np.ndarray:
        """Return each prompt's score, after just enough of `pattern` to lower their mean to `target_mean`."""
        scores = self.aggregate_atoms(atoms, metric)
        if pattern == "every score":
            return scores * min(1, target_mean / scores.mean())
        priority = self.rng.random(PROMPT_COUNT)
        is_failed = self.is_atom
        if pattern == "scattered atoms":
            is_failed = np.arange(atoms.shape[1]) == self.rng.integers(self.atom_counts)[:, None]
        elif pattern == "one skill":
            is_failed = self.skills == self.rng.choice(["count", "attribute", "object"])
        elif pattern == "one word":  # If one word's prompts aren't enough, the next word's are used too.
            priority += np.where(self.has_word, self.rng.permutation(len(self.has_word))[:, None], np.inf).min(0)
        failed_scores = self.aggregate_atoms(np.where(is_failed, FAILURE_FACTOR * atoms, atoms), metric)
        order = priority.argsort()
        losses = (scores - failed_scores)[order]
        affected = order[np.cumsum(losses) - losses < scores.sum() - PROMPT_COUNT * target_mean]
        scores[affected] = failed_scores[affected]
        if scores.mean() > target_mean:
            raise ValueError(f"The pattern {pattern!r} can't lower {metric} to {target_mean:.3f}.")
        return scores

    def simulate_drop(self, pattern: str, has_new_noise: bool, metric: str, margin: float) -> GateResult:
        """Gate a candidate whose drop in `metric` equals `margin`. Testing more metrics could only pass it less."""
        before, after = self.draw_pair(has_new_noise)
        baseline = self.aggregate_atoms(before, metric)
        candidate = self.apply_pattern(after, pattern, metric, baseline.mean() - margin)
        order = self.rng.permutation(PROMPT_COUNT)
        return run_gate({metric: baseline[order]}, {metric: candidate[order]}, margin)

    def simulate_equal(self, has_new_noise: bool, margin: float) -> GateResult:
        order = self.rng.permutation(PROMPT_COUNT)
        baseline, candidate = (
            {metric: self.aggregate_atoms(atoms, metric)[order] for metric in (GM, AM)}
            for atoms in self.draw_pair(has_new_noise)
        )
        return run_gate(baseline, candidate, margin)

    def is_best_point_stopped(self, pattern: str, has_new_noise: bool) -> bool:
        """Sweep the best point against one that scores slightly higher on most prompts, but regresses by `pattern`."""
        best_atoms, rival_atoms = self.draw_pair(has_new_noise)
        best = self.aggregate_atoms(best_atoms, GM)
        rival = self.apply_pattern(rival_atoms**0.99, pattern, GM, best.mean() - SWEEP_GAP)
        return bool(run_sweep(np.stack([best, rival])[:, self.rng.permutation(PROMPT_COUNT)])[0] < PROMPT_COUNT)


def measure_rate(run_trial: Callable[[], bool], trial_count: int, limit: float) -> float:
    """Return the percentage of trials that are true.

    Among hundreds of cells, chance alone puts some above their limit. Such a cell is measured again with 20 times as
    many new trials, and that result is returned.
    """
    rate = 100 * np.mean([run_trial() for _ in range(trial_count)])
    if rate > limit:
        rate = 100 * np.mean([run_trial() for _ in range(20 * trial_count)])
    return round(float(rate), 2)


def simulate_cells(scenario: Scenario, margin: float, trial_count: int) -> dict[str, float]:
    """Return each error rate in percent, for every pattern of regression and both kinds of seed noise."""
    figures: dict[str, float] = {}
    for noise, has_new_noise in {"same noise": False, "new noise": True}.items():
        figures |= _simulate_equal_cell(scenario, noise, has_new_noise, margin, trial_count)
        for pattern in PATTERNS:
            figures |= _simulate_pattern_cell(
                scenario, f"{noise}, {pattern}", pattern, has_new_noise, margin, trial_count
            )
    return figures


def _simulate_equal_cell(
    scenario: Scenario, name: str, has_new_noise: bool, margin: float, trial_count: int
) -> dict[str, float]:
    outcomes = []

    def is_failed() -> bool:
        outcomes.append(scenario.simulate_equal(has_new_noise, margin).outcome)
        return outcomes[-1] == SequentialTestResult.FAILED

    return {
        f"{name}: false alarms, %": measure_rate(is_failed, trial_count, limit=5),
        f"{name}: equal model undecided, %": round(
            100 * outcomes.count(SequentialTestResult.UNDECIDED) / len(outcomes), 2
        ),
    }


def _simulate_pattern_cell(
    scenario: Scenario, name: str, pattern: str, has_new_noise: bool, margin: float, trial_count: int
) -> dict[str, float]:
    def is_passed(metric: str) -> bool:
        return scenario.simulate_drop(pattern, has_new_noise, metric, margin).outcome == SequentialTestResult.PASSED

    def is_stopped() -> bool:
        return scenario.is_best_point_stopped(pattern, has_new_noise)

    return {
        f"{name}: GM drop passes, %": measure_rate(lambda: is_passed(GM), trial_count, limit=10),
        f"{name}: AM drop passes, %": measure_rate(lambda: is_passed(AM), trial_count, limit=10),
        f"{name}: best point dropped, %": measure_rate(is_stopped, trial_count, limit=5),
    }
