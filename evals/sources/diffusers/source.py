"""A diffusers text-to-image pipeline, such as the released AuroraIMG2-100M, as an image source."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, override

from filelock import FileLock

from aurora.checkpoints import DECODER_KEY, NOTICE_KEY, RELEASED_WEIGHTS, TRAINED_ON_BENCHMARK_KEY
from aurora.common.devices import has_fast_bfloat16
from aurora.common.distributed import DistributedContext, get_rank
from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.hashing import CacheKey, get_library_versions, hash_json
from aurora.common.hub import download_weights, require_consent
from aurora.common.records import parse_record, to_json
from aurora.export import PIPELINE_CLASS
from aurora.networks.config import MODEL_FILES, DenoiserConfig
from aurora.sampling.cost_model import LoadedModel, compile_if_worthwhile
from aurora.sampling.settings import SamplerSettings
from evals.records.source import Observation, PipelineRecord
from evals.records.summary import RunQualifiers
from evals.sources import ImageRequests
from evals.sources.diffusers import arguments
from evals.sources.diffusers.files import PipelineFiles, find_pipeline
from evals.sources.diffusers.lora import Adapter, Lora, find_adapter
from evals.sources.diffusers.placement import Offload, Placement, estimate_component_bytes, plan_placement
from evals.sources.generated import DEVICE_FIELD, MODEL_FIELD, GeneratedSource

if TYPE_CHECKING:
    from evals.sources.diffusers.probing import Probe

logger = logging.getLogger(__name__)

RELEASE = "AuroraAI-Research/AuroraIMG2-100M"
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
OBSERVATION_FILE = "observation.json"  # Stored beside the images, so that a finished run is repeated without the model.
TRUNCATION_FILE = "truncated.json"
LARGE_MODEL_BATCH_SIZE = 4  # Most pipelines are far larger than Aurora.

# Increment this whenever the same pipeline would get different noise or arguments. tests/test_goldens.py checks it.
PIPELINE_VERSION = 3
FUSING_VERSION = 2  # Increment this whenever the same adapter would give different weights.
# These field names are hashed into the cache key.
LATENT_SHAPE_FIELD = "the noise's shape"
PIPELINE_VERSION_FIELD = "the pipeline runner's version"
FUSING_VERSION_FIELD = "the LoRA fusing's version"


class DiffusersSource(GeneratedSource):
    def __init__(
        self,
        name: str,
        files: PipelineFiles,
        overrides: Mapping[str, object],
        device: str,
        is_release: bool = False,
        adapter: Adapter | None = None,
        recorded: bool = False,
    ) -> None:
        """`overrides` has the settings that replace the pipeline's defaults, and may include its "dtype".

        If `recorded`, they come from an earlier run's record, and its call is repeated exactly.
        """
        self.name = name
        self.files = files
        self.device = device
        self.is_release = is_release
        self.adapter = adapter
        lora = adapter.record if adapter else None
        self.sha256 = hash_json([files.sha256, lora.sha256, lora.scale]) if lora else files.sha256
        self.overrides = {arguments.SETTING_OF_ARGUMENT.get(key, key): value for key, value in overrides.items()}
        self.dtype = str(self.overrides.pop("dtype", None) or self._choose_default_dtype())
        if self.dtype not in DTYPE_BYTES:
            raise InputError(f"The pipeline's dtype must be one of {', '.join(DTYPE_BYTES)}, not {self.dtype!r}.")
        self.parameters = arguments.get_call_parameters(files)
        defaults = arguments.get_defaults(files, self.parameters)
        intended = {} if recorded else arguments.get_intended_defaults(files, defaults)
        if unknown := [setting for setting in self.overrides if setting not in defaults]:
            raise InputError(f"The pipeline {name} doesn't take {', '.join(unknown)}, so the settings would not apply.")
        scalars = {key: value for key, value in (defaults | intended).items() if isinstance(value, int | float | str)}
        self.settings = scalars | self.overrides
        names = [name, str(overrides.get("scheduler", "")), lora.name if lora else ""]
        self.few_step_evidence = None if recorded else arguments.find_few_step_evidence(files, names, defaults)
        self.validates_overrides = not (recorded or is_release)
        self._require_few_step_setting("steps")
        # The `texts` and `is_official` of each started run, by the directory of its images.
        self._started_runs: dict[Path, tuple[Sequence[str], bool]] = {}
        self.qualifiers = RunQualifiers(
            rewritten=any(map(self.settings.get, arguments.REWRITING_SWITCHES)),
            trained_on_benchmark=TRAINED_ON_BENCHMARK_KEY in files.index,
            substitute_decoder=files.index.get(DECODER_KEY),
        )

    @cached_property
    def record(self) -> PipelineRecord:
        notice = self.files.index.get(NOTICE_KEY)
        return PipelineRecord(
            kind="release" if self.is_release else "pipeline",
            name=self.name,
            ckpt=RELEASED_WEIGHTS if self.is_release else None,
            revision=self.files.revision,
            variant=self.files.variant,
            sha256=self.sha256,
            lora=self.adapter.record if self.adapter else None,
            settings=self.settings | {"dtype": self.dtype},
            notice=None if notice is None else str(notice),
            rewrites_prompts=self.qualifiers.rewritten,
        )

    @override
    def get_key_fields(self) -> CacheKey:
        return {
            MODEL_FIELD: self.sha256,
            **self.record.settings,
            LATENT_SHAPE_FIELD: self.latent_shape,
            DEVICE_FIELD: self.describe_device(),
            PIPELINE_VERSION_FIELD: PIPELINE_VERSION,
            **get_library_versions("torch", "diffusers", "transformers"),
            **(get_library_versions("peft") | {FUSING_VERSION_FIELD: FUSING_VERSION} if self.adapter else {}),
        }

    @override
    def start_run(
        self, run_directory: Path, texts: Sequence[str], distributed: DistributedContext, is_official: bool = False
    ) -> None:
        self._started_runs[self.get_image_directory(run_directory)] = (texts, is_official)

    @override
    def find_missing_images(self, requests: ImageRequests) -> list[Path]:
        observed = {each for each in {path.parent for path in requests} if (each / OBSERVATION_FILE).exists()}
        missing = set(super().find_missing_images(requests))
        return [path for path in requests if path in missing or path.parent not in observed]

    @override
    def get_observed_record(self, run_directory: Path) -> PipelineRecord:
        path = self.get_image_directory(run_directory) / OBSERVATION_FILE
        return self._add_observation(parse_record(Observation, read_json(path), path))

    def _add_observation(self, observed: Observation) -> PipelineRecord:
        settings = {key: value for key, value in self.record.settings.items() if key not in observed.ignored_settings}
        return replace(self.record, settings=settings, observed=observed)

    @override
    def count_truncated(self, run_directory: Path, texts: Sequence[str]) -> int | None:
        path = self.get_image_directory(run_directory) / TRUNCATION_FILE
        return sum(map(set(read_json(path)).__contains__, texts)) if path.exists() else None

    @override
    def load_model(self, image_count: int) -> LoadedModel:
        import torch

        from evals.sources.diffusers.probing import Probe
        from evals.sources.diffusers.runner import SeededPipeline, find_repeated_blocks, load_pipeline

        dtype = getattr(torch, self.dtype)
        placement = self.plan_loading()
        pipeline = load_pipeline(self.files, dtype, placement, self.adapter)
        seeded = SeededPipeline(pipeline, self.files, self.parameters, torch.device(self.device), self.latent_shape)
        probe = Probe(seeded, self.settings, dtype)
        self._save_observations(probe, self._validate_settings(probe))

        max_batch_size = None if seeded.latent_shape else LARGE_MODEL_BATCH_SIZE
        if image_count == 1 or not probe.can_batch():
            max_batch_size = 1
        # Sequential offload swaps the weights inside each block, which would break its compiled graph at every layer.
        can_compile = placement.offload is not Offload.SEQUENTIAL
        blocks = find_repeated_blocks(probe.denoiser) if probe.denoiser and can_compile else []
        compiled = bool(blocks) and compile_if_worthwhile(blocks, image_count * probe.cost.flops, seeded.device)
        generate = seeded.generate_singly if max_batch_size == 1 else seeded.generate_batch
        return LoadedModel(partial(generate, settings=self.settings), probe.cost, compiled, max_batch_size)

    def _validate_settings(self, probe: "Probe") -> Observation:
        """Return what the pipeline does with the settings, or raise `InputError` if it doesn't apply the user's."""
        observed = probe.observation if self.is_release else probe.find_ignored_settings()
        if self.validates_overrides:
            arguments.validate_overrides(self.name, self.overrides, observed)
        if observed.guidance is not None:
            self._require_few_step_setting("cfg")
        if get_rank() == 0:
            logger.info(f"Settings of {self.name}: {_format_settings(self._add_observation(observed).settings)}")
            logger.info(f"Observed: {_format_settings(to_json(observed))}")
        return observed

    def _save_observations(self, probe: "Probe", observed: Observation) -> None:
        """Write `observed` and the truncated prompts beside the images of each started run."""
        for directory, (texts, is_official) in self._started_runs.items():
            truncated = None if self.qualifiers.rewritten else probe.find_truncated(texts, is_official)
            with FileLock(directory / "observation.lock"):  # Every rank that has images to generate writes these files.
                if truncated is not None:
                    path = directory / TRUNCATION_FILE
                    write_json(path, sorted({*truncated, *(read_json(path) if path.exists() else [])}))
                write_json(directory / OBSERVATION_FILE, to_json(observed))

    def _require_few_step_setting(self, setting: str) -> None:
        if self.few_step_evidence and setting not in self.overrides:
            flags = "--steps, and --cfg if it has guidance," if setting == "steps" else "--cfg"
            raise InputError(
                f"Give {flags} for {self.name}, as its model card states, and any --scheduler that the card names. "
                f"{self.few_step_evidence}, so a default may be wrong."
            )

    def plan_loading(self) -> Placement:
        """Estimate the weights' size and choose their placement. They need not be downloaded yet."""
        offloads = []  # Custom code may take its device from the weights, which offloading keeps elsewhere.
        if not (self.files.entry_file or self.files.is_modular):
            has_order = arguments.get_diffusers_class(self.files.class_name).model_cpu_offload_seq
            offloads = [Offload.MODEL, Offload.SEQUENTIAL] if has_order else [Offload.SEQUENTIAL]
        components = estimate_component_bytes(self.name, self.files, DTYPE_BYTES[self.dtype])
        return plan_placement(self.name, components, self.device, offloads)

    def _choose_default_dtype(self) -> str:
        """Return bfloat16 on a GPU that supports it, except for Aurora, which autocasts its float32 weights."""
        is_aurora = self.latent_shape is not None or "AuroraIMG2" in self.files.class_name
        return "bfloat16" if not is_aurora and has_fast_bfloat16(self.device) else "float32"

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        """The latent shape of the release or an export, which get the same noise as with --ckpt. Otherwise None."""
        if self.is_release or self.name == RELEASE:
            return DenoiserConfig().latent_shape
        if self.files.index["_class_name"] == PIPELINE_CLASS and "_exported_by" in self.files.index:
            return DenoiserConfig(**read_json(self.files.directory / "transformer" / MODEL_FILES[0])).latent_shape
        return None


def _format_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{setting}={json.dumps(value, ensure_ascii=False)}" for setting, value in settings.items())


def create_pipeline_source(
    name: str,
    overrides: Mapping[str, object],
    device: str,
    trusted: bool,
    revision: str | None = None,
    lora: Lora | None = None,
    recorded: bool = False,
) -> DiffusersSource:
    """Create a source. The weights are downloaded last, so that invalid settings or too little memory fail early."""
    files = find_pipeline(name, trusted, revision)
    adapter = find_adapter(lora) if lora else None
    source = DiffusersSource(name, files, overrides, device, adapter=adapter, recorded=recorded)
    if files.to_download:
        source.plan_loading()
        download_weights(name, files.directory, files.to_download)
    return source


def create_release_source(
    name: str, settings: SamplerSettings, device: str, trusted: bool, revision: str | None = None
) -> DiffusersSource:
    require_consent(name, trusted)
    files = find_pipeline(name, True, revision)
    if not files.entry_file:
        raise InputError(f"{name} lacks pipeline.py, so it is not the released pipeline. Use --pipeline.")
    return DiffusersSource(name, files, settings.to_record(), device, is_release=True)
