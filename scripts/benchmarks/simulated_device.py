"""A simulated device, which replaces the forward passes so that the host's work can be measured without a GPU.

Each call blocks its thread for the full-size model's FLOPs divided by DEVICE_FLOPS. So all other work on that thread
counts as idle time, although a real GPU runs one batch while the next is launched. The cost of launching kernels is
not simulated. Normalizing the pixels and reducing the logits run on the device, and are stubbed with the forward pass.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from aurora.checkpoints import DEMO_RUN, TOKENIZER_FILE, find_checkpoint
from aurora.common.memory import count_parameters
from aurora.networks.config import DenoiserConfig
from aurora.networks.denoiser import Denoiser
from aurora.networks.tokenizer import load_tokenizer, tokenize_prompts
from aurora.sampling.cost_model import LoadedModel
from aurora.sampling.pipeline import TEXT_PAD_MULTIPLE
from aurora.sampling.settings import SamplerSettings
from aurora.sampling.solver import generate_seeded_noise
from evals.sources.checkpoint import CheckpointSource
from geneval2.judges import Answer
from geneval2.judges.offload import loading, memory_plan
from geneval2.judges.packed.judge import PackedJudge
from geneval2.judges.packed.tree_model import AttentionLayout
from geneval2.judges.plain import LogitReducer, PlainJudge
from geneval2.prompts.schema import Atom

DEVICE_FLOPS = 600e12
GPU_BATCH_SIZE = 50
STUB_VOCABULARY_SIZE = 32
STUB_REPLY_TOKEN = 17  # Qwen's "2", so that the host does all the work of reading a count.


@dataclass
class SimulatedDevice:
    judge_profile: memory_plan.ModelProfile
    flops: float = 0
    intervals: list[tuple[float, float]] = field(default_factory=list)  # The start and end of each batch.

    def run_batch(self, flops: float) -> None:
        start = time.perf_counter()
        time.sleep(flops / DEVICE_FLOPS)
        self.flops += flops
        self.intervals.append((start, start + flops / DEVICE_FLOPS))

    @property
    def busy_fraction(self) -> float:
        """The fraction of the time from the first batch's start to the last one's end."""
        return self.flops / DEVICE_FLOPS / (self.intervals[-1][1] - self.intervals[0][0])


@contextmanager
def simulate_device(judge_files: Path) -> Iterator[SimulatedDevice]:
    """Make a tiny judge take the batches, the loading time and the device time of the one in `judge_files`.

    The self-check still runs its own model, on the CPU.
    """
    device = SimulatedDevice(memory_plan.profile_model(judge_files))
    load_seconds = 2 * device.judge_profile.parameter_count / memory_plan.READ_BYTES_PER_SECOND
    simulated_models = []

    def load_slowly[T](load: Callable[[], T]) -> T:
        time.sleep(load_seconds)
        return load()

    def register_model(model: Any) -> Any:
        simulated_models.append(model)
        return model

    def compute_logits(inputs: dict[str, Tensor], layout: AttentionLayout, positions: Tensor, *_: Any) -> Tensor:
        image_token_count = len(layout.mask) * layout.max_prefix_length
        device.run_batch(device.judge_profile.count_flops(inputs["input_ids"].shape[1], image_token_count))
        return torch.eye(STUB_VOCABULARY_SIZE)[STUB_REPLY_TOKEN].expand(len(positions), -1)

    def initialize_judge(judge: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        initialize(judge, model, *args, **kwargs)
        if model in simulated_models:
            judge.network.compute_logits = compute_logits
            judge.is_asynchronous = True

    def reduce_stub_logits(reducer: Any, logits: Tensor, dtype: torch.dtype) -> Any:
        if logits.shape[1] == STUB_VOCABULARY_SIZE:
            reducer._token_ids %= STUB_VOCABULARY_SIZE
        return reduce_logits(reducer, logits, dtype)

    def score_stub_atom(judge: PlainJudge, image: Image.Image, atom: Atom) -> Answer:
        """Stub the spot check, which follows a run's batches."""
        if judge.model not in simulated_models:
            return score_atom(judge, image, atom)
        judge.prompt_encoder.build_inputs(image, atom)
        return Answer(0.5, "")

    def prepare_slowly(spec: Any) -> Callable[[], Callable[[], Any]]:
        read_weights = prepare(spec)

        def read_slowly() -> Callable[[], Any]:
            assign_weights = load_slowly(read_weights)
            return lambda: register_model(assign_weights())

        return read_slowly

    initialize, reduce_logits, score_atom = PackedJudge.__init__, LogitReducer.reduce_logits, PlainJudge.score_atom
    load_resident, prepare = loading.load_resident_model, loading.prepare_resident_model
    with ExitStack() as patches:
        for owner, name, replacement in [
            (PackedJudge, "__init__", initialize_judge),
            (LogitReducer, "reduce_logits", reduce_stub_logits),
            (PlainJudge, "score_atom", score_stub_atom),
            (loading, "load_resident_model", lambda spec: register_model(load_slowly(lambda: load_resident(spec)))),
            (loading, "prepare_resident_model", prepare_slowly),
            (memory_plan, "CPU_BATCH_TOKENS", memory_plan.MAX_BATCH_TOKENS),
            (memory_plan, "CPU_FRAGMENTATION", 0.01),  # The stubs have no activations.
        ]:
            patches.enter_context(patch.object(owner, name, replacement))
        yield device


class SimulatedCheckpoint(CheckpointSource):
    """Does the full-size sampler's host work, and returns the next of `pixels` for each prompt."""

    def __init__(self, device: SimulatedDevice, pixels: Sequence[np.ndarray]) -> None:
        super().__init__(find_checkpoint(DEMO_RUN, "ema0.999"), SamplerSettings(), "cpu")
        self._simulated_device = device
        self._pixels = iter(pixels)

    @override
    def load_model(self, image_count: int) -> LoadedModel:
        config = DenoiserConfig()
        with torch.device("meta"):
            parameter_count = count_parameters(Denoiser(config).blocks)
        image_flops = 2 * parameter_count * config.tokens * 2 * self.settings.steps
        tokenizer = load_tokenizer(DEMO_RUN / TOKENIZER_FILE)
        max_tokens = self.checkpoint.config.text_encoder.max_tokens

        def generate_batch(prompts: Sequence[str], seeds: Sequence[int], noise: Tensor) -> list[Image.Image]:
            tokenize_prompts(tokenizer, prompts, max_tokens, TEXT_PAD_MULTIPLE)
            self._simulated_device.run_batch(len(prompts) * image_flops)
            return [Image.fromarray(next(self._pixels)) for _ in prompts]

        def prepare_batch(prompts: Sequence[str], seeds: Sequence[int]) -> dict[str, Any]:
            return {"noise": generate_seeded_noise(prompts, seeds, config.latent_shape)}

        return LoadedModel(
            generate_batch, max_batch_size=GPU_BATCH_SIZE, prepare=prepare_batch, returns_new_images=True
        )
