"""Measuring and limiting a device's memory, and recovering from out-of-memory errors."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from aurora.common.errors import is_out_of_memory

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

GB = 1e9
CUDA_CONTEXT_BYTES = 600_000_000  # An allowance for CUDA's kernels and workspaces, which torch doesn't count.
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_parameters(module: "torch.nn.Module") -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _read_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit, as in a container or a Slurm job.

    The page cache doesn't count as used, because the kernel can evict it.
    """
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        if controllers:  # cgroups version 1
            limit_file, used_key = "memory.limit_in_bytes", "total_rss"
        else:  # cgroups version 2, which names no controller
            limit_file, used_key = "memory.max", "anon"
        group_path = Path(group.lstrip("/"))
        for ancestor in [group_path, *group_path.parents]:
            directory = CGROUP_ROOT / controllers / ancestor
            with suppress(OSError, ValueError, KeyError):  # This group has no limit.
                statistics = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                yield int((directory / limit_file).read_text()) - int(statistics[used_key])


def get_free_bytes(device: str) -> int:
    """Return the bytes that this process can still allocate. Host memory is divided equally among local workers."""
    if device == "cpu":
        free_bytes = min([psutil.virtual_memory().available, *_read_cgroup_headroom()])
        return free_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    import torch

    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def get_resident_bytes(device: str) -> int:
    """Return the bytes that this process uses on `device`, except mapped files, which the kernel can evict."""
    if device == "cpu":
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)
    import torch

    return torch.cuda.memory_allocated(device) + CUDA_CONTEXT_BYTES


@contextmanager
def limit_cuda_memory(device: str, cap_bytes: int | None) -> Iterator[None]:
    """Limit torch's CUDA allocator to `cap_bytes`. It would otherwise cache freed blocks beyond that."""
    if device == "cpu" or cap_bytes is None:
        yield
        return
    import torch

    index = torch.device(device).index
    previous_fraction = torch.cuda.get_per_process_memory_fraction(index)
    fraction = (cap_bytes - CUDA_CONTEXT_BYTES) / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(previous_fraction, fraction), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(previous_fraction, index)


def release_memory() -> None:
    """Free the tensors that only reference cycles keep alive, and empty the CUDA cache."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def suppress_out_of_memory() -> Iterator[None]:
    """Like `contextlib.suppress`, for out-of-memory errors only."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise


def retry_on_out_of_memory[T](work: Callable[[], T], reduce_memory: Callable[[], bool]) -> T:
    """Call `work`. After each out-of-memory error, call `reduce_memory`, and retry unless that returns False."""
    while True:
        try:
            return work()
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and reduce_memory()):
                raise
        release_memory()  # Inside `except`, the traceback would still reference the tensors.


def run_with_batch_backoff[T, R](
    process_batch: Callable[[Sequence[T]], R], items: Sequence[T], batch_size: int
) -> Iterator[tuple[Sequence[T], R]]:
    """Yield each batch with its result. After an out-of-memory error, continue at half the batch size."""
    start = 0

    def get_batch() -> Sequence[T]:
        return items[start : start + batch_size]

    def halve_batch() -> bool:
        nonlocal batch_size
        failed_size = len(get_batch())
        batch_size = failed_size // 2
        if batch_size:
            logger.warning("Out of memory at batch size %d. Continuing with %d.", failed_size, batch_size)
        return batch_size > 0

    while get_batch():
        result = retry_on_out_of_memory(lambda: process_batch(get_batch()), halve_batch)
        yield get_batch(), result
        start += batch_size
