"""Coordinating the processes of a command under torchrun, or the ranks of a caller's distributed job."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from aurora.common.devices import choose_device, resolve_device
from aurora.common.errors import InputError, RetryableError

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

# This is long, because the other ranks wait while rank 0 downloads, verifies and tokenizes a dataset.
COLLECTIVE_TIMEOUT = timedelta(hours=12)
RENDEZVOUS_TIMEOUT_SECONDS = 60
# This applies once two ranks have arrived. The others are then probably just late, as after saving a checkpoint.
STRAGGLER_TIMEOUT_SECONDS = 1800


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return int(os.environ.get("RANK", 0)) if get_world_size() > 1 else 0


def _split_evenly(rows: slice, part_count: int) -> list[slice]:
    edges = [rows.start + (rows.stop - rows.start) * part // part_count for part in range(part_count + 1)]
    return [slice(*pair) for pair in pairwise(edges)]


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. The default is a single process on the CPU."""

    device_name: str = "cpu"
    rank: int = 0
    size: int = 1
    group: Any = None  # The process group for exchanging objects, if it isn't the default one.

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_name)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's items. Shards may differ in length, because no item is repeated as padding."""
        return items[self.rank :: self.size]

    def split_micro_batches(self, batch_size: int, max_size: int) -> list[slice]:
        """Split this rank's rows of a global batch into nearly equal parts of at most `max_size` rows."""
        if batch_size < self.size:
            raise InputError(f"A batch of {batch_size} can't be split among {self.size} processes.")
        local_rows = _split_evenly(slice(0, batch_size), self.size)[self.rank]
        part_count = math.ceil((local_rows.stop - local_rows.start) / max_size)
        return _split_evenly(local_rows, part_count)

    def all_reduce_sum(self, values: "torch.Tensor") -> "torch.Tensor":
        import torch.distributed as dist

        if self.size > 1:
            dist.all_reduce(values)
        return values

    def all_gather[T](self, work: Callable[[], T]) -> list[T]:
        """Call `work` on every rank, and return all the results to each. If it raises on one rank, all ranks raise."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            message = f"Process {self.rank} stopped: {error}"
            logger.error("%s\nThe other processes finish their shards first.", message)
            error_type = RetryableError if isinstance(error, RetryableError) else InputError
            self._gather_objects((None, error_type(message)))
            raise
        outcomes = self._gather_objects((result, None))
        for _, remote_error in outcomes:
            if remote_error:
                raise remote_error
        return [result for result, _ in outcomes]

    def run_on_rank_zero[T](self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 only. The other ranks wait, and get its result."""
        results: list[Any] = self.all_gather(work if self.is_rank_zero else lambda: None)
        return results[0]

    @contextmanager
    def enter_on_rank_zero(self, context: AbstractContextManager[None]) -> Iterator[None]:
        """Enter `context`, such as a directory's lock, on rank 0 on behalf of all ranks."""
        with ExitStack() as stack:
            self.run_on_rank_zero(lambda: stack.enter_context(context))
            yield

    def _gather_objects(self, value: Any) -> list[Any]:
        import torch.distributed as dist

        values = [None] * self.size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            raise RetryableError("Another process of this run has died. Rerun the command to resume.") from error
        return values


@contextmanager
def init_distributed(device_name: str | None, shares_tensors: bool = False) -> Iterator[DistributedContext]:
    """Select this process's device and, under torchrun, initialize the process group. `shares_tensors` selects NCCL."""
    world_size = get_world_size()
    if world_size == 1 and device_name == "cpu":  # The caller may have no use for torch.
        yield DistributedContext()
        return

    import torch
    import torch.distributed as dist

    device = resolve_device(device_name)
    if world_size > 1 and device != "cpu":
        if device != "cuda":
            raise InputError("Under torchrun each process takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = choose_device(device)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    if world_size == 1:
        yield DistributedContext(device)
        return
    backend = "nccl" if shares_tensors and device != "cpu" else "gloo"
    try:
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    except ValueError as error:
        raise InputError(f"WORLD_SIZE is {world_size}, but torchrun didn't start this process: {error}") from error
    yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    # This is skipped after an error, because NCCL would deadlock with ranks that wait for this one.
    # When this process exits instead, torchrun terminates them.
    dist.destroy_process_group()
    # gloo's threads need the GIL to free the last collective's tensors. A process that exits first can abort.
    time.sleep(0.5)


@contextmanager
def join_calling_ranks(call_id: str, device: str, share: bool | None = None) -> Iterator[DistributedContext]:
    """Distribute a library call among the ranks of the caller's job, if all of them make that call.

    `call_id` identifies the call's arguments, and `share` says whether all ranks make it. Many jobs evaluate on rank 0
    only, so with None, this rank waits for the others until a timeout, and then works alone.
    """
    import torch.distributed as dist

    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not has_ranks or share is False or not (share or _wait_for_all_ranks(call_id)):
        yield DistributedContext(device)
        return
    # The job's default group may use NCCL, which would time out while one rank works and the others wait.
    group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


def _wait_for_all_ranks(call_id: str) -> bool:
    """Rendezvous in the job's key-value store, and return whether all ranks arrived. One rank decides for all."""
    import torch.distributed as dist

    default_group: Any = dist.group.WORLD
    store = default_group.get_group_store()
    round_key = f"geneval2/{call_id}"
    prefix = f"{round_key}/{store.add(round_key, 0)}"
    store.add(f"{prefix}/arrived", 1)
    start = time.monotonic()
    while not store.check([f"{prefix}/decision"]):
        arrived_count = store.add(f"{prefix}/arrived", 0)
        is_complete = arrived_count == dist.get_world_size()
        timeout_seconds = RENDEZVOUS_TIMEOUT_SECONDS if arrived_count == 1 else STRAGGLER_TIMEOUT_SECONDS
        if not is_complete and time.monotonic() - start < timeout_seconds:
            time.sleep(0.05)
        elif store.add(f"{prefix}/deciders", 1) == 1:
            store.add(round_key, 1)  # A rank that arrives after this starts a new round.
            store.set(f"{prefix}/decision", "share" if is_complete else "alone")
    if store.get(f"{prefix}/decision") == b"share":
        return True
    logger.warning(
        "Rank %d works alone, because the other ranks didn't make the same call before the timeout. "
        "Pass share=False to skip this wait, or share=True to wait up to 12 hours.",
        dist.get_rank(),
    )
    return False
