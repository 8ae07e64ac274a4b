"""Train Aurora: the tokenizer, the text encoder, then both networks. Rerun the same command to resume.

Every setting of the recipe is a flag too, such as --batch-size 256 or --alignment.weight 0. --show lists them.
A run saves and reuses --data, --data-fraction, --checkpoint-every, --keep, --micro-batch, --compile and --vae.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal

import tyro

from aurora.checkpoints import (
    Checkpoint,
    find_weights,
    list_saved_steps,
    read_settings,
    recommend_weights,
    resolve_codecs,
)
from aurora.common.cli import get_program_name, run_with_exit_status
from aurora.common.distributed import get_rank
from aurora.common.errors import InputError
from aurora.common.records import flatten_settings
from aurora.common.tracking import TrackerName, validate_tracker
from aurora.training.config import LEARNING_RATES, TrainConfig, build_demo_config, build_smoke_config
from aurora.training.extension import Extension, find_extension
from aurora.training.flags import FLAGS_FILE, SavedFlags, merge_saved_flags

# For each preset: the function that returns its recipe, and the default number of steps between checkpoints.
PRESETS = {"smoke": (build_smoke_config, 10), "demo": (build_demo_config, 500), "aurora-100m": (TrainConfig, 5000)}


@dataclass(frozen=True, kw_only=True)
class Options(SavedFlags):
    preset: Literal["smoke", "demo", "aurora-100m"] | None = None
    """Required, except with --extend. aurora-100m is the run in Aurora's model card. smoke needs no data."""
    out: Path | None = None
    """The run directory; by default runs/train-PRESET."""
    steps: int | None = None
    """The length of stage 2. Stage 1 and every schedule scale with it. With --extend, the new total."""
    extend: Path | None = None
    """Extend this training run into --out, from its last checkpoint before the decay, with its recipe and data."""
    init: Path | None = None
    """Fine-tune: start from this training run's weights, sizes and tokenizer, without stage 1."""
    init_ckpt: str | None = None
    """The weights of the --init run to start from: raw, or an EMA. Defaults to the recommended weights."""
    init_step: int | None = None
    """The step of the --init run to start from; by default the last."""
    device: str | None = None
    """cpu, cuda or cuda:N; by default CUDA if it is available."""
    log_to: TrackerName | None = None
    """Also log the losses and sample grids to this experiment tracker. A rerun with it continues the tracker's run."""
    show: bool = False
    """Print the recipe's settings, and exit."""


def _apply_flags(config: TrainConfig, flags: Sequence[str]) -> TrainConfig:
    if not flags:
        return config
    return tyro.cli(
        TrainConfig, prog=get_program_name(), default=config, args=flags, config=[tyro.conf.FlagConversionOff]
    )


def build_recipe(options: Options, flags: Sequence[str], init: Checkpoint | None, run_directory: Path) -> TrainConfig:
    if options.preset is None:
        raise InputError(f"Pass --preset ({', '.join(PRESETS)}), or continue a run with --extend.")
    build_preset, _ = PRESETS[options.preset]
    config = build_preset()
    if options.steps:
        config = config.scale_to_steps(options.steps)
    if init:
        # A release has no alignment projector, and a random one would add a large loss from the first steps.
        can_align = init.origin is None and config.alignment.teacher_block <= init.config.denoiser.depth
        is_alignment_requested = any(flag.startswith("--alignment.") for flag in flags)
        config = config.adapt_to(resolve_codecs(init.config, init.run_directory), can_align or is_alignment_requested)
        if list_saved_steps(run_directory):  # A resumed run keeps its original learning rates.
            rates = {name: rate for name, rate in read_settings(run_directory).items() if name in LEARNING_RATES}
            config = replace(config, **rates)
        elif options.preset == "aurora-100m":
            config = config.scale_rates_for_fine_tuning(_apply_flags(config, flags).batch_size)
    overridden = _apply_flags(config, flags)
    if init and overridden.model != config.model:
        raise InputError("--init takes the model from its checkpoint. Remove the --model flags.")
    return overridden


def _find_init(options: Options, run_directory: Path) -> Checkpoint | None:
    if not options.init:
        if (options.init_ckpt, options.init_step) != (None, None):
            raise InputError("--init-ckpt and --init-step have no effect without --init.")
        return None
    name = options.init_ckpt
    if name is None and list_saved_steps(run_directory):  # A resumed run keeps its original --init-ckpt.
        name = flatten_settings(read_settings(run_directory)).get("init.ckpt")
    return find_weights(options.init, name, options.init_step)


def _find_extension(options: Options, recipe_flags: Sequence[str]) -> Extension | None:
    if not options.extend:
        return None
    conflicts = [f"--{name}" for name in ("preset", "init") if getattr(options, name)] + list(recipe_flags)
    if conflicts:
        raise InputError(f"--extend takes the weights and the recipe from its run. Remove {' '.join(conflicts)}.")
    if not (options.steps and options.out):
        raise InputError("--extend needs --steps, the new total, and --out, the new run's directory.")
    return find_extension(options.extend, options.out, options.steps)


def _get_default_data(options: Options, extension: Extension | None) -> str | None:
    """Return the data for a run without --data. None means the smoke data."""
    from aurora.data.dataset import DATASET
    from aurora.training.run import SMOKE_DATA

    if options.preset == "demo":
        raise InputError("--preset demo needs --data. In a checkout, scripts/train_demo.py generates it and trains.")
    if not extension:
        return None if options.preset == "smoke" else DATASET
    if (extension.run_directory / SMOKE_DATA).exists():
        return None
    if not (extension.run_directory / FLAGS_FILE).exists():
        raise InputError(f"{extension.run_directory} has no {FLAGS_FILE}. Pass its --data and any --data-fraction.")
    return DATASET


def _get_default_checkpoint_interval(options: Options, config: TrainConfig) -> int:
    if options.preset:
        return PRESETS[options.preset][1]
    intervals = [interval for _, interval in PRESETS.values()]
    return min(max(config.steps // 10, min(intervals)), max(intervals))


def main(args: Sequence[str] | None = None) -> None:
    options, recipe_flags = tyro.cli(
        Options, prog=get_program_name(), args=args, description=__doc__, return_unknown_args=True
    )
    if options.steps is not None and options.steps < 1:
        raise InputError(f"--steps must be at least 1, not {options.steps}.")
    explicit_flags = SavedFlags(**{field.name: getattr(options, field.name) for field in fields(SavedFlags)})
    run_directory = options.out or Path("runs") / f"train-{options.preset}"
    extension = _find_extension(options, recipe_flags)
    init = _find_init(options, run_directory)
    config = extension.config if extension else build_recipe(options, recipe_flags, init, run_directory)
    if options.show:
        for name, value in flatten_settings(asdict(config)).items():
            values = value if isinstance(value, tuple) else [value]
            print(f"--{name.replace('_', '-')}", *values)
        return
    validate_tracker(options.log_to)
    flags = merge_saved_flags(explicit_flags, run_directory, options.extend)
    data = flags.data or _get_default_data(options, extension)

    from aurora.training.run import RuntimeOptions, run_training

    runtime = RuntimeOptions(
        checkpoint_every=flags.checkpoint_every or _get_default_checkpoint_interval(options, config),
        keep=RuntimeOptions.keep if flags.keep is None else flags.keep,
        micro_batch=flags.micro_batch,
        compile=flags.compile,
        device=options.device,
        vae=flags.vae,
        log_to=options.log_to,
    )
    fraction = 1.0 if flags.data_fraction is None else flags.data_fraction
    run_training(config, data, run_directory, runtime, fraction, init, flags, extension)
    if get_rank() == 0:
        weights_flags = f"--run {run_directory} --ckpt {recommend_weights(run_directory)}"
        print(f"Trained {run_directory}. Score it: geneval2 run {weights_flags}")


if __name__ == "__main__":
    sys.exit(run_with_exit_status(main, memory_hint="Rerun with a smaller --micro-batch."))
