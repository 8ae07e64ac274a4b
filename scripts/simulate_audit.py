"""Measure an audit's coverage and variance, with a second judge's real scores of the same images as the labels."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

import numpy as np

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError, format_list
from aurora.common.files import write_json
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.prompts.schema import SKILLS
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.audit_estimates import estimate_gap, estimate_score
from geneval2.scores.audit_sampling import (
    ACCEPTANCE_THRESHOLD,
    LabelledSample,
    compute_inclusion_probabilities,
    draw_questions,
)
from geneval2.scores.metrics import Estimate
from geneval2.scores.score_lists import read_score_lists

Figures = dict[str, float]
LABEL_COUNT = 200
SMALL_LABEL_COUNT = 50
MIN_COVERAGE = 93
MAX_COVERAGE = 97  # Applies only to the real judge with LABEL_COUNT labels.
MIN_VARIANCE_RATIO = 5
SECONDARY_TRIAL_DIVISOR = 4
CONFIDENT_ERROR_RATES = (0.005, 0.01, 0.02)
DRAW_CONSTANTS = list(product((0.1, 0.25, 0.5, 0.75), (0.0625, 0.125, 0.25, 0.5)))  # Uniform fraction and exponent.


@dataclass(frozen=True, kw_only=True)
class Options:
    judge: tuple[Path, ...]
    """The audited judge's score files, each with one image per official prompt."""
    labeller: tuple[Path, ...]
    """A second judge's score files for the same images, in the same order."""
    benchmark_data: Path | None = None
    trials: int = 2000
    """The number of draws with the real judge and 200 labels. The other conditions get a quarter as many."""
    out: Path = Path("results/audit-simulation.json")


def draw_samples(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, size: int, trial_count: int
) -> Iterator[LabelledSample]:
    for seed in range(trial_count):
        draw = draw_questions(scores, weights, size, seed)
        yield LabelledSample.from_draw(scores, draw, labels[draw.indices])


def summarize_estimates(estimates: Sequence[Estimate | None], truth: float) -> Figures:
    """Summarize the trials that gave an estimate. A small skill has no label in some trials."""
    values, lows, highs = np.array([(item.value, item.low, item.high) for item in estimates if item]).T
    return {
        "trials": len(values),
        "coverage": 100 * np.mean((lows <= truth) & (truth <= highs)),
        "half_width": np.mean(highs - lows) / 2,
        "bias": values.mean() - truth,
        "rmse": np.sqrt(np.mean((values - truth) ** 2)),
    }


def measure_metric(samples: Sequence[LabelledSample], labels: np.ndarray, weights: np.ndarray) -> Figures:
    truth = 100 * np.average(labels, weights=weights)
    return summarize_estimates([estimate_score(sample, weights) for sample in samples], truth)


def compute_labels_only_variance(labels: np.ndarray, weights: np.ndarray, size: int) -> float:
    """Return the linearized variance, in points², of the weighted mean of `size` uniformly sampled labels."""
    contributions = 100 * len(labels) * weights * (labels - weights @ labels)
    return float(contributions.var(ddof=1) * (1 / size - 1 / len(labels)))


def simulate_run(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, skills: np.ndarray, trial_count: int
) -> dict[str, Figures]:
    samples = list(draw_samples(scores, labels, weights, LABEL_COUNT, trial_count))
    am = measure_metric(samples, labels, weights)
    am["variance_ratio"] = compute_labels_only_variance(labels, weights, LABEL_COUNT) / am["rmse"] ** 2
    results = {"AM": am}

    trial_count //= SECONDARY_TRIAL_DIVISOR
    for skill in SKILLS:
        results[f"skill {skill}"] = measure_metric(samples[:trial_count], labels, skills == skill)
    conditions = {
        "50 labels": (scores, SMALL_LABEL_COUNT),
        "random judge": (np.random.default_rng(0).random(len(scores)), LABEL_COUNT),
        "overconfident judge": ((scores >= ACCEPTANCE_THRESHOLD).astype(float), LABEL_COUNT),
    }
    for name, (judge_scores, size) in conditions.items():
        samples = list(draw_samples(judge_scores, labels, weights, size, trial_count))
        results[f"AM, {name}"] = measure_metric(samples, labels, weights)
    return results


def simulate_confident_errors(scores: np.ndarray, weights: np.ndarray, rate: float, trial_count: int) -> Figures:
    """Audit a judge that is calibrated, except that it falsely accepts `rate` of all answers at random."""
    rng = np.random.default_rng(0)
    labels = (rng.random(len(scores)) < scores * (1 - rate / scores.mean())).astype(float)
    return measure_metric(list(draw_samples(scores, labels, weights, LABEL_COUNT, trial_count)), labels, weights)


def fit_draw_constants(runs: Sequence[tuple[np.ndarray, np.ndarray]], weights: np.ndarray) -> tuple[float, float]:
    """Return the entry of DRAW_CONSTANTS with the largest mean variance ratio on the runs' (scores, labels)."""

    def compute_variance_ratio(scores: np.ndarray, labels: np.ndarray, constants: tuple[float, float]) -> float:
        probabilities = compute_inclusion_probabilities(scores, weights, LABEL_COUNT, *constants)
        residuals = labels - scores
        variance = (100 * weights * (residuals - weights @ residuals)) ** 2 @ (1 / probabilities - 1)
        return compute_labels_only_variance(labels, weights, LABEL_COUNT) / variance

    return max(DRAW_CONSTANTS, key=lambda constants: sum(compute_variance_ratio(*run, constants) for run in runs))


def simulate_gap(
    runs: Sequence[tuple[np.ndarray, np.ndarray]], prompt_ids: np.ndarray, weights: np.ndarray, trial_count: int
) -> Figures:
    """Resample the prompts of two runs' (scores, labels), and audit both with the same seed."""
    rng = np.random.default_rng(0)
    questions = [np.flatnonzero(prompt_ids == prompt_id) for prompt_id in np.unique(prompt_ids)]
    estimates = []
    for seed in range(trial_count):
        selected = [questions[index] for index in rng.integers(len(questions), size=len(questions))]
        indices = np.concatenate(selected)
        ids = np.repeat(np.arange(len(selected)), list(map(len, selected)))
        samples = []
        for scores, labels in runs:
            draw = draw_questions(scores[indices], weights[indices], LABEL_COUNT, seed)
            samples.append(LabelledSample.from_draw(scores[indices], draw, labels[indices[draw.indices]]))
        gap = estimate_gap(samples[0], samples[1], weights[indices], weights[indices], ids, ids)
        estimates.append(gap.corrected if gap else None)
    return summarize_estimates(estimates, 100 * weights @ (runs[0][1] - runs[1][1]))


def list_missed_targets(results: dict[str, Figures]) -> list[str]:
    missed = []
    for name, figures in results.items():
        has_variance_target = "variance_ratio" in figures
        if not MIN_COVERAGE <= figures["coverage"] <= (MAX_COVERAGE if has_variance_target else 100):
            missed.append(f"{name}: coverage is {figures['coverage']}%")
        if has_variance_target and figures["variance_ratio"] < MIN_VARIANCE_RATIO:
            missed.append(f"{name}: variance_ratio is {figures['variance_ratio']}, below {MIN_VARIANCE_RATIO}")
    return missed


def main(options: Options) -> None:
    if len(options.judge) != len(options.labeller):
        raise InputError(
            f"--judge and --labeller need equally many files. Got {len(options.judge)} and {len(options.labeller)}."
        )
    subset = PromptSubset(load_prompts(options.benchmark_data))
    atom_counts = np.array([len(prompt.atoms) for prompt in subset.prompts])
    prompt_ids = np.repeat(np.arange(len(atom_counts)), atom_counts)
    weights = 1 / (len(atom_counts) * atom_counts[prompt_ids])
    skills = np.array([atom.skill for prompt in subset.prompts for atom in prompt.atoms])

    def read_scores(path: Path) -> np.ndarray:
        return np.concatenate(read_score_lists(path, subset, max_score=math.inf)).clip(0, 1)

    results = {}
    binary_runs = {}
    for judge_path, labeller_path in zip(options.judge, options.labeller, strict=True):
        run_name = labeller_path.name.partition(".")[0]
        scores, soft_labels = read_scores(judge_path), read_scores(labeller_path)
        binary_labels = (soft_labels >= ACCEPTANCE_THRESHOLD).astype(float)
        binary_runs[run_name] = (scores, binary_labels)
        for kind, labels in {"soft": soft_labels, "binary": binary_labels}.items():
            for name, figures in simulate_run(scores, labels, weights, skills, options.trials).items():
                results[f"{run_name}, {kind} labels, {name}"] = figures
        for rate in CONFIDENT_ERROR_RATES:
            figures = simulate_confident_errors(scores, weights, rate, options.trials // SECONDARY_TRIAL_DIVISOR)
            results[f"{run_name}, simulated labels, AM, {rate:.1%} confident errors"] = figures
    for first, second in combinations(binary_runs, 2):
        runs = [binary_runs[first], binary_runs[second]]
        gap_trial_count = options.trials // SECONDARY_TRIAL_DIVISOR**2  # Each one runs two bootstraps.
        results[f"{first} - {second}, binary labels, AM gap"] = simulate_gap(runs, prompt_ids, weights, gap_trial_count)

    for name, figures in results.items():
        results[name] = {key: round(value, 2) for key, value in figures.items()}
        print(name, *(f"{key}={value}" for key, value in results[name].items()))
    missed = list_missed_targets(results)
    constants = {
        name: fit_draw_constants([run for other, run in binary_runs.items() if other != name], weights)
        for name in binary_runs
    }
    record = {"label_count": LABEL_COUNT, "results": results, "constants_fitted_without": constants}
    write_json(options.out, record | {"missed_targets": missed})
    if missed:
        raise CheckFailed(f"Missed targets:{format_list(missed)}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
