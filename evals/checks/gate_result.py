"""The gate's verdict and scores, as its report shows them and as --json stores them."""

from dataclasses import dataclass
from pathlib import Path

from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.records import to_json
from evals.checks.gate import list_exact_metrics
from evals.checks.pairing import estimate_difference, select_prompt_scores
from evals.records.run import Run
from geneval2.scores.metrics import Estimate
from geneval2.scores.sequential import SequentialTestResult


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """One headline metric on the tested prompts, in percent."""

    baseline: float
    candidate: float
    difference: Estimate | None  # The candidate minus the baseline. None if either is only a lower bound.


@dataclass(frozen=True, kw_only=True)
class GateResult:
    verdict: SequentialTestResult
    metrics: dict[str, MetricChange]  # The primary metric is first. Empty if the gate failed before it had scores.
    prompts: int | None = None
    run_directory: str | None = None


def compute_metric_changes(baseline: Run, run: Run) -> dict[str, MetricChange]:
    """Compare each headline metric on the prompts of `run`, which may be a subset of the baseline's."""
    changes = {}
    for metric in run.benchmark.headline_metrics:
        before = select_prompt_scores(baseline, run.prompts, metric)
        after = run.prompt_scores[metric]
        is_exact = metric in list_exact_metrics(baseline, run)
        difference = estimate_difference(after.subtract_paired(before)) if is_exact else None
        changes[metric] = MetricChange(baseline=before.value, candidate=after.value, difference=difference)
    return changes


def remove_previous_result(path: Path) -> None:
    """Delete an earlier gate's --json, so that an error never leaves its verdict. Any other file is an InputError."""
    if not path.exists():
        return
    stored = read_json(path) if path.is_file() else None
    if not (isinstance(stored, dict) and {"verdict", "metrics"} <= stored.keys()):
        raise InputError(f"{path} exists, and is not a gate's result. Choose another --json.")
    path.unlink(missing_ok=True)


def write_result(path: Path, verdict: SequentialTestResult, runs: tuple[Run, Run] | None) -> None:
    """Write --json. `runs` has the baseline and the tested run, if the gate scored one."""
    result = GateResult(verdict=verdict, metrics={})
    if runs:
        baseline, run = runs
        result = GateResult(
            verdict=verdict,
            metrics=compute_metric_changes(baseline, run),
            prompts=len(run.prompts),
            run_directory=str(run.folder.absolute()),
        )
    write_json(path, to_json(result))
