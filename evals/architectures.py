"""Repeat Photoroom's PRX study: train each backbone identically, and compare quality and cost. A rerun resumes."""

import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from aurora.common.cli import run_command
from aurora.common.devices import resolve_device
from aurora.common.distributed import get_world_size
from aurora.common.errors import InputError
from aurora.common.records import to_json
from aurora.networks.pretrained import find_text_encoder
from evals.records.output_directory import DirectoryKind, lock_output_directory
from evals.run.job import validate_seeds
from evals.study.presets import PRESETS, Axis, Preset
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.judges.cache import CachedJudge
from geneval2.judges.flags import JudgeFlags
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

logger = logging.getLogger(__name__)

SYNTHETIC_DATA_SOURCES = {"smoke": "squares", "cpu": "scenes"}  # These presets need no --data.


@dataclass(frozen=True, kw_only=True)
class Options(JudgeFlags):
    preset: Literal["smoke", "cpu", "prx"]
    """prx has the PRX post's sizes, and needs --data. cpu uses synthetic images. smoke has no default judge or FID."""
    out: Path
    """The output directory."""
    vary: Axis = "backbone"
    """What differs among the variants. Text encoders and autoencoders are tried on the PRX backbone, as in the post."""
    values: tuple[str, ...] = ()
    """What to compare: by default all six backbones; t5-small and t5gemma; or flux and dc-ae."""
    seeds: tuple[int, ...] = (0, 1)
    """Each variant is trained once with each seed."""
    steps: int | None = None
    """The length of each training run, in place of the preset's."""
    data: str | None = None
    """Images with captions, in any format that aurora.prepare accepts."""
    autoencoder: str | None = None
    """An autoencoder in place of the preset's."""
    features: str | None = None
    """A CLIP or DINOv2 model to replace Inception and CLIP, such as facebook/dinov2-small. Metric names include it."""
    benchmark_data: Path | None = None
    """A GenEval 2 prompt file, in place of the preset's prompts."""
    limit: int | None = None
    """Use a stratified subset of this many GenEval 2 prompts."""


def choose_preset(options: Options) -> Preset:
    """Return the preset, with --steps and --autoencoder applied."""
    if options.steps is not None and options.steps < 1:
        raise InputError(f"--steps must be at least 1, not {options.steps}.")
    if options.autoencoder and options.vary == "autoencoder":
        raise InputError("--autoencoder conflicts with --vary autoencoder. Pass the autoencoders to --values.")
    preset = PRESETS[options.preset]()
    recipe = preset.recipe.scale_to_steps(options.steps or preset.recipe.steps)
    return replace(preset, recipe=recipe, codec=options.autoencoder or preset.codec)


def main(options: Options) -> None:
    from evals.image_quality.metrics import ImageQualityMetrics
    from evals.reports.blocks import to_terminal
    from evals.reports.output import write_results
    from evals.reports.study_report import build_study_report
    from evals.study.stages import Study, run_study

    if get_world_size() > 1:
        raise InputError("A study times each training run alone on its device. Start it without torchrun.")
    data_source = options.data or SYNTHETIC_DATA_SOURCES.get(options.preset)
    if not data_source:
        raise InputError("--preset prx needs your own images in --data, because the PRX post's data is not public.")
    preset = choose_preset(options)
    variants = preset.build_variants(options.vary, options.values)
    device = resolve_device(options.device)
    seeds = validate_seeds(options.seeds)
    study = Study(preset, data_source, options.vary, variants, seeds, options.out.absolute(), device)

    # Resolve every download now, so that a missing one doesn't fail after hours of training.
    if preset.prompt_count and not options.benchmark_data:
        prompts = PromptSubset(generate_prompts(preset.prompt_count), options.limit).prompts
    else:
        prompts = PromptSubset(load_prompts(options.benchmark_data), options.limit).prompts
    judge = None
    if options.judge or options.judge_function or preset.judge:
        spec = options.resolve_judge_for(preset.judge or "", options.get_benchmark_rule(), options.judge_function)
        judge = CachedJudge(spec, options.batch_size)
        judge.validate_atoms({atom for prompt in prompts for atom in prompt.atoms})
    for encoder in filter(None, {variant.config.model.text_encoder.pretrained for variant in variants}):
        find_text_encoder(encoder)
    quality = ImageQualityMetrics(options.features, device) if options.features or options.preset != "smoke" else None

    with lock_output_directory(study.output_directory, DirectoryKind.STUDY):
        summary = run_study(study, options.preset, prompts, judge, quality, options.batch_size)
        report = build_study_report(summary)
        write_results(study.output_directory, DirectoryKind.STUDY, to_json(summary), report)
    print(to_terminal(report))
    logger.info(f"\nWrote {study.output_directory}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
