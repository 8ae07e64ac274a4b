"""The claim that a run's scores are its judge's answers: a random sample of its images is judged again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import scipy
import tyro

from aurora.common.errors import InputError
from evals.records.run import Run
from evals.verification import agreement
from evals.verification.claims import Claim, Status, decide_claim
from evals.verification.images import StoredImage, describe_missing_images, list_replicate_images, list_stored_images
from geneval2.benchmarks.base import Benchmark
from geneval2.judges.answer_rules import DEMO_JUDGE, RULE_VERSIONS, AnswerRule
from geneval2.judges.cache import CachedJudge
from geneval2.judges.flags import JudgeFlags
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.spec import JudgeRecord
from geneval2.scores.score_lists import ScoreLists, is_hard

CLAIM_NAME = "scores"


@dataclass(frozen=True, kw_only=True)
class RecordedJudgeFlags(JudgeFlags):
    judge: str | None = None
    """The Hub name or directory of the run's judge. Only a benchmark's official judge and the demo's need no flag."""
    answer_rule: Annotated[AnswerRule | None, tyro.conf.Suppress] = None  # It is always the recorded one.

    @property
    def names_judge(self) -> bool:
        return bool(self.judge or self.judge_function or self.server or self.backend == "server")


def create_recorded_judge(flags: RecordedJudgeFlags, benchmark: Benchmark, record: JudgeRecord) -> CachedJudge:
    """Create the judge that `record` describes. No name, revision, backend or server is taken from the record.

    Raises:
        InputError: If the judge is unavailable, needs a flag, or is not the recorded one.
    """
    default_judge = benchmark.official_judge if benchmark.is_official_judge(record) else DEMO_JUDGE
    if not flags.names_judge:
        if record.is_function:
            raise InputError(f"The judge is the function {record.name!r}. Read it, then name it with --judge-function.")
        if default_judge == DEMO_JUDGE and record.name != DEMO_JUDGE:
            raise InputError(f"The judge is {record.name!r}. If you trust it, give its name or directory to --judge.")
    version = flags.judge_version or (record.version_label if flags.judge_function else None)
    flags = replace(flags, answer_rule=record.answer_rule, judge_version=version)
    spec = flags.resolve_judge_for(default_judge, record.answer_rule, flags.judge_function)
    actual = spec.to_record()
    # A Hub model on a vLLM server has only a revision.
    has_same_revision = record.revision and record.revision == actual.revision and not (record.sha256 and actual.sha256)
    if not (record.has_same_weights(actual) or has_same_revision):
        raise InputError(
            f"{actual.name} ({actual.identity[:8]}) is not the run's judge, {record.name} ({record.identity[:8]}), and "
            f"another judge gives other scores. Pass the version {record.revision or 'that has that checksum'}."
        )
    return CachedJudge(spec, flags.batch_size)


def list_judged_images(run: Run) -> list[StoredImage]:
    """Omit the refusals. The placeholder of a supplied one is outside the run, and so is usually missing."""
    images = [image for image in (*list_stored_images(run), *list_replicate_images(run)) if image.scores]
    if run.record.refused:
        images = [image for image in images if any(image.scores) or image.path.is_file()]
    return [image for image in images if not image.is_refusal]


def choose_tolerance(record: JudgeRecord, judge: CachedJudge) -> agreement.Tolerance:
    is_float32 = record.dtype == judge.spec.to_record().dtype == "float32"
    return agreement.FLOAT32 if is_float32 else agreement.HALF_PRECISION


def excuse_earlier_rule(claim: Claim, record: JudgeRecord) -> Claim:
    """A difference shows nothing if the run was scored with an earlier version of the answer rule."""
    if claim.status != Status.FAILS or record.rule_version not in range(1, RULE_VERSIONS[record.answer_rule]):
        return claim
    reason = f"The run records version {record.rule_version} of its answer rule, and needs the release that wrote it."
    return Claim(claim.name, Status.NOT_CHECKED, f"{reason} With this one: {claim.detail}")


def check_scores(run: Run, judge: CachedJudge, sample_size: int, seed: int, cache_directory: Path) -> Claim:
    """Judge a sample again. `cache_directory` must be new, so that no earlier answer is reused."""
    record = run.provenance.judge
    assert record
    images = list_judged_images(run)
    present = [image for image in images if image.path.is_file()]
    sample = random.Random(seed).sample(present, min(sample_size, len(present)))
    benchmark = run.benchmark
    items = [
        ImageQuestions(image.path, benchmark.build_questions(image.prompt), transform=benchmark.image_transform)
        for image in sample
    ]
    judge.validate_atoms({atom for item in items for atom in item.atoms})
    new_scores = [[answer.probability for answer in answers] for answers in judge.score(cache_directory, items)]

    tolerance = choose_tolerance(record, judge)
    differences = agreement.compute_differences(benchmark, sample, new_scores)
    problems, allowed_count = compare_answers(sample, new_scores, tolerance)
    evidence = (
        f"{len(sample)} of {len(present)} images were judged again, and agree within the {tolerance.name} tolerance. "
        f"{agreement.format_differences(differences)} "
        f"{agreement.describe_coverage(len(present), len(sample), allowed_count)}"
    )
    claim = decide_claim(CLAIM_NAME, agreement.list_biased_metrics(differences, tolerance) + problems, evidence)
    if claim.status == Status.HOLDS and len(present) < len(images):
        missing = describe_missing_images(len(images) - len(present), len(images))
        return Claim(CLAIM_NAME, Status.NOT_CHECKED, f"{missing} Of the others: {evidence}")
    return excuse_earlier_rule(claim, record)


def compare_answers(
    sample: Sequence[StoredImage], new_scores: ScoreLists, tolerance: agreement.Tolerance
) -> tuple[list[str], int]:
    """Return the disagreements that rounding doesn't explain, and the number of outliers that it does explain."""
    pairs = list(zip(sample, new_scores, strict=True))
    outlier_counts = [agreement.count_outliers(image.scores, scores, tolerance) for image, scores in pairs]
    errors = abs(np.concatenate([image.scores for image in sample]) - np.concatenate(new_scores))
    problems = []
    allowed_count = 0
    if is_hard(new_scores) and is_hard([image.scores for image in sample]):  # Rounding flips a near tie by 1.
        allowed_count = int(scipy.stats.binom.isf(agreement.FALSE_POSITIVE_RATE, len(errors), tolerance.flip_rate))
    elif errors.mean() > tolerance.mean_probability:
        problems.append(f"The scores differ by {errors.mean():.4f} on average (limit {tolerance.mean_probability})")
    if sum(outlier_counts) > allowed_count:
        problems += [
            f"{image.label} is stored as {_format_scores(image.scores)}, and judged as {_format_scores(scores)}"
            for (image, scores), count in zip(pairs, outlier_counts, strict=True)
            if count
        ]
    return problems, allowed_count


def _format_scores(scores: Sequence[float]) -> str:
    return f"[{', '.join(f'{score:.3g}' for score in scores)}]"
