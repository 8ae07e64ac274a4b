"""Evaluate a grid of models and settings on the same noise, and rank them. Under torchrun, the work is sharded."""

import logging
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

from aurora.checkpoints import RELEASED_WEIGHTS, list_saved_weights
from aurora.common.cli import run_command
from aurora.common.distributed import init_distributed
from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from aurora.common.records import to_json
from aurora.common.tracking import validate_tracker
from aurora.sampling.settings import SamplerGrid, SamplerSettings, expand_settings_grid
from evals.records.output_directory import DirectoryKind, get_default_directory, get_unique_names, lock_output_directory
from evals.records.source import make_portable
from evals.run.flags import ModelOptions, TrainingRuns, create_source_config, validate_order_seed, validate_unused_flags
from evals.run.job import RunConfig
from evals.sources import ImageSource
from evals.sources.registry import NO_LORA, SOURCES, SourceConfig, create_sources

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options(SamplerGrid, ModelOptions):
    run: TrainingRuns = ()
    """The training runs to try. Without it, the released model or the demo's. Under torchrun, use --training-run."""
    ckpt: tuple[str, ...] = ()
    """The weights to try. By default, the raw weights and every EMA of each run."""
    step: tuple[int, ...] = ()
    """The training steps to try. By default, each run's last."""
    pipeline: tuple[str, ...] = ()
    """The diffusers pipelines to try, instead of Aurora."""
    lora: tuple[str, ...] = ()
    """The adapters to try on --pipeline. Write none for the base model."""
    lora_scale: tuple[float, ...] = ()
    """The adapters' strengths to try. By default, 1."""
    generator: tuple[str, ...] = ()
    """The functions to try, instead of Aurora, each as package.module:function."""
    rank_by: str | None = None
    """The headline metric to rank by. By default, the benchmark's primary metric."""
    full_grid: bool = False
    """Score every point on every prompt. The table of each setting's effect needs this."""
    order_seed: int | None = None
    """The seed of the random order in which points get the prompts. By default it is drawn once for each --out."""
    out: Path | None = None
    """The directory for the ranking and for each point's run. By default, one under runs/."""

    def list_training_runs(self) -> list[Path]:
        """Return the distinct directories of --run, which may be repeated."""
        if not all(self.run):
            raise InputError("--run needs one or more directories of training runs.")
        return list({run.resolve(): run for run in chain(*self.run)}.values())


@dataclass(frozen=True)
class Point:
    source: ImageSource
    run_label: str | None = None  # The training run's unique name, in a sweep over several.


def expand_grid(options: Options, device: str) -> list[SourceConfig]:
    """Return a config for each combination of training run, model, training step, adapter and settings."""
    kinds = [kind for kind in SOURCES if getattr(options, kind, None)] or ["ckpt"]
    if len(kinds) > 1:
        raise InputError("Give only one of --ckpt, --pipeline and --generator.")
    [kind] = kinds
    validate_unused_flags(options, kind)
    runs: Sequence[Path | None] = options.list_training_runs()
    models = [
        (run, name)
        for run in runs or [options.get_default_training_run()]
        for name in getattr(options, kind) or (list_saved_weights(run) if run else [RELEASED_WEIGHTS])
    ]
    grid = [options.parse_settings(settings) for settings in expand_settings_grid(options)]
    steps = options.step or [None]
    configs = []
    for (run, name), step, (lora, scale), settings in product(models, steps, list_loras(options), grid):
        point = dict.fromkeys(SOURCES.keys() & vars(options).keys()) | {kind: name}
        point |= {"step": step, "lora": lora, "lora_scale": scale, "settings": settings}
        configs.append(create_source_config(options, kind=kind, device=device, run=run, **point))
    return configs


def list_loras(options: Options) -> list[tuple[str | None, float | None]]:
    """Return each adapter at each scale. The base model occurs once, if it is named or if no adapter is."""
    adapters: list[str | None] = [name for name in options.lora if name != NO_LORA]
    loras = list(product(adapters or [None], options.lora_scale or [None]))
    return [(None, None), *loras] if NO_LORA in options.lora else [*loras]


def escape_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name)


def format_point_name(source: ImageSource, varied_settings: Collection[str]) -> str:
    """Return the name of a point's directory, such as ema0.999-step3500-steps50-cfg4.0-shift1.5."""
    point = source.sweep_point
    if "ckpt" not in point:
        parts = [escape_name(Path(str(point["model"])).name)]
        parts += [f"{name}{point[name]}" for name in point if name in varied_settings]
        return "-".join([*parts, hash_json(point)[:8]])
    settings = SamplerSettings.from_mapping(point).to_record()
    if settings["guidance_off_below"] == SamplerSettings.guidance_off_below:  # This keeps the usual names short.
        del settings["guidance_off_below"]
    step = [] if point["step"] is None else [f"step{point['step']}"]
    return "-".join([str(point["ckpt"]), *step, *(f"{name}{value}" for name, value in settings.items())])


def format_run_prefix(run: Path) -> str:
    """Return the prefix of a training run's points, such as aurora-3fa1c2d4-. It doesn't depend on the other runs."""
    path = run.resolve()
    return f"{escape_name(path.name)}-{hash_json(make_portable(str(path)))[:8]}-"


def create_points(options: Options, device: str) -> dict[str, Point]:
    """Return each point by the name of its directory. Repeated values give equal points, which have one name."""
    configs = expand_grid(options, device)
    runs = options.list_training_runs()
    labels = dict(zip(runs, get_unique_names([run.resolve() for run in runs]), strict=True)) if len(runs) > 1 else {}
    points = {}
    for config, source in zip(configs, create_sources(configs), strict=True):
        name = format_point_name(source, expand_settings_grid(options)[0])
        if config.run and labels:
            points[format_run_prefix(config.run) + name] = Point(source, labels[config.run])
        else:
            points[name] = Point(source)
    return points


def choose_output_directory(options: Options, config: RunConfig, first_source: ImageSource) -> Path:
    if names := options.pipeline or options.generator:
        name, identity = names[0].replace(":", "-"), str(names)
    else:
        paths = sorted(run.resolve() for run in options.list_training_runs())
        name = f"{len(paths)}-runs" if len(paths) > 1 else first_source.record.name
        identity = ("\n".join(map(str, paths)) or str(None)) + (options.vae or "")
    suffix = config.directory_suffix + ("-rewritten" if config.rewrites else "")
    return get_default_directory(f"sweep-{Path(name).name}{suffix}", hash_json(identity))


def main(options: Options) -> None:
    from evals.checks.pairing import rank_runs
    from evals.reports.blocks import to_terminal
    from evals.reports.output import write_results
    from evals.reports.sweep_report import build_sweep_report
    from evals.run.early_stopping import choose_order_seed, stop_trailing_points
    from evals.run.pipeline import evaluate_jobs
    from evals.run.tracking import log_sweep

    validate_tracker(options.log_to)
    validate_order_seed(options.order_seed)
    if options.full_grid and options.order_seed is not None:
        raise InputError("--order-seed has no effect with --full-grid. Leave it out.")
    config = options.create_run_config()
    metric = config.benchmark.resolve_headline_metric(options.rank_by, "--rank-by")
    with init_distributed(options.device) as distributed:
        points = create_points(options, distributed.device_name)
        if len(points) < 2:
            raise InputError("A sweep needs two points or more. Give several values, as in --steps 20 50.")
        directory = options.out or choose_output_directory(options, config, next(iter(points.values())).source)
        jobs = [
            replace(config.create_job(point.source, directory / name), writes_report=False)
            for name, point in points.items()
        ]
        with distributed.enter_on_rank_zero(lock_output_directory(directory, DirectoryKind.SWEEP)):
            judge = options.create_judge(distributed)
            order_seed = None
            if not options.full_grid:
                order_seed = choose_order_seed(directory, options.order_seed, distributed)
                jobs = stop_trailing_points(jobs, metric, order_seed, judge, distributed)
            runs = evaluate_jobs(jobs, judge, distributed)
            if not distributed.is_rank_zero:
                return
            run_labels = [point.run_label for point in points.values() if point.run_label]
            sweep = replace(rank_runs(runs, metric, run_labels), order_seed=order_seed)
            report = build_sweep_report(sweep)
            write_results(directory, DirectoryKind.SWEEP, to_json(sweep), report)
    print(to_terminal(report))
    logger.info(f"\nWrote {directory}")
    log_sweep(options.log_to, sweep, runs)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
