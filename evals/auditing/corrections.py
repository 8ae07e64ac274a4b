"""Correcting a run's metrics, and the gap between two runs, with a labelled sample of questions."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from evals.auditing.questions import QuestionTable
from evals.records.audit import QUESTION_MEAN, AuditedGap, Correction, LabelCounts, RunAudit, RunFingerprint
from evals.records.summary import FORMAT_VERSION
from evals.reports.audit_report import AuditedRun, Disagreement
from geneval2.scores.audit_estimates import estimate_agreement, estimate_gap, estimate_score
from geneval2.scores.audit_sampling import LabelledSample
from geneval2.scores.metrics import Estimate


@dataclass(frozen=True)
class LabelledRun:
    table: QuestionTable
    sample: LabelledSample
    counts: LabelCounts
    label_texts: Mapping[int, str]  # By question index, for display.
    warnings: Sequence[str]


def audit_run(labelled: LabelledRun, labelled_by: str | None) -> AuditedRun:
    table, sample = labelled.table, labelled.sample
    warnings = [*labelled.warnings, *_list_skip_warnings(labelled)]
    if table.overall_metric == QUESTION_MEAN:
        warnings.append(
            "The official score applies dependencies between questions, which labels of single questions can't "
            "correct. The corrected score is the mean over questions with dependencies ignored, which the judge puts "
            f"at {100 * table.overall_weights @ table.scores:.2f}."
        )
    audit = RunAudit(
        format_version=FORMAT_VERSION,
        fingerprint=RunFingerprint.from_run(table.run),
        labelled_by=labelled_by,
        counts=labelled.counts,
        metrics={name: _correct_score(sample, weights) for name, weights in table.compute_metric_weights().items()},
        topics={name: _correct_score(sample, weights) for name, weights in table.compute_topic_weights().items()},
        warnings=warnings,
    )
    indices = sample.indices[sample.is_disagreement]
    errors = sample.scores[indices] - sample.labels[sample.is_disagreement]
    disagreements = []
    for row in np.argsort(-abs(errors), kind="stable"):
        index = int(indices[row])
        is_false_accept = bool(errors[row] > 0)
        disagreements.append(Disagreement(*table.questions[index], labelled.label_texts[index], is_false_accept))
    return AuditedRun(table.run, audit, disagreements)


def _list_skip_warnings(labelled: LabelledRun) -> list[str]:
    counts = labelled.counts
    blank_count = labelled.sample.skipped_count - counts.skipped
    causes = [f"skipped {counts.skipped}"] if counts.skipped else []
    if blank_count:
        causes.append(f"left {blank_count} blank before the last answered row, in the original order")
    if not causes:
        return []
    return [
        f"Of the drawn questions, the labeller {' and '.join(causes)}. Such questions may differ from the others, so "
        "the intervals allow any answer to them. Label them to narrow the intervals."
    ]


def _correct_score(sample: LabelledSample, weights: np.ndarray) -> Correction:
    """The estimator normalizes `weights`. Their sum is below 1 by the weight of refused images, which score 0."""
    scale = float(weights.sum())
    estimate = estimate_score(sample, weights)
    return Correction(
        judged=float(100 * weights @ sample.scores),
        corrected=estimate and Estimate(*(min(100, scale * bound) for bound in astuple(estimate))),
        agreement=estimate_agreement(sample, weights),
    )


def audit_gap(first: LabelledRun, second: LabelledRun) -> AuditedGap | None:
    """Return `second` minus `first`, as `evals.compare` does, or None if there are too few labels."""
    first_sample, first_weights, first_prompts = _include_refused(first)
    second_sample, second_weights, second_prompts = _include_refused(second)
    metric = first.table.overall_metric
    strata = first.table.run.prompt_scores[first.table.run.benchmark.primary_metric].strata
    gap = estimate_gap(
        second_sample, first_sample, second_weights, first_weights, second_prompts, first_prompts, strata
    )
    if gap is None:
        return None
    return AuditedGap(metric=metric, judged=gap.judge, corrected=gap.corrected, verdict=gap.verdict)


def _include_refused(labelled: LabelledRun) -> tuple[LabelledSample, np.ndarray, np.ndarray]:
    """Return the sample, weights and prompt indices, with the questions of refused images appended as known zeros."""
    table, sample = labelled.table, labelled.sample
    zeros = np.zeros(len(table.refused_questions))
    extended = replace(
        sample,
        scores=np.concatenate([sample.scores, zeros]),
        indices=np.concatenate([sample.indices, len(sample.scores) + np.arange(len(zeros))]),
        probabilities=np.concatenate([sample.probabilities, zeros + 1]),
        labels=np.concatenate([sample.labels, zeros]),
    )
    questions = [*table.questions, *table.refused_questions]
    return extended, table.compute_overall_weights(questions), np.array([each.prompt_index for each in questions])
