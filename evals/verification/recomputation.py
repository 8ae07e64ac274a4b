"""The claims that a summary's numbers, flags and verdicts follow from the run's prompts and score lists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError
from aurora.common.hashing import get_provenance_versions
from aurora.common.records import to_json
from evals.checks.pairing import compare_with_twin, validate_same_protocol
from evals.checks.published import check_against_published, find_published_rows
from evals.checks.published_files import read_published
from evals.records.function_metrics import summarize_values
from evals.records.migrations import predates_release_0_3
from evals.records.output_directory import (
    ATOMS_FILE,
    AUDIT_FILE,
    FUNCTION_VALUES_FILE,
    REPLICATE_SCORES_FILE,
    SUMMARY_FILE,
    TWIN_DIRECTORY,
)
from evals.records.reading import read_run
from evals.records.run import Run, add_diagnosis
from evals.records.summary import PublishedCheck, Summary, create_summary
from evals.verification.claims import Claim, Status, decide_claim, list_differences

# The allowed change in an interval's ends, as a fraction of its width.
SAME_VERSION_TOLERANCE = 0.001
OTHER_VERSION_TOLERANCE = 0.15  # Another version of NumPy or SciPy may draw other bootstrap samples.
FLAG_FIELDS = ("prompts", "comparable", "notice", "hard_scores", "rewritten", "lower_bounds", "has_dependencies")


def check_derived_values(run: Run, published_files: Sequence[Path]) -> Iterator[Claim]:
    """Aggregate the score lists as a new run would, and compare the result with the stored summary."""
    stored = run.record
    summary = create_summary(run.benchmark, run.prompts, run.scores, run.provenance)
    recomputed = add_diagnosis(replace(run, record=summary, images=None, previews=None))
    expected = recomputed.record
    has_same_versions = get_provenance_versions("numpy", "scipy").items() <= run.provenance.versions.items()
    tolerance = SAME_VERSION_TOLERANCE if has_same_versions else OTHER_VERSION_TOLERANCE

    def compare_values(name: str, stored_value: Any, expected_value: Any, evidence: str) -> Claim:
        return decide_claim(name, list(list_differences(stored_value, expected_value, tolerance)), evidence)

    metrics = [{name: asdict(each) for name, each in record.metrics.items()} for record in (stored, expected)]
    values = ", ".join(
        f"{stored.get_label(name)} {expected.metrics[name].value:.2f}" for name in run.benchmark.headline_metrics
    )
    evidence = f"The score lists give every metric and interval ({len(expected.metrics)}): {values}."
    yield compare_values("metrics", metrics[0], metrics[1], evidence)
    comparability = "comparable" if expected.comparable else "not comparable"
    evidence = f"The recorded provenance makes the run {comparability} with published results."
    yield compare_values("flags", _select_flags(stored), _select_flags(expected), evidence)

    if analyses := _select_analyses(stored):  # An earlier release may have stored fewer.
        expected_analyses = {key: _select_analyses(expected).get(key) for key in analyses}
        yield compare_values("diagnosis", analyses, expected_analyses, f"The score lists give {', '.join(analyses)}.")
    if stored.diagnosis.counting:
        yield _check_counting(recomputed, stored)
    if run.function_values:
        functions = {
            name: asdict(summarize_values(run.function_values[name], metric.function_sha256))
            for name, metric in stored.function_metrics.items()
        }
        stored_functions = {name: asdict(metric) for name, metric in stored.function_metrics.items()}
        yield compare_values("function metrics", stored_functions, functions, f"{FUNCTION_VALUES_FILE} gives them.")
    if stored.against:
        yield _check_verdict(recomputed, stored.against, published_files)
    if stored.twin:
        yield from _check_twin(run, tolerance)


def _select_flags(summary: Summary) -> dict[str, Any]:
    """The reasons are only counted, because their wording differs between releases."""
    flags = {name: getattr(summary, name) for name in FLAG_FIELDS} | {"the number of reasons": len(summary.reasons)}
    return flags if predates_release_0_3(summary.provenance) else flags | {"seeds_repeat": summary.seeds_repeat}


def _select_analyses(summary: Summary) -> dict[str, Any]:
    analyses = to_json(replace(summary.diagnosis, counting=None))
    if "breakdown" in analyses:
        analyses.setdefault("weaknesses", {})  # An empty value is omitted from the file.
    return analyses | {key: value for key, value in to_json(summary).items() if key == "best_of_n"}


def _check_counting(recomputed: Run, stored: Summary) -> Claim:
    name = "count outcomes"
    if not recomputed.seen:
        return Claim(name, Status.NOT_CHECKED, f"{ATOMS_FILE}, with the judge's counts, is missing or was edited.")
    outcomes = [to_json(summary.diagnosis).get("counting", {}) for summary in (stored, recomputed.record)]
    matrices = [each.pop("seen", None) for each in outcomes]
    problems = list(list_differences(outcomes[0], outcomes[1], path="counting"))
    if not problems and matrices[0] != matrices[1]:
        return Claim(name, Status.NOT_CHECKED, "The totals agree. The matrix differs, as an earlier release's may.")
    return decide_claim(name, problems, f"{ATOMS_FILE} gives them.")


def _check_verdict(recomputed: Run, check: PublishedCheck, published_files: Sequence[Path]) -> Claim:
    name = "published check"
    user_results = read_published(recomputed.benchmark, published_files)
    try:
        rows = find_published_rows(recomputed.benchmark, check.model, check.rewritten, user_results)
    except InputError:
        rows = []
    candidates = []
    for row in rows:
        if row.source == check.source or row in user_results:  # A user's row has its file's name as its source.
            expected = check_against_published(recomputed, row)
            candidates.append(replace(expected, source=check.source, reasons=check.reasons, decimals=check.decimals))
    if not candidates:
        detail = f"{check.model} from {check.source} is not a built-in row. Pass it with --published-file."
        return Claim(name, Status.NOT_CHECKED, detail)

    def list_problems(convert: Callable[[PublishedCheck], Any]) -> list[str]:
        return min(
            (list(list_differences(convert(check), convert(each), path="against")) for each in candidates), key=len
        )

    problems = list_problems(to_json)
    has_other_limits = predates_release_0_3(recomputed.provenance) or (
        check.replicate_count and not recomputed.replicates
    )
    if problems and has_other_limits and not list_problems(_omit_limits):
        reason = f"Its tolerances need {REPLICATE_SCORES_FILE}, or the release that wrote them."
        return Claim(name, Status.NOT_CHECKED, f"The score lists give its values and verdicts. {reason}")
    return decide_claim(name, problems, f"The score lists give the verdict for {check.model}: {check.verdict}.")


def _omit_limits(check: PublishedCheck) -> Any:
    metrics = {name: replace(metric, tolerance=None, detectable=None) for name, metric in check.metrics.items()}
    return to_json(replace(check, metrics=metrics, replicate_count=0))


def _check_twin(run: Run, interval_tolerance: float) -> Iterator[Claim]:
    name = "twin gap"
    directory = run.folder / TWIN_DIRECTORY
    if not (directory / SUMMARY_FILE).exists():
        yield Claim(name, Status.NOT_CHECKED, f"The directory has no {TWIN_DIRECTORY}/{SUMMARY_FILE}.")
        return
    try:
        twin = read_run(directory)
        validate_same_protocol(run.benchmark, run.provenance.judge, twin.provenance.judge, "The run and its twin")
    except InputError as error:
        yield Claim(name, Status.FAILS, str(error))
        return
    if twin.provenance.source.sha256 != run.provenance.source.sha256:
        problems = ["The twin run records other weights"]
    elif list(twin.prompts) != run.benchmark.create_twin_prompts(run.prompts):
        problems = ["The twin run's prompts are not the twins of the run's"]
    else:
        expected = to_json(compare_with_twin(run, twin))
        problems = list(list_differences(to_json(run.record.twin), expected, interval_tolerance, "twin"))
    yield decide_claim(name, problems, "The two runs' score lists give it.")
    yield Claim("twin run", Status.NOT_CHECKED, f"To check its images and scores, verify {directory}.")


def describe_declarations(run: Run) -> Claim:
    """List the stored values that no check covers."""
    summary = run.record
    is_stored = {
        "whether the model was trained on the benchmark": True,
        "the date": summary.date is not None,
        "the number of truncated prompts": summary.truncated is not None,
        "the judge's spot check": summary.packed_against_plain is not None,
        "each image's value of a metric function": bool(summary.function_metrics),
        f"the labels and scores of {AUDIT_FILE}": (run.folder / AUDIT_FILE).exists(),
        "the reports, which `geneval2 report` rebuilds": True,
    }
    names = "; ".join(name for name, is_present in is_stored.items() if is_present)
    return Claim("other statements", Status.NOT_CHECKED, f"No check covers these: {names}.")
