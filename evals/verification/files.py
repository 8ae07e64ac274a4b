"""The claims that a run's prompts and score lists are the files that its summary describes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError, RetryableError
from aurora.common.hashing import hash_json
from evals.records.migrations import predates_release_0_3
from evals.records.output_directory import (
    PROMPTS_FILE,
    REPLICATE_SCORES_FILE,
    REWRITES_FILE,
    SCORE_LIST_PATTERNS,
    glob_files,
)
from evals.records.reading import (
    assemble_run,
    compute_verified_metrics,
    read_run_prompts,
    read_run_scores,
    read_summary_file,
    validate_summary,
)
from evals.records.run import Run
from evals.records.summary import Summary
from evals.run.flags import DEMO_PROMPT_COUNT
from evals.run.job import validate_seeds
from evals.verification.claims import Claim, Status, decide_claim
from geneval2.judges.answer_rules import OFFICIAL_RULE
from geneval2.prompts.schema import Prompt
from geneval2.scores.score_lists import MAX_SCORE, ScoreLists
from geneval2.synthetic.grammar import generate_prompts


def check_files(directory: Path, data_path: Path | None) -> tuple[list[Claim], Run | None]:
    """Return the claims, and the run unless a file that it needs is missing or invalid. Its metrics are unverified.

    Raises:
        InputError: If the summary, or the --benchmark-data in `data_path`, can't be read.
    """
    summary, stored = read_summary_file(directory)
    prompts, prompt_claim = _read_prompts(directory, summary, data_path)
    claims = [_check_consistency(directory, summary, stored), prompt_claim]
    if prompts:
        claims += _check_official_subset(summary, prompts, data_path)
    if not glob_files(directory, *SCORE_LIST_PATTERNS):
        return [*claims, Claim("score lists", Status.NOT_CHECKED, "The directory has none.")], None
    try:
        validate_seeds(summary.provenance.seeds)
        scores = read_run_scores(directory, summary, prompts)
        claims += _check_score_range(summary, scores)
        if not prompts:
            compute_verified_metrics(directory, summary, None, scores)
            names = [] if summary.has_dependencies else summary.benchmark.compute_values_without_prompts(scores)
            detail = f"They give the stored values of {' and '.join(names)}." if names else "They need the prompts."
            return [*claims, Claim("score lists", Status.HOLDS if names else Status.NOT_CHECKED, detail)], None
        run = assemble_run(directory, summary, prompts, scores)
        _validate_replicates(run)
    except InputError as error:
        return [*claims, Claim("data files", Status.FAILS, str(error))], None
    return [*claims, *_check_supplied_files(run)], run


def _validate_replicates(run: Run) -> None:
    if replicates := run.replicates:
        lengths = {index: len(prompt.atoms) for index, prompt in enumerate(run.prompts)}
        if list(map(len, replicates.scores)) != list(map(lengths.get, replicates.indices)):
            raise InputError(f"{run.folder / REPLICATE_SCORES_FILE} doesn't have scores of the run's prompts.")


def _check_score_range(summary: Summary, scores: Sequence[ScoreLists]) -> Iterator[Claim]:
    """A single score far above 1 can set a metric to any value, and a sample would rarely include it."""
    largest = max((score for lists in scores for atom_scores in lists for score in atom_scores), default=0)
    if largest <= MAX_SCORE:
        return
    name, detail = "score range", f"The largest score is {largest:.4g}, but a probability is at most 1."
    judge = summary.provenance.judge
    has_official_rule = judge and judge.answer_rule == OFFICIAL_RULE and not judge.is_function
    if judge and has_official_rule and not summary.benchmark.is_official_judge(judge):
        reason = f"The {OFFICIAL_RULE} rule can count a token of another judge twice, so use a --sample of all images."
        yield Claim(name, Status.NOT_CHECKED, f"{detail} {reason}")
    else:
        yield Claim(name, Status.FAILS, detail)


def _check_consistency(directory: Path, summary: Summary, stored: dict[str, Any]) -> Claim:
    try:
        validate_summary(directory, summary, stored)
    except InputError as error:
        return Claim("summary", Status.FAILS, str(error))
    return Claim("summary", Status.HOLDS, "Its copies of each metric agree, and it omits no caveat of its provenance.")


def _read_prompts(directory: Path, summary: Summary, data_path: Path | None) -> tuple[list[Prompt] | None, Claim]:
    has_file = (directory / PROMPTS_FILE).exists()
    try:
        prompts = read_run_prompts(directory, summary, data_path)
    except (InputError, RetryableError) as error:
        if has_file:
            return None, Claim("prompts", Status.FAILS, str(error))
        if data_path:
            raise InputError(f"--benchmark-data {data_path} doesn't give the run's prompts: {error}") from error
        reason = f"The directory has no {PROMPTS_FILE}, so pass the prompts with --benchmark-data."
        return None, Claim("prompts", Status.NOT_CHECKED, f"{reason} {str(error).splitlines()[0]}")
    kind = "the official checksum" if summary.benchmark.is_official(prompts) else "the recorded checksum"
    return prompts, Claim("prompts", Status.HOLDS, f"The {len(prompts)} prompts have {kind}.")


def _check_official_subset(summary: Summary, prompts: Sequence[Prompt], data_path: Path | None) -> Iterator[Claim]:
    """A run of --limit claims official prompts, which its own checksum can't show."""
    benchmark = summary.benchmark
    if summary.custom_prompts or benchmark.is_official(prompts):
        return
    name = "prompt subset"
    if set(prompts) <= set(generate_prompts(DEMO_PROMPT_COUNT)):
        yield Claim(name, Status.HOLDS, "Each prompt and its questions are among the demo's.")
        return
    if predates_release_0_3(summary.provenance):
        yield Claim(name, Status.NOT_CHECKED, "A release before 0.3.0 may not have marked custom prompts.")
        return
    official = benchmark.load_prompts(data_path) if data_path or benchmark.has_local_prompts() else []
    if not benchmark.is_official(official):
        yield Claim(name, Status.NOT_CHECKED, "Pass the official prompts with --benchmark-data.")
        return
    unofficial = set(prompts) - set(official)
    problems = [f"{prompt.text!r} or its questions are not official" for prompt in prompts if prompt in unofficial]
    yield decide_claim(name, problems, "Each prompt and its questions are official.")


def _check_supplied_files(run: Run) -> Iterator[Claim]:
    provenance = run.provenance
    if provenance.source.kind == "scores":
        is_equal = hash_json([hash_json(lists) for lists in run.scores]) == provenance.source.sha256
        problems = [] if is_equal else ["They don't have the checksum of the supplied files"]
        if run.images or run.record.comparable:
            problems.append("They are recorded as supplied, but the run has images or is recorded as comparable")
        yield decide_claim("score lists", problems, "They have the checksum of the supplied files.")
    elif not provenance.judge:
        yield Claim("score lists", Status.FAILS, "The run records no judge, although its scores were not supplied.")
    if run.rewrites:  # `assemble_run` verified their checksum.
        yield Claim("rewrites", Status.HOLDS, "They have the recorded checksum.")
    elif provenance.rewrites:
        yield Claim("rewrites", Status.NOT_CHECKED, f"The directory has no {REWRITES_FILE}.")
