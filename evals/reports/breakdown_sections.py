"""The sections of a run's report that break its score down: by metric group, by topic and by count."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from evals.records.audit import RunAudit
from evals.records.run import Run
from evals.records.summary import Summary
from evals.reports.attribution import (
    format_correction,
)
from evals.reports.blocks import Block, Footnote, Heading, Link, Plot, Series, Table
from evals.reports.gallery import format_topic_filter, list_group_filters
from evals.reports.labels import (
    add_qualifiers,
    build_series,
    format_estimate,
    format_metric,
    format_plot_note,
    format_run_name,
)
from evals.reports.published_sections import (
    format_published_value,
    get_displayed_check,
)
from geneval2.benchmarks.base import CountOutcomes, Topic
from geneval2.scores.metrics import Estimate, select_group

MAX_EXPANDED_ROWS = 20  # The page collapses a longer topic table, and a topic plot shows no more rows.
MAX_BAR_LABEL_CHARACTERS = 100  # In all. Longer labels would overlap under bars, so they get rows.
MAX_INTERVAL_WIDTH = 90  # In points. The page hides a row with a wider interval, and plots omit it.
MIN_PROMPT_COUNT = 5  # The same goes for a row of fewer prompts, which can agree by chance and narrow its interval.
TOPIC_AXIS = "Mean atom score (%)"


def find_imprecise_rows(run: Run) -> set[str]:
    """Return the metrics, and the topics as KIND/NAME, that have too few prompts for a useful interval."""
    estimates = dict(run.record.metrics)
    for kind, topics in run.record.diagnosis.breakdown.items():
        estimates |= {f"{kind}/{name}": estimate for name, estimate in topics.items()}
    topic_scores = run.benchmark.compute_topic_scores(run.prompts, run.scores)
    scores = run.prompt_scores | {f"{kind}/{name}": each for (kind, name), each in topic_scores.items()}
    wide_rows = {key for key, estimate in estimates.items() if estimate.high - estimate.low > MAX_INTERVAL_WIDTH}
    return wide_rows | {key for key, each in scores.items() if len(each.weights) < MIN_PROMPT_COUNT}


def build_group_sections(summary: Summary, audit: RunAudit | None, imprecise_rows: Collection[str] = ()) -> list[Block]:
    """Return a table and a plot for each of the benchmark's metric groups that the run has."""
    blocks: list[Block] = []
    for name, group in summary.benchmark.metric_groups.items():
        if estimates := select_group(summary.metrics, name):
            hidden_names = [member for member in estimates if f"{name}/{member}" in imprecise_rows]
            table = _build_group_table(summary, name, estimates, audit)
            hidden_indices = list(map(list(estimates).index, hidden_names))
            blocks += [Heading(group.title), replace(table, hidden_indices=hidden_indices)]
            # A plot would show a lower bound as if it were the value.
            if not any(f"{name}/{member}" in summary.lower_bounds for member in estimates):
                blocks.append(_build_group_plot(summary, name, estimates, hidden_names))
    return blocks


def _build_group_table(summary: Summary, name: str, estimates: Mapping[str, Estimate], audit: RunAudit | None) -> Table:
    metrics = [f"{name}/{member}" for member in estimates]
    key = list_group_filters(summary.benchmark).get(name)
    header = [summary.benchmark.metric_groups[name].column, add_qualifiers("This run", summary)]
    columns: list[list[str | Link]] = [
        [Link(member, {key: member, "failures": "1"}) if key else member for member in estimates],
        [format_metric(summary, metric) for metric in metrics],
    ]
    if audit and audit.metrics.keys() & metrics:
        header.append("Corrected")
        columns.append([format_correction(audit.metrics.get(metric)) for metric in metrics])
    for title, values in summary.diagnosis.get_extra_columns(name).items():
        header.append(title)
        columns.append([format_estimate(values[member]) for member in estimates])
    if (check := get_displayed_check(summary)) and check.metrics.keys() & metrics:
        header.append(f"{check.model} (published)")
        columns.append([format_published_value(check, metric) for metric in metrics])
    return Table(header, list(zip(*columns, strict=True)))


def _build_group_plot(
    summary: Summary, name: str, estimates: Mapping[str, Estimate], hidden_names: Collection[str]
) -> Plot:
    group = summary.benchmark.metric_groups[name]
    members, note = _select_plot_labels(summary, estimates, hidden_names)
    metrics = [f"{name}/{member}" for member in members]
    series = [build_series(format_run_name(summary), [estimates[member] for member in members])]
    if (check := get_displayed_check(summary)) and check.metrics.keys() & metrics:
        published = [check.metrics[metric].published if metric in check.metrics else None for metric in metrics]
        series.append(Series(f"{check.model} (published)", published, published=True))
    if sum(map(len, members)) > MAX_BAR_LABEL_CHARACTERS:
        return Plot(name, group.title, "rows", group.axis, members, series, note)
    return Plot(name, group.title, "bars", group.axis, members, series, note, group.column)


def _select_plot_labels(
    summary: Summary, names: Collection[str], hidden_names: Collection[str]
) -> tuple[list[str], Footnote]:
    """Return the `names` to plot and the footnote. If all are hidden, all are plotted, and the page hides the plot."""
    note = format_plot_note(summary)
    if len(hidden_names) in (0, len(names)):
        return list(names), note
    legend = f"{note.legend} Omitted: {len(hidden_names)} with too few prompts for a useful interval."
    return [name for name in names if name not in hidden_names], replace(note, legend=legend)


def build_diagnosis_sections(
    summary: Summary, judge_errors: Collection[str], imprecise_rows: Collection[str]
) -> list[Block]:
    """Return each topic kind's breakdown, and the outcomes of the count questions."""
    blocks: list[Block] = []
    for kind in summary.benchmark.topic_kinds:
        if kind in summary.diagnosis.breakdown:
            blocks += _build_topic_section(summary, kind, judge_errors, imprecise_rows)
        if kind == "count" and summary.diagnosis.counting:
            blocks += _build_count_section(summary, summary.diagnosis.counting)
    return blocks


def _build_topic_section(
    summary: Summary, kind: str, judge_errors: Collection[str], imprecise_rows: Collection[str]
) -> list[Block]:
    benchmark = summary.benchmark
    estimates = summary.diagnosis.breakdown[kind]
    weak_names = summary.diagnosis.weaknesses.get(kind, [])
    is_ordinal = benchmark.topic_kinds[kind].is_ordinal
    names = list(estimates) if is_ordinal else sorted(estimates, key=lambda name: estimates[name].value)
    rows: list[list[str | Link]] = []
    for name in names:
        link = Link(name, {"topic": format_topic_filter(Topic(kind, name)), "failures": "1"})
        cause = "the judge's error" if f"{kind}/{name}" in judge_errors else "weak"
        finding = [cause if name in weak_names else ""] if weak_names else []
        rows.append([link, format_estimate(estimates[name]), *finding])
    header = [kind.capitalize(), add_qualifiers("This run", summary), *(["Finding"] if weak_names else [])]
    title = f"{benchmark.method or 'Score'} by {kind}"
    hidden_names = [name for name in names if f"{kind}/{name}" in imprecise_rows and name not in weak_names]
    is_long = len(names) - len(hidden_names) > MAX_EXPANDED_ROWS
    collapsed_label = f"The {len(rows)} {kind}s, worst first" if is_long else ""
    table = Table(header, rows, collapsed_label, hidden_indices=list(map(names.index, hidden_names)))
    blocks: list[Block] = [Heading(title), table]
    if plot_name := benchmark.topic_kinds[kind].plot_name:
        candidates, note = _select_plot_labels(summary, names, hidden_names)
        labels = candidates[:MAX_EXPANDED_ROWS]
        series = [build_series(format_run_name(summary), [estimates[name] for name in labels])]
        if is_ordinal:
            blocks.append(Plot(plot_name, title, "bars", TOPIC_AXIS, labels, series, note, f"Requested {kind}"))
        else:
            plot_title = title if labels == candidates else f"{title}: the lowest {len(labels)} of {len(candidates)}"
            blocks.append(Plot(plot_name, plot_title, "rows", TOPIC_AXIS, labels, series, note))
    return blocks


def _build_count_section(summary: Summary, outcomes: CountOutcomes) -> list[Block]:
    title = "Counts asked for and seen"
    totals = {
        "right": outcomes.right,
        "object missing": outcomes.missing,
        "too few": outcomes.too_few,
        "too many": outcomes.too_many,
    }
    rows = [[outcome, str(total), f"{total / sum(totals.values()):.0%}"] for outcome, total in totals.items()]
    blocks: list[Block] = [
        Heading(title),
        "An object is missing, and counts as 0 seen, if the judge counts zero or answers No to its presence.",
        Table(["Outcome", add_qualifiers("Questions", summary), "Fraction"], rows),
    ]
    # Up to release 0.3.0, `seen` ignored the presence questions. Its plot would contradict the table.
    if outcomes != CountOutcomes.from_frequencies(outcomes.seen):
        return blocks
    counts = range(max(max(requested, *row) for requested, row in outcomes.seen.items()) + 1)
    series = [Series(str(requested), [row.get(n, 0) for n in counts]) for requested, row in outcomes.seen.items()]
    note = format_plot_note(summary, "Cells count questions, shaded by fraction of the row. Boxed cells are right.")
    labels = list(map(str, counts))
    return [
        *blocks,
        Plot("counting", title, "grid", "Asked for", labels, series, note, "Seen by the judge (0: missing)"),
    ]
