"""The report of an audit: corrected scores, the judge's agreement with the labeller, and their disagreements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evals.records.audit import AuditedGap, Correction, RunAudit
from evals.records.run import Run
from evals.reports.attribution import build_judge_section, describe_labels, format_correction, get_metric_label
from evals.reports.blocks import Block, Heading, Headline, ImageCard, ImageCards, Notice, Table
from evals.reports.gallery import create_thumbnails, format_judge_answers, get_scored_images
from evals.reports.labels import add_qualifiers, format_estimate, merge_warnings, split_headline_score
from geneval2.scores.audit_estimates import GapVerdict

MAX_DISAGREEMENT_CARDS = 200  # Per run.
GAP_VERDICTS = {
    GapVerdict.SURVIVES: "The gap survives the audit.",
    GapVerdict.REVERSED: "The gap does not survive the audit: the labeller prefers the other run.",
    GapVerdict.SHRINKS: "The gap does not survive the audit: the judge overstates it, and it is no longer significant.",
    GapVerdict.UNDECIDED: "The audit neither confirms nor refutes the gap. That needs more labels.",
    GapVerdict.NO_GAP: "There is no significant gap, either by the judge or after the audit.",
    GapVerdict.REVEALED: "The audit reveals a significant gap that the judge misses.",
}
METHOD_NOTES = (
    "A corrected score estimates what the labeller would have given all of a run's questions, in percent. Its 95% "
    "interval covers the draw of questions, but not other prompts or the labeller's own mistakes. A score without an "
    "interval has a label for every question.",
    "A false accept is an expected answer that the judge accepts and the labeller rejects. A false reject is the "
    "reverse. The counts are of labels. The rates are weighted to represent the whole run, and are percentages of "
    "the answers that the labeller rejects and accepts, respectively.",
)


@dataclass(frozen=True)
class Disagreement:
    seed_index: int
    prompt_index: int
    atom_index: int
    label: str
    is_false_accept: bool


@dataclass(frozen=True)
class AuditedRun:
    run: Run
    audit: RunAudit
    disagreements: Sequence[Disagreement]  # The largest first.


def build_audit_report(runs: Mapping[str, AuditedRun], gap: AuditedGap | None, directory: Path) -> list[Block]:
    names = {name: add_qualifiers(name, each.run.record) for name, each in runs.items()}
    blocks: list[Block] = [Heading(f"Audit of the judge: {' and '.join(names.values())}", 1)]
    is_pair = len(runs) == 2
    if is_pair:
        blocks += _build_gap_section(gap, list(runs), next(iter(runs.values())).run)
    else:
        blocks += [_build_headline(each.run, each.audit) for each in runs.values()]
    blocks += [*_build_notices(runs), *METHOD_NOTES]
    for name, each in runs.items():
        blocks += [Heading(names[name]), describe_labels(each.audit)] if is_pair else []
        blocks.append(_build_score_table(each.run, each.audit))
        blocks += build_judge_section(each.run.record, each.audit, heading_level=3 if is_pair else 2)
    for name, each in runs.items():
        blocks += _build_disagreement_section(each, f"Disagreements: {name}" if is_pair else "Disagreements", directory)
    return blocks


def _build_gap_section(gap: AuditedGap | None, names: Sequence[str], run: Run) -> list[Block]:
    if gap is None:
        return [Notice("There are too few labels or prompts to tell whether the gap survives the audit.")]
    label = f"{get_metric_label(run.benchmark, gap.metric)} gap"
    scores = [
        split_headline_score(f"{label} by the judge", format_estimate(gap.judged, "+")),
        split_headline_score("corrected", format_estimate(gap.corrected, "+")),
    ]
    return [
        Headline(scores, GAP_VERDICTS[gap.verdict]),
        f"The gap is {names[1]} minus {names[0]}, in points. Both 95% intervals cover the choice of prompts, and the "
        "corrected one also covers the draw of questions.",
    ]


def _build_notices(runs: Mapping[str, AuditedRun]) -> list[Notice]:
    warnings = {name: list(filter(None, [each.run.record.notice, *each.audit.warnings])) for name, each in runs.items()}
    return merge_warnings(warnings)


def _build_headline(run: Run, audit: RunAudit) -> Headline:
    overall = audit.metrics[audit.overall_metric]
    label = get_metric_label(run.benchmark, audit.overall_metric)
    scores = [
        split_headline_score(f"{label} by the judge", f"{overall.judged:.2f}"),
        split_headline_score("corrected", format_correction(overall)),
    ]
    return Headline(scores, describe_labels(audit))


def _build_score_table(run: Run, audit: RunAudit) -> Table:
    header = ["Metric", "Judge", "Corrected", "Labels", "Agreement", "False accepts", "False rejects"]
    rows = [
        [get_metric_label(run.benchmark, metric), *_format_cells(correction)]
        for metric, correction in audit.metrics.items()
    ]
    return Table(header, rows)


def _format_cells(correction: Correction) -> list[str]:
    cells = [f"{correction.judged:.2f}", format_correction(correction)]
    agreement = correction.agreement
    if agreement is None:
        return [*cells, "0", "–", "–", "–"]
    errors = [
        f"{count}" if rate is None else f"{count} ({rate:.0f}%)"
        for count, rate in [
            (agreement.false_accept_count, agreement.false_accept_rate),
            (agreement.false_reject_count, agreement.false_reject_rate),
        ]
    ]
    return [*cells, str(agreement.label_count), f"{agreement.agreement:.1f}%", *errors]


def _build_disagreement_section(audited: AuditedRun, title: str, directory: Path) -> list[Block]:
    run = audited.run
    shown = audited.disagreements[:MAX_DISAGREEMENT_CARDS]
    images = get_scored_images(run)
    paths = [images[each.seed_index][each.prompt_index] if images else None for each in shown]
    data_urls, indices = create_thumbnails(filter(None, paths), directory)
    cards = [
        _build_card(run, each, data_urls[indices[path]] if path in indices else None)
        for each, path in zip(shown, paths, strict=True)
    ]
    total = len(audited.disagreements)
    text = f"The judge and the labeller disagree on {total} of {audited.audit.counts.labelled} labelled questions."
    if total > len(shown):
        text += f" Only the {len(shown)} largest disagreements are shown."
    return [Heading(title), text, ImageCards(cards)]


def _build_card(run: Run, disagreement: Disagreement, data_url: str | None) -> ImageCard:
    seed_index, prompt_index, atom_index = disagreement.seed_index, disagreement.prompt_index, disagreement.atom_index
    prompt = run.prompts[prompt_index]
    atom = prompt.atoms[atom_index]
    score = run.scores[seed_index][prompt_index][atom_index]
    answers = format_judge_answers(run, seed_index, prompt_index)
    reply = f" It answered: {answers[atom_index]}." if answers and answers[atom_index] else ""
    outcome = "accept" if disagreement.is_false_accept else "reject"
    lines = [
        f"Expected: {atom.answer}. Label: {disagreement.label}.",
        f"False {outcome}: the judge gave the expected answer {score:.1%}.{reply}",
        f"Prompt: {prompt.text} (seed {run.seeds[seed_index]})",
    ]
    return ImageCard(data_url, atom.question, lines)
