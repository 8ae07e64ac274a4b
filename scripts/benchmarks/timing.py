"""The configuration, result types, timer and FLOP counters that all parts of the speed benchmark use."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from aurora.common.compilation import is_compiled
from aurora.common.errors import CheckFailed
from aurora.common.matmul import apply_linear
from geneval2.prompts.schema import Prompt
from geneval2.prompts.subsets import PromptSubset

OPTIMIZED_LABEL = "Ours"
# The fields of Timing that have another key in results/benchmarks/.
STORED_KEYS = {"workload": "work", "implementation": "way"}


@dataclass(frozen=True)
class PartConfig:
    device: str
    small: bool
    all_prompts: list[Prompt]
    judge_files: Path
    work_directory: Path  # Caches the random judges between parts.
    vllm_python: str | None = None  # A Python interpreter that has vLLM.
    images: Path | None = None  # Real 1024² PNGs, named by prompt index.
    oneig_judge_files: Path | None = None
    oneig_data: Path | None = None

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    def select_size[T](self, small: T, cpu: T, gpu: T) -> T:
        """Return `small` under --small, and otherwise the value for this device type."""
        return small if self.small else gpu if self.is_gpu else cpu

    def select_prompts(self, count: int) -> list[Prompt]:
        return list(PromptSubset(self.all_prompts, min(count, len(self.all_prompts))).prompts)


@dataclass(frozen=True)
class Timing:
    workload: str
    implementation: str
    seconds: float
    cold_seconds: float | None = None  # The time of a first, short call on a loaded model.
    flops: float | None = None
    difference: float | None = None  # Between its outputs and the optimized implementation's.


@dataclass(frozen=True)
class PartResult:
    figures: dict[str, float]  # benchmarks.page has their meanings and targets.
    timings: list[Timing]  # The optimized implementation is first.
    details: dict[str, Any] = field(default_factory=dict)

    def to_record(self) -> dict[str, Any]:
        record = asdict(self)
        timings = [{STORED_KEYS.get(name, name): value for name, value in row.items()} for row in record["timings"]]
        return record | {"timings": timings}


def time_call[T](function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    """Return the seconds that the call takes, including its queued GPU work, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def check_difference(implementation: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise CheckFailed(
            f"{implementation}: outputs differ from the optimized implementation's by {difference:.2g}. "
            f"The tolerance is {tolerance:.2g}."
        )


def check_compiled(config: PartConfig, network: torch.nn.Module) -> None:
    """Raise if `network` fell back to eager mode, whose time must not be recorded. Call this after the warmup."""
    if not (config.small or is_compiled(network)):
        raise CheckFailed("Compilation failed, so this part was not recorded. The warning above has the cause.")


def measure_peak_flops(config: PartConfig) -> float:
    """Return the FLOP/s of a large square matmul in the models' dtype: the best of five, on the faster backend."""
    size, repeats = config.select_size((256, 1), (2048, 1), (8192, 50))
    a, b, out = torch.randn(3, size, size, device=config.device, dtype=torch.bfloat16 if config.is_gpu else None)

    def time_matmul(matmul: Callable[[], Any]) -> float:
        return min(time_call(lambda: [matmul().shape for _ in range(repeats)])[0] for _ in range(5))

    seconds = min(time_matmul(lambda: torch.mm(a, b.T, out=out)), time_matmul(lambda: apply_linear(a, b)))
    return 2 * size**3 * repeats / seconds


def count_flops(function: Callable[[], Any]) -> int:
    """Count the FLOPs of a call, except convolution gradients, which torch overcounts for depthwise convolutions."""
    counter = FlopCounterMode(display=False)
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # The counter misses its matmuls.
    with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH), without_onednn, counter:
        function()
    return counter.get_total_flops() - counter.get_flop_counts()["Global"].get(torch.ops.aten.convolution_backward, 0)
