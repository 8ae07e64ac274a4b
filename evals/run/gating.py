"""Rerun a baseline's prompts for the regression gate, and replace a baseline."""

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from aurora.common.distributed import DistributedContext
from aurora.common.errors import CheckFailed
from aurora.common.hashing import hash_files, hash_json
from aurora.common.records import to_json
from evals.checks.gate import GateMode, MarginDecision, choose_gate_mode, validate_no_advantage, validate_rule_version
from evals.checks.pairing import validate_same_protocol
from evals.records import output_directory as layout
from evals.records.reading import read_run
from evals.records.run import Run
from evals.records.summary import Verdict
from evals.records.writing import keep_function_metrics, write_run, write_scores_and_summary
from evals.reports.output import write_run_report
from evals.run.early_stopping import choose_order_seed, run_until_decided
from evals.run.job import Job
from evals.run.pipeline import evaluate_jobs
from evals.run.stages import build_provenance
from evals.sources.function import PROJECT_PACKAGES
from geneval2.benchmarks.base import PublishedResult
from geneval2.judges.cache import ANSWER_CACHE_FILE, CachedJudge, list_cache_files
from geneval2.prompts.schema import Prompt
from geneval2.scores.sequential import MarginTest

logger = logging.getLogger(__name__)


def rerun_baseline(
    baseline: Run,
    job: Job,
    tests: Mapping[str, MarginTest],
    order_seed: int | None,
    is_update: bool,
    judge: CachedJudge,
    distributed: DistributedContext,
) -> tuple[Run, GateMode, MarginDecision | None]:
    """Run `job` in a subdirectory of its output directory. `is_update` is whether it will replace `baseline`.

    Return the new run, the gate's failure condition, and the decision of `tests` if they ran sequentially.
    """
    # Different rewrites turn the same weights into a different model.
    has_new_rewrites = job.rewrites and job.rewrites.texts != baseline.rewrites
    is_identified = job.source.has_known_weights and not (tests or has_new_rewrites)
    mode = choose_gate_mode(baseline, job.source.record.sha256 if is_identified else None, distributed.device_name)
    if not is_update:
        judge_record = baseline.provenance.judge
        assert judge_record, "A run of a model always has a judge."
        validate_same_protocol(baseline.benchmark, judge_record, judge.spec.to_record(), "The baseline and this rerun")
        validate_rule_version(judge_record, mode)
        if job.source.has_known_weights:
            validate_no_advantage(baseline.provenance, build_provenance(job, judge))
    is_sequential = bool(tests) and not is_update
    directory = distributed.run_on_rank_zero(partial(_choose_directory, baseline, job, is_sequential))
    job = replace(job, output_directory=directory)

    decision = None
    if is_update:  # The new baseline needs every prompt, and keeps its name, its published check and its twin.
        record = baseline.record
        job = replace(job, name=record.name, against=find_published_row(baseline), has_twin=bool(record.twin))
    elif tests:
        order_seed = choose_order_seed(directory, order_seed, distributed)
        job, decision = run_until_decided(job, tests, order_seed, judge, distributed)
    [run] = evaluate_jobs([job], judge, distributed)
    if distributed.is_rank_zero:
        logger.info(f"Wrote {directory}")
    has_more_omitted = count_omitted_images(run, run.prompts) > count_omitted_images(baseline, run.prompts)
    if not is_update and (has_more_omitted or len(run.prompts) < len(job.prompts)):
        raise CheckFailed(f"The rerun in {directory} has black images beyond the baseline's, which could hide a drop.")
    return run, mode, decision


def count_omitted_images(run: Run, prompts: Sequence[Prompt]) -> int:
    """Count the images of `prompts` that --allow-missing omitted. A prompt that `run` lacks adds none."""
    selected = set(prompts)
    indices = [index for index, prompt in enumerate(run.prompts) if prompt in selected]
    return sum(run.was_omitted(seed_index, index) for seed_index in range(len(run.seeds)) for index in indices)


def _choose_directory(baseline: Run, job: Job, is_sequential: bool) -> Path:
    """Return a new directory, or for sequential tests, the one in which a rerun of the same candidate resumes."""
    parent = job.output_directory.absolute()
    if not is_sequential:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="rerun-", dir=parent))
    # No cache key covers this package's source code. Hash it here, so that cached images can't hide a change in it.
    code = sorted(path for name in PROJECT_PACKAGES for path in (Path(__file__).parents[2] / name).rglob("*.py"))
    rewrites = job.rewrites.texts if job.rewrites else None
    key = hash_json([to_json(baseline.provenance), job.source.identity, rewrites, hash_files(code)])
    return parent / f"candidate-{key[:8]}"


def find_published_row(baseline: Run) -> PublishedResult | None:
    """Return the row that `baseline` was checked against, so that an updated baseline keeps its verdict."""
    check = baseline.record.against
    if check is None:
        return None
    metrics = {metric: each.published for metric, each in check.metrics.items()}
    primary = baseline.benchmark.primary_metric
    for row in baseline.benchmark.load_published_results():
        if (row.name, row.metrics.get(primary)) == (check.model, metrics.get(primary)):
            return row
    if check.verdict == Verdict.NOT_COMPARABLE:
        return None
    # The row was the user's own. Its settings aren't stored, but the verdict shows that the baseline's match them.
    return PublishedResult(
        name=check.model, source=check.source, decimals=check.decimals, rewritten=check.rewritten, metrics=metrics
    )


def update_baseline(baseline: Run, run: Run) -> None:
    """Replace `baseline` with `run`. A baseline that has only scores and a summary receives only those files."""
    directory = baseline.folder.absolute()
    if (run.provenance, run.record.metrics) == (baseline.provenance, baseline.record.metrics):
        run = replace(run, record=replace(run.record, date=baseline.record.date))  # A committed summary is unchanged.
    if run.record.twin and (directory / layout.TWIN_DIRECTORY / layout.SUMMARY_FILE).exists():
        update_baseline(read_run(directory / layout.TWIN_DIRECTORY), read_run(run.folder / layout.TWIN_DIRECTORY))
    if not layout.glob_files(directory, layout.ATOMS_FILE, *layout.IMAGE_MAP_PATTERNS, *layout.REPORT_FILES):
        write_scores_and_summary(keep_function_metrics(replace(run, folder=directory)))
        return

    def rebase_paths(paths_by_seed: Sequence[Sequence[Path]] | None) -> list[list[Path]]:
        return [[directory / path.relative_to(run.folder) for path in paths] for paths in paths_by_seed or []]

    with layout.lock_output_directory(directory):
        for name in ("images", layout.PREVIEWS_DIRECTORY):
            shutil.copytree(run.folder / name, directory / name, dirs_exist_ok=True)
        with (directory / ANSWER_CACHE_FILE).open("ab") as answers:
            answers.writelines(path.read_bytes() for path in list_cache_files(run.folder))
        copied = replace(run, folder=directory, images=rebase_paths(run.images), previews=rebase_paths(run.previews))
        write_run(keep_function_metrics(copied), write_run_report)
