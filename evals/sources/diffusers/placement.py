"""Decide whether a pipeline's weights stay on the device, or are offloaded to the host to fit the GPU's memory."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from aurora.common import memory
from aurora.common.errors import InputError
from aurora.common.memory import GB
from evals.sources.diffusers.files import PipelineFiles

logger = logging.getLogger(__name__)

# An allowance for one image's activations and its decoding. A smaller model is allowed the size of its weights.
ACTIVATION_BYTES = 6 * GB
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")  # As safetensors names them.


class Offload(Enum):
    NONE = "They all stay on the device."
    MODEL = "Model offload: each component moves to the GPU when it runs."
    SEQUENTIAL = "Sequential offload: each layer moves to the GPU when it runs, which is far slower than the estimate."


@dataclass(frozen=True)
class Placement:
    device: str
    offload: Offload
    weight_bytes: int

    def log_plan(self) -> None:
        if self.device != "cpu":
            logger.info(f"The weights take {self.weight_bytes / GB:.1f} GB. {self.offload.value}")

    def move_pipeline(self, pipeline: Any) -> None:
        if self.offload is Offload.NONE:
            pipeline.to(self.device)
        elif self.offload is Offload.MODEL:
            pipeline.enable_model_cpu_offload(device=self.device)
        else:
            pipeline.enable_sequential_cpu_offload(device=self.device)


def estimate_component_bytes(name: str, files: PipelineFiles, itemsize: int) -> dict[str, int]:
    """Estimate each component's memory from its safetensors headers. The files need not be downloaded yet."""
    from huggingface_hub import HfApi, parse_local_safetensors_file_metadata

    components: Counter[str] = Counter()
    for path, file_size in files.weights.items():
        size = file_size * itemsize // 4  # Without a header, assume float32, which gives the lowest estimate.
        with suppress(Exception):  # The download or the loader will report a file that can't be read.
            if (files.directory / path).is_file():
                header = parse_local_safetensors_file_metadata(files.directory / path)
            else:
                header = HfApi().parse_safetensors_file_metadata(name, path, revision=files.directory.name)
            # Floats are cast to the pipeline's dtype. Others are nearly all quantized weights, stored as bytes.
            counts = header.parameter_count.items()
            size = sum(count * (itemsize if dtype in _FLOAT_DTYPES else 1) for dtype, count in counts)
        components[path.partition("/")[0]] += size
    return dict(components)


def _choose_offload(total: int, largest: int, device: str, offloads: Sequence[Offload]) -> Offload:
    if device == "cpu" or not offloads:
        return Offload.NONE
    available_bytes = memory.get_free_bytes(device) - min(ACTIVATION_BYTES, total)
    if total <= available_bytes:
        return Offload.NONE
    if largest <= available_bytes and Offload.MODEL in offloads:
        return Offload.MODEL
    return Offload.SEQUENTIAL


def plan_placement(name: str, components: Mapping[str, int], device: str, offloads: Sequence[Offload]) -> Placement:
    """Choose the fastest placement that fits, or raise `InputError` if the host's memory is too small.

    `components` has each component's size in bytes, and `offloads` the offloading modes that the pipeline supports.
    """
    total = sum(components.values())
    largest = max(components.values(), default=0)
    offload = _choose_offload(total, largest, device, offloads)
    # Without offloading, the components pass through the host's memory one at a time on their way to the GPU.
    required_bytes = largest if device != "cpu" and offload is Offload.NONE else total
    free_bytes = memory.get_free_bytes("cpu")
    if required_bytes > free_bytes:
        workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        scope = f" for each of this machine's {workers} workers" if workers > 1 else ""
        hint = "Start fewer workers" if workers > 1 else "Use a machine with more memory"
        raise InputError(
            f"{name} needs {required_bytes / GB:.1f} GB of the host's memory, and {free_bytes / GB:.1f} GB is free"
            f"{scope}. {hint}. If it would run in float32, --pipeline-dtype bfloat16 halves that."
        )
    return Placement(device, offload, total)
