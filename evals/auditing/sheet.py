"""Writing the files that a labeller works with: labels.csv, and the labelling page."""

import csv
import logging
from collections.abc import Iterable, Sequence
from io import StringIO
from pathlib import Path

from aurora.common.errors import InputError
from aurora.common.files import write_file
from evals.auditing.items import AnswerKind, Item, get_answer_kind
from evals.auditing.labels import get_cell, read_rows
from evals.auditing.questions import QuestionTable
from evals.records.run import escape_formula, get_relative_link
from evals.reports.labelling_page import PageItem, find_scored_files, render_labelling_page
from geneval2.prompts.schema import Atom

logger = logging.getLogger(__name__)

LABELS_FILE = "labels.csv"
PAGE_FILE = "label.html"


def validate_no_labels(path: Path) -> None:
    """Raise an InputError unless `path` is absent, or is a table whose labels are all empty."""
    if not path.exists():
        return
    hint = "It would be overwritten, so choose another --out."
    try:
        rows = read_rows(path)
    except InputError as error:
        raise InputError(f"{path} may hold labels. {hint} {error}") from error
    if any(get_cell(row, "label") for row in rows):
        raise InputError(f"{path} holds labels. {hint}")


def build_sheet_files(
    tables: Sequence[QuestionTable], items: Sequence[Item], draw_id: str, directory: Path
) -> dict[str, bytes]:
    """Return the contents of LABELS_FILE and, if every run has images, of PAGE_FILE."""
    images = _find_images(tables, items)
    columns = ["item", *(["run"] if len(tables) > 1 else []), "prompt", "seed", *(["image"] if images else [])]
    columns.append("question")
    rows = []
    for item in items:
        image = get_relative_link(images[item], directory) if item in images else ""
        cells = item.cells | {"item": item.id, "image": image}
        rows.append([cells[column] if column == "seed" else escape_formula(cells[column]) for column in columns])
    files = {LABELS_FILE: format_csv([[*columns, "label"], *([*row, ""] for row in rows)])}
    if len(images) == len(items):
        page_items = [
            PageItem(images[item], item.atom.question, _get_control_kind(item.atom), row)
            for item, row in zip(items, rows, strict=True)
        ]
        files[PAGE_FILE] = render_labelling_page(page_items, [*columns, "label"], draw_id).encode()
    return files


def write_sheet_files(files: dict[str, bytes], directory: Path) -> None:
    (directory / PAGE_FILE).unlink(missing_ok=True)
    for name, content in files.items():
        write_file(directory / name, content)


def format_csv(rows: Iterable[Sequence[str]]) -> bytes:
    """Return CSV with the BOM that spreadsheets need to detect UTF-8."""
    csv.writer(buffer := StringIO()).writerows(rows)
    return buffer.getvalue().encode("utf-8-sig")


def _find_images(tables: Sequence[QuestionTable], items: Sequence[Item]) -> dict[Item, Path]:
    images: dict[Item, Path] = {}
    for run_index, table in enumerate(tables):
        run_items = [item for item in items if item.run_index == run_index]
        paths = find_scored_files(table.run, [table.questions[item.question_index][:2] for item in run_items])
        if paths is None:
            logger.warning(f"{table.run.folder} has no images, so there is no labelling page. Fill in {LABELS_FILE}.")
        else:
            images |= dict(zip(run_items, paths, strict=True))
    return images


def _get_control_kind(atom: Atom) -> AnswerKind:
    """A keypad would reveal that the expected answer is a number, unless the question asks for one."""
    kind = get_answer_kind(atom)
    return "text" if kind == "count" and "how many" not in atom.question.lower() else kind
