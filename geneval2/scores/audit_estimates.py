"""Prediction-powered estimates of the scores that an audit's labeller would have given a whole run.

`weights` defines a metric as a weighted mean over the run's questions. It is non-negative and need not sum to 1, so a
Boolean mask selects a skill or a topic. GM is not such a mean, and cannot be estimated from single questions.
"""

from dataclasses import dataclass
from enum import StrEnum
from statistics import NormalDist

import numpy as np
import scipy

from geneval2.scores.audit_sampling import ACCEPTANCE_THRESHOLD, LabelledSample
from geneval2.scores.metrics import CONFIDENCE, Estimate, PromptScores, estimate_interval

CRITICAL_VALUE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
SKEW_COEFFICIENT = (2 * CRITICAL_VALUE**2 + 1) / 6  # From the Cornish-Fisher expansion of a studentized mean.


def _estimate_mean(sample: LabelledSample, weights: np.ndarray, skipped_label: np.ndarray | float) -> Estimate:
    """Estimate the labels' weighted mean, with `skipped_label` for each skipped row. `weights` sums to 1.

    A reached question counts with its label. Every other one counts with the judge's score plus the sample's
    design-weighted mean residual, so the judge affects the variance but not the large-sample limit.
    """
    labels = np.where(sample.is_labelled, sample.labels, skipped_label)
    row_weights = weights[sample.indices]
    unobserved_weights = weights.copy()
    unobserved_weights[sample.indices] = 0
    unobserved_weight = unobserved_weights.sum()
    minimum = row_weights @ labels
    maximum = minimum + unobserved_weight
    value = minimum + unobserved_weights @ sample.scores

    expansions = row_weights * (1 / sample.probabilities - 1)  # The unobserved weight that each row represents.
    lower_margin = upper_margin = unobserved_weight
    if unobserved_weight and expansions.any():
        expansions *= unobserved_weight / expansions.sum()
        residuals = labels - sample.scores[sample.indices]
        mean_residual = expansions @ residuals / unobserved_weight
        value = np.clip(value + unobserved_weight * mean_residual, minimum, maximum)
        lower_margin, upper_margin = _compute_margins(residuals - mean_residual, expansions, row_weights)
    low, high = max(value - lower_margin, minimum), min(value + upper_margin, maximum)
    return Estimate(*(float(100 * min(end, 1)) for end in (value, low, high)))


def _compute_margins(residuals: np.ndarray, expansions: np.ndarray, row_weights: np.ndarray) -> tuple[float, float]:
    """Return the interval's lower and upper margins, from the centered `residuals`.

    A normal interval undercovers if disagreements are rare. So it is widened in the direction of their skew, and each
    margin is at least the upper end of Jeffreys's interval for a sample of this size without a disagreement.
    """
    unobserved_weight = expansions.sum()
    coefficients = expansions * (expansions + row_weights)  # w² (1 - π) / π², for weight w and probability π.
    row_count = np.count_nonzero(expansions)
    variance = coefficients @ residuals**2 * row_count / max(row_count - 1, 1)
    margin = CRITICAL_VALUE * np.sqrt(variance)
    skew_shift = SKEW_COEFFICIENT * ((expansions * residuals) ** 3).sum() / variance if variance else 0

    effective_size = unobserved_weight**2 / coefficients.sum()
    min_rate = scipy.special.betaincinv(0.5, effective_size + 0.5, (1 + CONFIDENCE) / 2)  # About 2.5 / effective_size.
    min_margin = unobserved_weight * min_rate
    return max(margin, margin - skew_shift, min_margin), max(margin, margin + skew_shift, min_margin)


def _estimate_scenarios(sample: LabelledSample, weights: np.ndarray) -> tuple[Estimate, Estimate, Estimate]:
    """Estimate the mean with the skipped questions labelled 0, scored as by the judge, and labelled 1."""
    weights = weights / weights.sum()
    return (
        _estimate_mean(sample, weights, 0),
        _estimate_mean(sample, weights, sample.scores[sample.indices]),
        _estimate_mean(sample, weights, 1),
    )


def _count_labels(sample: LabelledSample, weights: np.ndarray) -> int:
    return int(np.count_nonzero(weights[sample.indices[sample.is_labelled]]))


def estimate_score(sample: LabelledSample, weights: np.ndarray) -> Estimate | None:
    """Return the labeller's score of this run's images and its 95% interval, or None if the metric has no label.

    A skipped question keeps the judge's score in the value, and the interval covers any label that it might have.
    """
    if not _count_labels(sample, weights):
        return None
    lowest, central, highest = _estimate_scenarios(sample, weights)
    return Estimate(central.value, min(lowest.low, central.low), max(highest.high, central.high))


@dataclass(frozen=True)
class Agreement:
    """How often the judge's verdict equals the labeller's. Rates are design-weighted percentages; counts are raw."""

    label_count: int
    agreement: float
    false_accept_rate: float | None  # Of the answers that the labeller rejects. None if there are none.
    false_reject_rate: float | None  # Of the answers that the labeller accepts. None if there are none.
    false_accept_count: int
    false_reject_count: int


def estimate_agreement(sample: LabelledSample, weights: np.ndarray) -> Agreement | None:
    """Estimate agreement over the questions that the labeller can answer, or return None if there is no label.

    The draw favors questions on which the judge is unsure, so unweighted rates would understate the agreement.
    """
    label_count = _count_labels(sample, weights)
    if not label_count:
        return None
    design_weights = weights[sample.indices] / sample.probabilities
    is_included = sample.is_labelled & (design_weights > 0)
    is_accepted = is_included & (sample.labels >= ACCEPTANCE_THRESHOLD)
    is_rejected = is_included & ~is_accepted

    def compute_rate(mask: np.ndarray) -> float:
        return float(100 * np.average(sample.is_disagreement[mask], weights=design_weights[mask]))

    return Agreement(
        label_count=label_count,
        agreement=100 - compute_rate(is_included),
        false_accept_rate=compute_rate(is_rejected) if is_rejected.any() else None,
        false_reject_rate=compute_rate(is_accepted) if is_accepted.any() else None,
        false_accept_count=int(sample.is_disagreement[is_rejected].sum()),
        false_reject_count=int(sample.is_disagreement[is_accepted].sum()),
    )


class GapVerdict(StrEnum):
    SURVIVES = "survives"  # The corrected gap is significant, with the sign of the judge's significant gap.
    REVERSED = "reversed"  # It is significant, with the opposite sign.
    SHRINKS = "shrinks"  # It is not significant, and the labels show that the judge overstates the gap.
    UNDECIDED = "undecided"  # It is not significant, but the labels are consistent with the judge's gap.
    REVEALED = "revealed"  # Only the corrected gap is significant.
    NO_GAP = "no_gap"  # Neither gap is significant.


def _get_significant_sign(estimate: Estimate) -> int:
    return int(estimate.low > 0) - int(estimate.high < 0)


@dataclass(frozen=True)
class Gap:
    """The first run's score minus the second's, in points."""

    judge: Estimate  # The interval covers prompt and seed noise.
    corrected: Estimate  # The labeller's gap. The interval also covers label noise and skipped questions.
    correction: Estimate  # `corrected` minus `judge` on these images, with only label noise and skipped questions.

    @property
    def verdict(self) -> GapVerdict:
        judge_sign, corrected_sign = _get_significant_sign(self.judge), _get_significant_sign(self.corrected)
        if not judge_sign:
            return GapVerdict.REVEALED if corrected_sign else GapVerdict.NO_GAP
        if corrected_sign:
            return GapVerdict.SURVIVES if corrected_sign == judge_sign else GapVerdict.REVERSED
        return GapVerdict.SHRINKS if _get_significant_sign(self.correction) == -judge_sign else GapVerdict.UNDECIDED


def _get_best_known_scores(sample: LabelledSample) -> np.ndarray:
    """Return the judge's scores, with the label in place of each labelled question that was certain to be drawn."""
    scores = sample.scores.astype(float)
    is_known = sample.is_labelled & (sample.probabilities == 1)
    scores[sample.indices[is_known]] = sample.labels[is_known]
    return scores


def _estimate_residual_variance(sample: LabelledSample, weights: np.ndarray) -> float:
    """Return the variance, in points², that residuals missing from `_get_best_known_scores` add to the prompt noise."""
    is_uncertain = sample.is_labelled & (sample.probabilities < 1)
    contributions = 100 * weights[sample.indices] * (sample.labels - sample.scores[sample.indices])
    return float((contributions**2 / sample.probabilities)[is_uncertain].sum())


def estimate_gap(
    first: LabelledSample,
    second: LabelledSample,
    first_weights: np.ndarray,
    second_weights: np.ndarray,
    first_prompt_ids: np.ndarray,
    second_prompt_ids: np.ndarray,
    strata: np.ndarray | None = None,
) -> Gap | None:
    """Estimate the gap between two runs with independent draws, on the prompts that both have.

    Args:
        first, second: The runs' samples.
        first_weights, second_weights: The metric's weights over each run's questions.
        first_prompt_ids, second_prompt_ids: Each question's prompt index, in a numbering that the runs share.
        strata: A stratum label for each prompt index.

    Returns:
        None if either run has no label for the metric on those prompts.
    """
    shared_ids = np.intersect1d(first_prompt_ids[first_weights > 0], second_prompt_ids[second_weights > 0])
    first_weights = first_weights * np.isin(first_prompt_ids, shared_ids)
    second_weights = second_weights * np.isin(second_prompt_ids, shared_ids)
    if not (_count_labels(first, first_weights) and _count_labels(second, second_weights)):
        return None
    first_weights, second_weights = first_weights / first_weights.sum(), second_weights / second_weights.sum()

    def estimate_paired_difference(first_scores: np.ndarray, second_scores: np.ndarray) -> Estimate:
        totals = np.bincount(first_prompt_ids, first_weights * first_scores)[shared_ids]
        totals -= np.bincount(second_prompt_ids, second_weights * second_scores)[shared_ids]
        prompt_weights = np.bincount(first_prompt_ids, first_weights)[shared_ids]
        labels = np.zeros(len(shared_ids), dtype=int) if strata is None else strata[shared_ids]
        return estimate_interval(PromptScores(totals[None], prompt_weights, labels), lower_limit=-100)

    first_lowest, first_central, first_highest = _estimate_scenarios(first, first_weights)
    second_lowest, second_central, second_highest = _estimate_scenarios(second, second_weights)
    value = first_central.value - second_central.value

    def build_interval(lower_margin: float, upper_margin: float) -> Estimate:
        """Add the label noise to the margins in quadrature, around the worst cases for the skipped questions."""
        lower = [lower_margin, first_lowest.value - first_lowest.low, second_highest.high - second_highest.value]
        upper = [upper_margin, first_highest.high - first_highest.value, second_lowest.value - second_lowest.low]
        low = first_lowest.value - second_highest.value - float(np.linalg.norm(lower))
        high = first_highest.value - second_lowest.value + float(np.linalg.norm(upper))
        return Estimate(value, max(low, -100), min(high, 100))

    judge = estimate_paired_difference(first.scores, second.scores)
    known = estimate_paired_difference(_get_best_known_scores(first), _get_best_known_scores(second))
    variance = _estimate_residual_variance(first, first_weights) + _estimate_residual_variance(second, second_weights)
    residual_margin = CRITICAL_VALUE * np.sqrt(variance)
    corrected = build_interval(*np.hypot([known.value - known.low, known.high - known.value], residual_margin))
    fixed_images = build_interval(0, 0)
    correction = Estimate(value - judge.value, fixed_images.low - judge.value, fixed_images.high - judge.value)
    return Gap(judge, corrected, correction)
