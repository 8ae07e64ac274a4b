"""Significance tests and power estimates: against a published score, and between runs on the same prompts."""

from collections.abc import Sequence

import numpy as np
import scipy

from geneval2.scores.metrics import PromptScores, compute_standard_error, split_strata

SIGNIFICANCE_LEVEL = 0.05  # The family-wise false positive rate.
POWER = 0.9  # The power at which minimum detectable effects are reported.
SEED_VARIANCE_FRACTION = 0.3  # The seed's fraction of an image's score variance, measured on five images per prompt.
MIN_REPLICATE_PROMPTS = 50  # Fewer replicates can miss the rare, large changes that dominate the seed noise.


def compute_replication_limits(
    scores: PromptScores, alpha: float, replicates: PromptScores | None = None
) -> tuple[float, float]:
    """Return the tolerance and the minimum detectable effect, in points, for a one-seed rerun of the same model.

    `replicates` has two seeds' scores for some of the prompts, if the run otherwise has one seed.
    """
    seed_count, prompt_count = scores.totals.shape
    variance_scale = (100 / scores.weights.sum()) ** 2
    degrees_of_freedom = prompt_count - 1.0
    if seed_count > 1:
        run_variance = scores.totals.var(0, ddof=1).sum() * variance_scale
    elif replicates and len(replicates.weights) >= MIN_REPLICATE_PROMPTS:
        variances = replicates.totals.var(0, ddof=1)  # (replicated prompts,)
        run_variance = variances.mean() * prompt_count * variance_scale
        degrees_of_freedom = _compute_satterthwaite_degrees(variances)
    else:  # The variance across prompts includes the variance across seeds, so it is an upper bound.
        run_variance = compute_standard_error(scores) ** 2
    # A weak model's score comes from a few rare successes, so a run with none shows no variance.
    # Add the variance of two successes that this run may have missed.
    run_variance += 2 * (100 / prompt_count) ** 2

    error = np.sqrt(run_variance * (1 + 1 / seed_count))
    critical_value, power_quantile = scipy.stats.t.isf([alpha / 2, 1 - POWER], degrees_of_freedom)
    return float(critical_value * error), float((critical_value + power_quantile) * error)


def _compute_satterthwaite_degrees(variances: np.ndarray) -> float:
    """Return the degrees of freedom of a mean of variances. They are low if a few prompts dominate the noise."""
    if not variances.var():
        return float(len(variances))
    return float(min(len(variances), 2 * len(variances) * variances.mean() ** 2 / variances.var()))


def compute_p_value(difference: PromptScores) -> float:
    """Run a two-sided paired t-test on a `difference` from `PromptScores.subtract_paired`."""
    error = compute_standard_error(difference)
    if difference.value == 0 or error == np.inf:
        return 1.0
    if error == 0:
        return 0.0
    t_statistic = abs(difference.value) / error
    return float(2 * scipy.stats.t.sf(t_statistic, len(difference.weights) - 1))


def compute_pairwise_p_values(runs: Sequence[PromptScores]) -> np.ndarray:
    """Vectorize `compute_p_value` over the pairs of `np.triu_indices`, for a headline metric on 2 or more prompts."""
    totals = np.array([scores.totals.mean(0) for scores in runs])  # (runs, prompts)
    strata = split_strata(runs[0])
    sums, variances = [], []
    for index in range(len(runs) - 1):
        differences = totals[index + 1 :] - totals[index]  # (later runs, prompts)
        sums.append(differences.sum(1))
        variances.append(sum(len(indices) * differences[:, indices].var(1, ddof=1) for indices in strata))
    with np.errstate(divide="ignore", invalid="ignore"):
        t_statistics = abs(np.concatenate(sums)) / np.sqrt(np.concatenate(variances))  # NaN for equal runs.
    return np.nan_to_num(2 * scipy.stats.t.sf(t_statistics, totals.shape[1] - 1), nan=1.0)


def _compute_detectable_effect(error: float, prompt_count: int) -> float:
    distribution = scipy.stats.t(prompt_count - 1)
    return float((distribution.isf(SIGNIFICANCE_LEVEL / 2) + distribution.ppf(POWER)) * error)


def compute_detectable_drop(difference: PromptScores) -> float:
    """Return the smallest true drop whose 95% interval is below zero with probability POWER, at this variance."""
    return _compute_detectable_effect(compute_standard_error(difference), len(difference.weights))


def predict_detectable_drop(baseline: PromptScores) -> float:
    """Estimate `compute_detectable_drop` from the baseline's variance across prompts, without a candidate."""
    variance = 2 * SEED_VARIANCE_FRACTION * (100 * baseline.totals).var() / len(baseline.totals)
    return _compute_detectable_effect(float(np.sqrt(variance / len(baseline.weights))), len(baseline.weights))


def run_holm_tests(differences: Sequence[PromptScores]) -> list[bool]:
    """Return whether each difference is significant, with Holm's correction for the whole family."""
    return apply_holm_correction([compute_p_value(difference) for difference in differences])


def apply_holm_correction(p_values: Sequence[float]) -> list[bool]:
    """Return whether each of a family's `p_values` is significant."""
    is_significant = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values).tolist()):
        if p_values[index] >= SIGNIFICANCE_LEVEL / (len(p_values) - rank):
            break
        is_significant[index] = True
    return is_significant
