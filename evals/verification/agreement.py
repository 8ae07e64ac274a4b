"""Comparing stored scores with new ones of the same images, allowing for another device's rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from evals.checks.pairing import estimate_difference
from evals.verification.images import StoredImage
from geneval2.benchmarks.base import Benchmark
from geneval2.scores.metrics import PromptScores, compute_standard_error
from geneval2.scores.score_lists import ScoreLists

FALSE_POSITIVE_RATE = 0.001  # Of each test. A failure accuses the run's author, so it must be rare.
DETECTION_PROBABILITY = 0.95
MIN_PROBABILITY = 1e-30  # It keeps the logarithm of an exact 0 finite.
LOG_TOLERANCE_GROWTH = 0.1  # The rounding error of a log-probability grows with its magnitude.


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    name: str
    probability: float  # The largest difference in one score.
    log_probability: float  # The same for its logarithm. A geometric mean is sensitive to tiny scores.
    mean_probability: float  # The largest mean absolute difference.
    metric_points: float  # The largest systematic difference in a headline metric.
    flip_rate: float  # The fraction of scores of 0 or 1 that may flip.


FLOAT32 = Tolerance(
    name="float32", probability=0.02, log_probability=0.1, mean_probability=0.003, metric_points=0.05, flip_rate=0.001
)
# The first three are five times the differences in results/bfloat16-check.json, and the fourth is its interval's end.
HALF_PRECISION = Tolerance(
    name="half-precision",
    probability=0.25,
    log_probability=1.0,
    mean_probability=0.03,
    metric_points=0.5,
    flip_rate=0.02,
)


def count_outliers(stored: Sequence[float], new: Sequence[float], tolerance: Tolerance) -> int:
    """Count the scores of one image that differ by more than rounding explains."""
    scores = np.array([stored, new], float)  # (2, atoms)
    stored_logs, new_logs = np.log(scores.clip(MIN_PROBABILITY))
    log_limits = tolerance.log_probability * (1 - LOG_TOLERANCE_GROWTH * np.maximum(stored_logs, new_logs))
    is_outlier = (abs(scores[0] - scores[1]) > tolerance.probability) | (abs(stored_logs - new_logs) > log_limits)
    return int(is_outlier.sum())


def compute_differences(
    benchmark: Benchmark, images: Sequence[StoredImage], new_scores: ScoreLists
) -> dict[str, PromptScores]:
    """Return the stored minus the new scores in each headline metric. Each image counts as one prompt."""
    prompts = [image.prompt for image in images]
    stored = benchmark.compute_metrics(prompts, [[image.scores for image in images]])
    new = benchmark.compute_metrics(prompts, [new_scores])
    return {
        benchmark.get_label(metric): stored[metric].subtract_paired(new[metric])
        for metric in benchmark.headline_metrics
    }


def list_biased_metrics(differences: dict[str, PromptScores], tolerance: Tolerance) -> list[str]:
    """Describe the metrics whose paired difference significantly exceeds the tolerance, in either direction."""
    problems = []
    for label, difference in differences.items():
        critical_value = scipy.stats.t.isf(FALSE_POSITIVE_RATE, max(1, len(difference.weights) - 1))
        if abs(difference.value) - critical_value * compute_standard_error(difference) > tolerance.metric_points:
            direction = "high" if difference.value > 0 else "low"
            problems.append(f"The stored {label} is {abs(difference.value):.2f} points too {direction} in the sample")
    return problems


def format_differences(differences: dict[str, PromptScores]) -> str:
    estimates = {label: estimate_difference(difference) for label, difference in differences.items()}
    parts = [f"{label} {each.value:+.2f} [{each.low:+.2f}, {each.high:+.2f}]" for label, each in estimates.items()]
    return f"Stored minus new: {', '.join(parts)}."


def describe_coverage(total_count: int, sample_size: int, allowed_count: int = 0, unit: str = "image") -> str:
    """State how many units must be altered for a random sample to have more than `allowed_count` of them."""
    altered_counts = np.arange(1, total_count + 1)
    probabilities = scipy.stats.hypergeom.sf(allowed_count, total_count, altered_counts, sample_size)
    detectable_counts = altered_counts[probabilities >= DETECTION_PROBABILITY]
    if not len(detectable_counts):
        return f"The sample is too small to detect single altered {unit}s."
    if sample_size == total_count and not allowed_count:
        return f"The sample has every {unit}."
    count = detectable_counts[0]
    return (
        f"If {count} {unit}s ({count / total_count:.1%}) or more were altered, a sample of this size detects it with "
        f"{DETECTION_PROBABILITY:.0%} probability."
    )
