"""Score growing random subsets of the prompts, so that the gate and the sweep can stop early."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from aurora.common.distributed import DistributedContext
from aurora.common.files import read_json, write_json
from aurora.common.records import parse_record
from evals.checks.gate import MarginDecision, decide_interim
from evals.records.output_directory import SUMMARY_FILE
from evals.records.reading import read_unverified_summary
from evals.run.job import Job
from evals.run.pipeline import score_jobs
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.files import hash_prompts
from geneval2.scores.sequential import (
    MarginTest,
    SequentialTestResult,
    draw_order,
    find_trailing_points,
    get_bounded_scores,
    list_gate_sizes,
    list_sweep_sizes,
)

logger = logging.getLogger(__name__)

ORDER_SEED_FILE = "order_seed.json"


def choose_order_seed(directory: Path, requested_seed: int | None, distributed: DistributedContext) -> int:
    """Return `requested_seed`, or else the seed that `directory` records, or else a new random one. Record it."""

    def record_seed() -> int:
        path = directory / ORDER_SEED_FILE
        seed = requested_seed
        if seed is None:
            seed = parse_record(int, read_json(path), path) if path.exists() else secrets.randbits(32)
        write_json(path, seed)
        return seed

    return distributed.run_on_rank_zero(record_seed)


def _select_rows(job: Job, rows: np.ndarray) -> Job:
    return job.select_prompts([job.prompts[row] for row in sorted(rows)])


def _score_rows(
    jobs: Sequence[Job], rows: np.ndarray, metrics: Sequence[str], judge: CachedJudge, distributed: DistributedContext
) -> list[dict[str, np.ndarray]]:
    """Return each job's scores of the prompts in `rows`, in that order."""
    subsets = [_select_rows(job, rows) for job in jobs]
    score_lists = score_jobs(subsets, judge, distributed)
    ranks = rows.argsort().argsort()
    scores = [jobs[0].benchmark.compute_metrics(subsets[0].prompts, lists) for lists in score_lists]
    return [{metric: get_bounded_scores(each[metric])[ranks] for metric in metrics} for each in scores]


def run_until_decided(
    job: Job, tests: Mapping[str, MarginTest], order_seed: int, judge: CachedJudge, distributed: DistributedContext
) -> tuple[Job, MarginDecision]:
    """Return the job on the subset at which the tests stopped, and their decision there."""
    order = draw_order(len(job.prompts), order_seed)
    for size in list_gate_sizes(len(order)):
        rows = order[:size]
        [scores] = _score_rows([job], rows, list(tests), judge, distributed)
        drops = {metric: test.baseline[rows] - scores[metric] for metric, test in tests.items()}
        decision = decide_interim(tests, drops, order_seed)
        if decision.result != SequentialTestResult.UNDECIDED:
            break
    return _select_rows(job, rows), decision


def _is_complete(job: Job) -> bool:
    """Return whether the job's directory has its model's full result, which a subset's must not replace."""
    if not (job.output_directory / SUMMARY_FILE).exists():
        return False
    stored = read_unverified_summary(job.output_directory).provenance
    return (stored.source.sha256, stored.data_sha256) == (job.source.record.sha256, hash_prompts(job.prompts))


def stop_trailing_points(
    jobs: Sequence[Job], metric: str, order_seed: int, judge: CachedJudge, distributed: DistributedContext
) -> list[Job]:
    """Return each job on the subset at which it fell significantly behind, or on all its prompts if it never did."""
    final_jobs = list(jobs)
    running = list(range(len(jobs)))
    order = draw_order(len(jobs[0].prompts), order_seed)
    for size in list_sweep_sizes(len(order)):
        if len(running) == 1:
            break
        rows = order[:size]
        scores = _score_rows([jobs[index] for index in running], rows, [metric], judge, distributed)
        is_trailing = find_trailing_points(np.array([each[metric] for each in scores]), len(order), len(jobs))
        for index in np.array(running)[is_trailing]:
            running.remove(index)
            if not _is_complete(jobs[index]):
                final_jobs[index] = _select_rows(jobs[index], rows)
        if distributed.is_rank_zero:
            logger.info(f"After {size} prompts, {len(running)} of the {len(jobs)} points continue.")
    return final_jobs
