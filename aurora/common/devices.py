"""Selecting a device, its dtype and its attention kernels."""

import os
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aurora.common.errors import InputError, is_out_of_memory

if TYPE_CHECKING:
    import torch

TORCH_INSTALL_URL = "https://pytorch.org/get-started/locally/"
DEVICE_DIRECTORY = Path("/dev")
_UNUSABLE_GPU = "Can't use the GPU ({device}): {problem}\nTo run on the CPU instead, pass --device cpu."


def choose_device(name: "str | torch.device | None" = None) -> str:
    """Return the device `name`, or by default the GPU if there is one. An unusable GPU raises InputError."""
    device = resolve_device(name)
    if device != "cpu" and (problem := _diagnose_kernels(device)):
        raise InputError(_UNUSABLE_GPU.format(device=device, problem=problem))
    return device


def resolve_device(name: "str | torch.device | None") -> str:
    """Like `choose_device`, but without running a test kernel, which creates a CUDA context on the GPU."""
    device = "cuda" if name is None else str(name)
    if device in ("cpu", "cpu:0"):
        return "cpu"
    if not re.fullmatch(r"cuda(:(0|[1-9]\d?))?", device):
        raise InputError(f"No device {device!r}: use cpu, cuda or cuda:N.")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if is_hidden or not _is_gpu_present():
        if name is None:
            return "cpu"
        cause = "CUDA_VISIBLE_DEVICES hides every GPU" if is_hidden else "torch sees 0 GPUs"
        raise InputError(f"No device {device!r}: {cause}. Use --device cpu.")
    if problem := _diagnose_cuda(device):
        raise InputError(_UNUSABLE_GPU.format(device=device, problem=problem))
    return device


def _is_gpu_present() -> bool:
    """Return whether there is a GPU, usable or not. A container or a cluster job sees only its assigned GPUs."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # `_diagnose_cuda` reports the same cause, with a fix.
        if torch.cuda.device_count():  # This uses NVML, which works with any driver version.
            return True
    # A CPU-only build of torch counts no GPUs.
    if any(os.access(path, os.R_OK | os.W_OK) for path in DEVICE_DIRECTORY.glob("nvidia[0-9]*")):
        return True
    try:  # Windows and WSL have no such device files.
        result = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.returncode == 0 and result.stdout.startswith(b"GPU ")


def _diagnose_cuda(device: str) -> str | None:
    """Return why torch can't initialize CUDA for `device` and how to fix that, or None if it can."""
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA.\nInstall a CUDA build: {TORCH_INSTALL_URL}"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible and not torch.cuda.device_count():
            return f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible}: {cause}\nCheck it against nvidia-smi -L."
        return (
            f"torch {torch.__version__} can't start CUDA: {cause}\n"
            f"It needs an NVIDIA driver for CUDA {torch.version.cuda}; nvidia-smi shows what yours supports. "
            f"Update the driver, or install a torch that was built for it: {TORCH_INSTALL_URL}"
        )
    gpu_count = torch.cuda.device_count()
    if (torch.device(device).index or 0) >= gpu_count:
        return f"torch sees {gpu_count} GPUs, numbered from 0.\nChoose one of them."
    return None


def _diagnose_kernels(device: str) -> str | None:
    """Return why torch can't run a kernel on `device` and how to fix that, or None if it can."""
    import torch

    try:
        _run_test_kernel(device)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        return (
            f"torch {torch.__version__} can't run a kernel on the {get_device_name(device)}: {cause}\n"
            f"If this build has no kernels for that GPU, install one that does: {TORCH_INSTALL_URL}"
        )
    return None


def _run_test_kernel(device: str) -> None:
    import torch

    torch.ones(1, device=device).item()  # `item` waits for the kernel, so an asynchronous error is raised here.


def has_fast_bfloat16(device: "str | torch.device") -> bool:
    """Return whether `device` is a GPU with bfloat16 units: Ampere or newer. Older GPUs and most CPUs emulate it."""
    import torch

    if torch.device(device).type != "cuda":
        return False
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8


def get_compute_dtype(device: "str | torch.device") -> "torch.dtype":
    """Return bfloat16 where it is fast, and float32 elsewhere. float16 would need loss scaling, and can overflow."""
    import torch

    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


def use_autocast(device: Any) -> Any:
    """Autocast to bfloat16 where it is fast. Weights stay in float32, as in Aurora's model card."""
    import torch

    if has_fast_bfloat16(device):
        return torch.autocast(torch.device(device).type, torch.bfloat16)
    return nullcontext()


def get_device_name(device: str) -> str:
    if device == "cpu":
        return "cpu"
    import torch

    return torch.cuda.get_device_name(device)


def get_default_batch_size(device: str) -> int:
    return 8 if device == "cpu" else 50


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN attention for inputs of varying shape. torch prefers it from Hopper on, but it plans each shape."""
    import torch

    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
