"""audit.json: the scores that a labeller would have given a run, and how often the judge agrees with the labeller."""

import logging
from dataclasses import dataclass
from typing import Any, Self

from pydantic import model_serializer

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hashing import hash_json
from aurora.common.records import parse_record
from evals.records.output_directory import AUDIT_FILE
from evals.records.run import Run
from evals.records.summary import DefaultSerializer
from geneval2.scores.audit_estimates import Agreement, GapVerdict
from geneval2.scores.metrics import Estimate, nest_metrics

logger = logging.getLogger(__name__)

# The mean over questions with dependencies ignored. It replaces the headline metric of a run that has dependencies.
QUESTION_MEAN = "question_mean"


@dataclass(frozen=True)
class RunFingerprint:
    """Identifies the scores and images that were audited, wherever the run directory is and whatever its name."""

    scores_sha256: str
    images_sha256: str | None  # None if the run records no checksums of its images.

    @classmethod
    def from_run(cls, run: Run) -> Self:
        provenance = run.provenance
        scores = [[list(map(float, atom_scores)) for atom_scores in lists] for lists in run.scores]
        preview_names = [[path.name for path in paths] for paths in run.previews or []]
        return cls(
            hash_json([run.benchmark.name, provenance.data_sha256, provenance.source.sha256, run.seeds, scores]),
            hash_json(preview_names) if preview_names else None,
        )

    def matches_run(self, run: Run) -> bool:
        other = self.from_run(run)
        image_checksums = {self.images_sha256, other.images_sha256} - {None}
        return self.scores_sha256 == other.scores_sha256 and len(image_checksums) <= 1


@dataclass(frozen=True, kw_only=True)
class LabelCounts:
    labelled: int
    skipped: int  # Labelled "can't tell".
    unlabelled: int


@dataclass(frozen=True, kw_only=True)
class Correction:
    judged: float  # The judge's score, in percent.
    corrected: Estimate | None  # None if there are too few labels.
    agreement: Agreement | None


@dataclass(frozen=True, kw_only=True)
class RunAudit:
    """The audit of one run. It quotes no prompt, so it can be published where the prompts can't."""

    format_version: int
    fingerprint: RunFingerprint
    labelled_by: str | None  # As the user states it.
    counts: LabelCounts
    metrics: dict[str, Correction]  # The first is the overall mean over questions.
    topics: dict[str, Correction]  # Keyed by KIND/NAME, such as count/seven.
    warnings: list[str]

    @model_serializer(mode="wrap")
    def _serialize_record(self, serialize_fields: DefaultSerializer) -> dict[str, Any]:
        """Add each corrected score under the key that the official one has in summary.json."""
        stored = serialize_fields(self)
        return nest_metrics({name: metric["corrected"] for name, metric in stored["metrics"].items()}) | stored

    @property
    def overall_metric(self) -> str:
        return next(iter(self.metrics))


@dataclass(frozen=True, kw_only=True)
class AuditedGap:
    """The second run minus the first, in points of the overall metric."""

    metric: str
    judged: Estimate
    corrected: Estimate
    verdict: GapVerdict


@dataclass(frozen=True, kw_only=True)
class PairAudit:
    format_version: int
    labelled_by: str | None
    gap: AuditedGap | None  # None if there are too few labels.
    runs: dict[str, RunAudit]


def find_audit(run: Run) -> RunAudit | None:
    """Return the audit in the run's directory, unless it is of other scores or images."""
    path = run.folder / AUDIT_FILE
    if not path.exists():
        return None
    try:
        audit = parse_record(RunAudit, read_json(path), path)
    except InputError as error:  # The official results don't depend on this file.
        logger.warning(f"The report omits the audit. {error}")
        return None
    return audit if audit.fingerprint.matches_run(run) else None
