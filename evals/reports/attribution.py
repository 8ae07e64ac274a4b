"""What a run's report takes from its audit and from synthetic layouts: corrected scores, and the judge's errors."""

from dataclasses import dataclass

from evals.records.audit import QUESTION_MEAN, Correction, RunAudit
from evals.records.summary import Summary
from evals.reports.blocks import Block, Bullets, Heading, Notice
from evals.reports.labels import format_estimate
from geneval2.benchmarks.base import Benchmark
from geneval2.scores.metrics import Estimate, split_metric_name
from geneval2.synthetic.counting import sum_drawn_counts

COUNT_METRIC = "skills/count"
MIN_REPORTED_POINTS = 3  # A second judge's scores are exact, so any difference from them is significant.
MIN_REPORTED_LABELS = 5  # A fully labelled metric is exact too, even if it has only one question.
MIN_JUDGE_FRACTION = 0.5  # A low score is attributed to the judge if its errors cause this much of the lost points.


@dataclass(frozen=True)
class Discrepancy:
    """The judged and the corrected score of a metric or a topic."""

    label: str
    judged: float
    corrected: Estimate
    source: str  # Where the corrected score is from.

    @property
    def is_substantial(self) -> bool:
        is_significant = not self.corrected.contains_value(self.judged)
        return is_significant and abs(self.corrected.value - self.judged) >= MIN_REPORTED_POINTS

    @property
    def is_judge_error(self) -> bool:
        gain = self.corrected.value - self.judged
        return self.is_substantial and gain >= MIN_JUDGE_FRACTION * (100 - self.judged)

    def describe_cause(self) -> str:
        is_exact = self.corrected.low == self.corrected.high
        corrected = f"{self.corrected.value:.1f}" if is_exact else format_estimate(self.corrected, decimals=1)
        scores = f"Its score is {self.judged:.1f}, against {corrected} from {self.source}."
        if self.is_judge_error:
            return f"The judge, not the model, causes most of the lost points for {self.label}. {scores}"
        return (
            f"The judge is too {'strict' if self.judged < self.corrected.low else 'lenient'} on {self.label}. {scores}"
        )


def find_discrepancies(summary: Summary, audit: RunAudit | None) -> dict[str, Discrepancy]:
    """Return those worth reporting, by metric or by a weak topic's KIND/NAME. Layouts take precedence over labels."""
    candidates = {}
    if audit:
        for key, correction in (audit.metrics | audit.topics).items():
            label_count = correction.agreement.label_count if correction.agreement else 0
            if correction.corrected and label_count >= MIN_REPORTED_LABELS and key != audit.overall_metric:
                label = summary.benchmark.get_label(key) if key in audit.metrics else _format_topic(key)
                candidates[key] = Discrepancy(label, correction.judged, correction.corrected, "the audit")
    if summary.drawn_counts:
        source = "the images' layouts"
        if COUNT_METRIC in summary.metrics:
            accuracy = sum_drawn_counts(list(summary.drawn_counts.values())).accuracy
            candidates[COUNT_METRIC] = Discrepancy("count", summary.metrics[COUNT_METRIC].value, accuracy, source)
        for name in summary.diagnosis.weaknesses.get("count", []):
            judged = summary.diagnosis.breakdown["count"][name].value
            key = f"count/{name}"
            candidates[key] = Discrepancy(_format_topic(key), judged, summary.drawn_counts[name].accuracy, source)
    return {
        key: each
        for key, each in candidates.items()
        if each.is_judge_error or (key in summary.metrics and each.is_substantial)
    }


def list_judge_errors(summary: Summary, audit: RunAudit | None) -> set[str]:
    """Return the metrics and topics whose low scores are attributed to the judge."""
    return {key for key, discrepancy in find_discrepancies(summary, audit).items() if discrepancy.is_judge_error}


def _format_topic(key: str) -> str:
    return "the {} {}".format(*split_metric_name(key))


def build_judge_section(summary: Summary, audit: RunAudit | None, heading_level: int = 2) -> list[Block]:
    points = [discrepancy.describe_cause() for discrepancy in find_discrepancies(summary, audit).values()]
    title = "What the judge gets wrong" if points else "True counts"
    if summary.drawn_counts:
        counts = sum_drawn_counts(list(summary.drawn_counts.values()))
        unreadable = f" Another {counts.unreadable} can't be read from the layouts." if counts.unreadable else ""
        points.insert(
            0,
            f"The images' synthetic layouts show the requested number of objects for {counts.right} of "
            f"{counts.right + counts.wrong} counts, and the judge rejects {counts.false_rejects} of those.{unreadable}",
        )
    return [Heading(title, heading_level), Bullets(points)] if points else []


def get_metric_label(benchmark: Benchmark, metric: str) -> str:
    return "Mean over questions" if metric == QUESTION_MEAN else benchmark.get_label(metric)


def format_correction(correction: Correction | None) -> str:
    """Format the corrected score. It has no interval if every question is labelled."""
    if not (correction and (estimate := correction.corrected)):
        return "too few labels"
    return f"{estimate.value:.2f}" if estimate.low == estimate.high else format_estimate(estimate)


def describe_labels(audit: RunAudit) -> str:
    counts = audit.counts
    return (
        f"Labelled by: {audit.labelled_by or 'not stated'}. Questions: {counts.labelled} labelled, "
        f"{counts.skipped} skipped, {counts.unlabelled} unlabelled."
    )


def build_audit_notes(audit: RunAudit) -> list[Block]:
    """Explain the corrected score in a run's headline."""
    explanation = "The corrected score estimates what the labeller of an audit would have given these images."
    return [f"{explanation} {describe_labels(audit)}", *map(Notice, audit.warnings)]
