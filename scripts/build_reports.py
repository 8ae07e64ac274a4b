"""Regenerate from results/: the model card, the performance page, and the report of each sweep and study."""

import sys
from dataclasses import dataclass
from pathlib import Path

from aurora.common.cli import run_command
from aurora.common.files import read_json
from aurora.common.records import parse_record
from benchmarks.page import refresh_page
from evals import model_card
from evals.records.experiments import StudySummary
from evals.records.reading import read_sweep
from evals.reports.blocks import Block, Plot, to_markdown
from evals.reports.output import update_page
from evals.reports.study_report import build_study_report
from evals.reports.sweep_report import build_sweep_report


def build_report(path: Path) -> list[Block]:
    if path.name == "sweep.json":
        return build_sweep_report(read_sweep(path.parent))
    return build_study_report(parse_record(StudySummary, read_json(path), path))


@dataclass(frozen=True)
class Options:
    check: bool = False
    """Write nothing, and exit 1 if a report is stale."""


def main(options: Options) -> None:
    model_card.main(model_card.Options(check=options.check))
    refresh_page(options.check)
    # A study's summary.json is stored as study.json, so that the model card doesn't read it as a run's summary.
    for record_path in sorted([*Path("results").glob("*/sweep.json"), *Path("results").glob("*/study.json")]):
        blocks = build_report(record_path)
        report_path = Path("reports", record_path.parent.name, "report.md")
        plots = [block for block in blocks if isinstance(block, Plot)]
        update_page(report_path, to_markdown(blocks).encode(), plots, options.check)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
