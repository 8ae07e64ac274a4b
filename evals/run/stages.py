"""The stages of a run. Each rank generates and judges its own shard of a job's images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

from aurora.common.devices import get_device_name
from aurora.common.distributed import DistributedContext
from aurora.common.errors import CheckFailed, InputError, format_list
from aurora.common.hashing import get_provenance_versions, hash_json
from aurora.common.memory import release_memory
from aurora.common.records import to_json
from evals.records.output_directory import PREVIEWS_DIRECTORY
from evals.records.source import make_portable, make_source_portable
from evals.records.summary import Provenance, RewritesRecord, SpotCheck, Summary, create_summary
from evals.records.writing import write_unjudged_images
from evals.run.job import Job, Judges
from evals.sources import ImageRequest, ImageRequests, SavedImage
from geneval2.images.inspection import ImageProperties, count_images, inspect_images
from geneval2.judges import Answer
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.prompts.files import hash_prompts
from geneval2.scores.score_lists import ScoreLists, SeenLists

IndexedAnswers = tuple[int, list[Answer]]  # An image's index in `Job.images`, and the answer to each of its atoms.


@dataclass(frozen=True)
class AtomScores:
    probabilities: Sequence[ScoreLists]  # [seed][prompt][atom]
    greedy: Sequence[Sequence[Sequence[str]]] | None = None  # The judge's most probable tokens, in the same shape.
    seen: Sequence[SeenLists] | None = None  # The counts that the judge saw, in the same shape.


def validate_jobs(jobs: Sequence[Job], judge: CachedJudge | None, distributed: DistributedContext) -> None:
    """Validate the judge if there is work left, and check that all ranks have the same jobs."""
    pending: list[tuple[Path, Sequence[ImageQuestions]]] = []

    def validate_judge(judge: CachedJudge) -> None:
        for job in jobs:
            missing = job.source.find_missing_images(_get_local_requests(job, distributed))
            items = distributed.get_shard(_list_items(job))
            if missing or judge.has_unscored_items(job.output_directory, items):
                pending.append((job.output_directory, items))
        if pending:
            questions = (job.benchmark.build_questions(prompt) for job in jobs for prompt in job.prompts)
            judge.validate_atoms({atom for atoms in questions for atom in atoms})
            judge.log_run_plan(pending)

    def validate_locally() -> str:
        if judge:
            validate_judge(judge)
        plans = [[to_json(job.source.record), [str(image.path) for image in job.images]] for job in jobs]
        return hash_json([judge and judge.cache_key, plans])

    if len(set(distributed.all_gather(validate_locally))) > 1:
        raise InputError("The workers differ in their model, prompts, judge, paths or library versions.")


def generate_images(jobs: Sequence[Job], judges: Judges, distributed: DistributedContext) -> None:
    """Generate this rank's missing images. The jobs must have the same source, so that its model loads once.

    The first job's judge gets its images from memory. If it fits beside the generator, it loads meanwhile, and the two
    take turns whenever the buffer is full. Both run on this thread, so neither sees the other's precision settings.
    """
    source = jobs[0].source
    requests = {path: request for job in jobs for path, request in _get_local_requests(job, distributed).items()}
    missing = source.find_missing_images(requests)
    if not missing:
        return
    generate = partial(
        source.generate_images, requests, jobs[0].batch_size, jobs[0].qualifiers, distributed.is_rank_zero
    )
    judge = judges.get(jobs[0].benchmark)
    judged_jobs = [job for job in jobs if judges.get(job.benchmark) is judge]
    judged_paths = {image.path for job in judged_jobs for image in job.images}
    if judge is None or judged_paths.isdisjoint(missing):
        generate()
        release_memory()
        return

    def buffer_images(images: Sequence[SavedImage]) -> None:
        judge.loader.start_loading_if_it_fits()
        if judge.buffer.is_full and judge.loader.is_loading_or_loaded:
            for job in judged_jobs:
                items = [item for item in distributed.get_shard(_list_items(job)) if item.path in judge.buffer]
                judge.score(job.output_directory, items)
            judge.buffer.remove_all()  # Those of other jobs, and those whose answers were cached.
        if not (judge.buffer.is_full or judge.spec.memory_limit_bytes):
            for image in images:
                if image.path in judged_paths:
                    judge.buffer.add_image(*image)

    judge.loader.prepare_for_generator()
    generate(buffer_images)
    if not judge.loader.loading:  # Unless both are known to fit, the judge needs the generator's memory.
        release_memory()


def write_job_images(job: Job) -> None:
    """Write the image maps of a job that is not judged."""
    _validate_images_exist(job)
    write_unjudged_images(job.output_directory, job.prompts, job.image_paths)


def check_job_images(job: Job, judge: CachedJudge | None) -> None:
    """Run the checks of a job's images that must not wait until all of them are judged."""
    if judge:
        _validate_images_exist(job)
        job.source.check_images_before_judging(job.group_by_seed(_list_items(job)), judge, job.output_directory)


def inspect_job_images(job: Job) -> list[ImageProperties]:
    """Return the properties of a job's images, which were mostly saved as they were judged, and validate them."""
    properties = inspect_images([image.path for image in job.images], job.output_directory / PREVIEWS_DIRECTORY)
    job.source.validate_images(job.group_by_seed(properties))
    return properties


def score_atoms(job: Job, judge: CachedJudge | None, distributed: DistributedContext) -> AtomScores:
    """Return the scores of all the job's images, on every rank. The judge loads only if an answer is not cached."""
    if job.source.scores is not None:
        return AtomScores(job.source.scores)
    assert judge, "Images need a judge."
    answers = merge_shards(distributed.all_gather(partial(_judge_local_shard, job, judge, distributed)), job)
    distributed.run_on_rank_zero(job.source.validate_unchanged)
    for index in compress(range(len(answers)), job.refused):
        answers[index] = [Answer(0.0, "")] * len(answers[index])
    answers = [[] if image.path in job.black_paths else each for image, each in zip(job.images, answers, strict=True)]

    by_seed = job.group_by_seed(answers)
    return AtomScores(
        probabilities=[[[answer.probability for answer in image] for image in images] for images in by_seed],
        greedy=[[[answer.greedy for answer in image] for image in images] for images in by_seed],
        seen=[[[answer.seen for answer in image] for image in images] for images in by_seed],
    )


def merge_shards(shards: Sequence[Sequence[IndexedAnswers]], job: Job) -> list[list[Answer]]:
    """Return the ranks' answers in the order of `Job.images`. Every image must occur exactly once."""
    indexed = [pair for shard in shards for pair in shard]
    counts = Counter(index for index, _ in indexed)
    errors = [f"{image.path}: {counts[index]} times" for index, image in enumerate(job.images) if counts[index] != 1]
    if errors:
        raise CheckFailed(f"The workers didn't score every image once:{format_list(errors)}")
    return [answers for _, answers in sorted(indexed)]


def _validate_images_exist(job: Job) -> None:
    if path := next((image.path for image in job.images if not image.path.exists()), None):
        raise InputError(f"{path} is missing. Workers on several machines need --out on a shared file system.")


def _get_local_requests(job: Job, distributed: DistributedContext) -> ImageRequests:
    images = distributed.get_shard(job.list_images(job.source_paths))
    return {path: ImageRequest(job.get_model_input(prompt), seed) for path, prompt, seed in images}


def _list_items(job: Job) -> list[ImageQuestions]:
    """Return what the judge receives for each of `Job.images`."""
    benchmark = job.benchmark
    preview_directory = job.output_directory / PREVIEWS_DIRECTORY
    return [
        ImageQuestions(path, benchmark.build_questions(prompt), preview_directory, benchmark.image_transform)
        for path, prompt, _ in job.images
    ]


def _judge_local_shard(job: Job, judge: CachedJudge, distributed: DistributedContext) -> list[IndexedAnswers]:
    _validate_images_exist(job)
    indices = distributed.get_shard(range(len(job.images)))
    answers = judge.score(job.output_directory, distributed.get_shard(_list_items(job)))
    return list(zip(indices, answers, strict=True))


def build_provenance(job: Job, judge: CachedJudge | None) -> Provenance:
    """Describe the job's model, prompts and judge. This needs no images."""
    rewrites = job.rewrites
    judge_record = judge.spec.to_record() if judge else job.source.judge
    return Provenance(
        source=make_source_portable(job.source.record),
        seeds=list(job.image_paths or range(len(job.source.scores or ()))),
        judge=judge_record and replace(judge_record, name=make_portable(judge_record.name)),
        data_sha256=hash_prompts(job.prompts),
        device=get_device_name(judge.spec.device) if judge else None,
        versions=get_provenance_versions("torch", "transformers", "diffusers", "numpy", "scipy"),
        rewrites=RewritesRecord(name=rewrites.path.name, sha256=hash_json(rewrites.texts)) if rewrites else None,
        substitute_decoder=job.qualifiers.substitute_decoder,
        trained_on_benchmark=job.qualifiers.trained_on_benchmark,
        missing_image_count=job.missing_image_count,
    )


def summarize_job(
    job: Job, scores: AtomScores, images: Sequence[ImageProperties], judge: CachedJudge | None
) -> Summary:
    differences = judge.read_spot_check(job.output_directory) if judge else []
    spot_check = SpotCheck(atoms=len(differences), largest_log_difference=max(differences)) if differences else None
    triples = zip(images, job.images, job.refused, strict=True)
    generated = [each for each, image, refused in triples if not (refused or image.path in job.black_paths)]
    source = make_source_portable(job.source.get_observed_record(job.output_directory))
    provenance = replace(build_provenance(job, judge), source=source)
    return replace(
        create_summary(job.benchmark, job.prompts, scores.probabilities, provenance),
        truncated=job.source.count_truncated(job.output_directory, job.texts),
        name=job.name,
        refused=sum(job.refused) + job.source.refused_count,
        custom_prompts=job.custom_prompts,
        images=count_images(generated) if generated else None,
        packed_against_plain=spot_check,
    )
