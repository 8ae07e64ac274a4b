"""The claims that a model generates a run's images and scores: a random sample of its prompts is generated again."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy

from aurora.common.distributed import DistributedContext
from evals.records.migrations import predates_release_0_3
from evals.records.output_directory import REWRITES_FILE
from evals.records.run import Run
from evals.records.source import CheckpointRecord, PipelineRecord
from evals.run.job import Job
from evals.run.pipeline import generate_jobs, score_jobs
from evals.sources import ImageSource
from evals.sources.function import FunctionSource
from evals.sources.user_code import Seeding
from evals.verification import agreement
from evals.verification.claims import Claim, Status, decide_claim
from evals.verification.images import StoredImage, describe_missing_images, list_stored_images
from evals.verification.judging import excuse_earlier_rule
from evals.verification.similarity import compute_image_distance
from geneval2.images.loading import load_image
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.rewrites import Rewrites
from geneval2.scores.score_lists import ScoreLists

IMAGES_CLAIM = "generated images"
SCORES_CLAIM = "generated scores"

# Limits on `compute_image_distance`. docs/verification.md has the measurements behind them.
MAX_MEDIAN_DISTANCE = 0.1
UNRELATED_DISTANCE = 0.6
MAX_UNRELATED_FRACTION = 0.1  # Rounding occasionally changes an image's composition.
MAX_CHANGED_FRACTION = 0.3  # The generator's rounding changes some images enough to change a score.


def check_generation(
    run: Run,
    source: ImageSource,
    judge: CachedJudge | None,
    sample_size: int,
    seed: int,
    output_directory: Path,
    batch_size: int | None,
) -> Iterator[Claim]:
    """Generate about `sample_size` images again, as whole prompts. `output_directory` must be new."""
    if reason := _find_obstacle(run, source):
        yield from (Claim(name, Status.NOT_CHECKED, reason) for name in (IMAGES_CLAIM, SCORES_CLAIM))
        return
    prompt_count = min(len(run.prompts), max(1, sample_size // len(run.seeds)))
    indices = sorted(random.Random(f"generation {seed}").sample(range(len(run.prompts)), prompt_count))
    prompts = [run.prompts[index] for index in indices]
    rewrites = Rewrites(run.folder / REWRITES_FILE, dict(run.rewrites)) if run.rewrites else None
    job = Job(source, prompts, output_directory, run.seeds, run.benchmark, batch_size=batch_size, rewrites=rewrites)
    job = replace(job, allow_missing=True)  # A black image is compared with the stored one, like any other.
    stored = [image for image in list_stored_images(run) if image.prompt in prompts]  # In the order of `job.images`.

    if judge:
        [new_scores] = score_jobs([job], judge, DistributedContext())
    else:
        generate_jobs([job], DistributedContext())
    images_claim = _compare_images(run, stored, [image.path for image in job.images])
    yield excuse_earlier_generator(images_claim, run)
    if judge and run.provenance.judge:
        flat_scores = [scores for lists in new_scores for scores in lists]
        claim = _compare_scores(run, stored, flat_scores, images_claim.status == Status.HOLDS)
        yield excuse_earlier_generator(excuse_earlier_rule(claim, run.provenance.judge), run)
    else:
        yield Claim(SCORES_CLAIM, Status.NOT_CHECKED, "This needs the run's judge.")


def excuse_earlier_generator(claim: Claim, run: Run) -> Claim:
    """Release 0.3.0 changed the images of the multistep solver, and of some pipelines and adapters."""
    source = run.provenance.source
    is_multistep = isinstance(source, CheckpointRecord) and source.settings.get("solver") == "multistep"
    may_differ = predates_release_0_3(run.provenance) and (is_multistep or isinstance(source, PipelineRecord))
    if claim.status != Status.FAILS or not may_differ:
        return claim
    reason = "The run predates 0.3.0, and this model needs the release that wrote it."
    return Claim(claim.name, Status.NOT_CHECKED, f"{reason} With this one: {claim.detail}")


def _find_obstacle(run: Run, source: ImageSource) -> str | None:
    if isinstance(source, FunctionSource) and source.seeding == Seeding.NONE:
        return "The function takes no seeds, so it can't generate the same images again."
    if run.provenance.rewrites and not run.rewrites:
        return f"The run used rewritten prompts, and the directory has no {REWRITES_FILE}."
    return None


def _compare_images(run: Run, stored: Sequence[StoredImage], new_paths: Sequence[Path]) -> Claim:
    pairs = [(image, path) for image, path in zip(stored, new_paths, strict=True) if image.path.is_file()]
    distances = [compute_image_distance(load_image(image.path), load_image(path)) for image, path in pairs]
    median = float(np.median(distances or [0]))
    unrelated = [image for (image, _), distance in zip(pairs, distances, strict=True) if distance > UNRELATED_DISTANCE]
    # If most images are identical, the arithmetic is the same, and rounding explains no difference.
    allowed_count = int(MAX_UNRELATED_FRACTION * len(pairs)) if median else 0

    problems = []
    if median > MAX_MEDIAN_DISTANCE:
        problems.append(f"The new images' median distance is {median:.3f} (limit {MAX_MEDIAN_DISTANCE})")
    if len(unrelated) > allowed_count:
        problems += [f"The model generates another image for {image.label}" for image in unrelated]
    if not problems and len(pairs) < len(stored):
        missing = describe_missing_images(len(stored) - len(pairs), len(stored))
        return Claim(IMAGES_CLAIM, Status.NOT_CHECKED, f"In the sample, {missing}")
    evidence = (
        f"{len(pairs)} images were generated again. Their median distance is {median:.3f} "
        f"(limit {MAX_MEDIAN_DISTANCE}), and the largest {max(distances, default=0):.3f}. "
    )
    coverage = agreement.describe_coverage(len(run.prompts), len(stored) // len(run.seeds), allowed_count, "prompt")
    return decide_claim(IMAGES_CLAIM, problems, evidence + coverage)


def _compare_scores(run: Run, stored: Sequence[StoredImage], new_scores: ScoreLists, has_same_images: bool) -> Claim:
    """Test the paired difference. That it isn't significant is weak evidence, so the claim needs more to hold."""
    pairs = [
        (image, scores or [0.0] * len(image.scores))  # A new image has no scores if it is black.
        for image, scores in zip(stored, new_scores, strict=True)
        if image.scores
    ]
    tolerance = agreement.HALF_PRECISION
    differences = agreement.compute_differences(run.benchmark, *map(list, zip(*pairs, strict=True)))
    changed_count = sum(agreement.count_outliers(image.scores, scores, tolerance) > 0 for image, scores in pairs)
    changes = f"{changed_count} of {len(pairs)} new images have a score that differs by more than rounding"

    problems = agreement.list_biased_metrics(differences, tolerance)
    allowed_count = scipy.stats.binom.isf(agreement.FALSE_POSITIVE_RATE, len(pairs), MAX_CHANGED_FRACTION)
    if changed_count > allowed_count and not has_same_images:
        problems.append(changes)
    evidence = f"{agreement.format_differences(differences)} {changes}."
    if problems or has_same_images or not changed_count:
        return decide_claim(SCORES_CLAIM, problems, evidence)
    reason = "Without the same images, the sample can't tell another device from other weights."
    return Claim(SCORES_CLAIM, Status.NOT_CHECKED, f"{evidence} {reason}")
