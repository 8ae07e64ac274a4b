"""Rebuild a stored run's report, with this release's breakdowns. Nothing is generated or judged."""

import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from aurora.common.cli import run_command
from evals.records.output_directory import ATOMS_FILE, lock_output_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    run: tyro.conf.Positional[Path]
    """A finished run's directory."""
    name: str | None = None
    """A new label for the run, in its report and in every table."""


def main(options: Options) -> None:
    from evals.records.audit import find_audit
    from evals.records.reading import read_run
    from evals.records.run import add_diagnosis, write_atoms
    from evals.records.writing import update_summary
    from evals.reports.blocks import to_terminal
    from evals.reports.gallery import build_run_gallery, validate_no_thumbnail_lost
    from evals.reports.output import write_run_report
    from evals.reports.run_report import build_terminal_report

    read_run(options.run)  # Validate first, because locking would write into a directory that isn't a run.
    with lock_output_directory(options.run):
        run = add_diagnosis(read_run(options.run.absolute()))
        run = replace(run, record=replace(run.record, name=options.name or run.record.name))
        validate_no_thumbnail_lost(options.run, build_run_gallery(run))
        # ATOMS_FILE is the only copy of the judge's answers, so it is rewritten only if they could be read from it.
        if (run.folder / ATOMS_FILE).exists() and (run.greedy or not run.provenance.judge):
            write_atoms(run)
        update_summary(run, write_run_report)
    print(to_terminal(build_terminal_report(run.record, find_audit(run))))
    logger.info(f"\nWrote {options.run / 'report.html'}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
