"""Reports on a series of runs: a sweep over settings, and a curve over training steps."""

from collections.abc import Iterable, Mapping, Sequence

from aurora.sampling.settings import SETTING_LABELS
from evals.records.experiments import Gap, Level, Sweep
from evals.records.summary import Summary
from evals.reports.blocks import Block, Heading, Plot, Series, Table
from evals.reports.labels import (
    add_qualifiers,
    build_caveat_notices,
    build_series,
    format_difference_cells,
    format_estimate,
    format_plot_note,
)
from geneval2.benchmarks.base import Benchmark
from geneval2.scores.metrics import Estimate

FACTOR_LABELS = {
    "run": "Training run",
    "ckpt": "Weights",
    "step": "Training step",
    "model": "Model",
    "lora": "LoRA",
    "lora_scale": "LoRA scale",
    **SETTING_LABELS,
}
EARLY_STOPPING_NOTE = (
    "A stopped point was significantly behind the leader at an interim analysis. Its scores and its difference cover "
    "only the prompts scored until then. --full-grid scores every point on all prompts, and shows setting effects."
)


def build_sweep_report(sweep: Sweep) -> list[Block]:
    judge = sweep.provenance.judge
    assert judge
    best = sweep.ranking[0].point
    fixed = _describe_point(best, [factor for factor in best if factor not in sweep.varied_factors])
    has_stopped_points = any(entry.stopped_at for entry in sweep.ranking)
    return [
        Heading(f"{sweep.title} sweep: {add_qualifiers(sweep.provenance.source.name, sweep)}", 1),
        *build_caveat_notices(sweep),
        f"{sweep.prompts} prompts, seeds {sweep.provenance.seeds}, judged by {judge.name}. "
        + (f"Fixed: {fixed}. " if fixed else "")
        + "Differences are paired, with 95% intervals. Significance includes Holm's correction over all pairs.",
        _build_ranking_table(sweep),
        _build_ranking_plot(sweep),
        *([EARLY_STOPPING_NOTE] if has_stopped_points else _build_effects_section(sweep)),
    ]


def build_curve_report(points: Mapping[int, Summary], ckpt: str) -> list[Block]:
    """Return the report of a training run. `points` maps each training step to its summary."""
    last = points[max(points)]
    benchmark = last.benchmark
    judge = last.provenance.judge
    assert judge
    series = _build_headline_series(benchmark, [summary.metrics for summary in points.values()])
    rows = [
        [str(step), *(format_estimate(summary.metrics[metric]) for metric in benchmark.headline_metrics)]
        for step, summary in points.items()
    ]
    title = f"{benchmark.method or benchmark.title} during training"
    note = format_plot_note(last, "Bands are 95% intervals over prompts.")
    return [
        Heading(f"{last.title} during training: {last.provenance.source.name} {ckpt}", 1),
        *build_caveat_notices(last),
        f"The same {last.prompts} prompts and noise at every step, judged by {judge.name}.",
        Plot("curve", title, "curve", "Score (%)", list(map(str, points)), series, note, "Training step"),
        Table(["Step", *benchmark.headline_metrics.values()], rows),
    ]


def _build_headline_series(benchmark: Benchmark, points: Sequence[Mapping[str, Estimate]]) -> list[Series]:
    return [
        build_series(benchmark.get_full_label(metric), [estimates[metric] for estimates in points])
        for metric in benchmark.headline_metrics
    ]


def _get_factor_label(factor: str) -> str:
    return FACTOR_LABELS.get(factor, factor)


def _describe_point(point: Mapping[str, Level], factors: Iterable[str]) -> str:
    return ", ".join(f"{_get_factor_label(factor)} {point[factor]}" for factor in factors if point[factor] is not None)


def _format_level(level: Level) -> str:
    return "none" if level is None else str(level)


def _format_difference_from_best(gap: Gap | None) -> list[str]:
    return format_difference_cells(gap) if gap else ["–", "best"]


def _build_ranking_table(sweep: Sweep) -> Table:
    metric_labels = sweep.benchmark.headline_metrics
    has_refusals = any(entry.refused for entry in sweep.ranking)
    header = [add_qualifiers("Rank", sweep), *map(_get_factor_label, sweep.varied_factors), "Prompts"]
    header += [*metric_labels.values(), *(["Refused"] if has_refusals else [])]
    header += [f"{metric_labels[sweep.ranked_by]} from best", "Significance", "Significantly better than"]
    rows = []
    for rank, entry in enumerate(sweep.ranking, start=1):
        levels = [_format_level(entry.point[factor]) for factor in sweep.varied_factors]
        scores = [format_estimate(entry.metrics[metric]) for metric in metric_labels]
        refusals = [str(entry.refused)] if has_refusals else []
        difference, significance = _format_difference_from_best(entry.gap)
        worse_ranks = ", ".join(f"rank {worse_rank}" for worse_rank in entry.beats) or "none"
        comparison = [difference, "stopped" if entry.stopped_at else significance, worse_ranks]
        rows.append([str(rank), *levels, str(entry.stopped_at or sweep.prompts), *scores, *refusals, *comparison])
    return Table(header, rows, name_column_count=1 + len(sweep.varied_factors))


def _build_ranking_plot(sweep: Sweep) -> Plot:
    labels = []
    for entry in sweep.ranking:
        suffix = f" (stopped at {entry.stopped_at})" if entry.stopped_at else ""
        labels.append(_describe_point(entry.point, sweep.varied_factors) + suffix)
    series = _build_headline_series(sweep.benchmark, [entry.metrics for entry in sweep.ranking])
    title = f"Sweep, ranked by {sweep.benchmark.get_label(sweep.ranked_by)}"
    return Plot("sweep", title, "rows", "Score (%)", labels, series, format_plot_note(sweep))


def _build_effects_section(sweep: Sweep) -> list[Block]:
    rows = []
    for factor, effects in sweep.effects.items():
        for effect in effects:
            cells = [_get_factor_label(factor), _format_level(effect.level), f"{effect.value:.2f}"]
            rows.append(cells + _format_difference_from_best(effect.gap))
    metric_label = sweep.benchmark.get_label(sweep.ranked_by)
    blocks: list[Block] = [Heading("The effect of each setting")]
    if rows:
        header = [add_qualifiers("Setting", sweep), "Value", metric_label, "From best", "Significance"]
        blocks += [
            "Each score is averaged over the other settings in the grid.",
            Table(header, rows, name_column_count=2),
        ]
    if confounded := [_get_factor_label(factor) for factor in sweep.varied_factors if factor not in sweep.effects]:
        blocks.append(
            f"No effect is estimated for: {', '.join(confounded)}. The training runs have different weights or last "
            "steps, so these effects are confounded. Pass a --ckpt and a --step that every run has."
        )
    return blocks
