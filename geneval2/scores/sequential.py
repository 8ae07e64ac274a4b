"""Sequential tests that stop a gate or a sweep early, and hold for any pattern of change.

They test by betting (Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting", 2024). The
prompts come in a uniformly random order, and before each one a fraction of the capital is staked on its score. Under
the null hypothesis the capital is a nonnegative supermartingale, so by Ville's inequality it ever reaches 1 / alpha
with probability at most alpha. That needs only bounded scores. The size of the bets affects the speed alone.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from geneval2.scores.metrics import PromptScores
from geneval2.scores.significance import SIGNIFICANCE_LEVEL

# The highest probability of passing a drop that reaches the margin. The documented bound is 10%. Some patterns
# nearly attain this rate, so it is set lower, where a simulation can confirm that bound.
FALSE_PASS_RATE = 0.08
PRIOR_VARIANCE = 0.25  # The largest variance of a score in [0, 1]. It counts as one observation.


class SequentialTestResult(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


def list_subset_sizes(prompt_count: int, first: int, growth: float) -> list[int]:
    """Return the sizes of the interim analyses. Each adds at least four prompts, and the last is the whole set."""
    sizes = []
    size = first
    while size < prompt_count:
        sizes.append(size)
        size += max(4, int(size * growth) // 4 * 4)
    return [*sizes, prompt_count]


def list_gate_sizes(prompt_count: int) -> list[int]:
    return list_subset_sizes(prompt_count, first=16, growth=0.1)


def list_sweep_sizes(prompt_count: int) -> list[int]:
    return list_subset_sizes(prompt_count, first=32, growth=0.5)[:-1]


def draw_order(prompt_count: int, seed: int) -> np.ndarray:
    """Return a uniformly random permutation. RandomState's stream is the same in every NumPy version."""
    return np.random.RandomState(seed).permutation(prompt_count)


def get_bounded_scores(scores: PromptScores) -> np.ndarray:
    """Return each prompt's headline score in [0, 1], averaged over the seeds. A sum of probabilities can exceed 1."""
    return scores.totals.mean(0).clip(0, 1)


def _sum_preceding(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values) - values


def _compute_remaining_means(values: np.ndarray, population_mean: float, population_size: int) -> np.ndarray:
    """Return the mean of the undrawn values before each draw, if the population has `population_mean`."""
    return (population_size * population_mean - _sum_preceding(values)) / (population_size - np.arange(len(values)))


def _estimate_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the mean and the variance before each draw, from the preceding draws alone."""
    counts = np.arange(1, len(values) + 1)
    means = _sum_preceding(values) / counts
    return means, (PRIOR_VARIANCE + _sum_preceding((values - means) ** 2)) / counts


def _compute_peak_log_capital(
    payoffs: np.ndarray, expected_payoffs: np.ndarray, variances: np.ndarray, max_losses: np.ndarray
) -> float:
    """Bet on each payoff in turn, and return the log of the highest capital, starting from 1.

    Each bet is Kelly's to second order. At draw n it risks at most n / (n + 1) of the capital.
    """
    counts = np.arange(1, len(payoffs) + 1)
    max_bets = counts / (counts + 1) / np.maximum(max_losses, np.finfo(float).eps)
    bets = np.clip(expected_payoffs / (variances + expected_payoffs**2), 0, max_bets)
    return float(np.cumsum(np.log1p(bets * payoffs)).max())


def has_positive_mean(differences: np.ndarray, prompt_count: int, alpha: float, expected_mean: float = 0.0) -> bool:
    """Test whether one model is ahead of another, from the first `differences` in [-1, 1] of `prompt_count` prompts.

    The null hypothesis covers two cases: the mean over all the prompts is at most 0, or each difference is independent
    seed noise with a mean of at most 0. The bets expect a mean of at least `expected_mean`.
    """
    null_means = _compute_remaining_means(differences, 0.0, prompt_count).clip(min=0)
    means, variances = _estimate_moments(differences)
    expected_payoffs = np.maximum(means, expected_mean) - null_means
    log_capital = _compute_peak_log_capital(differences - null_means, expected_payoffs, variances, 1 + null_means)
    return log_capital >= -math.log(alpha)


@dataclass(frozen=True)
class MarginTest:
    """Tests whether one metric has dropped by `margin` over the baseline's prompts.

    Each method takes `drops`: the baseline's score minus the candidate's, for the prompts drawn so far, in order.
    """

    baseline: np.ndarray  # Every prompt's score, in [0, 1].
    margin: float  # On the same scale.
    alpha: float = SIGNIFICANCE_LEVEL

    def run_interim_analysis(self, drops: np.ndarray) -> SequentialTestResult:
        """Run an interim analysis. It can be repeated after any number of prompts."""
        if self.has_passed(drops):
            return SequentialTestResult.PASSED
        has_dropped = has_positive_mean(drops, len(self.baseline), self.alpha, self.margin)
        return SequentialTestResult.FAILED if has_dropped else SequentialTestResult.UNDECIDED

    def has_passed(self, drops: np.ndarray) -> bool:
        return self.is_below_margin(drops) and self.estimate_required_size(drops) <= len(self.baseline)

    def is_below_margin(self, drops: np.ndarray) -> bool:
        if len(drops) == len(self.baseline):
            return bool(drops.mean() < self.margin and not math.isclose(drops.mean(), self.margin))
        null_means = _compute_remaining_means(drops, self.margin, len(self.baseline))
        _, variances = _estimate_moments(drops)
        # The bets expect no drop. A prompt can lose at most its baseline score.
        log_capital = _compute_peak_log_capital(
            null_means - drops, null_means, variances, self.baseline.max() - null_means
        )
        return log_capital >= -math.log(FALSE_PASS_RATE)

    def estimate_required_size(self, drops: np.ndarray) -> int:
        """Estimate how many prompts it takes to distinguish the margin from no drop, at the observed variance.

        A smaller baseline never passes, because other seeds or prompts could well give another result. The size is the
        evidence to pass, divided by the growth of the best constant bet when the prompts are drawn with replacement.
        """
        payoffs = self.margin - (drops - max(drops.mean(), 0))
        bets = np.geomspace(1e-6, 1 / (1 - self.margin), 200, endpoint=False)
        growth = np.log1p(bets[:, None] * payoffs).mean(1).max()
        return math.ceil(-math.log(FALSE_PASS_RATE) / max(growth, np.finfo(float).eps))


def combine_results(results: Iterable[SequentialTestResult]) -> SequentialTestResult:
    """Return FAILED if any metric failed, PASSED if all passed, and otherwise UNDECIDED."""
    distinct = set(results)
    if SequentialTestResult.FAILED in distinct:
        return SequentialTestResult.FAILED
    return SequentialTestResult.PASSED if distinct == {SequentialTestResult.PASSED} else SequentialTestResult.UNDECIDED


def find_trailing_points(scores: np.ndarray, prompt_count: int, point_count: int) -> np.ndarray:
    """Return which of a sweep's running points are significantly below the current leader.

    `scores` is (running points, prompts drawn so far), in the order of drawing. `prompt_count` and `point_count` are
    the totals. Any other point could eliminate the best one, so the significance level is split among them.
    """
    alpha = SIGNIFICANCE_LEVEL / (point_count - 1)
    leader = scores[scores.mean(1).argmax()]
    return np.array([has_positive_mean(leader - point, prompt_count, alpha) for point in scores])
