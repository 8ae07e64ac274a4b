"""Choose the multistep solver's time grid on synthetic prompts, and measure each solver on benchmark prompts.

A solver's error is the L2 distance of its latent from a many-step reference, relative to the reference's norm.
All arithmetic is float32, with the default guidance.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from aurora import AuroraPipeline
from aurora.checkpoints import read_model_record
from aurora.common.cli import run_command
from aurora.common.devices import choose_device, get_device_name
from aurora.common.errors import CheckFailed
from aurora.common.files import write_json
from aurora.common.records import to_json
from aurora.networks.tokenizer import tokenize_prompts
from aurora.sampling.settings import SamplerSettings
from aurora.sampling.solver import MULTISTEP_SHIFT_FACTOR, build_field, generate_seeded_noise, integrate_field
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

SampleFunction = Callable[[SamplerSettings], Tensor]
TARGET_STEPS = 20  # The multistep solver must be as accurate at this many steps as Euler is at 50.
REFERENCE_SHIFT_FACTOR = 2.0


@dataclass(frozen=True, kw_only=True)
class Options:
    run: Path
    """A training run with real weights, as aurora.convert writes it."""
    tuning_prompts: int = 32
    held_out_prompts: int = 64
    reference_steps: int = 400
    shift_factors: tuple[float, ...] = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
    """The candidates for MULTISTEP_SHIFT_FACTOR."""
    multistep_steps: tuple[int, ...] = (200, 25, 16, 12)
    """The step counts to measure on the held-out prompts, besides 20. A large one shows the reference's own error."""
    benchmark_data: Path | None = None
    device: str | None = None
    out: Path = Path("results/solver-accuracy.json")


def create_multistep_settings(steps: int, shift_factor: float) -> SamplerSettings:
    """Return settings that give the grid which the solver would have with this MULTISTEP_SHIFT_FACTOR."""
    shift = SamplerSettings.shift * shift_factor / MULTISTEP_SHIFT_FACTOR
    return SamplerSettings(steps=steps, shift=shift, solver="multistep")


def create_sampler(pipeline: AuroraPipeline, prompts: Sequence[str]) -> SampleFunction:
    ids, mask = tokenize_prompts(pipeline.tokenizer, prompts, pipeline.model.text_encoder.config.max_tokens)
    noise = generate_seeded_noise(prompts, [0] * len(prompts), pipeline.model.denoiser.config.latent_shape)

    @torch.inference_mode()
    def sample_latents(settings: SamplerSettings) -> Tensor:
        field = build_field(pipeline.model, ids.to(pipeline.device), mask.to(pipeline.device), settings)
        return integrate_field(field, noise.to(pipeline.device), settings).flatten(1)

    return sample_latents


def measure_errors(
    sample_latents: SampleFunction, candidates: dict[str, SamplerSettings], reference_steps: int
) -> dict[str, list[float]]:
    """Return each candidate's error on each prompt."""
    reference = sample_latents(create_multistep_settings(reference_steps, REFERENCE_SHIFT_FACTOR))
    errors = {}
    for name, settings in candidates.items():
        distances = (sample_latents(settings) - reference).norm(dim=1) / reference.norm(dim=1)
        errors[name] = [round(distance, 4) for distance in distances.tolist()]
        print(f"{name}: {fmean(errors[name]):.4f}", flush=True)
    return errors


def main(options: Options) -> None:
    device = choose_device(options.device)
    pipeline = AuroraPipeline.from_run(options.run).to(device)
    if device == "cpu":
        pipeline.compile_for_job(options.tuning_prompts + options.held_out_prompts, options.reference_steps)
    held_out = [
        prompt.text for prompt in PromptSubset(load_prompts(options.benchmark_data), options.held_out_prompts).prompts
    ]
    tuning = [prompt.text for prompt in generate_prompts(options.tuning_prompts) if prompt.text not in held_out]

    grids = {str(factor): create_multistep_settings(TARGET_STEPS, factor) for factor in options.shift_factors}
    tuning_errors = measure_errors(create_sampler(pipeline, tuning), grids, options.reference_steps)
    best_factor = float(min(tuning_errors, key=lambda name: fmean(tuning_errors[name])))

    step_counts = [TARGET_STEPS, *options.multistep_steps]
    solvers = {"euler 50": SamplerSettings()}
    solvers |= {f"multistep {steps}": create_multistep_settings(steps, best_factor) for steps in step_counts}
    errors = measure_errors(create_sampler(pipeline, held_out), solvers, options.reference_steps)

    origin = read_model_record(options.run).origin
    record = {
        "origin": to_json(origin) if origin else None,
        "device": get_device_name(device),
        "reference_steps": options.reference_steps,
        "best_shift_factor": best_factor,
        "mean_tuning_error_by_shift_factor": {name: round(fmean(values), 4) for name, values in tuning_errors.items()},
        "mean_held_out_error": {name: round(fmean(values), 4) for name, values in errors.items()},
        "held_out_errors": errors,
    }
    write_json(options.out, record, indent=None)
    if best_factor != MULTISTEP_SHIFT_FACTOR:
        raise CheckFailed(
            f"The best shift factor is {best_factor}, but MULTISTEP_SHIFT_FACTOR is {MULTISTEP_SHIFT_FACTOR}."
        )
    if fmean(errors[f"multistep {TARGET_STEPS}"]) > fmean(errors["euler 50"]):
        raise CheckFailed(f"{TARGET_STEPS} multistep steps are less accurate than 50 Euler steps.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
