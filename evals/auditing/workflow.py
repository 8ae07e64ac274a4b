"""The three steps of `evals.audit`: writing a sample, and auditing runs with its labels or with reference runs."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from aurora.common.errors import InputError
from aurora.common.files import lock_directory, write_file, write_json
from aurora.common.records import to_json
from evals.auditing import sheet
from evals.auditing.corrections import LabelledRun, audit_gap, audit_run
from evals.auditing.draws import DRAW_FILE, DrawRecord, RunDraw, create_draw, list_items, read_draw
from evals.auditing.labels import Label, LabelFormat, read_labels
from evals.auditing.questions import QuestionTable
from evals.auditing.reference import describe_reference, read_reference_labels
from evals.checks.pairing import validate_pairable
from evals.records.audit import LabelCounts, PairAudit
from evals.records.output_directory import (
    AUDIT_FILE,
    REPORT_FILES,
    DirectoryKind,
    archive_results,
    file_contains_record,
    glob_files,
    lock_output_directory,
    replace_results,
)
from evals.records.reading import get_run_labels, read_run
from evals.records.run import escape_formula
from evals.records.summary import FORMAT_VERSION
from evals.reports.audit_report import AuditedRun, build_audit_report
from evals.reports.blocks import Block
from evals.reports.gallery import build_run_gallery, validate_no_thumbnail_lost
from evals.reports.output import write_report, write_run_report
from geneval2.scores.audit_sampling import LabelledSample

logger = logging.getLogger(__name__)

ITEM_LABELS_FILE = "item_labels.csv"  # A copy of the labels that quotes no prompt. --labels reads it too.

Tables = Mapping[str, QuestionTable]  # By the run's display name.


def read_question_tables(directories: Sequence[Path]) -> Tables:
    runs = [read_run(directory.absolute()) for directory in directories]
    if len(runs) == 2:
        validate_pairable(*runs)
    names = get_run_labels(directories, [run.record for run in runs])
    return dict(zip(names, map(QuestionTable, runs), strict=True))


def write_sample(tables: Tables, size: int, seed: int, directory: Path) -> list[Path]:
    """Write the draw and the labeller's files, and return the paths of the latter."""
    draw = create_draw(tables, size, seed)
    if any(len(run.indices) < size for run in draw.runs):
        logger.warning(f"A run has fewer than {size} questions, so all of its questions were drawn.")
    with lock_output_directory(directory, DirectoryKind.AUDIT):
        for name in (sheet.LABELS_FILE, ITEM_LABELS_FILE):
            sheet.validate_no_labels(directory / name)
        files = sheet.build_sheet_files(list(tables.values()), list_items(draw, tables), draw.id, directory.absolute())
        _write_draw(draw, directory)
        sheet.write_sheet_files(files, directory)
    return [directory / name for name in files]


def _write_draw(draw: DrawRecord, directory: Path) -> None:
    """Archive a different previous draw, whose labels may still be in a browser or in another directory."""
    path = directory / DRAW_FILE
    if path.exists() and not file_contains_record(path, to_json(draw)):
        archive_results(path, [sheet.PAGE_FILE], prefix="draw-")
    write_json(path, to_json(draw), indent=None)


def audit_labels(
    tables: Tables, path: Path, label_format: LabelFormat | None, labelled_by: str | None, directory: Path
) -> list[Block]:
    draw = read_draw(directory, path, tables)
    items = list_items(draw, tables)
    labels = read_labels(path, items, label_format)
    labelled_runs = []
    for run_index, table in enumerate(tables.values()):
        run_labels = {item.question_index: label for item, label in labels.items() if item.run_index == run_index}
        labelled_runs.append(_attach_labels(table, draw.runs[run_index], run_labels))
    rows = [[item.id, escape_formula(labels[item].text)] for item in items if item in labels]
    with lock_output_directory(directory, DirectoryKind.AUDIT, inputs=[path]):
        report = _write_audit(dict(zip(tables, labelled_runs, strict=True)), labelled_by, directory)
        _write_draw(draw, directory)
        if path.resolve() != (directory / ITEM_LABELS_FILE).resolve():
            write_file(directory / ITEM_LABELS_FILE, sheet.format_csv([["item", "label"], *rows]))
    return report


def _attach_labels(table: QuestionTable, draw: RunDraw, labels: Mapping[int, Label]) -> LabelledRun:
    values = np.array([labels[index].holds if index in labels else None for index in draw.indices], dtype=float)
    is_skipped = np.isin(draw.indices, list(labels)) & np.isnan(values)
    skipped_count = int(is_skipped.sum())
    counts = LabelCounts(
        labelled=len(labels) - skipped_count, skipped=skipped_count, unlabelled=len(draw.indices) - len(labels)
    )
    if not counts.labelled:
        raise InputError(f"No question of {table.run.folder} has an answer, so its score can't be corrected.")
    sample = LabelledSample.from_draw(table.scores, draw.to_arrays(), values, is_skipped)
    return LabelledRun(table, sample, counts, {index: label.text for index, label in labels.items()}, [])


def audit_references(
    tables: Tables, paths: Sequence[Path], size: int | None, seed: int, labelled_by: str | None, directory: Path
) -> list[Block]:
    """Label every question with the reference's score or, with `size`, only a draw of the questions."""
    references = list(map(read_run, paths))
    if len(references) == 2:
        validate_pairable(*references)
    draws = None if size is None else create_draw(tables, size, seed).runs
    labelled_runs = {}
    for run_index, (name, table) in enumerate(tables.items()):
        labels, warnings = read_reference_labels(table, references[run_index])
        if draws:
            draw = draws[run_index].to_arrays()
            sample = LabelledSample.from_draw(table.scores, draw, labels[draw.indices])
        else:
            sample = LabelledSample.from_census(table.scores, labels)
        counts = LabelCounts(labelled=sample.labelled_count, skipped=0, unlabelled=0)
        texts = {index: f"{label:.1%} from the second judge" for index, label in enumerate(labels)}
        labelled_runs[name] = LabelledRun(table, sample, counts, texts, warnings)
    with lock_output_directory(directory, DirectoryKind.AUDIT):
        return _write_audit(labelled_runs, labelled_by or describe_reference(references), directory)


def _write_audit(labelled_runs: Mapping[str, LabelledRun], labelled_by: str | None, directory: Path) -> list[Block]:
    runs = {name: audit_run(labelled, labelled_by) for name, labelled in labelled_runs.items()}
    audits = {name: each.audit for name, each in runs.items()}
    gap = audit_gap(*labelled_runs.values()) if len(runs) == 2 else None
    pair = PairAudit(format_version=FORMAT_VERSION, labelled_by=labelled_by, gap=gap, runs=audits)
    record = to_json(pair if len(runs) == 2 else next(iter(audits.values())))
    report = build_audit_report(runs, gap, directory)
    path = directory / AUDIT_FILE
    if path.exists() and not file_contains_record(path, record):
        archive_results(path, [*REPORT_FILES, DRAW_FILE, ITEM_LABELS_FILE])
    with replace_results(path, record):
        write_report(directory, report)
    for audited in runs.values():
        try:
            _add_to_run(audited)
        except (InputError, OSError) as error:  # The audit is complete, even if the run is read-only or locked.
            logger.warning(f"The report of {audited.run.folder} was not updated with the audit: {error}")
    return report


def _add_to_run(audited: AuditedRun) -> None:
    """Store the audit with its run, and rewrite the run's report if it has one. summary.json never changes."""
    directory = audited.run.folder
    with lock_directory(directory):
        run = read_run(directory)
        write_json(directory / AUDIT_FILE, to_json(audited.audit))
        if glob_files(directory, *REPORT_FILES):
            validate_no_thumbnail_lost(directory, build_run_gallery(run))
            write_run_report(run)
