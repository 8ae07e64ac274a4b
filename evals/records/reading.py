"""Reading runs and sweeps from their directories, and verifying them. docs/formats.md describes the files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hashing import hash_file, hash_json
from aurora.common.image_io.directories import resolve_run_image
from aurora.common.records import parse_record
from evals.records.experiments import Sweep
from evals.records.function_metrics import read_function_values, split_function_metrics
from evals.records.migrations import migrate_summary, migrate_sweep
from evals.records.output_directory import (
    ARCHIVE_DIRECTORY,
    PREVIEW_MAP_FILE,
    PREVIEWS_DIRECTORY,
    PROMPTS_FILE,
    REPLICATE_SCORES_FILE,
    REWRITES_FILE,
    SCORE_LIST_PATTERNS,
    SUMMARY_FILE,
    DirectoryKind,
    detect_directory_kind,
    get_record_path,
    get_unique_names,
    glob_files,
)
from evals.records.run import Replicates, Run, read_judge_answers
from evals.records.summary import FORMAT_VERSION, Summary
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.base import SCORE, Benchmark
from geneval2.prompts.files import hash_prompts, read_prompts
from geneval2.prompts.schema import Prompt
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.metrics import PromptScores
from geneval2.scores.score_lists import ScoreLists, read_score_lists

VERIFICATION_TOLERANCE = 1e-6  # In points.


class ScoredSummary(NamedTuple):
    summary: Summary
    prompt_scores: dict[str, PromptScores]  # By metric. Empty if the score lists or the prompts are unavailable.


def read_unverified_summary(directory: Path) -> Summary:
    """Read summary.json without verifying it. Use this only in code that is about to replace it."""
    return read_summary_file(directory)[0]


def read_summary_file(directory: Path) -> tuple[Summary, dict[str, Any]]:
    """Return the unverified summary, and the file's own JSON, which also has the copies of the metrics."""
    path = directory / SUMMARY_FILE
    if not path.is_file():
        raise InputError(f"{directory} is not a finished run: it has no {SUMMARY_FILE}.")
    stored = read_json(path)
    if not (isinstance(stored, dict) and {"format_version", "provenance"} <= stored.keys()):
        raise InputError(f"{path} is not the summary of a run.")
    if stored["format_version"] != FORMAT_VERSION:
        raise InputError(f"{path} has format {stored['format_version']}; upgrade this package to read it.")
    original = split_function_metrics(stored)
    try:
        stored = migrate_summary(original, directory)
        benchmark = get_benchmark(str(stored["benchmark"]))
        checks = {key: _collect_metrics(benchmark, stored.get(key)) for key in ("against", "twin")}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    summary = parse_record(Summary, stored | checks, path)
    summary = replace(summary, metrics=_drop_score_copy(benchmark, summary.metrics))
    ungrouped = [metric for metric in summary.metrics if metric.partition("/")[0] not in benchmark.metric_groups]
    if set(ungrouped) != set(benchmark.headline_metrics):
        raise InputError(f"{path} must have the metrics {list(benchmark.headline_metrics)}. Got {ungrouped}.")
    return replace(summary, diagnosis=parse_record(benchmark.diagnosis_type, stored, path)), original


def _drop_score_copy[T](benchmark: Benchmark, metrics: dict[str, T]) -> dict[str, T]:
    """Remove the SCORE that summary.json adds for a primary metric of another name."""
    return {name: value for name, value in metrics.items() if name != SCORE or name in benchmark.headline_metrics}


def _collect_metrics(benchmark: Benchmark, record: Any) -> Any:
    """Invert the serializer of `InlineMetrics`. A value that is not an object is left for pydantic to validate."""
    return record | {"metrics": benchmark.extract_metrics(record)} if isinstance(record, dict) else record


def read_summary(directory: Path) -> Summary:
    """Read summary.json, and verify it against the other files in `directory`. Nothing is downloaded."""
    return read_scored_summary(directory, {}).summary


def read_scored_summary(directory: Path, prompt_cache: dict[str, list[Prompt]]) -> ScoredSummary:
    """Like `read_summary`, with each prompt's scores. Calls that share `prompt_cache` parse equal prompts only once."""
    summary, stored = read_summary_file(directory)
    read_function_values(directory, summary.function_metrics, summary.provenance.seeds, summary.prompts)
    if not glob_files(directory, *SCORE_LIST_PATTERNS):  # A summary may be shared without its scores.
        validate_summary(directory, summary, stored)
        return ScoredSummary(summary, {})
    checksum = summary.provenance.data_sha256
    path = directory / PROMPTS_FILE
    if path.exists():
        if checksum not in prompt_cache or hash_file(path) != checksum:
            prompt_cache[checksum] = read_run_prompts(directory, summary)
    elif checksum not in prompt_cache and summary.benchmark.has_local_prompts():
        with suppress(InputError):  # The local file may differ from the one that was scored.
            prompt_cache[checksum] = read_run_prompts(directory, summary)
    prompts = prompt_cache.get(checksum)
    prompt_scores = compute_verified_metrics(directory, summary, prompts, read_run_scores(directory, summary, prompts))
    validate_summary(directory, summary, stored)
    return ScoredSummary(summary, prompt_scores)


def find_summary(directory: Path) -> Summary | None:
    """Return the verified summary, or None if `directory` is not a finished run."""
    is_run = (directory / SUMMARY_FILE).exists() and detect_directory_kind(directory) == DirectoryKind.RUN
    return read_summary(directory) if is_run else None


def read_run(directory: Path) -> Run:
    """Read a finished run, and verify its summary against its scores."""
    summary, stored = read_summary_file(directory)
    prompts = read_run_prompts(directory, summary)
    scores = read_run_scores(directory, summary, prompts)
    compute_verified_metrics(directory, summary, prompts, scores)
    validate_summary(directory, summary, stored)
    return assemble_run(directory, summary, prompts, scores)


def assemble_run(directory: Path, summary: Summary, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> Run:
    """Read the run's other files. The metrics in `summary` are not verified."""
    seeds = summary.provenance.seeds
    image_maps = [get_seed_file(directory, "image_paths", seed, seeds) for seed in seeds]
    run = Run(
        directory,
        summary,
        prompts,
        scores,
        images=[_read_image_map(path, prompts) for path in image_maps] if all(map(Path.exists, image_maps)) else None,
        previews=_read_previews(directory),
        rewrites=_read_rewrites(directory, summary),
        replicates=read_replicates(directory),
        function_values=read_function_values(directory, summary.function_metrics, seeds, summary.prompts),
    )
    greedy, seen = read_judge_answers(run)
    return replace(run, greedy=greedy, seen=seen)


def read_sweep(directory: Path) -> Sweep:
    """Read the sweep.json in `directory`."""
    path = get_record_path(directory, DirectoryKind.SWEEP)
    stored = migrate_sweep(read_json(path))
    ranking = [_collect_metrics(get_benchmark(stored["benchmark"]), point) for point in stored["ranking"]]
    return parse_record(Sweep, stored | {"ranking": ranking}, path)


def read_replicates(directory: Path) -> Replicates | None:
    path = directory / REPLICATE_SCORES_FILE
    return parse_record(Replicates, read_json(path), path) if path.exists() else None


def get_seed_file(directory: Path, stem: str, seed: int, seeds: Sequence[int]) -> Path:
    return directory / (f"{stem}.json" if len(seeds) == 1 else f"{stem}.seed{seed}.json")


def get_run_labels(directories: Sequence[Path], summaries: Sequence[Summary]) -> list[str]:
    """Return each run's --name, or else its directory name. Runs with the same --name get both."""
    names = list(zip((summary.name for summary in summaries), get_unique_names(directories), strict=True))
    labels = [name or directory_name for name, directory_name in names]
    return [
        f"{name} ({directory_name})" if name and labels.count(name) > 1 else name or directory_name
        for name, directory_name in names
    ]


def read_run_prompts(directory: Path, summary: Summary, data_path: Path | None = None) -> list[Prompt]:
    """Read the run's prompts. Official ones may be omitted for licensing reasons, and their subset is then rebuilt."""
    path = directory / PROMPTS_FILE
    if path.exists():
        prompts = read_prompts(path)
    else:
        prompts = PromptSubset(summary.benchmark.load_prompts(data_path), summary.prompts).prompts
    if hash_prompts(prompts) != summary.provenance.data_sha256:
        raise InputError(f"{path} is missing, or is not the file that was scored.")
    return prompts


def _read_image_map(path: Path, prompts: Sequence[Prompt]) -> list[Path]:
    image_map = parse_record(dict[str, str], read_json(path), path)
    return [resolve_run_image(path.parent, Path(image_map.get(prompt.text, ""))) for prompt in prompts]


def _read_rewrites(directory: Path, summary: Summary) -> dict[str, str] | None:
    """Read the rewrites, if present. A published run may omit them, because they quote the prompts."""
    path = directory / REWRITES_FILE
    if not (summary.provenance.rewrites and path.exists()):
        return None
    rewrites = parse_record(dict[str, str], read_json(path), path)
    if hash_json(rewrites) != summary.provenance.rewrites.sha256:
        raise InputError(f"{path} doesn't hold the rewrites that were scored.")
    return rewrites


def _read_previews(directory: Path) -> list[list[Path]] | None:
    path = directory / PREVIEW_MAP_FILE
    if not path.exists():
        return None
    # Archived results share the previews of the run directory that contains them.
    run_directory = directory.parents[1] if directory.parent.name == ARCHIVE_DIRECTORY else directory
    names_by_seed = parse_record(list[list[str]], read_json(path), path)
    return [[run_directory / PREVIEWS_DIRECTORY / Path(name).name for name in names] for names in names_by_seed]


def read_run_scores(directory: Path, summary: Summary, prompts: Sequence[Prompt] | None) -> list[ScoreLists]:
    """Read the score lists, and raise an InputError unless they have the summary's seeds and prompts."""
    seeds = summary.provenance.seeds
    paths = [get_seed_file(directory, "score_lists", seed, seeds) for seed in seeds]
    if prompts:
        scores = [read_score_lists(path, PromptSubset(prompts), math.inf, allows_omitted=True) for path in paths]
    else:
        scores = [parse_record(ScoreLists, read_json(path), path) for path in paths]
    omitted_count = sum(not atom_scores for lists in scores for atom_scores in lists)
    max_omitted_count = summary.provenance.missing_image_count if summary.benchmark.drops_black_images else 0
    is_complete = omitted_count <= max_omitted_count and all(map(any, zip(*scores, strict=False)))
    if any(len(lists) != summary.prompts for lists in scores) or not is_complete:
        raise InputError(
            f"The score lists in {directory} don't have the {summary.prompts} prompts of its {SUMMARY_FILE}."
        )
    return scores


def compute_verified_metrics(
    directory: Path, summary: Summary, prompts: Sequence[Prompt] | None, scores: Sequence[ScoreLists]
) -> dict[str, PromptScores]:
    """Return the metrics, given `prompts`. Raise an InputError unless `scores` give the stored values."""
    benchmark = summary.benchmark
    prompt_scores = benchmark.compute_metrics(prompts, scores) if prompts else {}
    if prompts:
        values = {metric: result.value for metric, result in prompt_scores.items()}
    else:
        values = {} if summary.has_dependencies else benchmark.compute_values_without_prompts(scores)
    for metric, stored in summary.metrics.items():
        value = values.get(metric, None if prompts else stored.value)
        if value is None or not abs(value - stored.value) <= VERIFICATION_TOLERANCE:
            raise InputError(
                f"The score lists in {directory} don't give the figures in its {SUMMARY_FILE}: "
                f"{metric} is stored as {stored.value:.2f}, and computed as {value and round(value, 2)}."
            )
    return prompt_scores


def validate_summary(directory: Path, summary: Summary, stored: dict[str, Any]) -> None:
    """Raise an InputError if the summary contradicts itself, so that an edited one is never reported."""
    path = directory / SUMMARY_FILE
    if (summary.comparable and summary.caveats) or (summary.provenance.is_rewritten and not summary.rewritten):
        raise InputError(f"{path} omits a caveat or a qualifier that its provenance implies.")
    benchmark = summary.benchmark
    metrics = stored.get("metrics", {})
    if SCORE in metrics and metrics[SCORE] != metrics[benchmark.primary_metric]:
        raise InputError(
            f"The figures in {path} disagree: its {SCORE} differs from its {benchmark.primary_metric}. Restore it."
        )
    for key, value in benchmark.get_summary_keys(_drop_score_copy(benchmark, metrics), ()).items():
        if stored.get(key) != value:
            raise InputError(f"The figures in {path} disagree: its {key} differs from its metrics. Restore the file.")
