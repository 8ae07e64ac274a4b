"""The report of one run, built from its summary: overview, breakdowns, published scores and provenance."""

from collections.abc import Collection

from aurora.common.records import to_json
from evals.records.audit import RunAudit
from evals.records.output_directory import TWIN_DIRECTORY
from evals.records.summary import UNVERIFIED_CAVEATS, Summary
from evals.reports.attribution import (
    build_audit_notes,
    build_judge_section,
    format_correction,
    get_metric_label,
    list_judge_errors,
)
from evals.reports.blocks import Block, Bullets, Heading, Headline, Notice, Table
from evals.reports.breakdown_sections import build_diagnosis_sections, build_group_sections
from evals.reports.labels import (
    NOT_COMPARABLE,
    add_qualifiers,
    format_estimate,
    format_function_metric,
    format_metric,
    format_run_name,
    omit_demo_reason,
    split_headline_score,
)
from evals.reports.published_sections import build_published_section, format_verdict

MAX_TERMINAL_WEAKNESSES = 3  # Per topic kind.
REASONS_TITLE = "Limits on comparing with published scores:"


def build_run_report(
    summary: Summary, audit: RunAudit | None = None, imprecise_rows: Collection[str] = ()
) -> list[Block]:
    """Return the full report, for report.md and report.html. The page hides the keys in `imprecise_rows`."""
    provenance = _flatten_fields(to_json(summary.provenance))
    return [
        *_build_overview(summary, audit),
        *build_group_sections(summary, audit, imprecise_rows),
        *_build_function_section(summary),
        *build_twin_section(summary),
        *build_diagnosis_sections(summary, list_judge_errors(summary, audit), imprecise_rows),
        *_build_best_of_n_section(summary),
        *build_published_section(summary),
        Heading("Provenance"),
        Table(["Field", "Value"], provenance, "The model, the judge and the versions", name_column_count=2),
    ]


def build_terminal_report(summary: Summary, audit: RunAudit | None = None) -> list[Block]:
    """Return the short report, which lists only the weakest topics and omits the provenance."""
    diagnosis = summary.diagnosis
    judge_errors = list_judge_errors(summary, audit)
    weakest = [
        [kind, name, format_estimate(diagnosis.breakdown[kind][name])]
        for kind in sorted(diagnosis.weaknesses)
        for name in diagnosis.weaknesses[kind][:MAX_TERMINAL_WEAKNESSES]
        if f"{kind}/{name}" not in judge_errors
    ]
    return [
        *_build_overview(summary, audit),
        *([Table(["Kind", "Weakest", add_qualifiers("This run", summary)], weakest)] if weakest else []),
        *build_group_sections(summary, audit),
        *_build_function_section(summary),
        *_build_best_of_n_section(summary),
        *build_twin_section(summary),
        *build_published_section(summary),
    ]


def list_warnings(summary: Summary) -> list[str]:
    """Return the problems with the images and scores that affect how the headline metrics should be read."""
    warnings = []
    if summary.images and (image_warning := summary.images.format_warning()):
        warnings.append(image_warning)
    if summary.refused:
        warnings.append(f"The model refused to generate {summary.refused} of the images. Each of those scores 0.")
    if summary.truncated:
        warnings.append(f"The text encoder truncated {summary.truncated} of the {summary.prompts} prompts.")
    benchmark = summary.benchmark
    if benchmark.has_binary_scores and not summary.metrics[benchmark.primary_metric].value:
        warnings.append(
            "No answer counted. A reply may have to equal the expected answer exactly, in case and punctuation: "
            "compare the columns greedy and answer in atoms.csv."
        )
    if summary.lower_bounds:
        warnings.append(benchmark.lower_bound_warning)
    if summary.seeds_repeat:
        warnings.append("The seeds often gave identical scores, so they count as one seed in variance estimates.")
    return warnings


def _flatten_fields(value: object, name: str = "") -> list[list[str]]:
    if isinstance(value, dict):
        items = [(key, item) for key, item in value.items() if key != "notice"]
        return [row for key, item in items for row in _flatten_fields(item, f"{name} {key}")]
    return [] if value is None else [[name.strip(), str(value)]]


def _build_overview(summary: Summary, audit: RunAudit | None) -> list[Block]:
    benchmark = summary.benchmark
    scores = [
        split_headline_score(summary.get_label(metric), format_metric(summary, metric))
        for metric in benchmark.headline_metrics
    ]
    if audit:
        label = f"{get_metric_label(benchmark, audit.overall_metric)}, corrected"
        scores.append(split_headline_score(label, format_correction(audit.metrics[audit.overall_metric])))
    warnings = list_warnings(summary)
    all_reasons = dict.fromkeys([*summary.reasons, *(summary.against.reasons if summary.against else [])])
    reasons = [reason for reason in omit_demo_reason(all_reasons, summary) if reason not in warnings]
    seed_count = len(summary.provenance.seeds)
    images = "1 image" if seed_count == 1 else f"{seed_count} images"
    blocks: list[Block] = [
        Heading(f"{benchmark.title}: {format_run_name(summary)}", 1),
        Headline(scores, _describe_comparability(summary)),
        *map(Notice, warnings),
        *([Notice(REASONS_TITLE, reasons)] if len(reasons) > 1 else map(Notice, reasons)),
        f"{summary.prompts} prompts, {images} each. {benchmark.description}".strip(),
        *(build_audit_notes(audit) if audit else []),
        *build_judge_section(summary, audit),
    ]
    if findings := summary.diagnosis.list_findings(summary.metrics, list_judge_errors(summary, audit)):
        blocks += [Heading("What the model gets wrong, according to the judge"), Bullets(findings)]
    return blocks


def _describe_comparability(summary: Summary) -> str:
    if summary.notice:
        return summary.notice
    if summary.against:
        return f"{format_verdict(summary, summary.against)}."
    if summary.comparable:
        return "Comparable with published scores."
    if summary.caveats.keys() <= UNVERIFIED_CAVEATS:
        return "Comparable with published scores only if the unverified judge is the official one."
    return NOT_COMPARABLE


def _build_function_section(summary: Summary) -> list[Block]:
    if not summary.function_metrics:
        return []
    rows = [[name, format_function_metric(metric)] for name, metric in summary.function_metrics.items()]
    return [
        Heading("Metric functions"),
        "Each is a mean over prompts, on its function's own scale. Refused and missing images are omitted.",
        Table(["Function", add_qualifiers("This run", summary)], rows),
    ]


def _build_best_of_n_section(summary: Summary) -> list[Block]:
    if not summary.best_of_n:
        return []
    label = summary.get_label(summary.benchmark.primary_metric)
    rows = [[n, format_estimate(estimate)] for n, estimate in summary.best_of_n.items()]
    protocol = "of one image" if summary.benchmark.images_per_prompt == 1 else "means over the images, as for n = 1"
    return [
        Heading("Best of n"),
        f"The expected {label} if the judge picked each prompt's best of n images. Published scores are {protocol}.",
        Table(["n", add_qualifiers(label, summary)], rows),
    ]


def build_twin_section(summary: Summary) -> list[Block]:
    twin = summary.twin
    if twin is None:
        return []
    rows = []
    for metric, result in twin.metrics.items():
        scores = [format_metric(summary, metric), format_estimate(result.twin), format_estimate(result.gap, "+")]
        significance = "significant" if result.is_significant else "not significant"
        rows.append([summary.benchmark.get_label(metric), *scores, significance])
    blocks: list[Block] = [
        Heading("The twin benchmark"),
        "Each prompt has a twin with the same structure, counts and relations, but other objects and attributes. "
        f"The gap is the paired difference, prompts minus twins. The twins' report is in {TWIN_DIRECTORY}/.",
        Table(["Metric", "Prompts", "Twins", "Gap", "Significance"], rows),
        Notice(
            "The two sets were never calibrated on real models, so the reference is an untuned model's gap, not zero. "
            "Compare this gap with the same model's before tuning."
        ),
    ]
    if twin.refused:
        blocks.append(Notice(f"The model refused to generate {twin.refused} of the twins' images. Each scores 0."))
    return blocks
