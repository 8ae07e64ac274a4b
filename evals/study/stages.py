"""The stages of an architecture study. Each caches its results in the output directory, so a rerun resumes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from aurora.checkpoints import find_checkpoint
from aurora.common.devices import get_device_name
from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.hashing import get_provenance_versions, hash_json
from aurora.common.memory import count_parameters
from aurora.data.dataset import open_dataset
from aurora.data.encoding import HELD_OUT_DIRECTORY
from aurora.networks.config import serialize_config
from aurora.networks.model import build_backbone
from aurora.sampling.settings import SamplerSettings
from evals.image_quality.metrics import ImageQualityMetrics
from evals.records.experiments import SeedRange, StudyFactor, StudySummary, get_token_width_warning
from evals.records.run import Run
from evals.records.summary import FORMAT_VERSION
from evals.run.job import Job
from evals.run.pipeline import evaluate_jobs
from evals.sources import ImageRequest
from evals.sources.checkpoint import CheckpointSource
from evals.study.presets import Axis, Preset, Variant, build_prx_preset
from evals.study.workers import TrainingRun, measure_variant, prepare_data, run_in_subprocess, train_variant
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.schema import Prompt

logger = logging.getLogger(__name__)

SETTINGS_FILE = "settings.json"
FACTOR_BY_AXIS: dict[Axis, StudyFactor] = {
    "backbone": "backbones",
    "text-encoder": "text_encoders",
    "autoencoder": "autoencoders",
}

Metrics = dict[str, float]


@dataclass(frozen=True)
class Study:
    preset: Preset
    data_source: str  # "squares", "scenes", or an input of aurora.prepare.
    axis: Axis
    variants: Sequence[Variant]
    seeds: Sequence[int]
    output_directory: Path
    device: str

    @cached_property
    def runs(self) -> list[TrainingRun]:
        """Every variant with every seed, once the data is prepared. Measurements are returned in this order."""
        runs = []
        for seed, variant in product(self.seeds, self.variants):
            data_directory = self._get_data_directory(variant)
            channels, side, _ = open_dataset(str(data_directory)).latent_shape
            # As in the PRX post, an autoencoder that downsamples by only 8 gets a patch size of 2.
            patch = 2 if self.preset.image_size == 8 * side else 1
            model = replace(variant.config.model, denoiser=replace(variant.config.model.denoiser, patch=patch))
            config = replace(variant.config, seed=seed, model=model)
            run_directory = self.output_directory / "runs" / f"{variant.name}-seed{seed}"
            runs.append(TrainingRun(variant.name, config, data_directory, run_directory, channels * patch**2))
        return runs

    def prepare_data(self) -> None:
        """Encode the images once for each autoencoder."""
        self._record_settings()
        for variant in self.variants:
            directory = self._get_data_directory(variant)
            if not any(directory.glob("*.npz")):
                run_in_subprocess(prepare_data, self.preset, self.data_source, variant.codec, directory, self.device)
            if not (directory / HELD_OUT_DIRECTORY).exists():
                raise InputError(f"{self.data_source} has too few images for a held-out set.")

    def train_variants(self) -> list[Metrics]:
        """Train every run, then measure each one's held-out loss, speed and memory."""
        variants = [(variant.name, variant.codec, serialize_config(variant.config)) for variant in self.variants]
        cache_key = hash_json([get_device_name(self.device), variants, self.seeds])
        cache_path = self.output_directory / f"costs-{cache_key[:12]}.json"
        if not cache_path.exists():
            for run in self.runs:
                logger.info(f"Training {run.run_directory.name}")
                run_in_subprocess(train_variant, self.preset, run, self.device)
            # Time the runs back to back, so that the machine's load is similar for all of them.
            costs = [run_in_subprocess(measure_variant, self.preset, run, self.device) for run in self.runs]
            write_json(cache_path, costs)
        return read_json(cache_path)

    def load_held_out_captions(self) -> list[str]:
        [shard, *_] = open_dataset(str(self.runs[0].data_directory)).held_out
        return [captions[0] for captions in shard.read_captions()][: self.preset.image_count]

    def measure_image_quality(self, quality: ImageQualityMetrics, batch_size: int | None) -> list[Metrics]:
        """Return the distances between the held-out images and each run's images for the same captions."""
        captions = self.load_held_out_captions()

        @cache
        def extract_real_features() -> Any:
            directory = self.runs[0].data_directory / HELD_OUT_DIRECTORY
            return quality.extract_features([directory / f"{index}.png" for index in range(len(captions))])

        distances = []
        for run, source in zip(self.runs, self._sources, strict=True):
            directory = run.run_directory / "held-out" / source.key
            cache_path = directory / f"distances-{quality.key[:12]}.json"
            if not cache_path.exists():
                requests = {directory / f"{i}.png": ImageRequest(caption, i) for i, caption in enumerate(captions)}
                source.generate_images(requests, batch_size)
                features = quality.extract_features(list(requests))
                write_json(cache_path, quality.compute_distances(extract_real_features(), features))
            distances.append(read_json(cache_path))
        return distances

    def evaluate_variants(self, prompts: Sequence[Prompt], judge: CachedJudge) -> list[Run]:
        jobs = [
            Job(source, prompts, run.run_directory / "geneval2", batch_size=judge.batch_size)
            for run, source in zip(self.runs, self._sources, strict=True)
        ]
        return evaluate_jobs(jobs, judge)

    @cached_property
    def _sources(self) -> list[CheckpointSource]:
        settings = SamplerSettings(self.preset.sampler_steps)
        weights = f"ema{self.preset.recipe.emas[0]}"
        # Training runs from a 0.1.0 study don't record whether their data was synthetic.
        is_synthetic = self.data_source == "scenes"
        checkpoints = [
            replace(find_checkpoint(run.run_directory, weights), trained_on_synthetic=is_synthetic) for run in self.runs
        ]
        return [CheckpointSource(checkpoint, settings, self.device) for checkpoint in checkpoints]

    def _get_data_directory(self, variant: Variant) -> Path:
        return self.output_directory / "data" / f"{Path(variant.codec).name}-{hash_json(variant.codec)[:6]}"

    def _record_settings(self) -> None:
        """Store the settings. Raise InputError if the directory has data that was prepared with different ones."""
        recipe = hash_json(serialize_config(self.preset.recipe))
        settings = {"data": self.data_source, "autoencoder": self.preset.codec, "vary": self.axis, "recipe": recipe}
        if any(self.output_directory.glob("data/*/*.npz")):
            stored = read_json(self.output_directory / SETTINGS_FILE)
            if changed := [key for key in settings if stored.get(key) != settings[key]]:
                raise InputError(
                    f"{self.output_directory} holds a study with another {', '.join(changed)}. Choose another --out."
                )
        write_json(self.output_directory / SETTINGS_FILE, settings)


def count_full_size_parameters() -> dict[str, int]:
    """Return each backbone's parameter count at the model size of Photoroom's PRX post."""
    variants = build_prx_preset().build_variants("backbone", ())
    with torch.device("meta"):
        return {variant.name: count_parameters(build_backbone(variant.config.model)) for variant in variants}


def run_study(
    study: Study,
    preset_name: str,
    prompts: Sequence[Prompt],
    judge: CachedJudge | None,
    quality: ImageQualityMetrics | None,
    batch_size: int | None,
) -> StudySummary:
    """Run every stage. Without `judge` or `quality`, the benchmark or the image distances are skipped."""
    study.prepare_data()
    token_width = max(run.token_width for run in study.runs)
    if warning := get_token_width_warning(token_width, study.preset.recipe.model.denoiser.width):
        logger.warning(warning)  # The report repeats it, but only after hours of training.
    run_metrics = study.train_variants()
    if quality:
        for metrics, distances in zip(run_metrics, study.measure_image_quality(quality, batch_size), strict=True):
            metrics.update(distances)
    evaluations = study.evaluate_variants(prompts, judge) if judge else []
    for metrics, evaluation in zip(run_metrics, evaluations, strict=False):
        for metric, label in evaluation.benchmark.headline_metrics.items():
            metrics[f"{evaluation.benchmark.title} {label}"] = evaluation.record.metrics[metric].value

    variants: dict[str, dict[str, int | SeedRange]] = {}
    for variant in study.variants:
        seeds = [metrics for metrics, run in zip(run_metrics, study.runs, strict=True) if run.variant == variant.name]
        variants[variant.name] = {}
        for metric in seeds[0]:
            values = [metrics[metric] for metrics in seeds]
            variants[variant.name][metric] = SeedRange(fmean(values), min(values), max(values), values)
        variants[variant.name]["parameters"] = int(seeds[0]["parameters"])
    results: dict[str, Any] = {FACTOR_BY_AXIS[study.axis]: variants}
    recipe = study.preset.recipe
    return StudySummary(
        format_version=FORMAT_VERSION,
        preset=preset_name,
        varied=FACTOR_BY_AXIS[study.axis],
        **results,
        seeds=list(study.seeds),
        data=Path(study.data_source).name,
        steps=recipe.steps,
        batch_size=recipe.batch_size,
        depth=recipe.model.denoiser.depth,
        width=recipe.model.denoiser.width,
        token_width=token_width,
        heads=recipe.model.denoiser.heads,
        sampler_steps=study.preset.sampler_steps,
        images=len(study.load_held_out_captions()) if quality else None,
        judge=judge.spec.to_record() if judge else None,
        prompts=len(prompts),
        reasons=evaluations[-1].record.reasons if evaluations else [],
        parameters_at_the_posts_size=count_full_size_parameters(),
        device=get_device_name(study.device),
        versions=get_provenance_versions("torch", "transformers", "diffusers"),
    )
