"""The sections of a run's report that compare it with published scores."""

from evals.checks.published import list_featured_results
from evals.records.summary import PublishedCheck, Summary, Verdict
from evals.reports.blocks import Block, Heading, Plot, Series, Table
from evals.reports.labels import (
    add_qualifiers,
    format_metric,
    format_plot_note,
    format_run_name,
)
from geneval2.scores.significance import POWER


def build_published_section(summary: Summary) -> list[Block]:
    """Return the headline metrics next to published ones, and the verdicts of --against."""
    benchmark = summary.benchmark
    check = get_displayed_check(summary)
    featured = list_featured_results(benchmark, summary.rewritten)
    if summary.custom_prompts or not (check or featured):
        return []
    metrics = benchmark.headline_metrics
    rows = [[format_run_name(summary), *(format_metric(summary, metric) for metric in metrics), "this run"]]
    if check and check.model not in [result.name for result in featured]:
        rows.append([check.model, *(format_published_value(check, metric) for metric in metrics), "published"])
    for result in sorted(featured, key=lambda result: -result.metrics[benchmark.primary_metric]):
        rows.append([result.label, *map(result.format_value, metrics), "published"])
    return [
        Heading("Published scores"),
        Table(["Model", *map(benchmark.get_full_label, metrics), "Source"], rows),
        *(_build_verdict_section(summary, check) if check else []),
    ]


def get_displayed_check(summary: Summary) -> PublishedCheck | None:
    """Return the result of --against, if the published scores are for the same kind of prompts as the run's."""
    check = summary.against
    return check if check and not summary.custom_prompts and check.rewritten == summary.rewritten else None


def format_published_value(check: PublishedCheck, metric: str) -> str:
    return f"{check.metrics[metric].published:.{check.decimals}f}" if metric in check.metrics else "–"


def format_verdict(summary: Summary, check: PublishedCheck) -> str:
    line = f"Against {check.model}: {check.verdict}"
    if check.verdict == Verdict.CONSISTENT:
        metric = summary.benchmark.primary_metric
        line += f", within ±{check.metrics[metric].tolerance:.1f} points of {summary.benchmark.get_label(metric)}"
    return f"{line} (as supplied)" if check.as_supplied else line


def _build_verdict_section(summary: Summary, check: PublishedCheck) -> list[Block]:
    """Return a row for each metric that has a verdict. The overview explains why the others have none."""
    results = {
        metric: result
        for metric, result in check.metrics.items()
        if result.verdict != Verdict.NOT_COMPARABLE and metric not in summary.lower_bounds
    }
    if not results:
        return []
    labels = list(map(summary.benchmark.get_label, results))
    rows = []
    for label, (metric, result) in zip(labels, results.items(), strict=True):
        values = [f"{result.measured:.2f}", format_published_value(check, metric), f"{result.difference:+.2f}"]
        rows.append([label, str(result.verdict), *values, f"±{result.tolerance:.2f}", f"{result.detectable:.2f}"])

    if check.replicate_count:
        variance_source = f"estimated from replicate images of {check.replicate_count} prompts"
    elif len(summary.provenance.seeds) > 1 and not summary.seeds_repeat:
        variance_source = "estimated from this run's seeds"
    else:
        variance_source = "bounded by the variance across prompts"
    method = (
        f"The tolerance covers the seed variance of both runs, {variance_source}, and is corrected for "
        f"{len(check.metrics)} comparisons."
    )
    title = f"Against {check.model}" if check.verdict == Verdict.NOT_COMPARABLE else format_verdict(summary, check)
    measured = add_qualifiers("Measured", summary)
    series = [Series("Measured − published", [result.difference for result in results.values()])]
    tolerances = [result.tolerance or 0 for result in results.values()]
    bands = Series("Tolerance", [], [(-tolerance, tolerance) for tolerance in tolerances])
    note = format_plot_note(summary, "A difference inside its band is consistent with the published score.")
    return [
        Heading(title),
        f"{method} The minimum detectable effect at {POWER:.0%} power is {next(iter(results.values())).detectable:.1f} "
        f"points for {labels[0]}. A smaller difference can pass as consistent. "
        f"The published scores are from {check.source}.",
        Table(["Metric", "Verdict", measured, "Published", "Difference", "Tolerance", "Detectable"], rows),
        Plot("against", title, "rows", "Difference (points)", labels, series, note, bands=bands),
    ]
