"""DPG-Bench (TencentQQGYLab/ELLA): dense prompts. Its official judge, mPLUG, is not included."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import numpy as np

from aurora.common.errors import InputError
from aurora.common.files import read_json, read_text
from aurora.common.records import parse_record
from aurora.common.tables import Row
from geneval2.benchmarks.base import SCORE, MetricGroup
from geneval2.benchmarks.question_graph import YES_OR_NO_INSTRUCTION, QuestionGraphBenchmark, create_prompt_record
from geneval2.prompts.dependencies import parse_question_numbers, renumber_parents
from geneval2.prompts.files import parse_prompts
from geneval2.prompts.schema import Atom, Prompt
from geneval2.scores.metrics import PromptScores
from geneval2.scores.score_lists import ScoreLists

logger = logging.getLogger(__name__)

COLUMNS = ("item_id", "text", "proposition_id", "dependency", "tuple", "question_natural_language")
TABLE_CHECKSUM = "68f507652a49aaa4f103f17bbf25e2322a9a318dc61380e6534b749fbf9317aa"
# Images are generated from prompts/ID.txt. These are the only such files that differ from the table's text.
PROMPT_FILE_CHECKSUMS = {
    "130": "ec9314382335a0debc2adc45465c10c2270adf7f995926cd32d59927931a564a",
    "212": "02ca14642bef26f20e0bdb4fb7bb050f1a26521be0fa3f5e81761de1e81616af",
    "219": "7a507f6ce30ec679ecf7923ed2ab001ac90b09293473f0104e6670b5e833fe70",
    "263": "168c2dc69812e3131f0459b661b777c781cd613741c6e438ac2db9792b522998",
    "272": "169289d6bb3278deb9dffb6fa0fe65a5d025a2a0922ea165cc1d517d6ed87f99",
    "286": "8e106d6a9ae9ff0abc16d10c68b7311ddfdb60be93816a2829e5150094fe4c08",
    "42": "e1ceb5366be9fbfd21134edf3b5c97a219c035acec42b86bf5583441504f7d92",
    "8": "238a887de61138005a63f81190e875f57c03854c4a0a1b140562596852d8e455",
    "countbench4": "7c4610a66f20a07c88bda2cc9c2fa2a9518df4e00225960b1f0927ae9382d60f",
    "diffusiondb2": "cb81f051d5c5fcca5baac7e7679ff63275e0abb9dfc147bd58e1a6b2cf847749",
    "diffusiondb25": "af997a26980b58f5b28dbb3f082e711a9831cf19f13d417f772e37e87865a0e4",
    "drawtext20": "e76c15ed6eeb1ad486589a30ba31b323cd203ea169d514b15fe06091409c3524",
    "midjourney17": "14efb83d7f9c8a40a797b652455e8c52abf6546357a21fb2bd40159d24c79977",
    "vrd2": "c6160fed1e47eb0d7bdb5e88060d5b94f47f386302d4ca22db004c80c233a43e",
}


def get_category(atom: Atom) -> str | None:
    """Return "entity" for the skill "entity - whole"."""
    return atom.skill and atom.skill.partition(" - ")[0]


def get_subcategory(atom: Atom) -> str | None:
    """Return the skill, unless it is a whole category, as "global" is."""
    return atom.skill if atom.skill != get_category(atom) else None


def _read_prompt_texts(directory: Path) -> dict[str, str]:
    """Read the text of each ID from prompts.json, or else from prompts/ID.txt."""
    path = directory / "prompts.json"
    if path.exists():
        return parse_record(dict[str, str], read_json(path), path)
    return {file.stem: read_text(file) for file in directory.glob("prompts/*.txt")}


def _create_record(text: str, rows: Sequence[Row], location: str) -> dict[str, Any]:
    """Keep the questions in the table's order, in which dependencies cascade. Their IDs can have gaps."""
    parents: dict[int, list[int]] = {}
    for row in rows:
        ids = parse_question_numbers(row.cells["proposition_id"], f"{row.location}: proposition_id")
        if len(ids) != 1 or ids[0] in parents:
            raise InputError(
                f"{row.location}: proposition_id must be one number, unique within its item_id. Got {ids}."
            )
        parents[ids[0]] = parse_question_numbers(row.cells["dependency"], f"{row.location}: dependency")
    questions = [row.cells["question_natural_language"] for row in rows]
    skills = [row.cells["tuple"].partition("(")[0].strip(" -") for row in rows]  # From "entity - whole (kite)".
    return create_prompt_record(text, questions, "yes", renumber_parents(parents, location)) | {"skills": skills}


class DPGBench(QuestionGraphBenchmark):
    name = "dpg"
    title = "DPG-Bench"
    description = (
        "A question counts if the judge answers yes, and no question that it depends on has failed. The score is the "
        "percentage that count, averaged over images and then prompts, with its 95% interval in brackets. Categories "
        "pool the answers about all the images, and ignore dependencies."
    )
    metric_groups: Mapping[str, MetricGroup] = {
        "categories": MetricGroup(
            column="Category",
            title="Answers by category",
            axis="Answered yes (%)",
            caption="Categories pool the answers about all the images, and ignore dependencies.",
            card_heading="By category",
            get_atom_member=get_category,
        ),
        "subcategories": MetricGroup(
            column="Subcategory",
            title="Answers by subcategory",
            axis="Answered yes (%)",
            card_heading="By subcategory",
            get_atom_member=get_subcategory,
        ),
    }

    prompts_sha256 = "21cc3c2bc9f7ea2d52364bde5540e9be220b5bea2e5e04822fa0c5c5ea40c01c"
    prompt_count = 1064
    has_substitute_judge = True
    cascades_dependencies = True
    grid_path_format = "{id}.png"
    # The official script skips the table's first row. It then fails on the rest of that prompt, and omits it.
    unscored_ids = ("partiprompts97",)

    table_names = ("dpg_bench.csv", "dpg_bench.csv.gz")
    repository_url = (
        "https://raw.githubusercontent.com/TencentQQGYLab/ELLA/3c228f1dc6c4d3cad0a47493816151a419f14db3/dpg_bench"
    )
    file_checksums: Mapping[str, str] = {"dpg_bench.csv": TABLE_CHECKSUM} | {
        f"prompts/{prompt_id}.txt": sha256 for prompt_id, sha256 in PROMPT_FILE_CHECKSUMS.items()
    }

    @override
    def read_official_layout(self, table_path: Path) -> list[Prompt]:
        rows_by_id = defaultdict(list)
        for row in self.read_rows(table_path, COLUMNS):
            if row.cells["item_id"] not in self.unscored_ids:
                rows_by_id[row.cells["item_id"]].append(row)
        texts = _read_prompt_texts(table_path.parent)
        if inexact := sorted(rows_by_id.keys() & PROMPT_FILE_CHECKSUMS.keys() - texts.keys()):
            logger.warning(
                f"{table_path} has no prompts/ or prompts.json beside it with the official text of {len(inexact)} "
                f"prompts, such as {inexact[0]}. Their text in the table differs slightly, and is used instead."
            )
        records = []
        for prompt_id, rows in rows_by_id.items():
            location = f"{table_path}, item {prompt_id}"
            record = _create_record(texts.get(prompt_id, rows[0].cells["text"]), rows, location)
            records.append((location, record | {"id": prompt_id}))
        return parse_prompts(records, table_path)

    @override
    def build_questions(self, prompt: Prompt) -> tuple[Atom, ...]:
        """A judge function gets the bare question, as mPLUG does. A VLM also gets the instruction."""
        return tuple(
            Atom(atom.question, atom.bare_answer, instruction=YES_OR_NO_INSTRUCTION)
            if atom.is_yes_or_no
            else replace(atom, parents=())
            for atom in prompt.atoms
        )

    @override
    def compute_metrics(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> dict[str, PromptScores]:
        metrics = {SCORE: self.compute_overall_scores(prompts, scores)}
        if all(prompt.has_skills for prompt in prompts):
            answers = np.array(
                [[score for atoms in lists for score in self.binarize_scores(atoms)] for lists in scores]
            )
            for name, get_member in (("categories", get_category), ("subcategories", get_subcategory)):
                pooled = _pool_answers(prompts, answers, get_member)
                metrics |= {f"{name}/{member}": member_scores for member, member_scores in pooled.items()}
        return metrics


def _pool_answers(
    prompts: Sequence[Prompt], answers: np.ndarray, get_member: Callable[[Atom], str | None]
) -> dict[str, PromptScores]:
    """Average `answers`, of shape (seeds, all the prompts' atoms), over each member's questions."""
    members = np.array([get_member(atom) or "" for prompt in prompts for atom in prompt.atoms])
    starts = np.cumsum([0, *(len(prompt.atoms) for prompt in prompts[:-1])])
    pooled = {}
    for member in filter(None, np.unique(members)):
        mask = (members == member).astype(float)
        weights = np.add.reduceat(mask, starts)  # (prompts,)
        scores = PromptScores(np.add.reduceat(answers * mask, starts, axis=1), weights, np.zeros(len(prompts), int))
        pooled[str(member)] = scores.select_prompts(weights > 0)
    return pooled
