"""Measure the image distance that `evals.verify` tests: after bfloat16 rounding, and with other weights or prompts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from aurora.checkpoints import DEMO_RUN
from aurora.common.cli import run_command
from aurora.common.files import write_json
from aurora.common.hashing import get_provenance_versions
from aurora.sampling.pipeline import AuroraPipeline
from aurora.sampling.settings import SamplerSettings
from evals.verification.similarity import compute_image_distance
from geneval2.synthetic.grammar import generate_prompts


@dataclass(frozen=True)
class Options:
    out: Path
    """The JSON file to write."""
    run: Path = DEMO_RUN
    """A training run's directory."""
    images: int = 12
    steps: int = 10
    """The number of steps of the multistep solver."""
    weight_noise: tuple[float, ...] = (0.02, 0.1)
    """Each value gives other weights, with Gaussian noise of this multiple of each matrix's standard deviation."""


@contextmanager
def emulate_bfloat16_autocast() -> Iterator[None]:
    """Autocast as on a GPU. Linear layers and convolutions round their operands and results, and sum in float32."""

    def wrap_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def compute_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor:
            operands = (None if tensor is None else tensor.bfloat16().float() for tensor in (inputs, weight, bias))
            with torch.autocast("cpu", enabled=False):
                return function(*operands, *options).bfloat16()

        return compute_in_float32

    wrapped = patch.multiple(F, linear=wrap_function(F.linear), conv2d=wrap_function(F.conv2d))
    with torch.autocast("cpu", torch.bfloat16), wrapped:
        yield


@torch.no_grad()
def add_weight_noise(pipeline: AuroraPipeline, scale: float) -> AuroraPipeline:
    """Return a copy of `pipeline` with noise on its denoiser's matrices."""
    model = deepcopy(pipeline.model)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.denoiser.parameters():
        if parameter.ndim > 1:
            parameter.add_(scale * parameter.std() * torch.randn(parameter.shape, generator=generator))
    return AuroraPipeline(model, pipeline.tokenizer, pipeline.codec)


def main(options: Options) -> None:
    pipeline = AuroraPipeline.from_run(options.run)
    texts = [prompt.text for prompt in generate_prompts(options.images)]
    settings = SamplerSettings(steps=options.steps, solver="multistep")
    record: dict[str, Any] = {"model": options.run.name, "settings": settings.to_record(), "distances": {}}

    def generate_images(pipeline: AuroraPipeline) -> list[Image.Image]:
        return pipeline.generate(texts, [0] * len(texts), settings)

    def record_distances(change: str, images: list[Image.Image]) -> None:
        distances = sorted(round(distance, 4) for distance in map(compute_image_distance, reference, images))
        record["distances"][change] = distances
        print(f"{change}: median {np.median(distances):.3f}, from {distances[0]} to {distances[-1]}", flush=True)

    reference = generate_images(pipeline)
    with emulate_bfloat16_autocast():
        record_distances("bfloat16", generate_images(pipeline))
    for scale in options.weight_noise:
        record_distances(f"weight noise {scale}", generate_images(add_weight_noise(pipeline, scale)))
    record_distances("another prompt's image", [*reference[1:], reference[0]])
    write_json(options.out, record | {"versions": get_provenance_versions("torch")})


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
