"""Measure how judging in bfloat16, a GPU's default, changes GM, AM and single answers relative to float32.

A rerun resumes from the cached answers, also with a larger --limit.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from aurora.common.cli import run_command
from aurora.common.devices import choose_device, get_device_name
from aurora.common.errors import InputError
from aurora.common.files import write_json
from aurora.common.hashing import get_provenance_versions
from aurora.common.memory import release_memory
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.benchmarks.geneval2.metrics import AM, GM, compute_metrics
from geneval2.judges import Answer
from geneval2.judges.backends import resolve_judge
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.prompts.schema import Prompt
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.metrics import estimate_interval

ImageAnswers = Sequence[Sequence[Answer]]  # [image][question]
CPU_BATCH_SIZE = 4  # An interruption loses the current batch.
CPU_ARITHMETIC = "emulated on a CPU: bfloat16 inputs and outputs, with float32 accumulation"


@dataclass(frozen=True)
class Options:
    images: Path
    """A directory with INDEX.png for each prompt, counting from 0."""
    limit: int | None = None
    """The size of a stratified subset of the prompts."""
    judge: str = "HuggingFaceTB/SmolVLM-500M-Instruct"
    benchmark_data: Path | None = None
    device: str | None = None
    work: Path = Path("runs/bfloat16-check")
    """The directory for the cached answers."""
    out: Path = Path("results/bfloat16-check.json")


@contextmanager
def emulate_bfloat16_matmul() -> Iterator[None]:
    """Compute linear layers and convolutions in float32, and round each output to its input's dtype.

    That is the arithmetic of a GPU's bfloat16 matmul, apart from the order of summation. It is several times as fast
    as torch's own on a CPU without bfloat16 units. torch's CPU attention already accumulates in float32.
    """
    import torch.nn.functional as F
    from torch import Tensor

    def wrap_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def compute_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor:
            bias = None if bias is None else bias.float()
            return function(inputs.float(), weight.float(), bias, *options).to(inputs.dtype)

        return compute_in_float32

    with patch.multiple(F, linear=wrap_function(F.linear), conv2d=wrap_function(F.conv2d)):
        yield


def compare_metrics(prompts: Sequence[Prompt], float32: ImageAnswers, bfloat16: ImageAnswers) -> dict[str, Any]:
    """Return GM and AM in each dtype, and bfloat16 minus float32 in points, with its paired 95% interval."""
    reference, rounded = (
        compute_metrics(prompts, [[[answer.probability for answer in image] for image in answers]])
        for answers in (float32, bfloat16)
    )
    return {
        name: {
            "float32": reference[name].value,
            "bfloat16": rounded[name].value,
            "difference": asdict(estimate_interval(rounded[name].subtract_paired(reference[name]), lower_limit=-100)),
        }
        for name in (GM, AM)
    }


def compare_questions(float32: ImageAnswers, bfloat16: ImageAnswers) -> dict[str, Any]:
    """Summarize the absolute differences in probability, and count the answers that flip."""
    pairs = [pair for images in zip(float32, bfloat16, strict=True) for pair in zip(*images, strict=True)]
    reference, rounded = np.array([[first.probability, second.probability] for first, second in pairs]).T
    differences = abs(rounded - reference)
    return {
        "count": len(pairs),
        "mean_difference": float(differences.mean()),
        "median_difference": float(np.median(differences)),
        "max_difference": float(differences.max()),
        "max_log_difference": float(abs(np.log(rounded / reference)).max()),
        "flips_across_one_half": int(((reference > 0.5) != (rounded > 0.5)).sum()),
        "greedy_answer_flips": sum(first.greedy != second.greedy for first, second in pairs),
    }


def main(options: Options) -> None:
    subset = PromptSubset(load_prompts(options.benchmark_data), options.limit)
    items = [
        ImageQuestions(options.images / f"{index}.png", subset.all_prompts[index].atoms) for index in subset.indices
    ]
    if missing := [item.path for item in items if not item.path.is_file()]:
        raise InputError(f"{missing[0]} is missing. --images needs INDEX.png for each prompt, counting from 0.")
    device = choose_device(options.device)
    is_cpu = device == "cpu"

    answers = {}
    for dtype in ("float32", "bfloat16"):
        spec = resolve_judge(options.judge, device=device, dtype=dtype)
        cache_directory = options.work / dtype
        cache_directory.mkdir(parents=True, exist_ok=True)
        with emulate_bfloat16_matmul() if is_cpu and dtype == "bfloat16" else nullcontext():
            answers[dtype] = CachedJudge(spec, CPU_BATCH_SIZE if is_cpu else None).score(cache_directory, items)
        release_memory()

    record = {
        "judge": {"name": spec.name, "revision": spec.revision, "answer_rule": spec.answer_rule},
        "images": {"directory": options.images.resolve().name, "count": len(items)},
        "bfloat16_arithmetic": CPU_ARITHMETIC if is_cpu else f"native, on {get_device_name(device)}",
        "metrics": compare_metrics(subset.prompts, answers["float32"], answers["bfloat16"]),
        "questions": compare_questions(answers["float32"], answers["bfloat16"]),
        "versions": get_provenance_versions("torch", "transformers"),
    }
    write_json(options.out, record)
    print(options.out.read_text())


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
