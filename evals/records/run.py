"""A finished run in memory, and atoms.csv, its table with a row for each atom and seed."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import StringIO
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from aurora.common.errors import InputError
from aurora.common.files import read_text, write_file
from aurora.common.records import to_json
from evals.records.function_metrics import FunctionValues
from evals.records.output_directory import ATOMS_FILE
from evals.records.summary import Provenance, Summary
from geneval2.benchmarks.base import Benchmark
from geneval2.prompts.schema import Prompt
from geneval2.scores.metrics import PromptScores, compute_best_of_n, estimate_interval
from geneval2.scores.score_lists import ScoreLists, SeenLists
from geneval2.synthetic.counting import DrawnCounts, tally_drawn_counts

if TYPE_CHECKING:  # Importing pandas would add half to the startup time of every command.
    import pandas as pd

FORMULA_PREFIX = r"\s*[=+\-@]"  # A spreadsheet evaluates such text unless it has a leading quote.


@dataclass(frozen=True)
class Replicates:
    """The scores of a second seed on some of a run's prompts. They measure seed noise, and enter no metric."""

    seed: int
    indices: Annotated[list[int], Field(alias="rows")]  # Into the run's prompts.
    scores: ScoreLists


@dataclass(frozen=True)
class Run:
    """A finished evaluation, as `evaluate` returns it."""

    folder: Path
    record: Summary
    prompts: Sequence[Prompt]
    scores: Sequence[ScoreLists]  # [seed][prompt][atom]
    images: Sequence[Sequence[Path]] | None = None  # [seed][prompt]
    greedy: Sequence[Sequence[Sequence[str]]] | None = None  # The judge's greedy replies, [seed][prompt][atom].
    previews: Sequence[Sequence[Path]] | None = None  # Small copies of the judged images, [seed][prompt].
    rewrites: Mapping[str, str] | None = None  # From each prompt to the text that generated its images.
    seen: Sequence[SeenLists] | None = None  # The judge's predicted counts, [seed][prompt][atom].
    replicates: Replicates | None = None
    function_values: Mapping[str, FunctionValues] = field(default_factory=dict)  # Of each metric function, by name.

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json, for the Python API. Internal code reads `record`."""
        return to_json(self.record)

    @property
    def benchmark(self) -> Benchmark:
        return self.record.benchmark

    @property
    def provenance(self) -> Provenance:
        return self.record.provenance

    @property
    def seeds(self) -> list[int]:
        return self.provenance.seeds

    @cached_property
    def prompt_scores(self) -> dict[str, PromptScores]:
        return self.benchmark.compute_metrics(self.prompts, self.scores)

    def metrics(self, prefix: str | None = None) -> dict[str, float]:
        """Flatten the metrics for an experiment tracker.

        Args:
            prefix: Prepended to every key. The default is the benchmark's name and a slash.

        Returns:
            Values in percent, such as {"geneval2/gm": 10.8, "geneval2/skills/count": 33.3}. A metric function's
            value is on its own scale.
        """
        values = {metric: estimate.value for metric, estimate in self.record.metrics.items()}
        values |= {name: metric.value for name, metric in self.record.function_metrics.items()}
        if self.record.twin:
            values |= {f"twin_gap/{metric}": result.gap.value for metric, result in self.record.twin.metrics.items()}
        if self.record.refused:
            values["refused"] = self.record.refused
        prefix = f"{self.benchmark.name}/" if prefix is None else prefix
        return {prefix + name: value for name, value in values.items()}

    def was_refused(self, seed_index: int, prompt_index: int) -> bool:
        """Return whether the model refused this image, which then scores exactly 0 on every atom."""
        if not self.record.refused or self.was_omitted(seed_index, prompt_index):
            return False
        # With binary scores, a judged image can also score 0, but the judge then gave a reply.
        replies = self.greedy[seed_index][prompt_index] if self.greedy and self.benchmark.has_binary_scores else []
        return not any(self.scores[seed_index][prompt_index]) and not any(replies)

    def was_omitted(self, seed_index: int, prompt_index: int) -> bool:
        """Return whether --allow-missing left this image out of its prompt's mean."""
        return not self.scores[seed_index][prompt_index]

    def atoms(self) -> "pd.DataFrame":
        """Tabulate the scores.

        Returns:
            A row for each atom and seed, with the columns of atoms.csv.
        """
        import pandas as pd

        has_ids = all(prompt.id for prompt in self.prompts)
        has_counted_column = self.benchmark.has_binary_scores or self.record.has_dependencies
        rows = []
        for (seed_index, seed), (index, prompt) in product(enumerate(self.seeds), enumerate(self.prompts)):
            if self.was_omitted(seed_index, index):
                continue
            counted = self.benchmark.apply_dependencies(prompt, self.scores[seed_index][index])
            image = get_relative_link(self.images[seed_index][index], self.folder) if self.images else ""
            for atom_index, atom in enumerate(prompt.atoms):
                kind, name = self.benchmark.get_topic(atom) or ("", "")
                rows.append(
                    {
                        "prompt_index": index,
                        "prompt": prompt.text,
                        "atomicity": prompt.atomicity,
                        "seed": seed,
                        "skill": atom.skill or "",
                        "question": atom.question,
                        "answer": atom.answer,
                        "score": self.scores[seed_index][index][atom_index],
                        "greedy": self.greedy[seed_index][index][atom_index] if self.greedy else "",
                        "image": image,
                        "note": self.record.notice or "",
                        **{column: name if column == kind else "" for column in self.benchmark.topic_kinds},
                        "seen": self.seen[seed_index][index][atom_index] if self.seen else None,
                        **({"id": prompt.id, "category": prompt.category or ""} if has_ids else {}),
                        **({"counted": counted[atom_index]} if has_counted_column else {}),
                        **({"rewrite": self.rewrites[prompt.text]} if self.rewrites else {}),
                        **({"refused": self.was_refused(seed_index, index)} if self.record.refused else {}),
                    }
                )
        return pd.DataFrame(rows).astype({"atomicity": "Int64", "seen": "Int64"})


def add_diagnosis(run: Run) -> Run:
    """Add the benchmark's diagnosis, a demo model's true counts and the best-of-n estimates to the summary of `run`."""
    summary = run.record
    diagnosis = summary.diagnosis.recompute_from_scores(run.prompts, run.scores, run.seen, summary.lower_bounds)
    metric = run.benchmark.primary_metric
    best_of_n = {}
    if len(run.seeds) > 1 and metric not in summary.lower_bounds and all(map(all, run.scores)):
        for n in range(1, len(run.seeds) + 1):
            best_of_n[str(n)] = estimate_interval(compute_best_of_n(run.prompt_scores[metric], n))
    record = replace(summary, diagnosis=diagnosis, drawn_counts=_find_drawn_counts(run), best_of_n=best_of_n)
    return replace(run, record=record)


def _find_drawn_counts(run: Run) -> dict[str, DrawnCounts]:
    """Count the objects in a demo model's images. If the images are gone, keep the stored result."""
    is_supplied = run.provenance.source.kind == "images"  # Supplied files may have changed since they were judged.
    images = run.previews or (None if is_supplied else run.images)
    if run.record.notice and images and all(path.is_file() for paths in images for path in paths):
        return tally_drawn_counts(run.prompts, run.scores, images)
    return run.record.drawn_counts


def get_relative_link(path: Path, directory: Path) -> str:
    return Path(os.path.relpath(path, directory)).as_posix()


def escape_formula(text: str) -> str:
    return re.sub(f"^({FORMULA_PREFIX})", r"'\1", text)


def write_atoms(run: Run) -> None:
    """Write atoms.csv, with a BOM and escaped formulas for spreadsheets."""
    table = run.atoms()
    for column in table.select_dtypes(exclude=["number", "bool"]).columns.difference(["image"]):
        table[column] = table[column].map(escape_formula, na_action="ignore")
    write_file(run.folder / ATOMS_FILE, table.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"))


def read_judge_answers(run: Run) -> tuple[list[list[list[str]]] | None, list[list[list[int | None]]] | None]:
    """Read the judge's greedy replies and predicted counts from atoms.csv, as [seed][prompt][atom].

    No score depends on them, so both are None if the file is missing, or has been sorted or edited.
    """
    import pandas as pd

    path = run.folder / ATOMS_FILE
    if not (path.exists() and run.provenance.judge):
        return None, None
    try:
        table = pd.read_csv(StringIO(read_text(path)), dtype=str, keep_default_na=False)
        stored_scores = table["score"].map(float).tolist()
        greedy = table["greedy"].str.replace(f"^'({FORMULA_PREFIX})", r"\1", regex=True).tolist()
        seen = [int(count) if count else None for count in table.get("seen", [])]
    except (InputError, KeyError, ValueError):
        return None, None
    if stored_scores != [score for lists in run.scores for scores in lists for score in scores]:
        return None, None
    return _nest_by_image(greedy, run), _nest_by_image(seen, run) if seen else None


def _nest_by_image[T](values: list[T], run: Run) -> list[list[list[T]]]:
    remaining = iter(values)
    return [[list(islice(remaining, len(scores))) for scores in lists] for lists in run.scores]
