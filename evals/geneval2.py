"""Evaluate a model on benchmarks: generate, judge, aggregate and report. Under torchrun, the work is sharded.

Give one of --ckpt (or --run alone), --pipeline, --generator, --images and --scores.
"""

import logging
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import UseAppendAction, arg

from aurora.checkpoints import read_model_record
from aurora.common.cli import run_command
from aurora.common.distributed import DistributedContext, get_rank, init_distributed
from aurora.common.errors import CheckFailed, InputError
from aurora.common.hashing import hash_json
from aurora.common.hub import DEMO_HINT
from aurora.common.tracking import validate_tracker
from aurora.sampling.settings import SamplerOverrides, get_explicit_settings
from evals.checks.published import find_published
from evals.checks.published_files import read_published
from evals.records.output_directory import IMAGE_MAP_PATTERNS, glob_files
from evals.run.flags import ModelOptions, TrainingRun, create_source_config, validate_unused_flags
from evals.run.job import Job, Judges, RunConfig
from evals.run.metric_functions import load_metric_functions
from evals.sources.registry import SOURCES, create_sources
from geneval2.benchmarks.base import PublishedResult
from geneval2.benchmarks.data_files import DataNotFoundError
from geneval2.images.matching import GridImageFlags

if TYPE_CHECKING:
    from evals.records.run import Run

logger = logging.getLogger(__name__)

SINGLE_BENCHMARK_FLAGS = ("images", "scores", "rewrites", "against", "published_file", "twin")


@dataclass(frozen=True, kw_only=True)
class Options(SamplerOverrides, GridImageFlags, ModelOptions):
    run: TrainingRun = None
    """A training run's directory. Without it, the released model or the demo's. Under torchrun, use --training-run."""
    ckpt: str | None = None
    """Generate with these weights, such as ema0.999 or raw. With --run, by default the recommended ones."""
    pipeline: str | None = None
    """Generate with a diffusers text-to-image pipeline: a Hub name or a directory."""
    generator: str | None = None
    """Generate with your own function from a list of prompts to their images, named as package.module:function."""
    images: tuple[Path, ...] = ()
    """Score images from elsewhere: a directory, an archive, a table or a JSON map. Several count as seeds."""
    scores: tuple[Path, ...] = ()
    """Aggregate score lists from the official script. Give one file for each seed."""
    step: int | None = None
    """The training step of --run to evaluate. By default, the last."""
    lora: str | None = None
    """An adapter for --pipeline: a Hub name, a directory or a .safetensors file."""
    lora_scale: float | None = None
    """The adapter's strength. By default, 1."""
    against: str | None = None
    """The published model to check against. For --ckpt, the default is AuroraIMG2-100M or a converted run's origin."""
    published_file: tuple[Path, ...] = ()
    """Your own published rows, which --against can name: JSON or a table, with at least the columns model and gm."""
    strict: bool = False
    """Exit 1 unless the run is consistent with the published model."""
    skip_second_images: bool = False
    """Don't generate replicate images for a quarter of the prompts. The published check then has less power."""
    twin: bool = False
    """Also evaluate each prompt's twin, which has other objects and attributes, and report the paired gap."""
    generate_only: bool = False
    """Stop before judging, and write the image maps. The same command without this flag reuses the images."""
    write_grids: Path | None = None
    """Also write each prompt's images to this directory as a 2×2 grid, for the benchmark's official script."""
    allow_missing: bool = False
    """Omit missing and black images, as OneIG-Bench's script does, instead of stopping. The run isn't comparable."""
    metric_function: Annotated[tuple[tuple[str, ...], ...], UseAppendAction, arg(metavar="MODULE:FUNCTION [...]")] = ()
    """Also report the mean of your own function from a PIL image and its prompt to a number, on any scale."""
    metric_version: str | None = None
    """A label for the code and weights behind --metric-function. With the same label, cached values are reused."""
    name: str | None = None
    """A label for the run, in its report and in every table."""
    out: Path | None = None
    """The run directory. By default, one under runs/ that is named for the model and its settings. Several
    benchmarks get a subdirectory each."""


def select_source_kind(options: Options) -> str:
    """Return the key in `SOURCES` that the flags select, and reject flags that it would ignore."""
    kinds = [kind for kind in SOURCES if getattr(options, kind)] or (["ckpt"] if options.run else [])
    if len(kinds) != 1:
        raise InputError(f"Give exactly one of --ckpt, --pipeline, --generator, --images and --scores.\n{DEMO_HINT}")
    if options.twin and not SOURCES[kinds[0]].can_generate:
        raise InputError(
            f"--twin has no effect with --{kinds[0]}, since it has to generate. Write the twin prompts with "
            "`geneval2 twin_prompts --out FILE`, and score their images in a run with --benchmark-data FILE."
        )
    validate_unused_flags(options, kinds[0])
    return kinds[0]


def validate_flag_combinations(options: Options) -> None:
    if options.generate_only and options.strict:
        raise InputError("--strict can't be combined with --generate-only, which gives no scores to check.")
    if options.generate_only and options.log_to:
        raise InputError("--log-to can't be combined with --generate-only, which gives no scores to log.")
    benchmarks = options.list_benchmarks()
    if len(benchmarks) == 1:
        return
    for flag in SINGLE_BENCHMARK_FLAGS:
        if getattr(options, flag):
            raise InputError(
                f"--{flag.replace('_', '-')} applies to one benchmark, but --benchmark names {len(benchmarks)}. "
                "Run the command once for each. With --out DIR/BENCHMARK and one --name, `geneval2 table DIR` "
                "prints the runs as one row."
            )
    if options.write_grids and not any(benchmark.grid_path_format for benchmark in benchmarks):
        raise InputError("--write-grids has no effect, since none of these benchmarks uses grids. Leave it out.")


def split_options(options: Options) -> list[Options]:
    """Return the options of each benchmark's run. Several benchmarks get a subdirectory each."""
    parts = options.split_by_benchmark()
    if len(parts) == 1:
        return parts

    def add_subdirectories(part: Options) -> Options:
        benchmark = part.get_selected_benchmark()
        grid_directory = part.write_grids / benchmark.name if part.write_grids and benchmark.grid_path_format else None
        return replace(part, out=part.out and part.out / benchmark.name, write_grids=grid_directory)

    return list(map(add_subdirectories, parts))


def create_run_configs(options: Options) -> list[RunConfig]:
    """Return each benchmark's config. One that a shared --benchmark-data directory lacks uses its default data."""
    parts = options.split_by_benchmark()
    is_shared = len(parts) > 1 and len(set(options.list_data_paths())) == 1
    configs: list[RunConfig | None] = []
    for part in parts:
        try:
            configs.append(part.create_run_config())
        except DataNotFoundError:
            if not is_shared or (part is parts[-1] and not any(configs)):
                raise
            logger.warning(
                f"--benchmark-data lacks {part.get_selected_benchmark().title}, so its default data is used."
            )
            configs.append(None)
    pairs = zip(configs, parts, strict=True)
    return [config or replace(part, benchmark_data=()).create_run_config() for config, part in pairs]


def find_published_result(options: Options, rewritten: bool) -> PublishedResult | None:
    """Return the result that --against names. Only a checkpoint has a default."""
    benchmark = options.get_selected_benchmark()
    name = options.against
    if not name and (options.ckpt or options.run) and benchmark.default_published_model:
        origin = read_model_record(options.run).origin if options.run else None
        name = origin.model if origin else benchmark.default_published_model
    if options.published_file and not name:
        raise InputError("--published-file gives rows to check against. Name one of them with --against.")
    user_results = read_published(benchmark, options.published_file)
    return find_published(benchmark, name, rewritten, user_results) if name else None


def create_jobs(options: Options, kind: str, configs: Sequence[RunConfig], device: str) -> list[Job]:
    """Return each benchmark's job. They share one source, so that its model loads once."""
    parts = split_options(options)
    first = configs[0]  # Only supplied files depend on the benchmark, and they can't be combined with a second one.
    results = [find_published_result(part, rewritten=bool(first.rewrites)) for part in parts]  # Before any download.
    if options.strict and not any(results):
        raise InputError("--strict needs a published model to check against: add --against.")
    metric_names = list(dict.fromkeys(chain(*options.metric_function)))
    metric_functions = [] if options.generate_only else load_metric_functions(metric_names, options.metric_version)
    source_config = create_source_config(
        options,
        kind=kind,
        device=device,
        run=options.run or options.get_default_training_run(),
        settings=options.parse_settings(get_explicit_settings(options)),
        benchmark=first.benchmark,
        subset=first.subset,
        rewrites=first.rewrites.texts if first.rewrites else None,
    )
    [source] = create_sources([source_config])

    jobs = []
    for part, config, against in zip(parts, configs, results, strict=True):
        suffix = config.directory_suffix
        if config.rewrites:
            suffix += f"-rewritten-{hash_json(str(config.rewrites.path.resolve()))[:4]}"
        job = replace(
            config.create_job(source, part.out or Path(f"{source.get_default_directory()}{suffix}")),
            against=find_published_result(part, rewritten=True) if source.qualifiers.rewritten else against,
            name=options.name,
            generates_replicates=not options.skip_second_images,
            has_twin=options.twin,
            metric_functions=metric_functions,
            allow_missing=options.allow_missing,
            grid_directory=part.write_grids,
        )
        jobs.append(job)
    return jobs


def create_judges(options: Options, distributed: DistributedContext) -> Judges:
    """Create each benchmark's judge. Benchmarks share one if its model and settings are the same."""
    judges = {part.get_selected_benchmark(): part.create_judge(distributed) for part in options.split_by_benchmark()}
    judges_by_key = {judge.cache_key: judge for judge in judges.values()}
    return {benchmark: judges_by_key[judge.cache_key] for benchmark, judge in judges.items()}


def print_image_locations(jobs: Sequence[Job]) -> None:
    for job in jobs:
        print(f"{job.benchmark.title}: {len(job.images):,} images in {job.images[0].path.parent}")
        for image_map in sorted(glob_files(job.output_directory, *IMAGE_MAP_PATTERNS)):
            print(f"  Image map: {image_map}")
        if job.grid_directory:
            print(f"  Grids: {job.grid_directory}")
    logger.info("\nTo judge these images, run the same command without --generate-only.")


def print_results(runs: Sequence["Run"]) -> None:
    from evals.checks.gate import MIN_PROMPTS
    from evals.records.audit import find_audit
    from evals.reports.blocks import to_terminal
    from evals.reports.gate_report import describe_detectable_effect
    from evals.reports.run_report import build_terminal_report

    for run in runs:
        print(to_terminal(build_terminal_report(run.record, find_audit(run))))
        if len(run.prompts) >= MIN_PROMPTS:
            print(f"\n{describe_detectable_effect(run)}")
        if run is not runs[-1]:
            print()
    for run in runs:
        logger.info(f"\nWrote {run.folder}. Open {run.folder / 'report.html'} for the plots and the gallery.")
    if len(runs) > 1:
        logger.info(f"\nTo print one table of them: geneval2 table {shlex.join(str(run.folder) for run in runs)}")


def main(options: Options) -> None:
    from evals.records.summary import Verdict
    from evals.run.pipeline import evaluate_jobs, generate_jobs
    from evals.run.tracking import log_runs

    kind = select_source_kind(options)
    validate_flag_combinations(options)
    validate_tracker(options.log_to)
    configs = create_run_configs(options)
    needs_judge = SOURCES[kind].needs_judge
    # Aggregating supplied scores has no work to shard, and must not import torch.
    # With a judge function and no generator, nothing of ours runs on a GPU.
    device = "cpu" if options.judge_function and not SOURCES[kind].can_generate else options.device
    context = init_distributed(device) if needs_judge else nullcontext(DistributedContext(rank=get_rank()))
    with context as distributed:
        jobs = create_jobs(options, kind, configs, distributed.device_name)
        if options.generate_only:
            generate_jobs(jobs, distributed)
        else:
            runs = evaluate_jobs(jobs, create_judges(options, distributed) if needs_judge else None, distributed)
    if not distributed.is_rank_zero:
        return
    if options.generate_only:
        print_image_locations(jobs)
        return

    print_results(runs)
    log_runs(options.log_to, runs)
    for check in (run.record.against for run in runs):
        if options.strict and check and check.verdict != Verdict.CONSISTENT:
            raise CheckFailed(f"The run is {check.verdict} with {check.model}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
