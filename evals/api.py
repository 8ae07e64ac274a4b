"""`evaluate`, which runs a benchmark from Python on any function from prompts to images, and `load_run`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from aurora.common.distributed import join_calling_ranks
from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from aurora.common.tracking import TrackerName, validate_tracker
from evals.checks.published import find_published
from evals.records.reading import read_run
from evals.records.run import Run
from evals.run.job import RunConfig, validate_seeds
from evals.run.metric_functions import FunctionReference, load_metric_functions
from evals.run.pipeline import evaluate_jobs
from evals.run.tracking import log_runs
from evals.sources.function import FunctionSource
from geneval2 import SoftTIFA
from geneval2.benchmarks import DEFAULT_BENCHMARK, get_benchmark
from geneval2.benchmarks.base import Benchmark
from geneval2.prompts.files import parse_prompts
from geneval2.prompts.rewrites import read_rewrites
from geneval2.prompts.schema import Prompt
from geneval2.prompts.subsets import PromptSubset


def _resolve_judge(judge: Any, version: str | None, benchmark: Benchmark) -> SoftTIFA:
    if not isinstance(judge, SoftTIFA):
        return SoftTIFA(judge, benchmark=benchmark.name, judge_version=version)
    if version is not None:
        raise InputError("judge_version has no effect on a SoftTIFA object. Pass it to SoftTIFA instead.")
    if getattr(judge.score, "__func__", None) is not SoftTIFA.score:
        raise InputError(
            f"This {type(judge).__name__} overrides score, which evaluate never calls. Score the images with it "
            "yourself, and aggregate the result with --scores."
        )
    return judge


def evaluate(
    generate: Callable[..., Any],
    name: str = "model",
    *,
    version: str | None = None,
    judge: SoftTIFA | str | Path | Callable[..., Any] | None = None,
    judge_version: str | None = None,
    benchmark: str = DEFAULT_BENCHMARK,
    benchmark_data: str | Path | Sequence[Prompt] | None = None,
    limit: int | None = None,
    seeds: Sequence[int] | None = None,
    batch_size: int = 8,
    against: str | None = None,
    out: str | Path | None = None,
    rewrites: str | Path | None = None,
    allow_refusals: bool = False,
    share: bool | None = None,
    twin: bool = False,
    trained_on_benchmark: bool = False,
    trust_rewrites: bool = False,
    metric_functions: Sequence[FunctionReference] | Mapping[str, FunctionReference] = (),
    metric_version: str | None = None,
    allow_missing: bool = False,
    write_grids: str | Path | None = None,
    log_to: TrackerName | None = None,
) -> Run:
    """Generate images with `generate`, judge them, aggregate the scores, and write a run directory.

    Args:
        generate: Takes a list of prompts and returns their images. It receives seeds if it takes `seeds` or `seed`.
        name: The model's name in reports.
        version: A label for the function's weights and settings. Calls with equal `name` and `version` reuse images.
        judge: A `SoftTIFA` object, a Hub name, a directory, or a function from a PIL image and a list of questions to
            a reply or a probability for each. The default is the benchmark's official judge.
        judge_version: A label for a judge function's code and weights. The default is a checksum of its code.
        benchmark: The name of a registered benchmark.
        benchmark_data: A prompt file or a list of prompts to use instead of the official ones.
        limit: The size of a stable, stratified subset of the prompts.
        seeds: Each prompt gets one image for each seed. The default is the benchmark's, which is [0] for geneval2.
        batch_size: The maximum number of prompts in one call of `generate`.
        against: The name of a published model to check the scores against.
        out: The run directory. The default is one under runs/. A call with the same directory resumes.
        rewrites: A JSON map or a table from each prompt to the rewrite that its image is generated from.
        allow_refusals: Whether to score a prompt 0, instead of raising, if `generate` returns None for it.
        share: Whether every rank of a `torch.distributed` job makes this call. By default, this is detected.
        twin: Whether to also evaluate the twin prompts, and report the paired gap.
        trained_on_benchmark: Declares that the model was trained on the benchmark's prompts.
        trust_rewrites: Whether to accept `rewrites` that don't name their prompts' objects.
        metric_functions: Functions from a PIL image and its prompt to a number: a list, or a dict that names them.
        metric_version: A label for their code and weights. Calls with an equal label reuse their values.
        allow_missing: Whether to omit black images, instead of raising, for a benchmark whose protocol drops them.
        write_grids: A directory to write each prompt's images to as a 2×2 grid, for the benchmark's official script.
        log_to: An experiment tracker to log the run to. It gets a new tracker run, apart from any of the caller's.

    Returns:
        The finished run, on every calling rank.

    Raises:
        InputError: If an argument or a generated image is invalid, or a resource is missing.
        RetryableError: If a server or another rank failed. Repeating the call resumes the run.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    validate_tracker(log_to)
    definition = get_benchmark(benchmark)
    seeds = validate_seeds(range(definition.images_per_prompt) if seeds is None else seeds)
    published = find_published(definition, against, rewritten=bool(rewrites)) if against else None
    judge = _resolve_judge(judge, judge_version, definition)
    if isinstance(benchmark_data, str | PathLike | None):
        prompt_file = Path(benchmark_data) if benchmark_data else judge.benchmark_data
        subset = PromptSubset(definition.load_prompts(prompt_file), limit)
    else:
        prompt_file = None
        records = (prompt.to_record() if isinstance(prompt, Prompt) else prompt for prompt in benchmark_data)
        located_records = ((f"benchmark_data[{index}]", record) for index, record in enumerate(records))
        subset = PromptSubset(
            definition.prepare_prompts(parse_prompts(located_records, "benchmark_data"), "benchmark_data"), limit
        )
    config = RunConfig(
        benchmark=definition,
        subset=subset,
        seeds=seeds,
        prompt_file=prompt_file,
        batch_size=batch_size,
        custom_prompts=not definition.is_official(subset.all_prompts),
        rewrites=read_rewrites(Path(rewrites), subset, trust_rewrites) if rewrites else None,
        trained_on_benchmark=trained_on_benchmark,
    )
    metrics = load_metric_functions(metric_functions, metric_version)
    device = judge.cached_judge.spec.device
    source = FunctionSource(generate, name, version, device, allows_refusals=allow_refusals)

    call_key = hash_json([name, str(version), str(out), benchmark, limit, seeds, twin])
    with join_calling_ranks(call_key, device, share) as distributed:
        directory = out or f"{distributed.run_on_rank_zero(source.get_default_directory)}{config.directory_suffix}"
        job = replace(
            config.create_job(source, Path(directory)),
            against=published,
            has_twin=twin,
            metric_functions=metrics,
            allow_missing=allow_missing,
            grid_directory=Path(write_grids) if write_grids else None,
        )
        judge.cached_judge.rank = distributed.rank
        [run] = evaluate_jobs([job], judge.cached_judge, distributed)
    if distributed.is_rank_zero:
        log_runs(log_to, [run])
    return run


def load_run(path: str | PathLike[str]) -> Run:
    """Read a finished run of this or an earlier release, and verify its summary against its scores.

    Args:
        path: The run directory. If it has no benchmark.jsonl, the official prompts are loaded.

    Returns:
        The run, as `evaluate` returns it.

    Raises:
        InputError: If `path` is not a finished run, or its files disagree.
    """
    run = read_run(Path(path))
    return replace(run, images=run.images and [[image.absolute() for image in paths] for paths in run.images])
