"""Finding a model's published results, and testing whether a run is consistent with them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict

from aurora.common.errors import InputError
from aurora.sampling.settings import SamplerSettings
from evals.records.run import Run
from evals.records.source import ModelRecord, SourceRecord
from evals.records.summary import (
    UNVERIFIED_CAVEATS,
    Caveat,
    MetricCheck,
    Provenance,
    PublishedCheck,
    Verdict,
    find_caveats,
)
from geneval2.benchmarks.base import Benchmark, PublishedResult
from geneval2.scores.metrics import PromptScores
from geneval2.scores.score_lists import is_duplicate
from geneval2.scores.significance import SIGNIFICANCE_LEVEL, compute_replication_limits

PRIMARY_ALPHA_FRACTION = 0.5  # The primary metric's fraction of the significance level, if seed noise is measured.


def list_featured_results(benchmark: Benchmark, rewritten: bool) -> list[PublishedResult]:
    """Return the results to show beside a run by default. A rewritten run gets only rewritten results."""
    return [row for row in benchmark.load_published_results() if row.featured and row.rewritten == rewritten]


def find_published(
    benchmark: Benchmark, name: str, rewritten: bool = False, user_results: Sequence[PublishedResult] = ()
) -> PublishedResult:
    """Return the first of `find_published_rows`."""
    return find_published_rows(benchmark, name, rewritten, user_results)[0]


def find_published_rows(
    benchmark: Benchmark, name: str, rewritten: bool = False, user_results: Sequence[PublishedResult] = ()
) -> list[PublishedResult]:
    """Return the published results of the model `name`, ignoring case, punctuation and a Hub owner.

    NAME#2 selects only the second result. `user_results`, from --published-file, come first. Results whose `rewritten`
    differs are returned only if there are no others.
    """

    def normalize_name(text: str) -> str:
        return re.sub(r"[\W_]", "", text.rpartition("/")[2].lower()) or text

    if benchmark.has_substitute_judge:
        raise InputError(f"{benchmark.title} is not scored by its official judge, so no published row applies to it.")
    results = [*user_results, *benchmark.load_published_results()]
    has_number = "#" in name and all(row.name != name for row in results)
    model, _, number = name.rpartition("#") if has_number else (name, "", "")
    rows = [row for row in results if normalize_name(model) in map(normalize_name, [row.name, *row.aliases])]
    # User-supplied models may differ only in owner or punctuation, so an exact match comes first.
    rows.sort(key=lambda row: row not in user_results or row.name != model)
    if not rows:
        names = ", ".join(dict.fromkeys(row.name for row in results)) or "none"
        raise InputError(f"No published figures for {model!r}. There are: {names}.")
    rows = [row for row in rows if row.rewritten == rewritten] or rows
    if not number:
        return rows
    rows_by_number = {str(row_number): row for row_number, row in enumerate(rows, start=1)}
    if number not in rows_by_number:
        raise InputError(f"{rows[0].label} has {len(rows)} published rows, so there is no {name}.")
    return [rows_by_number[number]]


def can_get_verdict(benchmark: Benchmark, provenance: Provenance, prompt_count: int, model: PublishedResult) -> bool:
    """Return whether a run that has not been judged yet will be comparable with `model`."""
    is_demo = provenance.source.notice is not None
    caveats = find_caveats(benchmark, provenance, prompt_count, is_demo, hard_scores=False)
    return not _list_incomparability_reasons(caveats, provenance, model)


def check_against_published(run: Run, model: PublishedResult) -> PublishedCheck:
    """Test whether `run` is consistent with `model` in every metric that both have."""
    summary = run.record
    primary_metric = run.benchmark.primary_metric
    reasons = _list_incomparability_reasons(summary.caveats, run.provenance, model)
    scores = run.prompt_scores
    if summary.seeds_repeat:
        scores = {metric: prompt_scores.average_seeds() for metric, prompt_scores in scores.items()}
    testable = [metric for metric in scores if not (reasons or metric in summary.lower_bounds)]
    replicates = _compute_replicate_scores(run)
    checks = check_metrics(scores, model, primary_metric, testable, replicates)
    if summary.lower_bounds:
        reasons.append(run.benchmark.lower_bound_warning)

    if any(check.verdict == Verdict.INCONSISTENT for check in checks.values()):
        verdict = Verdict.INCONSISTENT
    elif reasons:
        verdict = Verdict.NOT_COMPARABLE
    else:
        verdict = Verdict.CONSISTENT
    return PublishedCheck(
        model=model.name,
        source=model.source,
        verdict=verdict,
        reasons=reasons,
        as_supplied=bool(summary.caveats.keys() & UNVERIFIED_CAVEATS),
        decimals=model.decimals,
        rewritten=model.rewritten,
        replicate_count=len(replicates[primary_metric].weights) if replicates else 0,
        metrics=checks,
    )


def check_metrics(
    scores: Mapping[str, PromptScores],
    model: PublishedResult,
    primary_metric: str,
    testable: Collection[str],
    replicates: Mapping[str, PromptScores] = {},
) -> dict[str, MetricCheck]:
    """Compare each metric that both `scores` and `model` have. Only the `testable` ones get a verdict."""
    rounding = 0.5 * 10**-model.decimals
    test_count = len(model.metrics)
    alpha_fractions = dict.fromkeys(model.metrics, 1 / test_count)
    if (replicates or len(scores[primary_metric].totals) > 1) and test_count > 1:
        alpha_fractions = dict.fromkeys(model.metrics, (1 - PRIMARY_ALPHA_FRACTION) / (test_count - 1))
        alpha_fractions[primary_metric] = PRIMARY_ALPHA_FRACTION
    checks = {}
    for metric, prompt_scores in scores.items():
        if metric not in model.metrics:
            continue
        difference = prompt_scores.value - model.metrics[metric]
        tolerance = detectable = None
        verdict = Verdict.NOT_COMPARABLE
        if metric in testable:
            alpha = SIGNIFICANCE_LEVEL * alpha_fractions[metric]
            limits = compute_replication_limits(prompt_scores, alpha, replicates.get(metric))
            tolerance, detectable = (rounding + limit for limit in limits)
            verdict = Verdict.CONSISTENT if abs(difference) <= tolerance else Verdict.INCONSISTENT
        checks[metric] = MetricCheck(
            measured=prompt_scores.value,
            published=model.metrics[metric],
            difference=difference,
            tolerance=tolerance,
            detectable=detectable,
            verdict=verdict,
        )
    return checks


def _compute_replicate_scores(run: Run) -> dict[str, PromptScores]:
    """Return both images' scores on the replicated prompts, or nothing if the model ignores its seeds."""
    if not run.replicates:
        return {}
    indices = run.replicates.indices
    first = [run.scores[0][index] for index in indices]
    second = run.replicates.scores
    if is_duplicate(first, second, min_fraction=0.25):
        return {}
    return run.benchmark.compute_metrics([run.prompts[index] for index in indices], [first, second])


def _list_incomparability_reasons(
    caveats: Mapping[Caveat, str], provenance: Provenance, model: PublishedResult
) -> list[str]:
    reasons = [reason for caveat, reason in caveats.items() if caveat not in UNVERIFIED_CAVEATS]
    reasons += _list_setting_differences(provenance.source, model)
    if provenance.trained_on_benchmark and not model.trained_on_benchmark:
        reasons.append(f"The run's model was trained on the benchmark, and {model.name} was not.")
    if provenance.is_rewritten != model.rewritten:
        run_kind, model_kind = ("original", "rewritten") if model.rewritten else ("rewritten", "original")
        reasons.append(
            f"The run used the {run_kind} prompts, and {model.name}'s published scores the {model_kind} ones."
        )
    return reasons


def _list_setting_differences(source: SourceRecord, model: PublishedResult) -> list[str]:
    """Compare the sampler settings. An unpublished setting must have its default. Supplied scores are not checked."""
    if source.kind == "scores" or not model.settings:
        return []
    if not isinstance(source, ModelRecord):
        return [f"{model.name} states its sampler settings, and those of these images are unknown."]
    published = model.settings if source.kind == "pipeline" else asdict(SamplerSettings()) | model.settings
    return [
        f"The run has {name} {source.settings.get(name)}, and the published one {value}."
        for name, value in published.items()
        if (name in model.settings or name in source.settings) and source.settings.get(name) != value
    ]
