"""Checking the packed judge against the plain one, because a library upgrade or a GPU kernel can silently change it.

Such faults don't depend on the weights, so the check uses a tiny model: the judge's own class, config and processor,
with a few narrow layers and seeded random weights. The reference is the plain judge on the CPU in float32. The packed
judge runs as the real one will: on its device, and streamed if that one is. It runs in float32, where rounding hides
nothing, and again in the judge's dtype, which selects other kernels.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, override

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from aurora.common.errors import CheckFailed
from aurora.common.matmul import use_exact_float32
from aurora.common.memory import limit_cuda_memory, release_memory
from geneval2.judges import Answer, JudgeRequest
from geneval2.judges.answers import LogprobRequest, Predictions
from geneval2.judges.exact_reply import ReplyDecoder
from geneval2.judges.offload.loading import load_streamed_model
from geneval2.judges.offload.memory_plan import build_empty_model, load_model_config, plan_memory
from geneval2.judges.packed.judge import PackedJudge
from geneval2.judges.plain import PlainJudge
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.judges.spec import SINGLE_WEIGHT_FILE, JudgeSpec
from geneval2.prompts.schema import Atom

# By dtype. tests/geneval2/test_self_check.py measures the rounding error and the faults on either side of each limit.
MAX_LOG_DIFFERENCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}

# The processor must resize the second image. On a GPU, it groups the other two, and then restores the order.
IMAGE_SIZES = ((256, 256), (375, 201), (256, 256))
# The questions share prefixes, as in a real batch.
ATOMS = (
    # If a faulty mask exposes these repeated tokens to later questions, their effects add up instead of averaging out.
    Atom(f"Is there a{' red' * 64} kite?", "Yes", "object"),
    Atom("Are there any kites in the image?", "Yes", "object"),
    Atom("How many kites are in the image?", "two", "count"),
    Atom("Are the kites red?", "Yes", "attribute"),
)


def run_self_check(spec: JudgeSpec, encoder: PromptEncoder) -> None:
    """Raise CheckFailed if the packed and plain judges disagree on a tiny model."""
    streamed = plan_memory(spec).streamed
    memory_limit = limit_cuda_memory(spec.device, spec.memory_limit_bytes)
    # Only building a model draws from a global generator, and that is the CPU's.
    with use_exact_float32("cpu"), use_exact_float32(spec.device), torch.random.fork_rng([]), memory_limit:
        differences = measure_log_differences(spec, encoder, streamed)
    if spec.device != "cpu":
        release_memory()  # The real judge's memory plan would count the tiny model.
    for dtype, difference in differences.items():
        if not difference <= MAX_LOG_DIFFERENCES[dtype]:  # This also rejects NaN.
            # The plain backend streams through the same code, so it is no remedy for a fault there.
            hint = "Use --backend plain" + (" with enough memory to hold the judge" if streamed else "")
            raise CheckFailed(
                f"In its self-check on {spec.device} in {dtype}, the {'streamed ' if streamed else ''}packed judge "
                f"differs from the plain one by {difference:.2g} in log-probability. "
                f"The limit is {MAX_LOG_DIFFERENCES[dtype]}. No image was scored.\n"
                f"{hint}, and report this with your torch and transformers versions."
            )


def measure_log_differences(spec: JudgeSpec, encoder: PromptEncoder, streamed: bool, seed: int = 0) -> dict[str, float]:
    """Return the packed judge's largest difference from the reference, in float32 and in `spec.dtype`."""
    if encoder.reply_decoder:
        encoder = copy.copy(encoder)
        encoder.reply_decoder = _ProbabilityDecoder(spec, encoder.tokenizer)
    rng = np.random.default_rng(seed)
    images = [Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size) for size in IMAGE_SIZES]
    requests = [JudgeRequest(image, ATOMS) for image in images]
    tiny_model = TinyModel(spec, seed)
    # A faulty mask would let later questions attend to earlier ones, so compare each image's last question.
    reference = PlainJudge(tiny_model.load_resident("cpu", "float32"), encoder)
    expected = [reference.score_atom(image, ATOMS[-1]).probability for image in images]
    del reference  # A large vocabulary makes even the tiny model take up to 300 MB.

    def measure_difference(model: Any, pass_count: int) -> float:
        judge = PackedJudge(model, encoder, batch_tokens=10**6)
        actual = [[answers[-1].probability for answers in judge.score(requests)] for _ in range(pass_count)]
        with np.errstate(divide="ignore"):
            return float(np.abs(np.log(actual) - np.log(expected)).max())

    differences = {}
    for dtype in dict.fromkeys(["float32", spec.dtype]):
        if streamed:
            with tiny_model.load_streamed(dtype) as model:
                differences[dtype] = measure_difference(model, pass_count=2)  # The second reads the weight cache.
        else:
            differences[dtype] = measure_difference(tiny_model.load_resident(spec.device, dtype), pass_count=1)
    return differences


class _ProbabilityDecoder(ReplyDecoder):
    """Scores by the penalized probabilities, because a random model's exact-reply scores would all be 0."""

    @override
    def compute_answer(self, request: LogprobRequest, predictions: Predictions) -> Answer:
        steps = request.variants[0].get_steps()
        return Answer(math.exp(fmean(predictions[prefix].log_probabilities[event] for prefix, event in steps)), "")


class TinyModel:
    """A shrunken copy of a judge's architecture, with seeded weights that can be loaded in either way."""

    def __init__(self, spec: JudgeSpec, seed: int) -> None:
        self.spec = spec
        self.config = load_model_config(spec.model_directory)
        spec.adapter.shrink_config(self.config)
        generator = torch.Generator().manual_seed(seed)
        parameters = self._build_empty_model("float32").named_parameters()  # A tied parameter is listed once.
        self.weights = {name: _generate_weight(name, parameter.shape, generator) for name, parameter in parameters}

    def _build_empty_model(self, dtype: str) -> Any:
        return build_empty_model(copy.deepcopy(self.config), getattr(torch, dtype))  # The model modifies its config.

    def load_resident(self, device: str, dtype: str) -> Any:
        model = self._build_empty_model(dtype)
        # Only parameters are cast, so the rotary frequencies stay in float32, as `from_pretrained` leaves them.
        values = {
            parameter: self.weights[name].to(device, getattr(torch, dtype))
            for name, parameter in model.named_parameters()
        }
        state = {name: values[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
        model.load_state_dict(state, assign=True)
        return model.to(device)

    @contextmanager
    def load_streamed(self, dtype: str) -> Iterator[Any]:
        """Yield a model that streams from a temporary file, and caches some of its weights on the device."""
        stored_dtype = getattr(torch, self.spec.stored_dtype)
        with TemporaryDirectory(prefix="geneval2-", ignore_cleanup_errors=True) as name:
            directory = Path(name)
            self.config.save_pretrained(directory)
            save_file(
                {key: value.to(stored_dtype) for key, value in self.weights.items()}, directory / SINGLE_WEIGHT_FILE
            )
            model, stream = load_streamed_model(replace(self.spec, model_directory=directory, dtype=dtype))
            stream.limit_cache(stream.get_stored_bytes() // 2)
            yield model


def _generate_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Generate values in bfloat16, so that the reference and a bfloat16 judge have the same weights."""
    values = torch.empty(shape, dtype=torch.float32)
    values.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)  # This range has unit variance.
    if len(shape) == 1:  # A bias or a norm's scale.
        values.mul_(0.1).add_(0 if name.endswith("bias") else 1)
    else:  # This scale keeps activations near 1, so that every input affects the output.
        values.div_(math.sqrt(values[0].numel()))
    return values.bfloat16()
