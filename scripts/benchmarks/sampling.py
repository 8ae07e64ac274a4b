"""Compare the sampler with a plain implementation."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from aurora import AuroraPipeline
from aurora.common.devices import get_default_batch_size, use_autocast
from aurora.networks.tokenizer import PAD, tokenize_prompts
from aurora.sampling.settings import SamplerSettings
from aurora.sampling.solver import Velocities, build_time_grid, generate_seeded_noise, integrate_field
from benchmarks.models import build_random_pipeline
from benchmarks.timing import (
    OPTIMIZED_LABEL,
    PartConfig,
    PartResult,
    Timing,
    check_compiled,
    check_difference,
    count_flops,
    time_call,
)

DEFAULT_SETTINGS = SamplerSettings()
WARMUP_SETTINGS = replace(DEFAULT_SETTINGS, steps=2, guidance_off_below=0.9)  # One guided and one unguided step.
CPU_STEPS = 10  # Every step costs the same, and 50 would take a CPU minutes.
PLAIN_LABEL = "Eager guidance, text padded to 192"
SampleFunction = Callable[[AuroraPipeline, Sequence[str], Tensor, SamplerSettings], Tensor]


@torch.inference_mode()
def sample_plain(pipeline: AuroraPipeline, prompts: Sequence[str], noise: Tensor, settings: SamplerSettings) -> Tensor:
    """Sample in eager mode: encode the text once, batch both guidance branches, and stop guiding at the cutoff."""
    encoder = pipeline.model.text_encoder
    denoiser = pipeline.model.denoiser
    length = encoder.config.max_tokens
    ids = tokenize_prompts(pipeline.tokenizer, prompts, length, pad_multiple=length)[0].to(pipeline.device)

    def compute_velocities(z: Tensor, t: float) -> Velocities:
        batch = torch.cat([z, z]) if t > settings.guidance_off_below else z
        context = denoiser.encode_context(text[: len(batch)], mask[: len(batch)])
        return Velocities(*denoiser(batch, batch.new_full((len(batch),), t), context).float().split(len(z)))

    with use_autocast(pipeline.device):
        text = torch.cat([encoder(ids, ids != PAD), encoder.null_prompt.expand(len(ids), -1, -1)])
        mask = torch.cat([ids != PAD, torch.ones_like(ids, dtype=torch.bool)])
        return integrate_field(compute_velocities, noise.to(pipeline.device), settings)


def benchmark_sampling(config: PartConfig) -> PartResult:
    pipeline = build_random_pipeline(config)
    batch_size = config.select_size(2, get_default_batch_size("cpu"), get_default_batch_size(config.device))
    timed_settings = config.select_size(DEFAULT_SETTINGS, replace(DEFAULT_SETTINGS, steps=CPU_STEPS), DEFAULT_SETTINGS)
    prompts = sorted((prompt.text for prompt in config.select_prompts(config.select_size(2, batch_size, 800))), key=len)
    noise = generate_seeded_noise(prompts, [0] * len(prompts), pipeline.model.denoiser.config.latent_shape)
    workload = f"Sample {len(prompts)} latents, batch size {batch_size}, {timed_settings.steps} steps"
    step_times = build_time_grid(timed_settings.steps, DEFAULT_SETTINGS.shift)[:-1]

    frozen = copy.deepcopy(pipeline)  # The FLOP counter fails on trainable weights in inference mode.
    cast(torch.nn.Module, frozen.model).requires_grad_(False)

    def estimate_flops(sample: SampleFunction) -> float:
        """Extrapolate the FLOPs of all steps from calls with one and two steps."""
        one_step, two_guided, guided_and_unguided = (
            count_flops(partial(sample, frozen, prompts[:1], noise[:1], settings))
            for settings in (replace(DEFAULT_SETTINGS, steps=1), replace(DEFAULT_SETTINGS, steps=2), WARMUP_SETTINGS)
        )
        cutoff = DEFAULT_SETTINGS.guidance_off_below
        later_steps = sum((two_guided if t > cutoff else guided_and_unguided) - one_step for t in step_times[1:])
        return len(prompts) * (one_step + later_steps)

    def time_sampler(label: str, sample: SampleFunction) -> tuple[Timing, Tensor]:
        cold_seconds, _ = time_call(sample, pipeline, prompts[-batch_size:], noise[:batch_size], WARMUP_SETTINGS)
        batches = [slice(start, start + batch_size) for start in range(0, len(prompts), batch_size)]
        seconds, latents = time_call(
            lambda: torch.cat([sample(pipeline, prompts[batch], noise[batch], timed_settings) for batch in batches])
        )
        return Timing(workload, label, seconds, cold_seconds, estimate_flops(sample)), latents

    plain, expected = time_sampler(PLAIN_LABEL, sample_plain)
    pipeline.compile_for_job(800, DEFAULT_SETTINGS.steps)
    optimized, latents = time_sampler(OPTIMIZED_LABEL, AuroraPipeline.sample_latents)
    check_compiled(config, pipeline.model.denoiser)
    difference = float((latents - expected).norm() / expected.norm())
    check_difference(PLAIN_LABEL, difference, 0.05 if config.is_gpu else 1e-4)
    figures = {"plain": plain.seconds / optimized.seconds, "seconds": optimized.seconds}
    return PartResult(figures, [optimized, replace(plain, difference=difference)])
