"""Compare a converted model with the release's own pipeline, block by block.

Only the pipeline's call is documented, so both models are observed through forward hooks while they sample.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from aurora.common.errors import CheckFailed, InputError
from aurora.common.hub import isolate_pipeline_code
from aurora.conversion.release import Release
from aurora.networks.tokenizer import PAD
from aurora.sampling.pipeline import AuroraPipeline

MAX_RELATIVE_ERROR = 1e-4  # In L2 norm. Rounding in float32 gives about 1e-6.
MAX_PIXEL_ERROR = 2  # On a scale of 0 to 255.
PROMPTS = (
    "A red kettle on a wooden table",
    "  Two CATS,\ta café\n and   17 kites 🪁 ",
    "a lighthouse behind three striped boats, " * 60,  # This one is truncated.
)
# The last of the three steps is unguided.
SAMPLER_ARGUMENTS = {"num_inference_steps": 3, "guidance_scale": 4.0, "shift": 1.5, "guidance_off_below": 0.5}
# The values that are in effect if a pipeline lacks the argument.
IMPLIED_ARGUMENTS: dict[str, Any] = {"shift": 1.0, "guidance_off_below": 0.0}
TEXT_FEATURES = "the text features"
VELOCITY = "the velocity"


@dataclass
class Trace:
    """A model's inputs and outputs for one prompt. Each list has one tensor per batch row per call, in order."""

    token_ids: list[list[int]] = field(default_factory=list)
    latents: list[Tensor] = field(default_factory=list)
    text_outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    denoiser_outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


def load_release_pipeline(release: Release) -> Any:
    """Run the release's code to load its pipeline, on the CPU and in float32."""
    from diffusers import DiffusionPipeline

    directory = str(release.directory)
    with isolate_pipeline_code(release.directory):
        pipeline = DiffusionPipeline.from_pretrained(directory, custom_pipeline=directory, trust_remote_code=True)
        pipeline.set_progress_bar_config(disable=True)
        # The release enables bfloat16 autocast, whose rounding would hide a small difference.
        without_autocast = partial(torch.autocast, "cpu", enabled=False)
        for module in (pipeline.text_encoder, pipeline.transformer):
            module.float().forward = without_autocast()(module.forward)
        pipeline.vae.float().decode = without_autocast()(pipeline.vae.decode)
    return pipeline


def _list_tensors(value: Any) -> list[Tensor]:
    """List the tensors in nested tuples, lists and mappings, in order."""
    children = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(children, tuple | list):
        return [tensor for child in children for tensor in _list_tensors(child)]
    return [value] if isinstance(value, Tensor) else []


def _name_stages(network: nn.Module, label: str, depth: int, last_stage: str) -> dict[str, nn.Module]:
    lists = (module for module in network.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
    return {f"{label} block {index}": block for index, block in enumerate(next(lists, []))} | {last_stage: network}


@contextmanager
def _record_trace(text_encoder: nn.Module, denoiser: nn.Module, converted: AuroraPipeline) -> Iterator[Trace]:
    trace = Trace()

    def record_ids(_: nn.Module, args: Any, kwargs: Any) -> None:
        trace.token_ids += [row[row != PAD].tolist() for row in _list_tensors((args, kwargs))[0]]

    def record_latents(_: nn.Module, args: Any, kwargs: Any) -> None:
        trace.latents += _list_tensors((args, kwargs))[0].clone()

    def record_output(rows: list[Tensor], _: nn.Module, args: Any, output: Any) -> None:
        rows += _list_tensors(output)[0].clone()

    text_stages = _name_stages(text_encoder, "text encoder", converted.model.text_encoder.config.depth, TEXT_FEATURES)
    denoiser_stages = _name_stages(denoiser, "denoiser", converted.model.denoiser.config.depth, VELOCITY)
    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(text_encoder.register_forward_pre_hook(record_ids, with_kwargs=True))
        hooks.enter_context(denoiser.register_forward_pre_hook(record_latents, with_kwargs=True))
        for outputs, stages in ((trace.text_outputs, text_stages), (trace.denoiser_outputs, denoiser_stages)):
            for stage, module in stages.items():
                hooks.enter_context(module.register_forward_hook(partial(record_output, outputs[stage])))
        yield trace


def _check_match(description: str, actual: Tensor, candidates: list[Tensor]) -> float:
    """Return the relative error from the nearest candidate, because the release may batch its rows in any order."""
    errors = [float((actual - row).norm() / row.norm()) for row in candidates if row.shape == actual.shape]
    error = min(filter(math.isfinite, errors), default=math.inf)
    if error > MAX_RELATIVE_ERROR:
        raise CheckFailed(f"{description}: the relative error is {error:.2g}, and the limit is {MAX_RELATIVE_ERROR:g}")
    return error


def _compare_traces(actual: Trace, expected: Trace) -> Iterator[float]:
    """Yield the relative error of each stage in order of execution, and raise at the first that differs."""
    token_ids = actual.token_ids[0]
    if token_ids not in expected.token_ids:
        raise CheckFailed(f"the token ids: ours are {token_ids!s:.200}, and the release's {expected.token_ids!s:.200}")
    for stage, rows in expected.text_outputs.items():
        unpadded = [row[: len(token_ids)] for row in rows]
        yield _check_match(stage, actual.text_outputs[stage][0][: len(token_ids)], unpadded)

    # Our sampler's rows are the prompt's and then the null prompt's, for each guided step.
    for index in range(len(actual.latents)):
        step, is_null = divmod(index, 2)
        for stage, rows in expected.denoiser_outputs.items():
            description = f"{stage}, at step {step + 1}{' with the null prompt' if is_null else ''}"
            yield _check_match(description, actual.denoiser_outputs[stage][index], rows)


class _DecodingSkipped(Exception):
    """Ends a call of the release's pipeline when it reaches its decoder."""


def _skip_decoding(*_: Any, **__: Any) -> NoReturn:
    raise _DecodingSkipped


def _compare_sample(converted: AuroraPipeline, pipeline: Any, prompt: str) -> float:
    """Compare the traces, and the images too if the release decodes one."""
    parameters = inspect.signature(pipeline.__call__).parameters
    implied = {name: value for name, value in IMPLIED_ARGUMENTS.items() if name not in parameters}
    arguments: dict[str, Any] = {name: value for name, value in SAMPLER_ARGUMENTS.items() if name not in implied}
    expected_image = None
    try:
        trace = _record_trace(pipeline.text_encoder, pipeline.transformer, converted)
        with trace as expected, suppress(_DecodingSkipped):
            [expected_image] = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(0), **arguments).images
        noise = expected.latents[0].reshape(1, *converted.model.denoiser.config.latent_shape)
    except Exception as error:  # The release's code can raise anything.
        raise InputError(f"Cannot trace the release's pipeline on {prompt!r:.60}: {error!r:.400}") from error
    with _record_trace(converted.model.text_encoder, converted.model.denoiser, converted) as actual:
        output_type: Literal["pil", "latent"] = "pil" if expected_image else "latent"
        output: Any = converted(prompt, latents=noise, output_type=output_type, **arguments, **implied)

    largest_error = max(_compare_traces(actual, expected))
    if expected_image:
        _compare_images(output.images[0], expected_image)
    return largest_error


def _compare_images(image: Image.Image, expected_image: Image.Image) -> None:
    if image.size != expected_image.size:
        raise CheckFailed(f"the decoded image: its size is {image.size}, and the release's is {expected_image.size}")
    pixel_error = np.abs(np.asarray(image, int) - np.asarray(expected_image, int)).max()
    if pixel_error > MAX_PIXEL_ERROR:
        raise CheckFailed(f"the decoded image: a pixel differs by {pixel_error}, and the limit is {MAX_PIXEL_ERROR}")


def verify_conversion(converted: AuroraPipeline, pipeline: Any) -> float:
    """Sample `PROMPTS` with both models. Return the largest relative error, or raise at the first mismatch.

    Decoding costs more than the three steps and doesn't depend on the prompt. So only the first image is decoded, and
    `pipeline` can't decode afterward.
    """
    errors = []
    for prompt in PROMPTS:
        try:
            errors.append(_compare_sample(converted, pipeline, prompt))
        except CheckFailed as difference:
            raise CheckFailed(
                f"Our modules first differ from the release's pipeline in {difference}.\n"
                f"The prompt was {prompt!r:.60}.\n"
                "No run was written. `geneval2 run --pipeline RELEASE` scores it with its own code."
            ) from None
        pipeline.vae.decode = _skip_decoding
    return max(errors)
