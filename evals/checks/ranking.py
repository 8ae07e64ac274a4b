"""Ranking stored runs. A run is ranked only against those with the same prompts, judge and marks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aurora.common.errors import format_list
from evals.checks.gate import MIN_PROMPTS
from evals.records.output_directory import PROMPTS_FILE
from evals.records.reading import ScoredSummary
from evals.records.summary import Summary
from geneval2.benchmarks.base import Benchmark
from geneval2.judges.answer_rules import RULE_VERSIONS
from geneval2.scores.metrics import PromptScores
from geneval2.scores.significance import apply_holm_correction, compute_pairwise_p_values

logger = logging.getLogger(__name__)


class Protocol(NamedTuple):
    """The conditions that must be equal for two scores to be on one scale."""

    benchmark: Benchmark
    data_sha256: str | None
    answer_rule: str
    rule_version: int
    judge: str | None = None  # Its identity. None for the official judge, which supplied scores are assumed to have.
    quantized: bool = False
    hard_scores: bool = False


class RankingKey(NamedTuple):
    protocol: Protocol
    rewritten: bool
    trained_on_benchmark: bool


@dataclass(frozen=True)
class Rank:
    """A run's position in its ranking. The optional fields are None if the run could not be tested."""

    value: int  # 1-based. Equal scores have equal ranks.
    interval: tuple[int, int] | None = None  # The best and the worst rank that no significant difference excludes.
    significance_group: int | None = None


def get_official_protocol(benchmark: Benchmark) -> Protocol:
    return Protocol(benchmark, benchmark.prompts_sha256, benchmark.answer_rule, RULE_VERSIONS[benchmark.answer_rule])


def get_protocol(summary: Summary) -> Protocol:
    benchmark = summary.benchmark
    protocol = get_official_protocol(benchmark)._replace(
        data_sha256=summary.provenance.data_sha256, hard_scores=summary.hard_scores
    )
    judge = summary.provenance.judge
    if judge is None:
        return protocol
    return protocol._replace(
        judge=None if benchmark.is_official_judge(judge) else judge.identity,
        quantized=judge.quantized,
        answer_rule=judge.answer_rule,
        rule_version=judge.rule_version,
    )


def group_by_ranking(summaries: Mapping[Path, Summary]) -> dict[RankingKey, list[Path]]:
    rankings: dict[RankingKey, list[Path]] = {}
    for directory, summary in summaries.items():
        key = RankingKey(get_protocol(summary), summary.rewritten, summary.provenance.trained_on_benchmark)
        rankings.setdefault(key, []).append(directory)
    return rankings


def compute_ranks(runs: Mapping[Path, ScoredSummary]) -> dict[Path, Rank]:
    """Rank by the primary metric. A run has no rank if that is only a lower bound, or if it is alone in its ranking."""
    summaries = {
        directory: summary
        for directory, (summary, _) in runs.items()
        if summary.benchmark.primary_metric not in summary.lower_bounds
    }
    ranks: dict[Path, Rank] = {}
    for directories in group_by_ranking(summaries).values():
        if len(directories) > 1:
            ranks |= _rank_members({directory: runs[directory] for directory in directories})
    if untested := [str(directory) for directory, rank in ranks.items() if rank.interval is None]:
        logger.warning(
            f"These runs have no significance group. A test needs two runs of at least {MIN_PROMPTS} prompts, with "
            f"their score lists and {PROMPTS_FILE}:{format_list(untested)}"
        )
    return ranks


def _rank_members(runs: Mapping[Path, ScoredSummary]) -> dict[Path, Rank]:
    first = next(iter(runs.values())).summary
    metric = first.benchmark.primary_metric
    values = {directory: run.summary.metrics[metric].value for directory, run in runs.items()}
    order = sorted(runs, key=lambda directory: -values[directory])
    positions = {directory: 1 + sum(value > values[directory] for value in values.values()) for directory in order}
    ranks = {directory: Rank(position) for directory, position in positions.items()}

    tested = [directory for directory in order if runs[directory].prompt_scores]
    if len(tested) < 2 or first.prompts < MIN_PROMPTS:
        return ranks
    is_better = _test_all_pairs([runs[directory].prompt_scores[metric] for directory in tested])
    for index, (directory, group) in enumerate(zip(tested, _assign_significance_groups(is_better), strict=True)):
        interval = (1 + int(is_better[:, index].sum()), len(runs) - int(is_better[index].sum()))
        ranks[directory] = Rank(positions[directory], interval, group)
    return ranks


def _test_all_pairs(scores: Sequence[PromptScores]) -> np.ndarray:
    """Return whether each row's run is significantly better than each column's. `scores` is sorted, best first."""
    is_better = np.zeros((len(scores), len(scores)), dtype=bool)
    is_better[np.triu_indices(len(scores), 1)] = apply_holm_correction(compute_pairwise_p_values(scores).tolist())
    return is_better


def _assign_significance_groups(is_better: np.ndarray) -> list[int]:
    """Number groups from 1. Each has the best unassigned run, and the unassigned ones not significantly below it."""
    groups = np.zeros(len(is_better), dtype=int)
    for leader in range(len(groups)):
        if not groups[leader]:
            groups[(groups == 0) & ~is_better[leader]] = groups.max() + 1
    return groups.tolist()
