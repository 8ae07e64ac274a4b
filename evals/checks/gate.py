"""The regression gate's decisions: a drift or significance test by default, and a margin test with --max-drop."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from aurora.common.errors import InputError
from evals.checks.pairing import compute_gap
from evals.records.run import Run
from evals.records.summary import Provenance
from geneval2.judges.answer_rules import RULE_VERSIONS
from geneval2.judges.spec import JudgeRecord
from geneval2.scores.sequential import MarginTest, SequentialTestResult, combine_results, get_bounded_scores
from geneval2.scores.significance import SIGNIFICANCE_LEVEL, run_holm_tests

MIN_PROMPTS = 8  # A paired test on fewer prompts has almost no power.

# The allowed change in an atom's log-score. Another CPU flips the last bit of a few pixels, and the judge amplifies
# that. Logs are compared because a geometric mean is as sensitive to tiny scores as to large ones.
MAX_MEAN_DRIFT = 0.01
MAX_LARGEST_DRIFT = 0.1


class GateMode(StrEnum):
    """The condition that fails the gate."""

    DRIFT = "drift"  # Any change beyond rounding.
    CHANGE = "change"  # A significant paired change, up or down.
    DROP = "drop"  # A significant paired drop.


@dataclass(frozen=True)
class GateDecision:
    mode: GateMode
    failures: list[str]
    mean_drift: float
    largest_drift: float


def list_exact_metrics(*runs: Run) -> list[str]:
    """Return the headline metrics that are not lower bounds in any of `runs`. A lower bound cannot be tested."""
    lower_bounds = {metric for run in runs for metric in run.record.lower_bounds}
    return [metric for metric in runs[0].benchmark.headline_metrics if metric not in lower_bounds]


def validate_prompt_count(baseline: Run) -> None:
    if len(baseline.prompts) < MIN_PROMPTS:
        raise InputError(
            f"A paired test needs a baseline of {MIN_PROMPTS} prompts or more. Got {len(baseline.prompts)}."
        )


def validate_no_advantage(baseline: Provenance, candidate: Provenance) -> None:
    if candidate.is_rewritten and not baseline.is_rewritten:
        raise InputError("The candidate used rewritten prompts and the baseline didn't, which would hide a drop.")
    if candidate.trained_on_benchmark and not baseline.trained_on_benchmark:
        raise InputError("The candidate was trained on the benchmark and the baseline wasn't, which would hide a drop.")
    if candidate.missing_image_count > baseline.missing_image_count:
        raise InputError(
            f"The candidate's score omits {candidate.missing_image_count} images and the baseline's "
            f"{baseline.missing_image_count}, which could hide a drop."
        )


def choose_gate_mode(baseline: Run, weights_sha256: str | None, device: str) -> GateMode:
    """Choose the mode. Identical weights must not drift, except in bfloat16 or on a GPU, where rounding varies."""
    provenance = baseline.provenance
    if provenance.source.sha256 != weights_sha256:
        mode = GateMode.DROP
    elif provenance.device == device == "cpu" and provenance.judge and provenance.judge.dtype == "float32":
        return GateMode.DRIFT
    else:
        mode = GateMode.CHANGE
    validate_prompt_count(baseline)
    return mode


def validate_rule_version(judge: JudgeRecord, mode: GateMode) -> None:
    """Reject a baseline with an older answer rule, whose score changes would be attributed to the code or weights."""
    if mode != GateMode.DROP and judge.rule_version != RULE_VERSIONS[judge.answer_rule]:
        raise InputError(
            f"The baseline was scored with an earlier version of the {judge.answer_rule} rule, so its scores would "
            "appear to drift. Regenerate it with --update, at a known good commit."
        )


def decide_gate(baseline: Run, run: Run, mode: GateMode) -> GateDecision:
    """Decide the gate without --max-drop."""
    lengths = [[list(map(len, lists)) for lists in each.scores] for each in (baseline, run)]  # 0 if omitted.
    is_aligned = run.seeds == baseline.seeds and lengths[0] == lengths[1]
    drift = abs(_compute_log_scores(run) - _compute_log_scores(baseline)) if is_aligned else np.array([np.inf])
    failures = []
    if drift.mean() > MAX_MEAN_DRIFT:
        failures.append("mean drift")
    if drift.max() > MAX_LARGEST_DRIFT:
        failures.append("largest drift")

    # A change within rounding passes in every mode. CHANGE and DROP test a larger one for significance.
    # A binary score jumps at its threshold, so that even a small drift can change the metrics.
    if (failures or run.benchmark.has_binary_scores) and mode != GateMode.DRIFT:
        metrics = list_exact_metrics(baseline, run)
        if not metrics:  # Otherwise the gate would pass without testing anything.
            raise InputError(f"Every headline metric is only a lower bound. {baseline.benchmark.lower_bound_warning}")
        if mode == GateMode.CHANGE:
            differences = [
                run.prompt_scores[metric].subtract_paired(baseline.prompt_scores[metric]) for metric in metrics
            ]
            has_failed = run_holm_tests(differences)
        else:
            gaps = [compute_gap(baseline, run, metric) for metric in metrics]
            has_failed = [gap.is_significant and gap.value < 0 for gap in gaps]
        labels = map(baseline.benchmark.get_label, metrics)
        failures = [f"{label} {mode}" for label, failed in zip(labels, has_failed, strict=True) if failed]
    return GateDecision(mode, failures, float(drift.mean()), float(drift.max()))


def _compute_log_scores(run: Run) -> np.ndarray:
    scores = np.concatenate([atoms for lists in run.scores for atoms in lists])
    return np.log(scores.clip(np.finfo(float).tiny))


@dataclass(frozen=True, kw_only=True)
class MarginDecision:
    max_drop: float  # In points.
    results: dict[str, SequentialTestResult]
    required_sizes: dict[str, int]  # The smallest baseline that could pass, at the observed variance.
    order_seed: int | None = None  # None if every prompt was scored before the test.

    @property
    def result(self) -> SequentialTestResult:
        return combine_results(self.results.values())

    def list_metrics(self, result: SequentialTestResult) -> list[str]:
        return [metric for metric in self.results if self.results[metric] == result]


def create_margin_tests(baseline: Run, max_drop: float, metric: str | None) -> dict[str, MarginTest]:
    """Return a test of `metric` for a drop of `max_drop` points. None selects every headline metric."""
    benchmark = baseline.benchmark
    metrics = [benchmark.resolve_headline_metric(metric, "--metric")] if metric else list(benchmark.headline_metrics)
    tests = {}
    for name in metrics:
        label = benchmark.get_label(name)
        if name in baseline.record.lower_bounds:
            alternatives = "".join(f", or pass --metric {other}" for other in list_exact_metrics(baseline))
            raise InputError(
                f"The baseline has scores of exactly 0, so its {label} is only a lower bound and could hide a drop. "
                f"Judge its images again{alternatives}."
            )
        scores = baseline.prompt_scores[name]
        if max_drop >= min(scores.value, 100):
            raise InputError(
                f"--max-drop is {max_drop:g}, but the baseline's {label} is {scores.value:.2f}, so even a model "
                "that scores 0 would pass. Pass a smaller --max-drop, or another --metric."
            )
        tests[name] = MarginTest(get_bounded_scores(scores), max_drop / 100, SIGNIFICANCE_LEVEL / len(metrics))
    return tests


def _create_decision(
    tests: Mapping[str, MarginTest],
    drops: Mapping[str, np.ndarray],
    results: dict[str, SequentialTestResult],
    order_seed: int | None = None,
) -> MarginDecision:
    return MarginDecision(
        max_drop=100 * next(iter(tests.values())).margin,
        results=results,
        required_sizes={metric: test.estimate_required_size(drops[metric]) for metric, test in tests.items()},
        order_seed=order_seed,
    )


def decide_interim(tests: Mapping[str, MarginTest], drops: Mapping[str, np.ndarray], order_seed: int) -> MarginDecision:
    """Run an interim analysis on the `drops` of the first prompts, in the random order of `order_seed`."""
    results = {metric: test.run_interim_analysis(drops[metric]) for metric, test in tests.items()}
    return _create_decision(tests, drops, results, order_seed)


def decide_complete(tests: Mapping[str, MarginTest], baseline: Run, run: Run) -> MarginDecision:
    """Decide on a run of all the prompts. A drop of the margin fails if `compare` would find it significant."""
    drops = {metric: test.baseline - get_bounded_scores(run.prompt_scores[metric]) for metric, test in tests.items()}
    results = {}
    for metric, test in tests.items():
        if test.has_passed(drops[metric]):
            results[metric] = SequentialTestResult.PASSED
        elif compute_gap(baseline, run, metric).is_significant and not test.is_below_margin(drops[metric]):
            results[metric] = SequentialTestResult.FAILED
        else:
            results[metric] = SequentialTestResult.UNDECIDED
    return _create_decision(tests, drops, results)
