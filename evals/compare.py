"""Compare runs with the first one, prompt by prompt."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from aurora.common.cli import run_command
from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from aurora.common.records import to_json
from evals.records.output_directory import (
    DirectoryKind,
    file_contains_record,
    get_default_directory,
    get_record_path,
    lock_output_directory,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Two or more run directories, with the same prompts, judge and protocol."""
    moved: int = 5
    """The number of most improved and of most worsened prompts to print. report.html lists all of them."""
    out: Path | None = None
    """The output directory. The default is under runs/."""


def main(options: Options) -> None:
    from evals.checks.pairing import compare_function_metrics, compare_topics, compare_with_first
    from evals.checks.shared_prompts import restrict_to_shared_prompts
    from evals.records.reading import get_run_labels, read_run
    from evals.records.summary import FORMAT_VERSION
    from evals.reports.blocks import Gallery, to_terminal
    from evals.reports.comparison_report import build_comparison_report
    from evals.reports.gallery import validate_no_thumbnail_lost
    from evals.reports.output import write_results
    from geneval2.scores.metrics import nest_metrics

    resolved_paths = [str(path.resolve()) for path in options.runs]
    if len(set(resolved_paths)) < max(2, len(resolved_paths)):
        raise InputError(f"Expected two or more different run directories, got: {', '.join(map(str, options.runs))}")
    stored_runs = restrict_to_shared_prompts(list(map(read_run, options.runs)))
    labels = get_run_labels(options.runs, [run.record for run in stored_runs])
    runs = dict(zip(labels, stored_runs, strict=True))
    gaps = compare_with_first(runs)
    topic_gaps = {label: compare_topics(stored_runs[0], runs[label]) for label in gaps}
    function_gaps = {label: compare_function_metrics(stored_runs[0], runs[label]) for label in gaps}
    record = {
        "format_version": FORMAT_VERSION,
        "baseline": labels[0],
        "differences": {
            label: nest_metrics({metric: to_json(gap) for metric, gap in (gaps[label] | function_gaps[label]).items()})
            for label in gaps
        },
        "breakdown": {
            label: nest_metrics({"/".join(topic): to_json(gap) for topic, gap in topic_gaps[label].items()})
            for label in gaps
        },
        "provenance": {label: to_json(run.provenance) for label, run in runs.items()},
    }

    output_directory = options.out or get_default_directory("compare", hash_json(resolved_paths))
    with lock_output_directory(output_directory, DirectoryKind.COMPARISON):
        report = build_comparison_report(runs, gaps, topic_gaps, function_gaps, max(0, options.moved), output_directory)
        if file_contains_record(get_record_path(output_directory, DirectoryKind.COMPARISON), record):
            [gallery] = [block for block in report if isinstance(block, Gallery)]
            validate_no_thumbnail_lost(output_directory, gallery.data)
        # A previous comparison needs no archive, because it can be recomputed from its runs.
        write_results(output_directory, DirectoryKind.COMPARISON, record, report, archive_previous=False)
    print(to_terminal(report))
    logger.info(f"\nWrote {output_directory}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
