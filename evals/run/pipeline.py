"""The evaluation pipeline: prompts → images → answers → metrics → checks → report.

Every command that evaluates calls `evaluate_jobs`, so all of them resume, and all shard their work under torchrun.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress

from aurora.common.distributed import DistributedContext
from aurora.common.errors import CheckFailed, InputError
from evals.checks.pairing import compare_with_twin
from evals.checks.published import can_get_verdict, check_against_published
from evals.records.output_directory import PREVIEWS_DIRECTORY, TWIN_DIRECTORY, lock_output_directory
from evals.records.run import Replicates, Run, add_diagnosis
from evals.records.writing import is_stored_as_trained, reconcile_with_stored, write_run
from evals.reports.output import write_run_report
from evals.run import grids, stages
from evals.run.job import Job, Judges
from evals.run.metric_functions import add_function_metrics
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.score_lists import ScoreLists


def evaluate_jobs(
    jobs: Sequence[Job], judge: CachedJudge | Judges | None, distributed: DistributedContext = DistributedContext()
) -> list[Run]:
    """Run `jobs` and write their directories. Every rank calls this with the same jobs, and receives the same runs.

    `judge` serves all jobs, or has an entry for each benchmark. Jobs whose sources supply scores need none.
    """
    judges = {job.benchmark: judge for job in jobs} if isinstance(judge, CachedJudge) else judge or {}

    # 1. Lock the output directories. A job's twin prompts form a separate job.
    twin_jobs = {job: plan_twin(job) for job in jobs if job.has_twin}
    all_jobs = [*jobs, *twin_jobs.values()]
    with _lock_jobs(all_jobs, judges, distributed):
        # 2. Generate all missing images. The first judge starts on them meanwhile, if both fit on the device.
        replicate_jobs = {job: plan_replicates(job, judges.get(job.benchmark)) for job in jobs}
        _generate_all_images([*all_jobs, *filter(None, replicate_jobs.values())], judges, distributed)

        runs = {}
        for job, judge in _schedule_judges(jobs, judges):
            # 3. Judge the images, and aggregate the scores.
            run = _evaluate_job(job, judge, distributed)
            if replicate_job := replicate_jobs[job]:
                [scores] = stages.score_atoms(replicate_job, judge, distributed).probabilities
                replicated = set(replicate_job.prompts)
                indices = [index for index, prompt in enumerate(job.prompts) if prompt in replicated]
                run = replace(run, replicates=Replicates(seed=replicate_job.seeds[0], indices=indices, scores=scores))

            # 4. Compare the metrics with the same model's on the twin prompts, and with a published result.
            if job.has_twin:
                twin = _evaluate_job(twin_jobs[job], judge, distributed)
                run = replace(run, record=replace(run.record, twin=compare_with_twin(run, twin)))
            run = distributed.run_on_rank_zero(partial(reconcile_with_stored, run))
            if job.against:
                run = replace(run, record=replace(run.record, against=check_against_published(run, job.against)))

            # 5. Write the records and the report.
            write_report = write_run_report if job.writes_report else None
            if job.has_twin:
                twin = distributed.run_on_rank_zero(partial(reconcile_with_stored, twin))
                distributed.run_on_rank_zero(partial(write_run, twin, write_report))
            distributed.run_on_rank_zero(partial(write_run, run, write_report))
            runs[job] = run

        for job in all_jobs:
            distributed.run_on_rank_zero(partial(job.source.finish_run, job.output_directory))
    return [runs[job] for job in jobs]


def generate_jobs(jobs: Sequence[Job], distributed: DistributedContext) -> None:
    """Generate the images of `jobs`, and write their image maps. The runs stay unfinished, for `evaluate_jobs`."""
    all_jobs = [*jobs, *(plan_twin(job) for job in jobs if job.has_twin)]
    with _lock_jobs(all_jobs, {}, distributed):
        _generate_all_images(all_jobs, {}, distributed)
        for job in all_jobs:
            distributed.run_on_rank_zero(partial(stages.write_job_images, job))


def score_jobs(jobs: Sequence[Job], judge: CachedJudge, distributed: DistributedContext) -> list[Sequence[ScoreLists]]:
    """Generate and score the images for an interim analysis, without writing results. `evaluate_jobs` reuses them."""
    judges = {job.benchmark: judge for job in jobs}
    with _lock_jobs(jobs, judges, distributed):
        _generate_all_images(jobs, judges, distributed)
        scored_jobs = [grids.exclude_black_images(job, distributed) for job in jobs]
        for job, scored_job in zip(jobs, scored_jobs, strict=True):
            if omitted_count := len(job.prompts) - len(scored_job.prompts):
                raise CheckFailed(f"{omitted_count} prompts in {job.output_directory} have only black images.")
        return [stages.score_atoms(job, judge, distributed).probabilities for job in scored_jobs]


def _schedule_judges(jobs: Sequence[Job], judges: Judges) -> Iterator[tuple[Job, CachedJudge | None]]:
    """Yield each job with its judge, one judge's jobs at a time. A judge is unloaded before the next one loads."""
    distinct_judges = list(dict.fromkeys(judges.get(job.benchmark) for job in jobs))
    for judge in distinct_judges:
        yield from ((job, judge) for job in jobs if judges.get(job.benchmark) is judge)
        if judge and judge is not distinct_judges[-1]:
            judge.buffer.remove_all()
            judge.loader.unload_judge()


@contextmanager
def _lock_jobs(jobs: Sequence[Job], judges: Judges, distributed: DistributedContext) -> Iterator[None]:
    """Lock each job's directory, unless that would overwrite its input files, and start its source."""
    with ExitStack() as locks:
        for judge in judges.values():  # A caller may keep a judge after an error.
            locks.callback(judge.buffer.remove_all)
        for job in jobs:
            inputs = [*job.source.inputs, job.prompt_file, job.rewrites.path if job.rewrites else None]
            lock = lock_output_directory(job.output_directory, inputs=[path for path in inputs if path])
            locks.enter_context(distributed.enter_on_rank_zero(lock))
            is_official = not (job.custom_prompts or job.rewrites)
            job.source.start_run(job.output_directory, job.texts, distributed, is_official)
        yield


def _generate_all_images(jobs: Sequence[Job], judges: Judges, distributed: DistributedContext) -> None:
    """Validate the judges, then generate each job's missing images, and prepare its grids."""
    for job in jobs:
        grids.validate_grid_output(job)
    for judge in dict.fromkeys(judges.get(job.benchmark) for job in jobs):
        stages.validate_jobs([job for job in jobs if judges.get(job.benchmark) is judge], judge, distributed)
    for source in dict.fromkeys(job.source for job in jobs):  # A model loads once for all its jobs.
        source_jobs = [job for job in jobs if job.source is source]
        distributed.all_gather(partial(stages.generate_images, source_jobs, judges, distributed))
    for job in jobs:
        grids.prepare_grids(job, distributed)


def _evaluate_job(job: Job, judge: CachedJudge | None, distributed: DistributedContext) -> Run:
    """Inspect and score the job's images, and aggregate the scores into metrics and a diagnosis."""
    # An earlier --trained-on-benchmark for these weights still applies if a rerun omits it.
    if distributed.run_on_rank_zero(partial(is_stored_as_trained, job.output_directory, job.source.record.sha256)):
        job = replace(job, trained_on_benchmark=True)
    job = grids.exclude_black_images(job, distributed)
    distributed.run_on_rank_zero(partial(stages.check_job_images, job, judge))
    scores = stages.score_atoms(job, judge, distributed)
    images = distributed.run_on_rank_zero(partial(stages.inspect_job_images, job))
    run = Run(
        job.output_directory,
        stages.summarize_job(job, scores, images, judge),
        job.prompts,
        scores.probabilities,
        images=list(job.image_paths.values()) or None,
        greedy=scores.greedy,
        seen=scores.seen,
        previews=job.group_by_seed([job.output_directory / PREVIEWS_DIRECTORY / each.preview_name for each in images]),
        rewrites=job.rewrites.texts if job.rewrites else None,
    )
    excluded_paths = {image.path for image in compress(job.images, job.refused)}.union(job.black_paths)
    return add_diagnosis(add_function_metrics(run, job.metric_functions, excluded_paths, distributed))


def plan_replicates(job: Job, judge: CachedJudge | None) -> Job | None:
    """Return a job for a second image of a quarter of the prompts, to measure seed variance for the published check.

    Return None unless the source generates, the job has a single seed, and the check can reach a verdict.
    """
    if not (job.against and job.generates_replicates and job.source.can_generate) or len(job.seeds) > 1:
        return None
    if not can_get_verdict(job.benchmark, stages.build_provenance(job, judge), len(job.prompts), job.against):
        return None
    quarter = PromptSubset(job.prompts, max(1, len(job.prompts) // 4)).prompts
    return replace(job.select_prompts(quarter), seeds=[job.seeds[0] + 1])


def plan_twin(job: Job) -> Job:
    """Return the job of the twin prompts, which runs in a subdirectory. No published result applies to it."""
    if job.rewrites:
        raise InputError("--twin can't be combined with --rewrites, since the gap would then measure the rewriting.")
    return replace(
        job,
        prompts=job.benchmark.create_twin_prompts(job.prompts),
        output_directory=job.output_directory / TWIN_DIRECTORY,
        against=None,
        custom_prompts=True,
        name=f"{job.name}, twin prompts" if job.name else "twin prompts",
        has_twin=False,
        metric_functions=(),
    )
