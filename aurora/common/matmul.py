"""Matmul precision and throughput, and linear layers that use oneDNN, which is faster on AMD's CPUs with AVX-512."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@contextmanager
def use_exact_float32(device: str) -> Iterator[None]:
    """Disable a caller's autocast, and any setting that multiplies in TF32 or bfloat16, as cuDNN does by default."""
    backends: Any = torch.backends
    kernels = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul, backends.cudnn.conv)
    precisions = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        with torch.autocast(torch.device(device).type, enabled=False):
            yield
    finally:
        for kernel, precision in zip(kernels, precisions, strict=True):
            kernel.fp32_precision = precision


@cache
def measure_matmul_throughput(device: str, dtype: torch.dtype, matmul: Callable[..., Tensor] = F.linear) -> float:
    """Measure FLOP/s quickly, for time estimates. The matrices grow until one matmul takes 10 ms."""

    def time_matmul(matrix: Tensor) -> float:
        start = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()  # `item` synchronizes with a GPU.
        return time.perf_counter() - start

    for size in (256, 512, 1024, 2048, 4096):
        matrix = torch.ones(size, size, device=device, dtype=dtype)
        seconds = min(time_matmul(matrix) for _ in range(3))
        if seconds > 0.01:
            break
    return 2 * size**3 / seconds


@cache
def _is_amd_with_avx512() -> bool:
    """Return whether the CPU is AMD's and has AVX-512. Without AVX-512, oneDNN is slower than MKL."""
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # Only AMD has this extension.
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether to use oneDNN. torch runs float32 matmuls with MKL, which can be half as fast on AMD's CPUs."""
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return device.type == "cpu" and dtype == torch.float32 and has_onednn and _is_amd_with_avx512()


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for inference, with the faster library."""
    if prefers_onednn(inputs.device, inputs.dtype):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


# The compiler accepts oneDNN's operator only for constant weights, so it is wrapped in an opaque custom operator.
@torch.library.custom_op("aurora::linear", mutates_args=())
def _apply_onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return apply_linear(inputs, weight)


@_apply_onednn_linear.register_fake
def _create_fake_output(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], len(weight)))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    inputs, weight = ctx.saved_tensors
    input_gradient = _apply_onednn_linear(gradient, weight.T.contiguous())
    weight_gradient = _apply_onednn_linear(gradient.flatten(0, -2).T.contiguous(), inputs.flatten(0, -2).T.contiguous())
    return input_gradient, weight_gradient


_apply_onednn_linear.register_autograd(_compute_gradients, setup_context=_save_inputs)


class _OneDnnLinear(nn.Linear):
    @override
    def forward(self, input: Tensor) -> Tensor:
        is_cpu_float32 = input.dtype == torch.float32 and input.is_cpu and not torch.is_autocast_enabled("cpu")
        if not (torch.compiler.is_compiling() and is_cpu_float32 and input.dim() > 1):
            return super().forward(input)
        output = _apply_onednn_linear(input, self.weight)
        return output if self.bias is None else output + self.bias


def use_onednn(blocks: Iterable[nn.Module]) -> None:
    """Make the linear layers in `blocks` use oneDNN when they are compiled. Weights and eager calls don't change."""
    for block in blocks:
        for layer in block.modules():
            is_unmodified = type(layer) is nn.Linear and "forward" not in vars(layer)
            if is_unmodified and prefers_onednn(layer.weight.device, layer.weight.dtype):  # type: ignore[arg-type]
                layer.__class__ = _OneDnnLinear
