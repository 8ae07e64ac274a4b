"""Metric names, per-prompt scores and confidence intervals, for any benchmark.

A metric is named NAME or GROUP/MEMBER. Intervals resample whole prompts, each with all its atoms and seeds.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy  # scipy.stats takes a second to import, and loads on first use.

CONFIDENCE = 0.95
RESAMPLE_COUNT = 2000
MIN_STRATUM_SIZE = 20  # Resampling a stratum with fewer prompts would underestimate the variance.


def split_metric_name(metric: str) -> tuple[str, str]:
    """Split "skills/count" into ("skills", "count"), and "gm" into ("gm", "")."""
    group, _, member = metric.partition("/")
    return group, member


def select_group[T](metrics: Mapping[str, T], group: str) -> dict[str, T]:
    """Return the entries of `metrics` that are in `group`, keyed by member."""
    prefix = f"{group}/"
    return {metric.removeprefix(prefix): value for metric, value in metrics.items() if metric.startswith(prefix)}


def nest_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Convert {"gm": a, "skills/count": b} to the stored layout, {"gm": a, "skills": {"count": b}}."""
    nested: dict[str, Any] = {}
    for metric, value in metrics.items():
        group, member = split_metric_name(metric)
        if member:
            nested.setdefault(group, {})[member] = value
        else:
            nested[group] = value
    return nested


@dataclass(frozen=True)
class PromptScores:
    """Each prompt's contribution to one metric. The metric is 100 · Σ totals / Σ weights, with the seeds averaged."""

    totals: np.ndarray  # (seeds, prompts)
    weights: np.ndarray  # (prompts,): 1 for a mean over prompts, or the number of atoms for a mean over atoms
    strata: np.ndarray  # (prompts,): the label of each prompt's stratum, or all 0 for unstratified prompts

    @classmethod
    def from_image_scores(cls, image_scores: Sequence[Sequence[float]]) -> Self:
        """Create the unstratified mean of one score in [0, 1] for each image, indexed as [seed][prompt]."""
        totals = np.array(image_scores, dtype=float)
        return cls(totals, np.ones(totals.shape[1]), np.zeros(totals.shape[1], dtype=int))

    @property
    def value(self) -> float:
        return float(100 * self.totals.mean(0).sum() / self.weights.sum())

    def select_prompts(self, mask: np.ndarray) -> Self:
        return replace(self, totals=self.totals[:, mask], weights=self.weights[mask], strata=self.strata[mask])

    def average_seeds(self) -> Self:
        """Merge the seeds into one, for seeds that carry no information about the noise between images."""
        return replace(self, totals=self.totals.mean(0, keepdims=True))

    def subtract_paired(self, other: "PromptScores") -> Self:
        """Return the paired difference from another run on the same prompts."""
        difference = self.totals.mean(0) - other.totals.mean(0)  # (prompts,)
        return replace(self, totals=difference[None])


def compute_best_of_n(scores: PromptScores, n: int) -> PromptScores:
    """Return each prompt's best score among `n` of its seeds, averaged over all choices of those seeds."""
    seed_count = len(scores.totals)
    # The image with `rank` worse images is the best of n whenever the other n - 1 are drawn from those.
    probabilities = np.array([math.comb(rank, n - 1) for rank in range(seed_count)], float) / math.comb(seed_count, n)
    return replace(scores, totals=(probabilities @ np.sort(scores.totals, axis=0))[None])


def geometric_mean(scores: Any) -> np.ndarray:
    """Return the geometric mean over the last axis. There is no floor: one zero gives zero."""
    with np.errstate(divide="ignore"):
        return np.exp(np.log(scores).mean(-1))


@dataclass(frozen=True)
class Estimate:
    """A value and its interval, in percent or in percentage points."""

    value: float
    low: float
    high: float

    def contains_value(self, value: float) -> bool:
        return self.low <= value <= self.high


def split_strata(scores: PromptScores) -> list[np.ndarray]:
    """Group the prompt indices by stratum. The benchmark fixes each stratum's size, so resamples preserve it."""
    strata = [np.flatnonzero(scores.strata == label) for label in np.unique(scores.strata)]
    return strata if min(map(len, strata)) >= MIN_STRATUM_SIZE else [np.arange(len(scores.weights))]


def compute_standard_error(scores: PromptScores) -> float:
    """Return the metric's standard error in points, from its variance across prompts. One prompt gives infinity."""
    if len(scores.weights) < 2:
        return np.inf
    residuals = 100 * scores.totals.mean(0) - scores.value * scores.weights  # (prompts,)
    variance = sum(len(indices) * residuals[indices].var(ddof=1) for indices in split_strata(scores))
    return float(np.sqrt(variance) / scores.weights.sum())


def estimate_interval(scores: PromptScores, lower_limit: float = 0) -> Estimate:
    """Return the metric and its 95% interval. Each end is the wider of a BCa bootstrap and Student's t.

    The bootstrap captures the skew of a weak model's scores, and t accounts for a small number of prompts.
    """
    value = scores.value
    upper_limit = max(100, value)
    prompt_count = len(scores.weights)
    if prompt_count < 2:
        return Estimate(value, lower_limit, upper_limit)
    margin = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, prompt_count - 1) * compute_standard_error(scores)
    totals = 100 * scores.totals.mean(0)

    def compute_value(*strata: np.ndarray, axis: int) -> np.ndarray | float:
        total = sum(totals[indices].sum(axis) for indices in strata)
        weight = sum(scores.weights[indices].sum(axis) for indices in strata)
        return total / weight

    # If all scores are equal, the bootstrap warns and returns NaN. The t interval is then used alone.
    with warnings.catch_warnings(action="ignore"):
        bootstrap = scipy.stats.bootstrap(
            split_strata(scores),
            compute_value,
            n_resamples=RESAMPLE_COUNT,
            batch=500,
            confidence_level=CONFIDENCE,
            rng=0,
        )
    ends = [value - margin, value + margin, *bootstrap.confidence_interval]
    return Estimate(value, float(max(np.nanmin(ends), lower_limit)), float(min(np.nanmax(ends), upper_limit)))
