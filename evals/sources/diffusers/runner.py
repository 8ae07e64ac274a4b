"""Load a diffusers pipeline strictly, and call it so that each image depends only on its prompt and seed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin, SchedulerMixin
from torch import nn
from transformers import PreTrainedModel, set_seed

from aurora.common.errors import CheckFailed, InputError, format_list, is_out_of_memory
from aurora.common.hub import isolate_pipeline_code
from aurora.sampling.solver import derive_noise_seed, generate_seeded_noise
from evals.sources.diffusers.arguments import (
    ARGUMENT_OF_SETTING,
    Parameters,
    Settings,
    get_diffusers_class,
    open_modular_pipeline,
)
from evals.sources.diffusers.files import PipelineFiles
from evals.sources.diffusers.lora import Adapter
from evals.sources.diffusers.placement import Offload, Placement

_TEXT_ARGUMENT = re.compile(r"(negative_)?prompt(_\d)?")


@contextmanager
def _load_strictly(base: Any, device: str | None) -> Iterator[None]:
    """Make `from_pretrained` strict for the subclasses of `base`, and move each to `device` as soon as it is loaded.

    Both libraries initialize a missing tensor at random and only log it. They list such tensors on request, but
    a pipeline has no way to pass that request on to its components.
    """
    original = vars(base)["from_pretrained"]

    def load_checked(cls: type, path: Any, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        model, info = original.__func__(cls, path, *args, output_loading_info=True, **options)
        if missing := sorted(info["missing_keys"]):
            raise InputError(
                f"The weights in {Path(path, options.get('subfolder') or '')} lack {len(missing)} of "
                f"{cls.__name__}'s tensors, which would be random. Save or download them again."
                f"{format_list(missing, max_item_count=3)}"
            )
        if device and not getattr(model, "is_quantized", False):  # Only the pipeline knows how to move those.
            model.to(device)
        return (model, info) if output_loading_info else model

    base.from_pretrained = classmethod(load_checked)
    try:
        yield
    finally:
        base.from_pretrained = original


def _load_modular_pipeline(files: PipelineFiles, dtype: torch.dtype) -> Any:
    """Load the components one by one, since `load_components` only logs one that fails."""
    pipeline = open_modular_pipeline(files)
    for name in files.component_directories.keys() & pipeline.components.keys():
        directory = files.component_directories[name]
        spec = replace(pipeline.get_component_spec(name), pretrained_model_name_or_path=str(directory), subfolder="")
        options = {"variant": files.variant} if any(directory.glob(f"*.{files.variant}*")) else {}
        try:
            pipeline.register_components(**{name: spec.load(dtype=dtype, trust_remote_code=files.has_code, **options)})
        except ValueError as error:
            raise InputError(str(error)) from error
    return pipeline


def load_pipeline(files: PipelineFiles, dtype: torch.dtype, placement: Placement, adapter: Adapter | None) -> Any:
    placement.log_plan()
    options: dict[str, Any] = {"trust_remote_code": files.has_code, "variant": files.variant, "dtype": dtype}
    if files.entry_file == "pipeline.py":
        options["custom_pipeline"] = str(files.directory)
    # A safety checker replaces some images with black ones, which would be scored as the model's own.
    if "safety_checker" in files.index:
        options["safety_checker"] = None
    # A component that is listed as [null, null] is absent on purpose, but diffusers requires an explicit None.
    options |= {component: None for component, listed in files.index.items() if listed == [None, None]}
    device = placement.device if placement.offload is Offload.NONE and not files.has_code else None
    with (
        isolate_pipeline_code(files.directory, files.has_code),
        _load_strictly(ModelMixin, device),
        _load_strictly(PreTrainedModel, device),
    ):
        if files.is_modular:
            pipeline = _load_modular_pipeline(files, dtype)
        else:
            pipeline = DiffusionPipeline.from_pretrained(str(files.directory), **options)
    if adapter:
        from evals.sources.diffusers.lora_fusion import fuse_adapter  # peft is slow to import.

        fuse_adapter(pipeline, adapter, dtype)
    placement.move_pipeline(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    # SDXL watermarks its images if invisible-watermark happens to be installed, and DeepFloyd IF does so visibly.
    for attribute in {"watermark", "watermarker"} & vars(pipeline).keys():
        setattr(pipeline, attribute, None)
    return pipeline


def find_repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Find the blocks to compile: those in diffusers' documented `_repeated_blocks`, or else in `*blocks` lists.

    diffusers' `compile_repeated_blocks` doesn't return the blocks, and raises for a model that declares none.
    """
    if classes := getattr(model, "_repeated_blocks", None):
        return [module for module in model.modules() if type(module).__name__ in classes]
    blocks: list[nn.Module] = []
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList) and name.endswith("blocks"):
            blocks.extend(child)
        else:
            blocks.extend(find_repeated_blocks(child))
    return blocks


def _build_scheduler(original: Any, name: str | None, config: Settings) -> Any:
    """Build the scheduler class `name` from the config of `original`, with the overrides in `config`."""
    new_class = get_diffusers_class(name or type(original).__name__)
    if not (isinstance(original, SchedulerMixin) and issubclass(new_class, SchedulerMixin)):
        raise InputError(f"--scheduler replaces one scheduler by another, not {type(original).__name__} by {name}.")
    if unknown := config.keys() - signature(new_class).parameters.keys():
        raise InputError(f"{new_class.__name__} doesn't take {', '.join(sorted(unknown))}. Check scheduler_config.")
    scheduler = new_class.from_config(original.config, **config)
    expected, actual = (  # The flow-matching schedulers have no such parameter.
        each.config.prediction_type if "prediction_type" in signature(type(each)).parameters else "flow_prediction"
        for each in (original, scheduler)
    )
    if actual != expected and "prediction_type" not in config:
        raise InputError(f"{new_class.__name__} expects the prediction type {actual}, and this model has {expected}.")
    return scheduler


class SeededPipeline:
    def __init__(
        self,
        pipeline: Any,
        files: PipelineFiles,
        parameters: Parameters,
        device: torch.device,
        latent_shape: tuple[int, ...] | None,
    ) -> None:
        """`latent_shape` is given for an Aurora model, so that it gets the same initial noise as with --ckpt."""
        self.pipeline = pipeline
        self.device = device
        self.latent_shape = latent_shape if "latents" in parameters else None
        self._files = files
        self._tuple_names = [
            name for name, each in parameters.items() if str(each.annotation).lower().startswith("tuple")
        ]
        self._scheduler = getattr(pipeline, "scheduler", None)
        self._guider = None if "guidance_scale" in parameters else getattr(pipeline, "guider", None)
        self._fixed_arguments = {"output": "images"} if files.is_modular else {}
        if not files.entry_file and "output_type" in parameters:
            self._fixed_arguments["output_type"] = "np"  # In a PIL image, NaN pixels would look black.

        # A CPU generator gives the same noise on any device, but custom code may pass it straight to torch.randn.
        # Code that takes a list of generators follows diffusers' conventions, though it may take only lists.
        annotation = str(parameters["generator"].annotation).lower() if "generator" in parameters else ""
        self._needs_lists = bool(files.entry_file) and ("list" in annotation or "sequence" in annotation)
        self._generator_device = device if files.entry_file and not self._needs_lists else "cpu"

        self._vae = None if files.entry_file else getattr(pipeline, "vae", None)
        # Decode one image at a time. Decoding is the memory peak, and a failure there wastes all the denoising steps.
        if hasattr(self._vae, "use_slicing"):
            pipeline.vae.enable_slicing()

    def generate_batch(self, prompts: Sequence[str], seeds: Sequence[int], settings: Settings) -> list[Any]:
        """Call the pipeline once. A single prompt is passed as a string, as in diffusers' documentation."""
        arguments = {ARGUMENT_OF_SETTING.get(setting, setting): value for setting, value in settings.items()}
        arguments |= {name: tuple(arguments[name]) for name in self._tuple_names if type(arguments.get(name)) is list}
        prompt = list(prompts) if len(prompts) > 1 else prompts[0]
        arguments = {"prompt": prompt} | arguments | self._fixed_arguments | self._build_noise(prompts, seeds)
        if len(prompts) > 1 or self._needs_lists:  # Other texts, such as a negative prompt, are batched likewise.
            for name in filter(_TEXT_ARGUMENT.fullmatch, list(arguments)):
                if isinstance(arguments[name], str):
                    arguments[name] = [arguments[name]] * len(prompts)
        # Some schedulers draw from the global generators. With the seed of the initial noise, they would repeat it.
        set_seed(derive_noise_seed(f"global:{prompts[0]}", seeds[0]))
        return self._call_pipeline(arguments)

    def generate_singly(self, prompts: Sequence[str], seeds: Sequence[int], settings: Settings) -> list[Any]:
        return [self.generate_batch([prompt], [seed], settings)[0] for prompt, seed in zip(prompts, seeds, strict=True)]

    def _build_noise(self, prompts: Sequence[str], seeds: Sequence[int]) -> dict[str, Any]:
        if self.latent_shape:
            return {"latents": generate_seeded_noise(prompts, seeds, self.latent_shape).to(self.device)}
        generators = [
            torch.Generator(self._generator_device).manual_seed(derive_noise_seed(prompt, seed))
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        return {"generator": generators if len(generators) > 1 or self._needs_lists else generators[0]}

    def _configure_components(self, arguments: dict[str, Any]) -> None:
        """Take the settings that belong to the guider and the scheduler out of `arguments`, and apply them."""
        if self._guider and "guidance_scale" in arguments:
            scale = arguments.pop("guidance_scale")
            is_enabled = scale > (0 if self._guider.config.get("use_original_formulation") else 1)
            self.pipeline.guider = self._guider.new(guidance_scale=scale, enabled=is_enabled)
        name, config = arguments.pop("scheduler", None), arguments.pop("scheduler_config", {})
        if name or config:
            self.pipeline.scheduler = _build_scheduler(self._scheduler, name, config)

    def _call_pipeline(self, arguments: dict[str, Any]) -> list[Any]:
        vae_dtype = getattr(self._vae, "dtype", None)
        try:
            self._configure_components(arguments)
            output = self.pipeline(**arguments)
            if not self._files.is_modular:  # The images are the first field of an output, whatever its name.
                output = output.images if hasattr(output, "images") else output[0]
            # A video pipeline gives each image as a clip of one frame.
            return [image[0] if getattr(image, "ndim", 0) == 4 and len(image) == 1 else image for image in output]
        except Exception as error:
            # SDXL casts its VAE to float32 to decode, and model offload leaves the failed component on the GPU.
            if self._vae is not None and self._vae.dtype != vae_dtype:
                self._vae.to(vae_dtype)
            if not (is_out_of_memory(error) or isinstance(error, InputError | CheckFailed)):
                raise InputError(f"The pipeline in {self._files.directory} failed: {error!r:.400}") from error
            getattr(self.pipeline, "maybe_free_model_hooks", lambda: None)()
            raise
