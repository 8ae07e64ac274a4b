"""draw.json: which questions were drawn from which runs, and with what probabilities. It quotes no prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hashing import hash_json
from aurora.common.records import parse_record, to_json
from evals.auditing.items import Item
from evals.auditing.questions import QuestionTable
from evals.records.audit import RunFingerprint
from evals.records.summary import FORMAT_VERSION
from geneval2.scores.audit_sampling import Draw, draw_questions

DRAW_FILE = "draw.json"


@dataclass(frozen=True)
class RunDraw:
    fingerprint: RunFingerprint
    indices: list[int]  # Into the run's `QuestionTable`, in presentation order.
    probabilities: list[float]

    def to_arrays(self) -> Draw:
        return Draw(np.array(self.indices), np.array(self.probabilities))


@dataclass(frozen=True)
class DrawRecord:
    format_version: int
    seed: int
    runs: list[RunDraw]
    run_order: list[int]  # The run of each row of labels.csv.

    @property
    def id(self) -> str:
        return hash_json(to_json(self))


def create_draw(tables: Mapping[str, QuestionTable], size: int, seed: int) -> DrawRecord:
    """Draw `size` questions from each run. Their rows are interleaved, so the labeller can't tell the runs apart."""
    if size < 1:
        raise InputError(f"--sample must be at least 1. Got {size}.")
    runs = []
    for table in tables.values():
        draw = draw_questions(table.scores, table.overall_weights, size, seed)
        runs.append(RunDraw(RunFingerprint.from_run(table.run), draw.indices.tolist(), draw.probabilities.tolist()))
    run_indices = [run_index for run_index, run in enumerate(runs) for _ in run.indices]
    return DrawRecord(FORMAT_VERSION, seed, runs, np.random.default_rng(seed).permutation(run_indices).tolist())


def read_draw(directory: Path, labels_path: Path, tables: Mapping[str, QuestionTable]) -> DrawRecord:
    """Read the draw in `directory`, or else the one beside the labels, and verify that it is of these runs."""
    path = next(filter(Path.exists, [directory / DRAW_FILE, labels_path.with_name(DRAW_FILE)]), None)
    if path is None:
        raise InputError(
            f"Neither {directory} nor the directory of {labels_path} has the {DRAW_FILE} that --sample wrote. "
            "Pass the same --out as for --sample."
        )
    draw = parse_record(DrawRecord, read_json(path), path)
    if len(draw.runs) != len(tables):
        raise InputError(f"{path} is a draw from {len(draw.runs)} runs, not {len(tables)}. Pass the runs of --sample.")
    for run_draw, table in zip(draw.runs, tables.values(), strict=True):
        if not run_draw.fingerprint.matches_run(table.run):
            raise InputError(
                f"{path} was drawn from other scores or images than those of {table.run.folder}. Pass the runs of "
                "--sample in the same order or, if a run has changed, draw a new sample."
            )
    return draw


def list_items(draw: DrawRecord, tables: Mapping[str, QuestionTable]) -> list[Item]:
    """Return the rows of labels.csv, in order."""
    draw_id = draw.id
    named_tables = list(tables.items())
    remaining_indices = [iter(run.indices) for run in draw.runs]
    items = []
    for position, run_index in enumerate(draw.run_order):
        name, table = named_tables[run_index]
        question_index = next(remaining_indices[run_index])
        question = table.questions[question_index]
        atom = table.get_atom(question)
        cells = {
            "run": name,
            "prompt": table.get_prompt(question).text,
            "seed": str(table.run.seeds[question.seed_index]),
            "question": atom.question,
        }
        # The letter keeps a spreadsheet from reading an ID such as 12e3456789 as a number.
        items.append(Item(f"q{hash_json([draw_id, position])[:10]}", run_index, question_index, atom, cells))
    return items
