"""Combining the sections and the Hub metadata of one or more benchmarks in a model card."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from aurora.common.errors import InputError
from evals.card.metadata import CardRun, is_eligible, select_card_run, update_metadata, validate_no_stale_metadata
from evals.card.sections import build_card_sections, list_section_headings
from evals.records.output_directory import get_unique_names
from evals.records.reading import get_run_labels
from evals.records.summary import Summary
from evals.reports.blocks import Block, Heading
from evals.tables.multi_benchmark import (
    PublishedRows,
    build_multi_benchmark_table,
    get_model_directory,
    group_runs_by_model,
    needs_several_columns,
)
from evals.tables.multi_benchmark_formats import build_blocks
from geneval2.benchmarks import BENCHMARKS
from geneval2.benchmarks.base import Benchmark


class BenchmarkRuns(NamedTuple):
    """One benchmark's runs. Both dictionaries are keyed by label."""

    summaries: dict[str, Summary]
    directory_names: dict[str, str]


RunGroups = Mapping[Benchmark, BenchmarkRuns]


def group_runs_by_benchmark(runs: Mapping[Path, Summary]) -> RunGroups:
    """Group the runs in the registry's order. With several benchmarks, a run is labeled for the --out that holds it."""
    benchmarks = {summary.benchmark for summary in runs.values()}
    groups = {}
    for benchmark in filter(benchmarks.__contains__, BENCHMARKS.values()):
        members = {directory: summary for directory, summary in runs.items() if summary.benchmark == benchmark}
        directories = [get_model_directory(*run) if len(benchmarks) > 1 else run[0] for run in members.items()]
        labels = get_run_labels(directories, list(members.values()))
        groups[benchmark] = BenchmarkRuns(
            dict(zip(labels, members.values(), strict=True)),
            dict(zip(labels, get_unique_names(directories), strict=True)),
        )
    return groups


def list_headings(groups: RunGroups) -> dict[str, str]:
    """Map each section's marker name to its heading in a new card."""
    headings = {name: heading for benchmark in groups for name, heading in list_section_headings(benchmark).items()}
    return headings | ({"headline": "# Results"} if len(groups) > 1 else {})


def build_sections(
    runs: Mapping[Path, Summary], groups: RunGroups, published: PublishedRows, plot_prefixes: Mapping[Benchmark, str]
) -> dict[str, list[Block]]:
    """Return the blocks for each marker name. With several benchmarks, the headline opens with a table of them all."""
    sections: dict[str, list[Block]] = {name: [] for name in list_headings(groups)}
    if needs_several_columns(list(runs.values())):
        sections["headline"] += build_blocks(build_multi_benchmark_table(runs, published={}))
    for benchmark, group in groups.items():
        if needs_several_columns(list(group.summaries.values())):
            continue  # Its own tables would put different judges' scores in one column.
        title = next(iter(group.summaries.values())).title
        for name, blocks in build_card_sections(*group, published[benchmark], plot_prefixes[benchmark]).items():
            has_heading = blocks and (len(groups) > 1 or benchmark.has_substitute_judge)
            sections[name] += [Heading(title, level=3), *blocks] if has_heading else blocks
    return sections


def update_all_metadata(
    text: str, runs: Mapping[Path, Summary], groups: RunGroups, model: str | None, entry: str | None
) -> str:
    """Return the card's text with one model's results in its front matter. The last two arguments are the flags'."""
    selected = _select_runs(runs, groups, model)
    for benchmark in groups:
        if benchmark in selected:
            label = selected[benchmark]
            text = update_metadata(text, CardRun(model or label, groups[benchmark].summaries[label], entry))
        else:
            validate_no_stale_metadata(text, benchmark)
    return text


def _select_runs(runs: Mapping[Path, Summary], groups: RunGroups, model: str | None) -> dict[Benchmark, str]:
    """Return the label of each benchmark's run for the Hub metadata. They are all runs of one model."""
    if len(groups) == 1:
        return {benchmark: label for benchmark, group in groups.items() if (label := select_card_run(*group, model))}

    models = [list(each.runs.values()) for each in group_runs_by_model(runs)]
    if model is None:
        named = [group.summaries[label] for group in groups.values() if (label := select_card_run(*group, None))]
    else:
        named = [
            summary
            for group in groups.values()
            for label, summary in group.summaries.items()
            if model in (label, group.directory_names[label])
        ]
    matches = [summaries for summaries in models if any(summary in named for summary in summaries)]
    if len(matches) > 1:
        raise InputError(
            "The runs for the Hub metadata belong to different models. Name a run of yours with --model, and give "
            "all its runs one --name."
        )
    # Without --model, a run whose scores were supplied or served is never selected.
    candidates = matches[0] if model and matches else named
    selected = {
        benchmark: label
        for benchmark, group in groups.items()
        for label, summary in group.summaries.items()
        if is_eligible(summary) and summary in candidates
    }
    if model and not selected:
        raise InputError(f"--model must name a model that has a comparable run on the original prompts. Got {model}.")
    return selected
