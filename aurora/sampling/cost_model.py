"""Estimate a generation job's cost, which determines compilation, the default batch size and the time estimate."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aurora.common.devices import get_default_batch_size, get_device_name
from aurora.common.logs import MAX_BATCH_SECONDS, format_duration

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

# Compilation takes about a minute, which is recovered in a job with more denoiser FLOPs than this.
COMPILE_ABOVE_FLOPS = {"cpu": 4e13, "cuda": 2e15}
UTILIZATION = 0.6  # The assumed MFU: a denoiser's FLOP/s divided by the device's peak matmul throughput.
# A batch with fewer FLOPs is never split. The batch size affects rounding, so it shouldn't depend on a timing.
CHEAP_BATCH_FLOPS = 1e12


def is_worth_compiling(job_flops: float, device: "torch.device") -> bool:
    return job_flops >= COMPILE_ABOVE_FLOPS.get(device.type, math.inf)


def compile_if_worthwhile(blocks: Iterable["torch.nn.Module"], job_flops: float, device: "torch.device") -> bool:
    """Compile `blocks` if `job_flops` reaches the device's threshold, and return whether it does."""
    from aurora.common.compilation import compile_blocks
    from aurora.common.matmul import use_onednn

    if not is_worth_compiling(job_flops, device):
        return False
    blocks = list(blocks)
    use_onednn(blocks)
    compile_blocks(blocks, verify=True)
    return True


def estimate_seconds(flops: float, device: "torch.device", dtype: "torch.dtype") -> float:
    from aurora.common.matmul import measure_matmul_throughput

    return flops / (UTILIZATION * measure_matmul_throughput(str(device), dtype))


@dataclass(frozen=True)
class ImageCost:
    flops: float  # The denoiser's FLOPs for one image, or 0 if they are unknown.
    seconds: float
    dtype: "torch.dtype"  # The compute dtype, which under autocast differs from that of the weights.


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to generate. For a user's function, only `generate` is set."""

    generate: Callable[..., Any]  # Maps prompts and seeds to a list or batch of images.
    cost: ImageCost | None = None
    compiled: bool = False
    max_batch_size: int | None = None  # Overrides the device's default batch size.
    # Does a batch's host work on a worker thread, during the previous batch. It returns keywords for `generate`.
    prepare: Callable[[Sequence[str], Sequence[int]], dict[str, Any]] = lambda prompts, seeds: {}
    returns_new_images: bool = False  # Whether `generate` returns new RGB PIL images, which need no copy.

    def choose_batch_size(self, device: str) -> int:
        """Return the default batch size, halved until a batch takes at most MAX_BATCH_SECONDS."""
        size = self.max_batch_size or get_default_batch_size(device)
        if self.cost is None or 0 < size * self.cost.flops < CHEAP_BATCH_FLOPS:
            return size
        while size > 1 and size * self.cost.seconds > MAX_BATCH_SECONDS:
            size //= 2
        return size

    def log_plan(self, image_count: int, batch_size: int, device: str) -> None:
        """Log the batch size and, if the cost is known, the device, dtype, compilation mode and estimated time."""
        job = f"Generating {image_count} image{'s' if image_count > 1 else ''}"
        batching = f"batch size {min(batch_size, image_count)}"
        if self.cost is None:
            logger.info(f"{job}, {batching}. The progress bar estimates the time after the first batch.")
            return
        dtype = str(self.cost.dtype).removeprefix("torch.")
        mode = "compiled" if self.compiled else "uncompiled"
        duration = format_duration(image_count * self.cost.seconds)
        logger.info(f"{job} on {get_device_name(device)} in {dtype}, {mode}, {batching}: {duration}.")
