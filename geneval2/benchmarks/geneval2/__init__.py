"""GenEval 2 (Kamath et al., 2025): 800 compositional prompts, scored with Soft-TIFA."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, override

from platformdirs import user_cache_path

from aurora.common.files import read_json
from aurora.common.hub import DEMO_HINT
from aurora.common.records import parse_record
from geneval2.benchmarks.base import Benchmark, PublishedResult, Topic
from geneval2.benchmarks.data_files import download_data_file, find_data_file
from geneval2.benchmarks.geneval2 import diagnosis, grammar
from geneval2.benchmarks.geneval2.metrics import AM, GM, METRIC_GROUPS, compute_metrics
from geneval2.judges.answer_rules import OFFICIAL_RULE
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.schema import SKILLS, Atom, Prompt
from geneval2.scores.metrics import PromptScores, geometric_mean, nest_metrics, split_metric_name
from geneval2.scores.score_lists import ZERO_CAUSES, ScoreLists

# The data is CC BY-NC 4.0, from Meta Platforms, so it is downloaded and never shipped.
OFFICIAL_URL = (
    "https://raw.githubusercontent.com/facebookresearch/GenEval2/"
    "a6e82d2289e8d418f27f0adee77908b07060eea3/geneval2_data.jsonl"
)
OFFICIAL_SHA256 = "09233adbc9f877fba205f1a20efa4a8640e7e62a91dfd55893562bed8a928e43"
OFFICIAL_FILE = "geneval2_data.jsonl"
DATA_VARIABLE = "GENEVAL2_DATA"
PUBLISHED_FILE = Path(__file__).with_name("published.json")


def download_official_prompts(
    url: str = OFFICIAL_URL, sha256: str = OFFICIAL_SHA256, cache_directory: Path | None = None
) -> Path:
    """Download and verify the official prompt file, unless it is cached, and return its path."""
    path = (cache_directory or user_cache_path("geneval2")) / OFFICIAL_FILE
    hint = f"Pass a local copy with --benchmark-data or {DATA_VARIABLE}. {DEMO_HINT}"
    return download_data_file(url, sha256, path, GenEval2.title, hint)


def load_prompts(path: str | Path | None = None) -> list[Prompt]:
    """Read a prompt file in the GenEval 2 schema.

    Args:
        path: The file, or a directory with the official one. The default is $GENEVAL2_DATA, or else the download.

    Returns:
        The prompts, in file order.
    """
    return GenEval2().load_prompts(Path(path) if path else None)


class GenEval2(Benchmark):
    name = "geneval2"
    title = "GenEval 2"
    method = "Soft-TIFA"
    description = (
        "A judge scores each of a prompt's questions. Soft-TIFA GM is their geometric mean, so one wrong answer "
        "brings it near 0, and AM is their arithmetic mean. Both are in percent, with 95% intervals in brackets."
    )
    hub_dataset = "facebookresearch/GenEval2"

    headline_metrics: Mapping[str, str] = {GM: "GM", AM: "AM"}
    metric_groups = METRIC_GROUPS
    question_mean_metric = AM
    # summary.json stores the next two texts, and reports deduplicate stored and new ones. Do not reword them.
    lower_bound_warning = (
        "Some scores are exactly 0, and each sets its prompt's GM to 0. So GM and the atomicities are only lower "
        f"bounds, and get no verdict. AM and the skills stand. {ZERO_CAUSES}"
    )
    hard_scores_caveat = "Every score is 0 or 1, as in TIFA, not Soft-TIFA."

    prompts_sha256 = OFFICIAL_SHA256
    prompt_count = 800
    answer_rule = OFFICIAL_RULE

    diagnosis_type = diagnosis.GenEval2Diagnosis
    topic_kinds = diagnosis.TOPIC_KINDS

    default_published_model = "AuroraIMG2-100M"

    @override
    def load_official_prompts(self) -> list[Prompt]:
        return self.load_prompts(Path(os.environ.get(DATA_VARIABLE) or download_official_prompts()))

    @override
    def load_prompts(self, path: Path | None = None) -> list[Prompt]:
        return super().load_prompts(path and find_data_file(path, [OFFICIAL_FILE], self.title))

    @override
    def prepare_prompts(self, prompts: Sequence[Prompt], source: object) -> list[Prompt]:
        """Drop IDs and categories, so that extra columns change neither the prompts' checksum nor their subsets."""
        return [replace(prompt, id=None, category=None) for prompt in prompts]

    @override
    def has_local_prompts(self) -> bool:
        return Path(os.environ.get(DATA_VARIABLE) or user_cache_path("geneval2") / OFFICIAL_FILE).is_file()

    @override
    def create_twin_prompts(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return grammar.create_twin_prompts(prompts)

    @override
    def is_official_judge(self, judge: JudgeRecord) -> bool:
        return judge.official

    @override
    def compute_metrics(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> dict[str, PromptScores]:
        return compute_metrics(prompts, scores)

    @override
    def compute_values_without_prompts(self, scores: Sequence[ScoreLists]) -> dict[str, float]:
        images = [atoms for lists in scores for atoms in lists]
        return {GM: 100 * fmean(map(geometric_mean, images)), AM: 100 * fmean(map(fmean, images))}

    @override
    def list_zero_sensitive_metrics(self, metrics: Iterable[str]) -> list[str]:
        """Return the geometric means. One zero sets a prompt's GM to 0, where 0.00001 among nine 1s gives 0.32."""
        return [metric for metric in metrics if split_metric_name(metric)[0] in (GM, "atomicity")]

    @override
    def get_summary_keys(self, metrics: Mapping[str, Any], lower_bounds: Collection[str]) -> dict[str, Any]:
        return nest_metrics(metrics) | ({"gm_is_lower_bound": True} if lower_bounds else {})

    @override
    def get_topic(self, atom: Atom) -> Topic | None:
        return diagnosis.get_topic(atom)

    @override
    def compute_topic_scores(
        self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]
    ) -> dict[Topic, PromptScores]:
        table = diagnosis.AtomTable(prompts, scores)
        return {topic: table.get_topic_scores(topic) for topic in table.topics}

    @override
    def load_published_results(self) -> list[PublishedResult]:
        rows = [row | {"metrics": self.extract_metrics(row)} for row in read_json(PUBLISHED_FILE)]
        return parse_record(list[PublishedResult], rows, PUBLISHED_FILE)

    @override
    def looks_like_fractions(self, metrics: Mapping[str, float], small_metrics: set[str]) -> bool:
        """A real model can score under 1% on GM or on verbs, but not on AM, on objects, or on every skill."""
        return (
            not small_metrics.isdisjoint([AM, "skills/object"])
            or (GM in small_metrics and metrics.get(AM, 0) <= 1)
            or small_metrics.issuperset(f"skills/{skill}" for skill in SKILLS)
        )

    @override
    def find_contradiction(self, metrics: Mapping[str, float]) -> str | None:
        if metrics[GM] > metrics.get(AM, 100):
            return "gm is above am, which is impossible. Check whether they are swapped."
        return None
