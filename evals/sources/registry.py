"""The registry of image sources: each kind's flags, how to create it, and how to repeat a recorded run of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from aurora.checkpoints import DEMO_RUN, RELEASED_WEIGHTS, find_checkpoint
from aurora.common.errors import InputError
from aurora.common.user_code import get_module_environment, import_function, is_user_function
from aurora.sampling.settings import SamplerSettings
from evals.records.source import CheckpointRecord, FunctionRecord, PipelineRecord, resolve_recorded_path
from evals.sources import ImageSource
from evals.sources.checkpoint import CheckpointSource
from evals.sources.diffusers.lora import Lora
from evals.sources.diffusers.source import RELEASE, create_pipeline_source, create_release_source
from evals.sources.function import FunctionSource
from evals.sources.supplied import SuppliedImages, SuppliedScores
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.base import Benchmark
from geneval2.images.grids import ImageLayout
from geneval2.prompts.subsets import PromptSubset

NO_LORA = "none"  # Selects the base model in a sweep's or the gate's --lora.


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """The inputs of one source. A field without a comment has the meaning of the flag with its name."""

    kind: str  # A key of SOURCES.
    device: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # Explicit sampler settings and pipeline arguments.
    is_recorded: bool = False  # Whether `settings` come from an earlier run's record.
    trust_remote_code: bool = False
    allow_refusals: bool = False

    ckpt: str | None = None
    run: Path | None = None
    step: int | None = None
    vae: str | None = None
    release: str = RELEASE

    pipeline: str | None = None
    revision: str | None = None
    lora: str | None = None
    lora_scale: float | None = None
    lora_revision: str | None = None  # The adapter's Hub commit.

    generator: str | None = None
    generator_version: str | None = None

    images: Sequence[Path] = ()
    scores: Sequence[Path] = ()
    image_pattern: str | None = None
    trust_order: bool = False
    image_layout: ImageLayout | None = None
    image_model: str | None = None
    allow_missing: bool = False
    # What supplied files are matched against.
    benchmark: Benchmark = field(default_factory=get_benchmark)
    subset: PromptSubset = field(default_factory=lambda: PromptSubset([]))
    rewrites: Mapping[str, str] | None = None

    def validate_fields(self) -> None:
        if self.lora is None and self.lora_scale is not None:
            raise InputError("--lora-scale has no effect without --lora.")
        if self.run:
            if self.release != RELEASE:
                raise InputError("--release has no effect with a training run. Leave it out.")
        elif self.ckpt not in (None, RELEASED_WEIGHTS):
            raise InputError(
                f"Only {RELEASED_WEIGHTS} was released. For {self.ckpt!r}, name a training run with --run."
            )
        elif self.step is not None:
            raise InputError("--step has no effect with the released model. Name a training run with --run.")
        elif self.vae:
            raise InputError("--vae needs a training run. Write one with `geneval2 convert`, and pass it to --run.")


def _create_aurora(config: SourceConfig) -> ImageSource:
    settings = SamplerSettings.from_mapping(config.settings)
    if not config.run:
        return create_release_source(config.release, settings, config.device, config.trust_remote_code, config.revision)
    checkpoint = find_checkpoint(config.run, config.ckpt, config.step, config.vae)
    return CheckpointSource(checkpoint, settings, config.device, config.vae)


def _restore_aurora(config: SourceConfig, record: CheckpointRecord | PipelineRecord) -> SourceConfig:
    config = replace(config, ckpt=config.ckpt or record.ckpt, settings=record.settings)
    if isinstance(record, PipelineRecord):
        return config if config.run else replace(config, release=record.name, revision=record.revision)
    config = replace(config, vae=config.vae or record.vae)
    if config.run or not record.run:
        return replace(config, run=config.run or DEMO_RUN)
    step = record.step if config.step is None else config.step
    return replace(config, run=Path(resolve_recorded_path(record.run, "--run")), step=step)


def _create_pipeline(config: SourceConfig) -> ImageSource:
    scale = 1.0 if config.lora_scale is None else config.lora_scale
    lora = None if config.lora is None else Lora(config.lora, scale, config.lora_revision)
    name, trusted = str(config.pipeline), config.trust_remote_code
    return create_pipeline_source(
        name, config.settings, config.device, trusted, config.revision, lora, config.is_recorded
    )


def _restore_pipeline(config: SourceConfig, record: PipelineRecord) -> SourceConfig:
    name = config.pipeline or resolve_recorded_path(record.name, "--pipeline")
    # Any commit on the Hub, even to a README, would count as new weights, and new weights are allowed to drift.
    revision = config.revision or (record.revision if name == record.name else None)
    config = replace(config, pipeline=name, revision=revision, settings=record.settings, is_recorded=True)
    if config.lora == NO_LORA:
        return replace(config, lora=None)
    if record.lora and config.lora_scale is None:
        config = replace(config, lora_scale=record.lora.scale)
    if record.lora and not config.lora:
        lora = resolve_recorded_path(record.lora.name, "--lora")
        return replace(config, lora=lora, lora_revision=record.lora.revision)
    return config


def _create_function(config: SourceConfig) -> ImageSource:
    name = str(config.generator)
    environment = get_module_environment(name.partition(":")[0], Path.cwd())
    function = import_function(name, environment)
    arguments = (config.generator_version, config.device, config.settings, config.allow_refusals)
    return FunctionSource(function, name, *arguments, is_imported=True, environment=environment)


def _restore_function(config: SourceConfig, record: FunctionRecord) -> SourceConfig:
    """Restore the function's name but not its version, because nothing shows that its weights are the same."""
    # A baseline is untrusted data, so it may name the user's own function, but not a library's.
    if not (config.generator or (record.imported and is_user_function(record.name))):
        raise InputError(f"The baseline ran the function {record.name!r}. Name the one to test with --generator.")
    return replace(config, generator=config.generator or record.name, settings=record.settings)


def _create_images(config: SourceConfig) -> ImageSource:
    return SuppliedImages(
        config.images,
        config.subset,
        config.image_pattern,
        config.trust_order,
        config.rewrites,
        config.allow_refusals,
        benchmark=config.benchmark,
        allows_missing=config.allow_missing,
        layout=config.image_layout,
        model=config.image_model,
    )


def _create_scores(config: SourceConfig) -> ImageSource:
    return SuppliedScores(config.scores, config.subset, config.benchmark)


@dataclass(frozen=True)
class SourceKind:
    create: Callable[[SourceConfig], ImageSource]
    flags: set[str]  # The flags that are specific to it.
    record_kinds: set[str]  # The values of `record.kind` that its sources store.
    # Fills a config's unset fields from a baseline's record. None for supplied files, which can't be generated again.
    restore: Callable[[SourceConfig, Any], SourceConfig] | None = None
    needs_judge: bool = True

    @property
    def can_generate(self) -> bool:
        return self.restore is not None


# Each key is also the flag that selects the source.
SOURCES = {
    "ckpt": SourceKind(
        _create_aurora,
        {"run", "step", "vae", "release", "trust_remote_code"},
        {"checkpoint", "release"},
        _restore_aurora,
    ),
    "pipeline": SourceKind(
        _create_pipeline,
        {"revision", "pipeline_dtype", "pipeline_args", "scheduler", "lora", "lora_scale", "trust_remote_code"},
        {"pipeline"},
        _restore_pipeline,
    ),
    "generator": SourceKind(_create_function, {"generator_version", "allow_refusals"}, {"function"}, _restore_function),
    "images": SourceKind(
        _create_images, {"image_pattern", "image_layout", "image_model", "trust_order", "allow_refusals"}, {"images"}
    ),
    "scores": SourceKind(_create_scores, set(), {"scores"}, needs_judge=False),
}


def create_sources(configs: Sequence[SourceConfig]) -> list[ImageSource]:
    """Validate all `configs`, and then create their sources. Consent to custom code is requested once per pipeline."""
    for config in configs:
        config.validate_fields()
    sources = []
    trusted_names = set()
    for config in configs:
        name = config.pipeline or config.release
        is_trusted = config.trust_remote_code or name in trusted_names
        sources.append(SOURCES[config.kind].create(replace(config, trust_remote_code=is_trusted)))
        trusted_names.add(name)
    return sources
