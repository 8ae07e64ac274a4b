"""The regression gate's report."""

from collections.abc import Mapping

from evals.checks.gate import (
    MAX_LARGEST_DRIFT,
    MAX_MEAN_DRIFT,
    GateDecision,
    GateMode,
    MarginDecision,
    list_exact_metrics,
)
from evals.checks.gate_result import compute_metric_changes
from evals.records.run import Run
from evals.reports.blocks import Block, Heading, Table
from evals.reports.labels import add_qualifiers, build_caveat_notices, format_estimate, format_run_name
from geneval2.scores.sequential import SequentialTestResult
from geneval2.scores.significance import POWER, SIGNIFICANCE_LEVEL, compute_detectable_drop, predict_detectable_drop

RULES = {
    GateMode.DRIFT: "The weights are the same, so the scores must not drift.",
    GateMode.CHANGE: "The weights are the same, but bf16 rounding changes single scores. A significant change fails.",
    GateMode.DROP: "The weights are new or unknown. A drop fails if its whole interval is below zero.",
}


def build_gate_report(baseline: Run, run: Run, decision: GateDecision) -> list[Block]:
    """Return the report of a gate without --max-drop."""
    if decision.mode == GateMode.DRIFT:
        details = (
            f"Drift in an atom's log-score: mean {decision.mean_drift:.2g} (limit {MAX_MEAN_DRIFT}), "
            f"largest {decision.largest_drift:.2g} (limit {MAX_LARGEST_DRIFT})."
        )
    else:
        effects = {
            metric: compute_detectable_drop(run.prompt_scores[metric].subtract_paired(baseline.prompt_scores[metric]))
            for metric in list_exact_metrics(baseline, run)
        }
        details = (
            f"The minimum detectable effect at {POWER:.0%} power is about {_format_effects(run, effects)}, for a drop "
            "that is spread over the prompts. A smaller drop can pass. To test a specific margin, pass --max-drop."
        )
    status = f"FAILED ({', '.join(decision.failures)})" if decision.failures else "passed"
    return _build_report(baseline, run, status, RULES[decision.mode], details)


def build_margin_report(baseline: Run, run: Run, decision: MarginDecision) -> list[Block]:
    """Return the report of a gate with --max-drop."""
    get_label = run.benchmark.get_label
    rule = (
        f"A drop of {decision.max_drop:g} points of {' or '.join(map(get_label, decision.results))} over the "
        f"baseline's prompts passes with a probability of at most {1 - POWER:.0%}, and an equally good model fails "
        f"with at most {SIGNIFICANCE_LEVEL:.0%}. A smaller drop can pass or fail."
    )
    status = str(decision.result)
    details = f"The test was decided after {len(run.prompts)} of the baseline's {len(baseline.prompts)} prompts."
    if decision.result == SequentialTestResult.FAILED:
        failures = [f"{get_label(metric)} drop" for metric in decision.list_metrics(SequentialTestResult.FAILED)]
        status = f"FAILED ({', '.join(failures)})"
    elif decision.result == SequentialTestResult.UNDECIDED:
        details = explain_undecided(baseline, run, decision)
    if decision.order_seed is not None:
        details += f" The prompts were drawn in a random order, which --order-seed {decision.order_seed} repeats."
    return _build_report(baseline, run, status, rule, details)


def explain_undecided(baseline: Run, run: Run, decision: MarginDecision) -> str:
    sentences = []
    for metric in decision.list_metrics(SequentialTestResult.UNDECIDED):
        label = run.benchmark.get_label(metric)
        if metric not in list_exact_metrics(baseline, run):
            sentences.append(f"The candidate's {label} is only a lower bound, and that bound doesn't pass.")
        elif decision.required_sizes[metric] > len(baseline.prompts):
            sentences.append(
                f"The baseline is too small for this margin in {label}: the test needs about "
                f"{decision.required_sizes[metric]} prompts. Use a larger baseline, more seeds or a larger --max-drop."
            )
        else:
            sentences.append(f"The drop in {label} reaches the margin, but is not significant. Use more seeds.")
    return " ".join(sentences)


def describe_detectable_effect(run: Run) -> str:
    """Describe the minimum detectable effect of a gate that has `run` as its baseline."""
    effects = {metric: predict_detectable_drop(run.prompt_scores[metric]) for metric in list_exact_metrics(run)}
    return f"As a baseline, this run lets the gate detect a drop of about {_format_effects(run, effects)}."


def _format_effects(run: Run, effects: Mapping[str, float]) -> str:
    return " or ".join(f"{size:.1f} points of {run.benchmark.get_label(metric)}" for metric, size in effects.items())


def _build_report(baseline: Run, run: Run, status: str, rule: str, details: str) -> list[Block]:
    rows = []
    warnings = []
    for metric, change in compute_metric_changes(baseline, run).items():
        label = run.benchmark.get_label(metric)
        values = [
            f"{'at least ' if metric in each.record.lower_bounds else ''}{value:.2f}"
            for each, value in ((baseline, change.baseline), (run, change.candidate))
        ]
        if change.difference:
            rows.append([label, *values, format_estimate(change.difference, "+")])
        else:
            rows.append([label, *values, "unknown"])
            warnings.append(
                f"Some supplied scores are exactly 0, so {label} is only a lower bound, and a drop in it can't be "
                "tested. Judge the images again to test it."
            )
    run_labels = [add_qualifiers("Baseline", baseline.record), add_qualifiers("Now", run.record)]
    return [
        Heading(f"{run.record.title} gate: {status}"),
        f"{format_run_name(run.record)} against the baseline's {format_run_name(baseline.record)}, on "
        f"{len(run.prompts)} prompts with seeds {run.seeds}. {rule}",
        Table(["Metric", *run_labels, "Difference [95% interval]"], rows),
        *warnings,
        details,
        *build_caveat_notices(run.record),
    ]
