"""Bounded queues of work for worker threads. Pillow, hashlib and torch release the GIL while they compute."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TYPE_CHECKING

from aurora.common.distributed import DistributedContext
from aurora.common.logs import create_progress_bar

if TYPE_CHECKING:
    import torch

MAX_WORKER_COUNT = 16


def create_worker_pool() -> ThreadPoolExecutor:
    """Create a pool with a thread for each core. More would only compete with the thread that feeds the device."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WORKER_COUNT))


def create_device_thread(device: "torch.device") -> ThreadPoolExecutor:
    """Create one thread for work on `device`. A new thread would otherwise open a CUDA context on GPU 0."""
    import torch

    if device.type != "cuda":
        return ThreadPoolExecutor(1)
    return ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))


def map_ahead[T, R](function: Callable[[T], R], items: Iterable[T], get_queue_size: Callable[[R], int]) -> Iterator[R]:
    """Like `map`, but worker threads compute the next results while the caller uses this one.

    `get_queue_size` receives the latest result, and returns how many of that size may be queued. `items` is consumed on
    the caller's thread.
    """
    remaining = iter(items)
    pool = create_worker_pool()
    try:
        queue: deque[Future[R]] = deque(pool.submit(function, item) for item in islice(remaining, 1))
        while queue:
            result = queue.popleft().result()
            free_slot_count = max(0, max(1, get_queue_size(result)) - len(queue))
            queue.extend(pool.submit(function, item) for item in islice(remaining, free_slot_count))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def map_shard[T, R](
    function: Callable[[T], R], items: Sequence[T], label: str, distributed: DistributedContext
) -> list[R]:
    """Apply `function` to each rank's shard of `items` on worker threads. Every rank gets all results, unordered."""

    def map_local_items() -> list[R]:
        shard = distributed.get_shard(items)
        with create_worker_pool() as pool:
            results = pool.map(function, shard)
            return list(create_progress_bar(results, label, total=len(shard), disable=not distributed.is_rank_zero))

    return list(chain(*distributed.all_gather(map_local_items)))
