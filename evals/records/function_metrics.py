"""The results of --metric-function: a value for each image, on the function's own scale, and their mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.records import parse_record
from evals.records.output_directory import FUNCTION_VALUES_FILE, SUMMARY_FILE
from geneval2.scores.metrics import Estimate, PromptScores, estimate_interval

FunctionValues = list[list[float | None]]  # [seed][prompt]. None for an image that was refused or is missing.

MIN_DECIMALS = 2
MAX_DECIMALS = 12


@dataclass(frozen=True, kw_only=True)
class FunctionMetric:
    """A function's mean over prompts, and its 95% interval. One prompt gives no interval."""

    value: float
    low: float | None
    high: float | None
    function_sha256: str  # Equal only for the same function. It also tells this metric from a benchmark's.

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)

    @property
    def decimals(self) -> int:
        return choose_decimals(self.value, self.interval)


def choose_decimals(value: float, interval: tuple[float, float] | None) -> int:
    """Return the number of decimals that shows two significant digits of the interval's width, or else of `value`."""
    magnitude = (interval[1] - interval[0] if interval else 0) or abs(value) or 1
    return min(max(MIN_DECIMALS, 1 - math.floor(math.log10(magnitude))), MAX_DECIMALS)


def average_seeds(values: FunctionValues) -> np.ndarray:
    """Return each prompt's mean over the images that have a value, or NaN if none has."""
    return np.ma.masked_invalid(np.array(values, dtype=float)).mean(0).filled(np.nan)


def estimate_mean(prompt_values: np.ndarray) -> Estimate | None:
    """Return the mean of the values that aren't NaN and its interval, or None if there are fewer than two."""
    values = prompt_values[~np.isnan(prompt_values)]
    if len(values) < 2:
        return None
    # `estimate_interval` clips to ±100 points, which the interval of values within ±1 point never reaches.
    mean = float(values.mean())
    scale = float(np.ptp(values))
    normalized = (values - mean) / (scale or 1)
    interval = estimate_interval(PromptScores.from_image_scores([list(normalized / 100)]), lower_limit=-100)
    return Estimate(mean, mean + scale * interval.low, mean + scale * interval.high)


def summarize_values(values: FunctionValues, function_sha256: str) -> FunctionMetric:
    prompt_values = average_seeds(values)
    estimate = estimate_mean(prompt_values)
    return FunctionMetric(
        value=float(np.nanmean(prompt_values)),
        low=estimate.low if estimate else None,
        high=estimate.high if estimate else None,
        function_sha256=function_sha256,
    )


def split_function_metrics(stored: dict[str, Any]) -> dict[str, Any]:
    """Move the functions' entries in the `metrics` of a summary.json to `function_metrics`, as `Summary` has them."""
    metrics = stored.get("metrics")
    if not isinstance(metrics, dict):
        return stored
    functions = {name: each for name, each in metrics.items() if isinstance(each, dict) and "function_sha256" in each}
    benchmark_metrics = {name: each for name, each in metrics.items() if name not in functions}
    return stored | {"metrics": benchmark_metrics, "function_metrics": functions}


def read_function_values(
    directory: Path, metrics: Mapping[str, FunctionMetric], seeds: Sequence[int], prompt_count: int
) -> dict[str, FunctionValues]:
    """Read the values of `metrics`, and verify their means. A run may be shared without them."""
    path = directory / FUNCTION_VALUES_FILE
    if not (metrics and path.exists()):
        return {}
    stored = parse_record(dict[str, FunctionValues], read_json(path), path)
    for name, metric in metrics.items():
        values = stored.get(name, [])
        has_shape = list(map(len, values)) == [prompt_count] * len(seeds)
        if not (has_shape and math.isclose(np.nanmean(average_seeds(values)), metric.value, abs_tol=1e-12)):
            raise InputError(f"{path} doesn't give the figure for {name} in its {SUMMARY_FILE}. Restore the files.")
    return {name: stored[name] for name in metrics}
