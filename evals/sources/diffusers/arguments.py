"""Inspect a pipeline's class, call arguments and defaults. `probing.py` tests whether settings take effect."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hub import isolate_pipeline_code
from aurora.networks.config import MODEL_FILES
from evals.records.source import Observation
from evals.sources.diffusers.files import PipelineFiles

Parameters = Mapping[str, Parameter]
Settings = Mapping[str, Any]

# Our names for two of diffusers' arguments. Every other setting keeps the pipeline's own name.
ARGUMENT_OF_SETTING = {"steps": "num_inference_steps", "cfg": "guidance_scale"}
SETTING_OF_ARGUMENT = {argument: setting for setting, argument in ARGUMENT_OF_SETTING.items()}
RESERVED_ARGUMENTS = {"self", "prompt", "generator", "latents", "output_type", "return_dict", "num_images_per_prompt"}
# Each of these makes a language model rewrite the prompt: in ERNIE-Image, LongCat, Ideogram 4, FLUX.2, LTX-2 and
# Kandinsky 6, respectively.
REWRITING_SWITCHES = (
    "use_pe",
    "enable_prompt_rewrite",
    "prompt_upsampling",
    "caption_upsample_temperature",
    "enable_prompt_enhancement",
    "expand_prompts",
)
_FEW_STEP_NAME = re.compile(
    r"(?i)turbo|schnell|lightning|distill|(lcm|tcd)scheduler|(?<![a-z])(lcm|tcd|dmd|hyper)(?![a-z])"
)
_MAX_FEW_STEP_COUNT = 8


def get_call_parameters(files: PipelineFiles) -> Parameters:
    """Read the signature of the pipeline's call. No weights are loaded."""
    from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

    parameters: Parameters
    with isolate_pipeline_code(files.directory, files.has_code):
        if files.is_modular:
            blocks = open_modular_pipeline(files).blocks
            inputs = [each for each in blocks.inputs if each.name and "images" in blocks.output_names]
            parameters = {
                each.name: Parameter(each.name, Parameter.KEYWORD_ONLY, default=each.default) for each in inputs
            }
        elif files.entry_file:
            loaded_class = get_class_from_dynamic_module(str(files.directory), files.entry_file, trust_remote_code=True)
            parameters = signature(loaded_class.__call__).parameters
        else:
            parameters = signature(get_diffusers_class(files.class_name).__call__).parameters
    if "prompt" not in parameters or not {"generator", "latents"} & parameters.keys():
        raise InputError(f"{files.class_name} is not a text-to-image pipeline that takes a prompt and a generator.")
    return parameters


def open_modular_pipeline(files: PipelineFiles) -> Any:
    """Return the pipeline without its weights, reduced to its text-to-image workflow if it has several."""
    loaded_class = get_diffusers_class(files.class_name)
    pipeline = loaded_class.from_pretrained(str(files.directory), trust_remote_code=files.has_code)
    with suppress(NotImplementedError):
        if "text2image" in pipeline.blocks.available_workflows:
            return loaded_class(pipeline.blocks, str(files.directory), workflow="text2image")
    return pipeline


def get_diffusers_class(name: str) -> Any:
    import diffusers
    from diffusers.utils import DummyObject

    loaded_class = getattr(diffusers, name, None)
    if loaded_class is None:
        raise InputError(
            f"diffusers {diffusers.__version__} has no {name}. Check the name, or try pip install --upgrade diffusers."
        )
    if isinstance(loaded_class, DummyObject):  # A placeholder, whose constructor names the missing libraries.
        try:
            loaded_class()
        except ImportError as error:
            raise InputError(str(error).strip()) from error
    return loaded_class


def find_denoiser(pipeline: Any) -> Any:
    """Return the pipeline's denoising module, or None if it has none under a usual name."""
    from torch import nn

    components = (getattr(pipeline, name, None) for name in ("transformer", "unet", "denoiser"))
    return next((component for component in components if isinstance(component, nn.Module)), None)


def get_defaults(files: PipelineFiles, parameters: Parameters) -> dict[str, Any]:
    """Return the class's default for each setting that it takes."""
    defaults = {
        SETTING_OF_ARGUMENT.get(argument, argument): parameter.default
        for argument, parameter in parameters.items()
        if argument not in RESERVED_ARGUMENTS
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    if files.is_modular or "guider" in files.index:  # Its guider component holds the scale.
        defaults.setdefault("cfg", None)
    return defaults | {"scheduler": None, "scheduler_config": None}


def get_intended_defaults(files: PipelineFiles, defaults: Settings) -> dict[str, object]:
    """Return the settings that replace the class's `defaults`."""
    intended: dict[str, object] = {switch: False for switch in REWRITING_SWITCHES if defaults.get(switch)}
    # Qwen-Image's default guidance applies only with a negative prompt, for which its documentation suggests a space.
    if (defaults.get("true_cfg_scale") or 1) != 1 and defaults.get("negative_prompt", "") is None:
        intended["negative_prompt"] = " "
    if files.class_name.startswith("PRX"):  # Its classes default to 4, and all their documented calls pass 5.
        intended["cfg"] = 5.0
    return intended


def find_few_step_evidence(files: PipelineFiles, names: Iterable[str], defaults: Settings) -> str | None:
    """Return why the class's default steps and guidance may not suit this checkpoint, or None.

    Distilled checkpoints share their base model's class, and neither a file nor a probe shows their settings. `names`
    are those of the pipeline and of any adapter or scheduler.
    """
    if files.class_name.startswith("ZImage"):
        return "Its files don't tell Z-Image from the few-step Z-Image-Turbo"
    if files.entry_file or not isinstance(defaults.get("steps"), int) or defaults["steps"] <= _MAX_FEW_STEP_COUNT:
        return None  # The code was written for this checkpoint, or the class is one for few-step models.
    if files.index.get("is_distilled"):
        return "It is distilled"
    config = files.directory / "transformer" / MODEL_FILES[0]
    is_flux_1 = files.class_name in ("FluxPipeline", "FluxModularPipeline")
    if is_flux_1 and config.is_file() and read_json(config).get("guidance_embeds") is False:
        return "It has no guidance embedding, like the few-step FLUX.1-schnell"
    for name in [*names, str(files.index.get("_name_or_path", "")), *map(str, files.index.get("scheduler", [])[1:2])]:
        if match := _FEW_STEP_NAME.search(Path(name).name):
            return f'"{match[0]}" in the name {Path(name).name} suggests a few-step model'
    return None


def validate_overrides(name: str, overrides: Settings, observed: Observation) -> None:
    """Raise if the pipeline ignored one of the user's settings, or ran with another value."""
    if ignored := [setting for setting in observed.ignored_settings if setting in overrides]:
        raise InputError(
            f"Leave out {' and '.join(ignored)}. The pipeline {name} would ignore it: other values give the same "
            "image. The checkpoint may not use it, or it may depend on another setting, such as guidance."
        )
    if "scheduler" in overrides and observed.steps is None:
        raise InputError(f"Leave out --scheduler. The pipeline {name} doesn't run the replaced scheduler.")
    actual = {"steps": observed.steps, "cfg": observed.guidance, "height": observed.height, "width": observed.width}
    for setting, value in actual.items():
        if value is not None and overrides.get(setting) not in (value, None):
            raise InputError(f"The pipeline {name} ran with {setting} {value}, not the given {overrides[setting]}.")
