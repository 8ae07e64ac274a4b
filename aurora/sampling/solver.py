"""Integrate the velocity field from noise (t = 1) to a latent (t = 0), with guidance."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from aurora.common.devices import use_autocast
from aurora.networks.backbone import Backbone, Context
from aurora.sampling.settings import SamplerSettings

# The multistep solver multiplies the shift by this, because a real model's trajectory is most curved at high noise.
# scripts/solver_accuracy.py chooses it on the weights of AuroraIMG2-50M-Preview.
MULTISTEP_SHIFT_FACTOR = 4.0


class Networks(Protocol):
    text_encoder: Any  # It must have `encode_null_prompt` and `config`.
    denoiser: "Backbone"  # Quoted, like "Context" below, so that an export's pipeline.py doesn't bundle it.


def derive_noise_seed(prompt: str, seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}:{prompt}".encode()).digest()[:4], "little")


def generate_seeded_noise(prompts: Sequence[str], seeds: Sequence[int], shape: tuple[int, ...]) -> Tensor:
    """Generate each image's noise from its prompt and seed alone.

    This uses NumPy's RandomState, whose stream is the same in every version. torch makes no such promise.
    """
    noise_seeds = [derive_noise_seed(prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    noise = [np.random.RandomState(noise_seed).standard_normal(shape) for noise_seed in noise_seeds]
    return torch.from_numpy(np.stack(noise)).float()


def build_time_grid(steps: int, shift: float) -> list[float]:
    """Return the times t = s·u / (1 + (s − 1)·u), where u is evenly spaced from 1 to 0."""
    unshifted = [1 - step / steps for step in range(steps + 1)]
    return [shift * u / (1 + (shift - 1) * u) for u in unshifted]


class Velocities(NamedTuple):
    """The denoiser's predictions at one time. The unconditional one is computed only while guidance is enabled."""

    conditional: Tensor
    unconditional: Tensor | None = None


Field = Callable[[Tensor, float], Velocities]


def integrate_euler(field: Field, z: Tensor, settings: SamplerSettings) -> Tensor:
    for t, t_next in pairwise(build_time_grid(settings.steps, settings.shift)):
        velocity, unconditional = field(z, t)
        if unconditional is not None:
            velocity = unconditional + settings.cfg * (velocity - unconditional)
        z = z + (t_next - t) * velocity
    return z


def integrate_multistep(field: Field, z: Tensor, settings: SamplerSettings) -> Tensor:
    """Integrate with the variable-step, two-step Adams-Bashforth method. It calls the denoiser once per step.

    The guided velocity is discontinuous at `guidance_off_below`, so guidance is a separate term that ends there.
    """
    conditional_term = _Extrapolation()
    guidance_term = _Extrapolation()
    for t, t_next in pairwise(build_time_grid(settings.steps, MULTISTEP_SHIFT_FACTOR * settings.shift)):
        conditional, unconditional = field(z, t)
        z = z + conditional_term.integrate_interval(conditional, t, t_next)
        if unconditional is not None:
            guidance = (settings.cfg - 1) * (conditional - unconditional)
            z = z + guidance_term.integrate_interval(guidance, t, max(t_next, settings.guidance_off_below))
    return z


class _Extrapolation:
    """Integrates a term along the straight line through its last two values. The first step has only one."""

    def __init__(self) -> None:
        self._last: tuple[Tensor, float] | None = None

    def integrate_interval(self, value: Tensor, start: float, end: float) -> Tensor:
        at_midpoint = value
        if self._last:
            last_value, last_time = self._last
            at_midpoint = value + (value - last_value) * ((end - start) / 2 / (start - last_time))
        self._last = (value, start)
        return (end - start) * at_midpoint


def integrate_field(field: Field, noise: Tensor, settings: SamplerSettings) -> Tensor:
    return {"euler": integrate_euler, "multistep": integrate_multistep}[settings.solver](field, noise, settings)


def build_field(model: Networks, ids: Tensor, mask: Tensor, settings: SamplerSettings) -> Field:
    """Encode a batch of tokenized prompts and the null prompt, and return their velocity field."""
    prompt = model.denoiser.encode_context(model.text_encoder(ids, mask), mask)
    null = model.denoiser.encode_context(model.text_encoder.encode_null_prompt()[None])

    def predict_velocity(z: Tensor, t: float, *contexts: "Context") -> Tensor:
        batch = z.repeat(len(contexts), 1, 1, 1)
        return model.denoiser(batch, batch.new_full((len(batch),), t), *contexts).float()

    def evaluate_field(z: Tensor, t: float) -> Velocities:
        if settings.cfg == 1 or t <= settings.guidance_off_below:
            return Velocities(predict_velocity(z, t, prompt))
        return Velocities(*predict_velocity(z, t, prompt, null).chunk(2))

    return evaluate_field


@torch.inference_mode()
def sample_latents(model: Networks, ids: Tensor, mask: Tensor, noise: Tensor, settings: SamplerSettings) -> Tensor:
    """Sample latents for a batch of tokenized prompts. The solver's state stays in float32, even under autocast."""
    with use_autocast(noise.device):
        return integrate_field(build_field(model, ids, mask, settings), noise.float(), settings)
