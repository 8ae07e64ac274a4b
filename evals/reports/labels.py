"""Formatting that all reports share: run names, scores, differences and comparability caveats."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from evals.records.experiments import Gap
from evals.records.function_metrics import FunctionMetric
from evals.records.source import CheckpointRecord, ModelRecord, PipelineRecord
from evals.records.summary import UNVERIFIED_CAVEATS, Caveat, Result, Summary
from evals.reports.blocks import Block, Footnote, Notice, Series
from geneval2.scores.metrics import Estimate

NOT_COMPARABLE = "Not comparable with published scores."


def format_run_name(summary: Summary) -> str:
    """Return the run's --name, or else a description of its model, with the run's qualifiers."""
    source = summary.provenance.source
    model_name = source.name
    if isinstance(source, ModelRecord) and source.ckpt:
        model_name += f" {source.ckpt}"
    is_unchanged_release = isinstance(source, CheckpointRecord) and source.origin and source.step == 0
    if isinstance(source, ModelRecord) and source.step is not None and not is_unchanged_release:
        model_name += f", step {source.step}"
    if isinstance(source, PipelineRecord) and source.lora:
        model_name += f" + LoRA {Path(source.lora.name).name} × {source.lora.scale:g}"
    name = summary.name or model_name
    return add_qualifiers(f"{name} (as supplied)" if source.kind == "scores" else name, summary)


def add_qualifiers(label: str, result: Result) -> str:
    """Append the conditions that must accompany the result's scores everywhere, such as "(rewritten prompts)"."""
    qualifiers = ["rewritten prompts"] if result.rewritten else []
    if result.provenance.trained_on_benchmark:
        qualifiers.append("trained on the benchmark")
    if isinstance(result, Summary) and result.refused:
        qualifiers.append(f"{result.refused} refused")
    if result.provenance.missing_image_count:
        qualifiers.append(f"{result.provenance.missing_image_count} images omitted")
    return f"{label} ({', '.join(qualifiers)})" if qualifiers else label


def format_estimate(estimate: Estimate, sign: str = "", decimals: int = 2) -> str:
    """Format as "value [low, high]". With sign="+", positive numbers have a sign too."""
    spec = f"{sign}.{decimals}f"
    return f"{estimate.value:{spec}} [{estimate.low:{spec}}, {estimate.high:{spec}}]"


def format_metric(summary: Summary, metric: str) -> str:
    estimate = summary.metrics[metric]
    return f"at least {estimate.value:.2f}" if metric in summary.lower_bounds else format_estimate(estimate)


def split_headline_score(label: str, text: str) -> tuple[str, str, str]:
    """Return a score of a `Headline`, from a formatted value with or without an interval."""
    value, bracket, interval = text.partition("[")
    return label, value.strip(), bracket + interval


def format_function_metric(metric: FunctionMetric) -> str:
    if metric.interval is None:
        return f"{metric.value:.{metric.decimals}f}"
    return format_estimate(Estimate(metric.value, *metric.interval), decimals=metric.decimals)


def format_difference_cells(gap: Gap, decimals: int = 2) -> list[str]:
    """Return two table cells: the difference with its interval, and its significance."""
    if gap.of_lower_bound:
        return ["–", "unknown: a lower bound"]
    difference = format_estimate(gap, "+", decimals)
    if gap.contains_value(0):
        return [difference, "not significant"]
    return [difference, "significant" if gap.is_significant else "not significant after correction"]


def build_series(name: str, estimates: Sequence[Estimate]) -> Series:
    return Series(name, [each.value for each in estimates], [(each.low, each.high) for each in estimates])


def format_plot_note(result: Result, legend: str = "Error bars are 95% intervals over prompts.") -> Footnote:
    """Return a plot's footnote. It includes the caveats, because a plot may be shared without its report."""
    caveats = result.notice or " ".join(result.reasons)
    return Footnote(f"{add_qualifiers(f'{result.prompts} prompts', result)}. {legend}", caveats)


def omit_demo_reason(reasons: Iterable[str], result: Result) -> list[str]:
    """Return `reasons` for a report that shows `result.notice`, which already says that the model is a demo."""
    demo_reason = result.caveats.get(Caveat.DEMO_MODEL)
    return [reason for reason in reasons if reason != demo_reason]


def build_caveat_notices(result: Result) -> list[Block]:
    if result.comparable:
        return []
    if result.caveats.keys() <= UNVERIFIED_CAVEATS:
        return [Notice(reason) for reason in result.reasons]
    return [Notice(result.notice or NOT_COMPARABLE, omit_demo_reason(result.reasons, result))]


def merge_warnings(warnings: Mapping[str, Sequence[str]]) -> list[Notice]:
    """Return one notice for each distinct warning. It names its runs, the keys of `warnings`, unless all have it."""
    notices = []
    for warning in dict.fromkeys(text for texts in warnings.values() for text in texts):
        names = [name for name, texts in warnings.items() if warning in texts]
        notices.append(Notice(warning if len(names) == len(warnings) else f"{', '.join(names)}: {warning}"))
    return notices
