"""What OneIG-Bench and DPG-Bench share: yes-or-no questions with dependencies, and four images for each prompt."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
from platformdirs import user_cache_path

from aurora.common.errors import InputError
from aurora.common.tables import Row, read_table
from geneval2.benchmarks.base import SCORE, Benchmark
from geneval2.benchmarks.data_files import download_data_file, find_data_file
from geneval2.judges.pinned import QWEN2_5_VL_7B
from geneval2.prompts.files import read_prompts
from geneval2.prompts.schema import Prompt
from geneval2.scores.metrics import PromptScores
from geneval2.scores.score_lists import ScoreLists

YES_OR_NO_INSTRUCTION = "Please answer 'Yes' or 'No' only."
TABLE_SUFFIXES = (".csv", ".tsv", ".gz")


class QuestionGraphBenchmark(Benchmark):
    """The score is the fraction of questions that count as correct, averaged over images and then over prompts."""

    headline_metrics: Mapping[str, str] = {SCORE: "Score"}
    question_mean_metric = SCORE
    images_per_prompt = 4
    official_judge = QWEN2_5_VL_7B.name
    has_binary_scores = True

    table_names: Sequence[str]  # The names that the main file of the official data can have.
    repository_url: str  # The raw files of a pinned commit.
    file_checksums: Mapping[str, str]  # The SHA-256 of each file to download, by its path. The main file is first.

    @abstractmethod
    def read_official_layout(self, table_path: Path) -> list[Prompt]:
        """Read the main file of the official data, and the files that accompany it."""

    @override
    def load_official_prompts(self) -> list[Prompt]:
        directory = user_cache_path("geneval2") / self.name
        paths = [
            download_data_file(f"{self.repository_url}/{name}", sha256, directory / name, self.title)
            for name, sha256 in self.file_checksums.items()
        ]
        return self.read_official_layout(paths[0])

    @override
    def load_prompts(self, path: Path | None = None) -> list[Prompt]:
        if path is None:
            return self.load_official_prompts()
        path = find_data_file(path, self.table_names, self.title)
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        return self.prepare_prompts(self.read_official_layout(path) if is_table else read_prompts(path), path)

    @override
    def prepare_prompts(self, prompts: Sequence[Prompt], source: object) -> list[Prompt]:
        """Require IDs and categories that are valid and distinct in a grid's path."""
        for name in (name for prompt in prompts for name in (prompt.id, prompt.category) if name is not None):
            if not re.fullmatch(r"\w[\w -]*", name):
                raise InputError(f"{source}: an id or a category can have letters, digits, _ and -. Got {name!r:.80}.")
        paths = Counter(
            str(self.grid_path_format).format(category=prompt.category, model="MODEL", id=prompt.id).casefold()
            for prompt in prompts
            if prompt.id is not None
        )
        if repeated := [path for path, count in paths.items() if count > 1]:
            raise InputError(f"{source}: several prompts would have the image {repeated[0]}. Give them distinct ids.")
        return list(prompts)

    def compute_overall_scores(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> PromptScores:
        """Return each image's score, stratified by category.

        An omitted image gets the mean of its prompt's other images, which leaves that mean as it is.
        """
        totals = np.full((len(scores), len(prompts)), np.nan)
        for seed_index, lists in enumerate(scores):
            for index, (prompt, atom_scores) in enumerate(zip(prompts, lists, strict=True)):
                if atom_scores:
                    totals[seed_index, index] = sum(self.apply_dependencies(prompt, atom_scores)) / len(atom_scores)
        assert not np.isnan(totals).all(0).any(), "A prompt without any image must be removed from the run."
        _, strata = np.unique([prompt.category or "" for prompt in prompts], return_inverse=True)
        return PromptScores(np.where(np.isnan(totals), np.nanmean(totals, 0), totals), np.ones(len(prompts)), strata)

    def read_rows(self, path: Path, columns: Collection[str]) -> list[Row]:
        """Read a table of the official data, which must have `columns`."""
        rows = read_table(path, *([column] for column in columns))
        for row in rows:
            if missing := [column for column in columns if not row.cells.get(column)]:
                raise InputError(
                    f"{row.location} has no {missing[0]}. {self.title}'s {self.table_names[0]} has a value for each of "
                    f"{', '.join(columns)}."
                )
        return rows


def create_prompt_record(
    text: str, questions: Sequence[str], answer: str, parents: Sequence[list[int]]
) -> dict[str, Any]:
    """Return a line of a prompt file, so that the official data is validated as any other is."""
    return {"prompt": text, "vqa_list": [[question, answer] for question in questions], "dependency": list(parents)}
