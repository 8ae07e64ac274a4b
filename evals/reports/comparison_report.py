"""The report of a comparison. The first run is the baseline."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from aurora.common.files import copy_file
from aurora.common.hashing import hash_file
from evals.checks.gate import list_exact_metrics
from evals.checks.pairing import describe_changes
from evals.records.experiments import Gap
from evals.records.function_metrics import choose_decimals
from evals.records.run import Run
from evals.reports.blocks import Block, Bullets, Gallery, Heading, ImageCell, Link, Notice, Plot, Table
from evals.reports.comparison_gallery import PromptChange, build_comparison_gallery, find_prompt_changes
from evals.reports.gallery import (
    ImagePaths,
    format_topic_filter,
    get_counted_scores,
    get_scored_images,
    list_group_filters,
)
from evals.reports.labels import (
    NOT_COMPARABLE,
    add_qualifiers,
    build_series,
    format_difference_cells,
    format_estimate,
    format_function_metric,
    format_metric,
    format_plot_note,
    merge_warnings,
)
from evals.reports.run_differences import build_provenance_blocks, describe_provenance_changes
from evals.reports.run_report import list_warnings
from geneval2.benchmarks.base import Benchmark, Topic
from geneval2.scores.metrics import split_metric_name

LARGE_CHANGE_POINTS = 10


def build_comparison_report(
    runs: Mapping[str, Run],
    gaps: Mapping[str, Mapping[str, Gap]],
    topic_gaps: Mapping[str, Mapping[Topic, Gap]],
    function_gaps: Mapping[str, Mapping[str, Gap]],
    max_prompt_count: int,
    output_directory: Path,
) -> list[Block]:
    """Return the report. `runs` is keyed by label, and the three maps of gaps have every run but the first."""
    baseline_name, baseline = next(iter(runs.items()))
    benchmark = baseline.benchmark
    metric = next(iter(list_exact_metrics(*runs.values())), benchmark.primary_metric)
    changes = {name: find_prompt_changes(baseline, runs[name], metric) for name in gaps}
    blocks: list[Block] = [Heading(f"{baseline.record.title} comparison", 1)]
    blocks += merge_warnings({name: list_warnings(run.record) for name, run in runs.items()})
    if reasons := list(dict.fromkeys(reason for run in runs.values() for reason in run.record.reasons)):
        blocks.append(Notice(NOT_COMPARABLE, reasons))
    for name in gaps:
        label = add_qualifiers(name, runs[name].record)
        headline_sentences = [
            "{} changed by {}, which is {}.".format(benchmark.get_label(key), *format_difference_cells(gaps[name][key]))
            for key in list_exact_metrics(baseline, runs[name])
        ]
        findings = [
            " ".join(headline_sentences),
            *describe_changes(benchmark, topic_gaps[name]),
            _describe_prompt_changes(changes[name], benchmark.get_label(metric), len(baseline.prompts)),
            describe_provenance_changes(baseline.record, runs[name].record),
        ]
        blocks += [
            Heading(f"What changed from {add_qualifiers(baseline_name, baseline.record)} to {label}"),
            Bullets(findings),
            Link(f"See the prompts that changed in {name}", {"run": name}),
            *_build_topic_table(name, label, topic_gaps[name]),
        ]
    prompt_tables = _build_prompt_tables(runs, changes, metric, max_prompt_count, output_directory)
    gallery = Gallery(build_comparison_gallery(runs, metric, output_directory), prompt_tables)
    blocks += [*_build_run_overview(runs), *_build_difference_sections(runs, gaps)]
    return [*blocks, *_build_function_section(runs, function_gaps), gallery]


def _describe_prompt_changes(changes: Sequence[PromptChange], metric_label: str, prompt_count: int) -> str:
    drops = [-change.difference for change in changes if change.difference < 0]
    gains = [change.difference for change in changes if change.difference > 0]
    large_drops, large_gains = (sum(size > LARGE_CHANGE_POINTS for size in sizes) for sizes in (drops, gains))
    return (
        f"Of {prompt_count} prompts, {len(drops)} got worse in {metric_label} ({large_drops} by over "
        f"{LARGE_CHANGE_POINTS} points) and {len(gains)} got better ({large_gains} by over {LARGE_CHANGE_POINTS})."
    )


def _build_change_link(text: str, filters: Mapping[str, str], gap: Gap) -> Link:
    """Return a link to the gallery that lists the largest changes in the direction of `gap` first."""
    return Link(text, {**filters, "order": "worst" if gap.value < 0 else "best"})


def _build_topic_table(name: str, label: str, gaps: Mapping[Topic, Gap]) -> list[Block]:
    rows: list[list[str | Link]] = []
    for topic, gap in sorted(gaps.items(), key=lambda item: item[1].value):
        if gap.is_significant:
            link = _build_change_link(topic.name, {"run": name, "topic": format_topic_filter(topic)}, gap)
            rows.append([topic.kind, link, format_estimate(gap, "+")])
    header = ["Kind", "Changed significantly", f"Difference in {label}"]
    collapsed_label = "The significant changes, with their intervals"
    return [Table(header, rows, collapsed_label, name_column_count=2)] if rows else []


def _build_run_overview(runs: Mapping[str, Run]) -> list[Block]:
    baseline = next(iter(runs.values()))
    benchmark = baseline.benchmark
    rows = []
    for name, run in runs.items():
        scores = [format_metric(run.record, metric) for metric in benchmark.headline_metrics]
        rows.append([add_qualifiers(name, run.record), str(len(run.seeds)), *scores])
    headline_labels = " or ".join(benchmark.headline_metrics.values())
    method = (
        f"Differences are in points, paired over {len(baseline.prompts)} prompts, each with its 95% interval. "
        f"A difference in {headline_labels} is significant if its interval excludes zero."
    )
    if benchmark.metric_groups:
        method += " The other metrics must also pass Holm's correction for multiple comparisons."
    return [
        Heading("The runs"),
        Table(["Run", "Seeds", *map(benchmark.get_full_label, benchmark.headline_metrics)], rows),
        f"{benchmark.description} {method}".strip(),
        *build_provenance_blocks({name: run.record for name, run in runs.items()}),
    ]


def _build_difference_sections(runs: Mapping[str, Run], gaps: Mapping[str, Mapping[str, Gap]]) -> list[Block]:
    baseline_name, baseline = next(iter(runs.items()))
    run_labels = {name: add_qualifiers(name, run.record) for name, run in runs.items()}
    blocks: list[Block] = []
    for name, run_gaps in gaps.items():
        rows: list[list[str | Link]] = []
        for metric, gap in run_gaps.items():
            values = [f"{run.prompt_scores[metric].value:.2f}" for run in (baseline, runs[name])]
            rows.append(
                [_build_metric_cell(baseline.benchmark, metric, name, gap), *values, *format_difference_cells(gap)]
            )
        header = ["Metric", run_labels[baseline_name], run_labels[name], "Difference", "Significance"]
        blocks += [Heading(f"{name} against {baseline_name}"), Table(header, rows)]

    # The footnote has the strongest caveat: a demo's notice, or else a run's reasons for not being comparable.
    summaries = [run.record for run in runs.values()]
    least_comparable = min(summaries, key=lambda summary: (summary.notice is None, summary.comparable))
    note = format_plot_note(least_comparable, "Paired 95% intervals.")
    lower_bounds = {metric for summary in summaries for metric in summary.lower_bounds}
    metrics = [metric for metric in baseline.prompt_scores if metric not in lower_bounds]
    series = [build_series(run_labels[name], [gaps[name][metric] for metric in metrics]) for name in gaps]
    labels = list(map(baseline.benchmark.get_label, metrics))
    axis = f"Points above {baseline_name}"
    return [*blocks, Plot("differences", "Paired differences", "rows", axis, labels, series, note)]


def _build_metric_cell(benchmark: Benchmark, metric: str, run_name: str, gap: Gap) -> str | Link:
    """Return the label of `metric`, as a link to its changes in `run_name` if the gallery can filter by it."""
    group, member = split_metric_name(metric)
    key = list_group_filters(benchmark).get(group)
    label = benchmark.get_label(metric)
    return _build_change_link(label, {"run": run_name, key: member}, gap) if key else label


def _build_function_section(runs: Mapping[str, Run], gaps: Mapping[str, Mapping[str, Gap]]) -> list[Block]:
    baseline_name, baseline = next(iter(runs.items()))
    rows = []
    for name, run_gaps in gaps.items():
        for metric, gap in run_gaps.items():
            values = [format_function_metric(run.record.function_metrics[metric]) for run in (baseline, runs[name])]
            difference = format_difference_cells(gap, choose_decimals(gap.value, (gap.low, gap.high)))
            rows.append([metric, add_qualifiers(name, runs[name].record), *values, *difference])
    header = ["Function", "Run", add_qualifiers(baseline_name, baseline.record), "Value", "Difference", "Significance"]
    method = "Differences are on each function's own scale, paired over the prompts that have a value in both runs."
    return [Heading("Metric functions"), method, Table(header, rows, name_column_count=2)] if rows else []


def _build_prompt_tables(
    runs: Mapping[str, Run], changes: Mapping[str, Sequence[PromptChange]], metric: str, max_count: int, directory: Path
) -> list[Block]:
    """Return tables of each run's most improved and most worsened prompts, with their images."""
    baseline_name, baseline = next(iter(runs.items()))
    paths = {name: get_scored_images(run) for name, run in runs.items()}
    blocks: list[Block] = []
    for name, run_changes in changes.items():
        pair = (baseline_name, name)
        header = ["Prompt", baseline.benchmark.get_label(metric), "Seed", "Question that changed most"]
        header += [add_qualifiers(each, runs[each].record) for each in pair if runs[each].images]
        improved = [change for change in reversed(run_changes) if change.difference > 0]
        worsened = [change for change in run_changes if change.difference < 0]
        for direction, selected in (("improved", improved[:max_count]), ("worsened", worsened[:max_count])):
            rows = []
            for change in selected:
                images = [
                    _copy_image(paths[each], seed_index, change.prompt_index, directory)
                    for each, seed_index in zip(pair, change.seed_indices, strict=True)
                    if runs[each].images
                ]
                rows.append([*_format_change_cells(baseline, runs[name], change), *images])
            if rows:
                blocks += [Heading(f"Prompts that {direction} most in {name}"), Table(header, rows)]
    return blocks


def _format_change_cells(baseline: Run, run: Run, change: PromptChange) -> list[str]:
    old, new = change.seed_indices
    prompt = baseline.prompts[change.prompt_index]
    atom = prompt.atoms[change.atom_index]
    before = 100 * get_counted_scores(baseline, old, change.prompt_index)[change.atom_index]
    after = 100 * get_counted_scores(run, new, change.prompt_index)[change.atom_index]
    return [
        prompt.text,
        f"{change.before:.1f} → {change.after:.1f}",
        " → ".join(map(str, dict.fromkeys([baseline.seeds[old], run.seeds[new]]))),
        f"{atom.question} ({atom.answer}) {before:.1f} → {after:.1f}",
    ]


def _copy_image(paths: ImagePaths | None, seed_index: int, prompt_index: int, directory: Path) -> ImageCell | str:
    """Copy an image into the report's directory, so that report.md doesn't depend on the runs' directories."""
    if not (paths and paths[seed_index][prompt_index].is_file()):
        return "no image"
    path = paths[seed_index][prompt_index]
    link = f"images/{hash_file(path)[:16]}{path.suffix}"
    copy_file(path, directory / link)
    return ImageCell(link)
