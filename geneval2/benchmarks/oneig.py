"""OneIG-Bench Alignment, in English (OneIG-Bench/OneIG-Benchmark): 695 prompts, judged by Qwen2.5-VL-7B."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any, override

import numpy as np
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.files import parse_json, read_json
from aurora.common.records import parse_record
from geneval2.benchmarks.base import SCORE, MetricGroup, PublishedResult
from geneval2.benchmarks.question_graph import YES_OR_NO_INSTRUCTION, QuestionGraphBenchmark, create_prompt_record
from geneval2.judges.image_queue import ImageTransform
from geneval2.judges.pinned import QWEN2_5_VL_7B
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.dependencies import parse_question_numbers, renumber_parents
from geneval2.prompts.files import parse_prompts
from geneval2.prompts.schema import Atom, Prompt
from geneval2.scores.metrics import PromptScores
from geneval2.scores.score_lists import ScoreLists

logger = logging.getLogger(__name__)

CATEGORIES = {"anime_stylization": "anime", "portrait": "human", "general_object": "object"}  # From the table's names.
QUESTION_DIRECTORY = "scripts/alignment/Q_D"
ID_DIGITS = 3

JPEG_QUALITY = 75
TOKEN_SIDE = 28  # In pixels.
MIN_PIXELS = 4 * TOKEN_SIDE**2
MAX_PIXELS = 16384 * TOKEN_SIDE**2

PUBLISHED_SOURCE = "OneIG-Bench/OneIG-Benchmark, assets/result.png"
# Each model's score, converted to percent, and its aliases.
PUBLISHED_SCORES = {
    "Stable Diffusion 1.5": (56.5, ["SD 1.5", "stable-diffusion-v1-5"]),
    "Stable Diffusion XL": (68.8, ["SDXL", "stable-diffusion-xl-base-1.0"]),
    "SD3.5-Large": (80.9, ["Stable Diffusion 3.5 Large"]),
    "FLUX.1-dev": (78.6, []),
    "SANA-1.5 1.6B (PAG)": (76.2, []),
    "Lumina-Image 2.0": (81.9, []),
    "Janus-Pro": (55.3, []),
}


def compute_judged_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the size that qwen-vl-utils resizes an image to: whole tokens, from 4 to 16,384 of them."""
    tokens = [max(1, round(side / TOKEN_SIDE)) for side in size]
    pixel_count = math.prod(tokens) * TOKEN_SIDE**2
    if pixel_count > MAX_PIXELS:
        tokens = [math.floor(side / math.sqrt(math.prod(size) / MAX_PIXELS) / TOKEN_SIDE) for side in size]
    elif pixel_count < MIN_PIXELS:
        tokens = [math.ceil(side * math.sqrt(MIN_PIXELS / math.prod(size)) / TOKEN_SIDE) for side in size]
    return tokens[0] * TOKEN_SIDE, tokens[1] * TOKEN_SIDE


def compress_and_resize(image: Image.Image) -> Image.Image:
    """Return the pixels that the official script's judge sees, after its temporary JPEG file and Pillow's resize."""
    image.save(buffer := BytesIO(), "JPEG", quality=JPEG_QUALITY, comment=b"")
    with Image.open(buffer) as decoded:
        return decoded.resize(compute_judged_size(image.size), Image.Resampling.BICUBIC)


def _read_question_file(directory: Path, category: str) -> tuple[Path, dict[str, dict[str, Any]]]:
    """Read a category's questions by prompt ID, from the table's directory or from where the repository has them."""
    paths = [directory / f"{category}.json", directory / QUESTION_DIRECTORY / f"{category}.json"]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        raise InputError(f"The questions of the category {category} must be in {paths[0]} or in {paths[1]}.")
    return path, parse_record(dict[str, dict[str, Any]], read_json(path), path)


def _parse_numbered_map(item: Mapping[str, Any], key: str, location: str) -> dict[int, Any]:
    """Parse a map from a question's number. The official files store it as JSON inside a string."""
    value = item.get(key)
    location = f"{location}, {key}"
    entries = parse_record(dict[int, Any], parse_json(value, location) if isinstance(value, str) else value, location)
    return dict(sorted(entries.items()))


def _create_record(text: str, item: Mapping[str, Any], location: str) -> dict[str, Any]:
    questions = _parse_numbered_map(item, "question", location)
    dependencies = _parse_numbered_map(item, "dependency", location)
    parents = {
        number: parse_question_numbers(dependencies.get(number), f"{location}: the dependency of question {number}")
        for number in questions
    }
    return create_prompt_record(text, list(questions.values()), "Yes", renumber_parents(parents, location))


class OneIGAlignment(QuestionGraphBenchmark):
    name = "oneig-alignment"
    title = "OneIG-Bench Alignment"
    description = (
        "A question counts if the judge answers Yes to it and to each question that it directly depends on. The score "
        "is the percentage that count, averaged over images and then prompts, with its 95% interval in brackets."
    )
    hub_dataset = "OneIG-Bench/OneIG-Bench"
    metric_groups: Mapping[str, MetricGroup] = {
        "categories": MetricGroup(
            column="Category",
            title="Score by category",
            caption="A category is the score on its prompts.",
            card_heading="By category",
            members=tuple(CATEGORIES.values()),
            get_prompt_member=lambda prompt: prompt.category,
        )
    }

    prompts_sha256 = "584c205cfa21f843152412ff9d182c321df14b7690b3d27d8995b340a34ccaf6"
    prompt_count = 695
    answer_rule = "exact-reply"
    image_transform = ImageTransform("JPEG 75, Pillow bicubic to multiples of 28", compress_and_resize)
    grid_path_format = "{category}/{model}/{id}.webp"
    drops_black_images = True

    # The repository states no license, so its data is downloaded and never shipped.
    table_names = ("OneIG-Bench.csv",)
    repository_url = (
        "https://raw.githubusercontent.com/OneIG-Bench/OneIG-Benchmark/41b49831e79e6dde5323618c164da1c4cf0f699d"
    )
    file_checksums: Mapping[str, str] = {
        "OneIG-Bench.csv": "e06c65b32252d82406fb1a27f13022b38d432c899a2486eb49ab0c100f83b3e1",
        f"{QUESTION_DIRECTORY}/anime.json": "21ea3d0360e69d72bc5f4cbb93b203d293d16f5c2f626634a52b990119e0a6e3",
        f"{QUESTION_DIRECTORY}/human.json": "0e92b25c6bc4091cac05fa0f4269b3b37465a7cd43ca2768f55f56149cdbf13b",
        f"{QUESTION_DIRECTORY}/object.json": "350dfdf72c2da143c78a7544d4c554faf6698c1ba4fcd27c7a9cc9199d487e0e",
    }

    @override
    def read_official_layout(self, table_path: Path) -> list[Prompt]:
        """Read the prompts that have both a row and questions. The table also has other tasks' categories."""
        rows = self.read_rows(table_path, ("category", "id", "prompt_en"))
        records = []
        for table_name, category in CATEGORIES.items():
            category_rows = [row for row in rows if row.cells["category"].lower() == table_name]
            if not category_rows:
                continue
            path, items = _read_question_file(table_path.parent, category)
            # A spreadsheet drops the leading zeros of an ID.
            ids = [row.cells["id"].zfill(ID_DIGITS) for row in category_rows]
            if unpaired := sorted(items.keys() ^ set(ids)):
                logger.warning(
                    f"Skipped {len(unpaired)} prompts that are in only one of {table_path} and {path}, "
                    f"such as {unpaired[0]}."
                )
            for prompt_id, row in sorted(zip(ids, category_rows, strict=True), key=lambda pair: pair[0]):
                if prompt_id in items:
                    location = f"{path}, prompt {prompt_id}"
                    record = _create_record(row.cells["prompt_en"], items[prompt_id], location)
                    records.append((location, record | {"id": prompt_id, "category": category}))
        return parse_prompts(records, table_path)

    @override
    def build_questions(self, prompt: Prompt) -> tuple[Atom, ...]:
        """The official text has a period after the question, even after its question mark."""
        return tuple(
            Atom(f"{atom.question}. {YES_OR_NO_INSTRUCTION}", atom.bare_answer.title(), instruction="")
            if atom.is_yes_or_no
            else replace(atom, parents=())
            for atom in prompt.atoms
        )

    @override
    def is_official_judge(self, judge: JudgeRecord) -> bool:
        return judge.has_checksums_of(QWEN2_5_VL_7B)

    @override
    def compute_metrics(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> dict[str, PromptScores]:
        overall = self.compute_overall_scores(prompts, scores)
        categories = np.array([prompt.category or "" for prompt in prompts])
        names: list[str] = np.unique(categories).tolist() if all(categories) else []
        return {SCORE: overall} | {f"categories/{name}": overall.select_prompts(categories == name) for name in names}

    @override
    def load_published_results(self) -> list[PublishedResult]:
        return [
            PublishedResult(name=name, source=PUBLISHED_SOURCE, metrics={SCORE: score}, aliases=aliases, featured=True)
            for name, (score, aliases) in PUBLISHED_SCORES.items()
        ]
