"""Observe a loaded pipeline: the settings that it uses or ignores, whether batching changes it, and what it truncates.

A probe call computes only the first denoiser steps and replays their outputs for the rest, so it is cheap. Logging is
disabled where the libraries would warn about a probe's prompts or settings instead of the user's.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aurora.common.errors import InputError
from aurora.common.logs import disable_logging
from aurora.sampling.cost_model import ImageCost, estimate_seconds
from evals.records.source import Observation
from evals.sources.diffusers.arguments import Settings, find_denoiser
from evals.sources.diffusers.runner import SeededPipeline
from evals.sources.generated import find_truncated
from geneval2.images.loading import to_image

PROMPT = "two red cars to the left of a dog"
OTHER_PROMPT = "one blue cat to the right of a bus"
LONG_PROMPT = ", and ".join([OTHER_PROMPT] * 6)
OBSERVED_SETTINGS = ("steps", "height", "width")  # These are measured, so they need no test of their effect.
BATCH_TOLERANCE = 1e-4  # The mean difference of pixels in [0, 1].
TOKEN_TOLERANCE = 0.05  # The relative difference of a token's features. Rounding gives less, and another token more.


class _DenoiserReached(BaseException):
    """Ends a pipeline's call at the denoiser. Its arguments are the denoiser's input tensors."""


def _list_leaves(value: Any) -> list[Any]:
    """Flatten nested lists, tuples and mappings."""
    if not isinstance(value, list | tuple | Mapping):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in _list_leaves(item)]


class Replay:
    """Replaces a denoiser's `forward`. It computes two calls of each input signature, and then alternates the outputs.

    With two, the conditional and unconditional outputs stay distinct where guidance makes a call for each.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.call_count = 0
        self.flops = 0.0
        self.autocast_dtype: torch.dtype | None = None
        self.__wrapped__ = forward  # Modular blocks pass only the arguments that its signature has.
        self._calls: dict[tuple[object, ...], list[tuple[Any, float]]] = defaultdict(list)  # Outputs and their FLOPs.

    def count_layer(self, layer: nn.Linear | nn.Conv2d, _: Any, output: Tensor) -> None:
        """Count FLOPs as a forward hook. Each output element takes a multiply-add per element of one weight row."""
        self.flops += 2 * output.numel() * layer.weight.shape[1:].numel()
        if torch.is_autocast_enabled(output.device.type):
            self.autocast_dtype = torch.get_autocast_dtype(output.device.type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.call_count += 1
        leaves = _list_leaves((args, kwargs))
        calls = self._calls[tuple(leaf.shape if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves)]
        if len(calls) < 2:
            flops_before = self.flops
            output = self.__wrapped__(*args, **kwargs)
            calls.append((output, self.flops - flops_before))
        else:
            calls.reverse()
            output, flops = calls[-1]
            self.flops += flops
        # The pipeline may modify its result in place. The memo makes deepcopy clone tensors and share other leaves.
        memo = {id(leaf): leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in _list_leaves(output)}
        return copy.deepcopy(output, memo)


@contextmanager
def replay_outputs(denoiser: nn.Module) -> Iterator[Replay]:
    replay = Replay(denoiser.forward)
    with ExitStack() as cleanup:
        for layer in denoiser.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                cleanup.enter_context(layer.register_forward_hook(replay.count_layer))
        cleanup.callback(setattr, denoiser, "forward", denoiser.forward)
        denoiser.forward = replay
        yield replay


def _perturb_value(value: Any, is_lower: bool) -> Any:
    """Return a much lower or a much higher version of a setting's value."""
    if isinstance(value, dict):
        return {key: _perturb_value(item, is_lower) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_perturb_value(item, is_lower) for item in value)
    if type(value) in (int, float):
        return min(value // 2, 8) if is_lower else 2 * value + 2
    return OTHER_PROMPT if isinstance(value, str) and is_lower else value


def _are_inputs_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all(bool(((a - b).norm(dim=-1) <= TOKEN_TOLERANCE * a.norm(dim=-1)).all()) for a, b in pairs)


class Probe:
    def __init__(self, seeded: SeededPipeline, settings: Settings, dtype: torch.dtype) -> None:
        """Make the reference call, which measures the cost of an image and the settings that were actually used."""
        self.seeded = seeded
        self._settings = settings
        self.denoiser = find_denoiser(seeded.pipeline)
        try:
            self._observe_reference(dtype)
        except InputError:
            # The pipeline may reject replayed outputs. If it fails on real ones too, that error is the one to show.
            self.denoiser = None
            self._observe_reference(dtype)

    def _observe_reference(self, dtype: torch.dtype) -> None:
        pipeline = self.seeded.pipeline
        device = self.seeded.device
        scales = []  # Many pipelines keep the scale that they use in an attribute, also where they choose it.

        def record_scale(*_: Any) -> None:
            guider = getattr(pipeline, "guider", None)
            scale = getattr(guider or pipeline, "guidance_scale", self._settings.get("cfg"))
            scales.append(None if guider and not guider.config.get("enabled", True) else scale)

        start = time.perf_counter()
        with (self.denoiser or nn.Identity()).register_forward_hook(record_scale):
            [self._reference], replay = self._run_replayed([PROMPT], [0])
        record_scale()
        dtype = replay.autocast_dtype or dtype
        # Without a denoiser, nothing was counted or replayed, so the call's duration is that of a real image.
        seconds = estimate_seconds(replay.flops, device, dtype) if replay.flops else time.perf_counter() - start
        self.cost = ImageCost(replay.flops, seconds, dtype)

        width, height = to_image(self._reference, PROMPT).size
        scheduler = getattr(pipeline, "scheduler", None)
        is_constant = isinstance(scales[0], int | float) and len(set(scales)) == 1
        self.observation = Observation(
            scheduler=None if scheduler is None else type(scheduler).__name__,
            steps=getattr(scheduler, "num_inference_steps", None),
            denoiser_calls=replay.call_count or None,
            guidance=scales[0] if is_constant else None,
            height=height,
            width=width,
        )

    def _run_replayed(self, prompts: Sequence[str], seeds: Sequence[int], **overrides: Any) -> tuple[list[Any], Replay]:
        with replay_outputs(self.denoiser or nn.Identity()) as replay:
            images = self.seeded.generate_batch(prompts, seeds, {**self._settings, **overrides})
        arrays = [np.asarray(image.float().cpu() if isinstance(image, Tensor) else image) for image in images]
        return [array / 255 if array.dtype == np.uint8 else array for array in arrays], replay

    @disable_logging()
    def find_ignored_settings(self) -> Observation:
        """Return the observation with the ignored settings. There are none if even the prompt has no effect."""
        ignored = list(filter(self._is_ignored, self._settings))
        if ignored and self._matches_reference(prompt=OTHER_PROMPT):
            return self.observation
        guidance = None if "cfg" in ignored else self.observation.guidance
        return replace(self.observation, guidance=guidance, ignored_settings=ignored)

    def _is_ignored(self, setting: str) -> bool:
        """Return whether other values give the same image. A boolean is never tested: it may affect other prompts."""
        value = self._settings[setting]
        alternatives = [other for is_lower in (True, False) if (other := _perturb_value(value, is_lower)) != value]
        if setting in OBSERVED_SETTINGS or not alternatives:
            return False
        return all(self._matches_reference(**{setting: other}) for other in alternatives)

    def _matches_reference(self, **overrides: Any) -> bool:
        try:
            [pixels], replay = self._run_replayed([PROMPT], [0], **overrides)
        except InputError:  # The pipeline reads a value that it rejects.
            return False
        has_same_call_count = replay.call_count == (self.observation.denoiser_calls or 0)
        return has_same_call_count and np.array_equal(pixels, self._reference)

    @disable_logging()
    def can_batch(self) -> bool:
        """Return whether an image is the same alone, and at either index of a batch with a short or a long prompt."""
        try:
            [first, _], _ = self._run_replayed([PROMPT, OTHER_PROMPT], [0, 1])
            [_, second], _ = self._run_replayed([LONG_PROMPT, PROMPT], [1, 0])
        except (InputError, ValueError, MemoryError, RuntimeError):  # It failed, gave one image or ran out of memory.
            return False
        # Another batch size selects other kernels, whose rounding shows in 16 bits. So does another text length, but
        # only Aurora gains enough from batching to allow for that.
        rounding = max(BATCH_TOLERANCE, 4 * torch.finfo(self.cost.dtype).eps)
        tolerance = rounding if self.seeded.latent_shape else BATCH_TOLERANCE
        return abs(first - second).mean() <= tolerance and abs(first - self._reference).mean() <= rounding

    @disable_logging()
    def find_truncated(self, texts: Sequence[str], allows_identical: bool = False) -> list[str] | None:
        """Return the truncated `texts`, or None if the denoiser's first inputs don't depend on the prompt."""
        if not self.denoiser:
            return None
        capture = partial(self._capture_inputs, self.denoiser)
        has_equal_inputs = _are_inputs_equal(capture(PROMPT), capture(OTHER_PROMPT))
        if has_equal_inputs and not self._matches_reference(prompt=OTHER_PROMPT):
            return None
        return find_truncated(texts, capture, _are_inputs_equal, allows_identical)

    def _capture_inputs(self, denoiser: nn.Module, text: str) -> Sequence[Tensor]:
        def raise_inputs(_: nn.Module, *inputs: Any) -> None:
            raise _DenoiserReached(*(leaf for leaf in _list_leaves(inputs) if isinstance(leaf, Tensor)))

        # The noise depends on the prompt, so the text replaces the prompt only in the call's arguments.
        with denoiser.register_forward_pre_hook(raise_inputs, with_kwargs=True):
            try:
                self.seeded.generate_batch([PROMPT], [0], {**self._settings, "prompt": text})
            except _DenoiserReached as reached:
                return [torch.atleast_1d(tensor.float()) for tensor in reached.args]
        return []
