"""Finding the runs for a model card, and building its result sections from them and the published results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from aurora.common.errors import InputError, format_list
from evals.records.output_directory import ATOMS_FILE, SUMMARY_FILE, DirectoryKind, detect_directory_kind, glob_files
from evals.records.summary import Summary
from evals.reports.blocks import Block, Footnote, Plot, Series, Table, escape_markdown
from evals.tables.multi_benchmark import expand_run_directories
from evals.tables.rows import (
    MISSING,
    Group,
    Origin,
    Row,
    build_row_groups,
    get_common_benchmark,
    list_breakdown_metrics,
)
from geneval2.benchmarks.base import Benchmark, PublishedResult
from geneval2.scores.metrics import select_group, split_metric_name

PLOT_NOTE = "Error bars are 95% intervals over prompts. Published scores are from their sources, without intervals."
PLOT_SUFFIXES = {Group.ORIGINAL: "", Group.REWRITTEN: "-rewritten", Group.TRAINED: "-trained"}
MAX_PUBLISHED_BARS = 4  # More shades of gray and hatch patterns can't be distinguished.
DIRECTORY_NOTE = "(run folder {})"  # Stored in users' cards, where _has_row searches for it.
# These identify an unfinished or damaged run that was copied without its dotfiles.
_RUN_FILES = (SUMMARY_FILE, ATOMS_FILE, "answers.jsonl", "images/*/*-seed*.png")


def find_run_directories(paths: Sequence[Path], card_text: str) -> list[Path]:
    """Return the run directories in `paths`. Raise InputError if any is unfinished, as its rows would be erased.

    A directory that has a row in `card_text` counts as a run, even if it is now empty.
    """
    if not paths:
        raise InputError("--results needs a run directory, or a directory of them.")
    directories = [directory for path in paths for directory in _list_runs(path, card_text)]
    if unfinished := [str(directory) for directory in directories if not (directory / SUMMARY_FILE).exists()]:
        raise InputError(
            f"These runs are unfinished, so your model card is unchanged:{format_list(unfinished)}\n"
            "Rerun their commands to finish them, or pass only finished runs to --results."
        )
    return list(dict.fromkeys(directory.absolute() for directory in directories))


def _list_runs(path: Path, card_text: str) -> list[Path]:
    if not path.is_dir():
        raise InputError(f"{path} is not a directory. --results needs a run directory, or a directory of them.")
    if (path / SUMMARY_FILE).exists() or detect_directory_kind(path) == DirectoryKind.RUN:
        return [path]
    children = [each for child in sorted(path.iterdir()) for each in _expand_child(child)]
    runs = [child for child in children if _is_run(child) or _has_row(card_text, child.name)]
    if not runs:
        raise InputError(
            f"{path} contains no finished run, so your model card is unchanged. "
            f"--results needs a directory with a {SUMMARY_FILE}, or a directory of them."
        )
    return runs


def _expand_child(path: Path) -> list[Path]:
    """Return the runs in `path` if it is the --out of a run of several benchmarks, or else `path` itself."""
    return [each for each in expand_run_directories([path]) if _is_run(each)] or [path]


def _is_run(path: Path) -> bool:
    """Whether `path` is a run directory. A study also has a summary.json, so the directory's kind has priority."""
    kind = detect_directory_kind(path) if path.is_dir() else None
    return kind == DirectoryKind.RUN if kind else bool(glob_files(path, *_RUN_FILES))


def _has_row(card_text: str, directory_name: str) -> bool:
    cells = [f"| {escape_markdown(f'{directory_name} ({origin})')}" for origin in (Origin.MEASURED, Origin.SUPPLIED)]
    cells.append(f"{escape_markdown(DIRECTORY_NOTE.format(directory_name))} |")
    return any(cell in card_text for cell in cells)


def list_section_headings(benchmark: Benchmark) -> dict[str, str]:
    """Map each section's marker name to its heading in a new card."""
    headings = {name: f"## {group.card_heading or group.title}" for name, group in benchmark.metric_groups.items()}
    return {"headline": f"# {benchmark.title} results"} | headings


def build_card_sections(
    summaries: Mapping[str, Summary],
    directory_names: Mapping[str, str],
    published: Sequence[PublishedResult],
    plot_prefix: str,
) -> dict[str, list[Block]]:
    """Return the blocks for each marker name. `summaries` and `directory_names` are keyed by run label.

    Each group is ranked separately. Runs that aren't comparable get their own tables, and no rank or plot.
    """
    benchmark = get_common_benchmark(summaries.values())
    full_labels = list(map(benchmark.get_full_label, benchmark.headline_metrics))
    sections: dict[str, list[Block]] = {name: [] for name in list_section_headings(benchmark)}
    for group, rows in build_row_groups(summaries, published).items():
        is_ranked = group != Group.NOT_COMPARABLE
        cells = [_format_headline_cells(benchmark, row, directory_names) for row in rows]
        plot_names = {name: f"{plot_prefix}{benchmark.name}-{name}{PLOT_SUFFIXES.get(group)}" for name in sections}
        if is_ranked:
            ranking = [[str(i + 1), row.label, row.parameters or MISSING, *cells[i]] for i, row in enumerate(rows)]
            sections["headline"] += [
                Table(["Rank", "Model", "Denoiser", *full_labels, "Source"], ranking),
                f"Percent, ranked by {benchmark.get_label(benchmark.primary_metric)}. Measured rows give 95% intervals "
                "over prompts. Adjacent rows may not differ significantly.",
                _build_headline_plot(benchmark, rows, plot_names["headline"]),
            ]
        else:
            listing = [[row.label, *row_cells] for row, row_cells in zip(rows, cells, strict=True)]
            sections["headline"].append(Table([group, *full_labels, "Why"], listing))

        for name in benchmark.metric_groups:
            # Most publications give only the headline metrics.
            if detailed_rows := [row for row in rows if select_group(row.values, name)]:
                sections[name].append(_build_breakdown_table(benchmark, name, detailed_rows, is_ranked))
                if is_ranked:
                    sections[name].append(_build_breakdown_plot(benchmark, name, detailed_rows, plot_names[name]))
    return sections


def _format_headline_cells(benchmark: Benchmark, row: Row, directory_names: Mapping[str, str]) -> list[str]:
    """Return a row's scores, followed by its source and settings or by its caveats."""
    if row.published:
        details = f"Published in {row.source}" + (f". Settings: {row.settings}" if row.settings else "")
    else:
        details = row.source or f"Measured: {row.settings}"
        if directory_names.get(row.name, row.name) != row.name:
            details += " " + DIRECTORY_NOTE.format(directory_names[row.name])
    return [*map(row.format_cell, benchmark.headline_metrics), details]


def _build_headline_plot(benchmark: Benchmark, rows: Sequence[Row], plot_name: str) -> Plot:
    """Plot the headline metrics. Measured and published rows are separate series, so that their styles differ."""
    series = []
    for is_published in sorted({row.published for row in rows}):
        for metric, label in benchmark.headline_metrics.items():
            values = [row.values.get(metric) if row.published == is_published else None for row in rows]
            intervals = [None if is_published else row.intervals.get(metric) for row in rows]
            origin = Origin.PUBLISHED if is_published else Origin.MEASURED
            series.append(Series(f"{label}, {origin}", values, intervals, is_published))
    axis = f"{benchmark.method or 'Score'} (%)"
    return Plot(plot_name, benchmark.title, "rows", axis, [row.label for row in rows], series, Footnote(PLOT_NOTE))


def _build_breakdown_table(benchmark: Benchmark, group_name: str, rows: Sequence[Row], is_ranked: bool) -> Table:
    metrics = list_breakdown_metrics(benchmark, rows, group_name)
    labels = [row.label if is_ranked else f"{row.label}, not comparable" for row in rows]
    cells = [[split_metric_name(metric)[1], *(row.format_cell(metric) for row in rows)] for metric in metrics]
    return Table([benchmark.metric_groups[group_name].column, *labels], cells)


def _build_breakdown_plot(benchmark: Benchmark, group_name: str, ranked_rows: Sequence[Row], plot_name: str) -> Plot:
    """Plot every run, and the published rows that are nearest to the best run in the primary metric."""
    group = benchmark.metric_groups[group_name]
    primary = benchmark.primary_metric
    best_value = next((row for row in ranked_rows if not row.published), ranked_rows[0]).values[primary]
    published_rows = [row for row in ranked_rows if row.published]
    nearest = sorted(published_rows, key=lambda row: abs(row.values[primary] - best_value))
    rows = [row for row in ranked_rows if row not in nearest[MAX_PUBLISHED_BARS:]]
    metrics = list_breakdown_metrics(benchmark, rows, group_name)
    series = []
    for row in rows:
        values = [row.values.get(metric) for metric in metrics]
        series.append(Series(row.label, values, [row.intervals.get(metric) for metric in metrics], row.published))
    members = [split_metric_name(metric)[1] for metric in metrics]
    return Plot(plot_name, group.title, "bars", group.axis, members, series, Footnote(PLOT_NOTE), group.column)
