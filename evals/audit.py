"""Audit the judge: estimate the scores that a person, or a second judge, would have given a run.

Draw questions with --sample, answer them, and pass the answers with --labels. Or pass --reference, and label nothing.
"""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from aurora.common.cli import run_command
from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from evals.records.output_directory import get_default_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """A run directory. With two, the audit also tests whether the gap between them survives."""
    sample: int | None = None
    """Draw this many questions from each run, and write labels.csv and the labelling page."""
    seed: int = 0
    """The seed of the draw."""
    labels: Path | None = None
    """A filled or partly filled labels.csv."""
    label_format: Literal["answers", "correctness"] | None = None
    """Whether the labels 1 and 0 are answers, or say if the expected answer holds. Needed only if that is ambiguous."""
    reference: tuple[Path, ...] = ()
    """For each run, a run of its images with a second judge. It labels every question, or those of --sample."""
    labelled_by: str | None = None
    """Who labelled the questions. Reports show it with the corrected score."""
    out: Path | None = None
    """The output directory. Use the same one for --sample and --labels. The default is under runs/."""

    def validate_flags(self) -> None:
        if len(self.runs) not in (1, 2) or len({path.resolve() for path in self.runs}) < len(self.runs):
            raise InputError(f"Expected one run directory, or two different ones. Got: {list(map(str, self.runs))}.")
        if self.labels and (self.reference or self.sample is not None):
            raise InputError("--labels can't be combined with --sample or --reference. It uses the recorded draw.")
        if not (self.labels or self.reference or self.sample is not None):
            raise InputError("Pass --sample N to draw questions, --labels FILE to read answers, or --reference RUN.")
        if self.reference and len(self.reference) != len(self.runs):
            raise InputError(f"--reference needs one directory for each of the {len(self.runs)} runs, in their order.")
        if self.label_format and not self.labels:
            raise InputError("--label-format applies only to --labels.")
        if self.labelled_by and not (self.labels or self.reference):
            raise InputError("--labelled-by applies only to --labels and --reference. Pass it with the labels.")
        if self.seed < 0:
            raise InputError(f"--seed must be at least 0. Got {self.seed}.")


def main(options: Options) -> None:
    from evals.auditing import workflow
    from evals.reports.blocks import to_terminal

    options.validate_flags()
    directory = options.out or get_default_directory("audit", hash_json([str(run.resolve()) for run in options.runs]))
    tables = workflow.read_question_tables(options.runs)
    if options.labels:
        report = workflow.audit_labels(tables, options.labels, options.label_format, options.labelled_by, directory)
    elif options.reference:
        report = workflow.audit_references(
            tables, options.reference, options.sample, options.seed, options.labelled_by, directory
        )
    else:
        assert options.sample is not None
        paths = workflow.write_sample(tables, options.sample, options.seed, directory)
        print(*paths, sep="\n")
        logger.info("\nAnswer the questions. Then rerun with --labels FILE in place of --sample, and the same --out.")
        return
    print(to_terminal(report))
    logger.info(f"\nWrote {directory}. Open {directory / 'report.html'} for the gallery of disagreements.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
