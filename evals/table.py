"""Rank runs, and print them with published results as a LaTeX, Markdown or CSV table."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from aurora.common.cli import run_command
from aurora.common.errors import InputError
from aurora.common.files import write_file
from evals.records.output_directory import OUTPUT_PATTERNS, detect_directory_kind, glob_files
from evals.tables.flags import PublishedFlags

if TYPE_CHECKING:
    from evals.checks.ranking import Rank
    from evals.records.reading import ScoredSummary
    from evals.records.summary import Summary

logger = logging.getLogger(__name__)

FORMAT_BY_SUFFIX = {".tex": "latex", ".md": "markdown", ".csv": "csv"}


@dataclass(frozen=True, kw_only=True)
class Options(PublishedFlags):
    runs: Positional[tuple[Path, ...]] = ()
    """Run directories, or directories to search for runs. A run's label is its --name, or else its directory's name.
    Runs of several benchmarks give a row for each model and a column for each benchmark."""
    benchmark: str | None = None
    """Include only the runs of this benchmark."""
    format: Literal["latex", "markdown", "csv"] | None = None
    """By default, the format that the suffix of --out implies, or else Markdown."""
    skills: bool = False
    """Add a column for each skill."""
    atomicity: bool = False
    """Add a column for each atomicity."""
    no_intervals: bool = False
    """Omit the 95% intervals."""
    out: Path | None = None
    """The file to write. By default, the table is printed."""


def validate_output_path(out: Path, options: Options, directories: Sequence[Path]) -> None:
    if out.is_dir():
        raise InputError(f"--out must be a file, such as {out / 'table.tex'}, but {out} is a directory.")
    if not out.exists():
        return
    if detect_directory_kind(out.parent):  # Such as a sweep or an unfinished run, which `directories` lacks.
        directories = [*directories, out.parent]
    inputs = [*options.published_file, *(path for run in directories for path in glob_files(run, *OUTPUT_PATTERNS))]
    if out.resolve() in map(Path.resolve, inputs):
        raise InputError(f"{out} is an input or a part of a run, and would be overwritten. Choose another --out.")


def select_benchmark_runs(runs: Mapping[Path, "ScoredSummary"], name: str) -> dict[Path, "ScoredSummary"]:
    from geneval2.benchmarks import get_benchmark

    benchmark = get_benchmark(name)
    selected = {directory: run for directory, run in runs.items() if run.summary.benchmark == benchmark}
    if not selected:
        raise InputError(f"None of the {len(runs)} runs is of {benchmark.title}. Pass such runs, or omit --benchmark.")
    logger.info(f"--benchmark {benchmark.name} selects {len(selected)} of the {len(runs)} runs.")
    return selected


def format_benchmark_table(
    options: Options, runs: Mapping[Path, "Summary"], ranks: Mapping[Path, "Rank"], table_format: str
) -> str:
    """Return the table of one benchmark, with a row for each run."""
    from evals.tables.formats import ResultsTable, format_csv, format_latex, format_markdown
    from evals.tables.rows import get_common_benchmark, list_breakdown_metrics, list_function_columns
    from evals.tables.sections import build_sections

    summaries = list(runs.values())
    benchmark = get_common_benchmark(summaries)
    sections = build_sections(runs, ranks, options.select_published_rows(summaries))
    if not sections:
        raise InputError("The table would have no rows. Pass a run directory, or select rows with --published.")

    rows = [row for members in sections.values() for row in members]
    labels = {
        metric: (summaries[0] if summaries else benchmark).get_label(metric) for metric in benchmark.headline_metrics
    }
    for metric_group, is_requested in (("skills", options.skills), ("atomicity", options.atomicity)):
        if is_requested and metric_group in benchmark.metric_groups:
            labels |= {
                each: benchmark.get_label(each) for each in list_breakdown_metrics(benchmark, rows, metric_group)
            }
    labels = {metric: label[:1].upper() + label[1:] for metric, label in labels.items()}
    labels |= {column: column for column in list_function_columns(summaries).values()}
    table = ResultsTable(benchmark, sections, list(labels), not options.no_intervals, labels)
    return {"latex": format_latex, "markdown": format_markdown, "csv": format_csv}[table_format](table)


def format_multi_benchmark_table(
    options: Options, runs: Mapping[Path, "Summary"], ranks: Mapping[Path, "Rank"], table_format: str
) -> str:
    """Return the table with a row for each model and a column for each benchmark."""
    from evals.tables.multi_benchmark import build_multi_benchmark_table
    from evals.tables.multi_benchmark_formats import format_csv, format_latex, format_markdown

    if options.skills or options.atomicity:
        raise InputError("--skills and --atomicity need runs of one benchmark. Omit them, or pass --benchmark.")
    published = options.select_rows_by_benchmark(runs.values())
    table = build_multi_benchmark_table(runs, published, not options.no_intervals, ranks)
    is_requested = not {name.lower() for name in options.published} <= {"featured", "none"}
    if is_requested and not any(row.first_result.published for row in table.rows):
        logger.warning("No published row is shown, because no column that has one uses the official judge and prompts.")
    return {"latex": format_latex, "markdown": format_markdown, "csv": format_csv}[table_format](table)


def main(options: Options) -> None:
    from evals.checks.ranking import compute_ranks
    from evals.reports.latex import CODE_POINT
    from evals.tables.discovery import read_runs
    from evals.tables.multi_benchmark import needs_several_columns

    scored_runs = read_runs(options.runs)
    if options.out:
        validate_output_path(options.out, options, list(scored_runs))
    if options.benchmark:
        scored_runs = select_benchmark_runs(scored_runs, options.benchmark)
    runs = {directory: run.summary for directory, run in scored_runs.items()}
    table_format = options.format or FORMAT_BY_SUFFIX.get(options.out.suffix.lower() if options.out else "", "markdown")
    format_table = (
        format_multi_benchmark_table if needs_several_columns(list(runs.values())) else format_benchmark_table
    )
    text = format_table(options, runs, compute_ranks(scored_runs), table_format)

    if table_format == "latex" and (code_points := dict.fromkeys(CODE_POINT.findall(text))):
        logger.warning(f"LaTeX's standard fonts lack {', '.join(code_points)}, so the table shows those code points.")
    if options.out:
        encoding = "utf-8-sig" if table_format == "csv" else "utf-8"  # Excel needs a byte order mark to detect UTF-8.
        write_file(options.out, text.encode(encoding, errors="backslashreplace"))
        logger.info(f"Wrote {options.out}.")
    else:
        print(text, end="")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
