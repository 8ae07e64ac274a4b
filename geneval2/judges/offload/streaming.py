"""Weight streaming: each matrix is read from its file when the forward pass reaches it.

The judge generates nothing, so a batch needs each matrix once. A thread prefetches the next matrices during the
current matmul, which hides the disk reads on a CPU and the copies on a GPU. A matrix stays in its stored dtype until it
is used, and is then converted into one reused buffer. The results are those of a model held in memory.
"""

import mmap
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from aurora.common.matmul import apply_linear
from aurora.common.threads import create_device_thread

MAX_CHUNK_ELEMENTS = 12288 * 4096  # The 8B judge's MLP matrices are one chunk each, and its output layer is 13.
PREFETCH_CHUNK_COUNT = 4
MAX_QUEUED_MATMULS = 2  # On a GPU, each queued matmul keeps its chunk in memory.


def estimate_buffer_bytes(max_matrix_elements: int, device: str, stored_dtype: torch.dtype, dtype: torch.dtype) -> int:
    """Estimate the device memory that streaming itself needs: the chunks in flight, and the conversion buffer."""
    # On a CPU the chunks are in the page cache, which doesn't count as the process's memory.
    chunk_count = 0 if device == "cpu" else PREFETCH_CHUNK_COUNT + MAX_QUEUED_MATMULS + 1
    return min(max_matrix_elements, MAX_CHUNK_ELEMENTS) * (chunk_count * stored_dtype.itemsize + dtype.itemsize)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str

    def memory_map(self) -> Tensor:
        """Return a view of the file. It is unmapped with its last reference, so resident memory doesn't grow."""
        with safe_open(self.path, "pt") as tensors:
            return tensors.get_tensor(self.key)


@dataclass(frozen=True)
class WeightChunk:
    """The rows `start:stop` of a stored matrix."""

    matrix: StoredTensor
    start: int
    stop: int
    stored_bytes: int


class WeightStream:
    """Prefetches one model's chunks, and caches as many on the device as `limit_cache` allows."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._chunks: list[WeightChunk] = []  # In definition order, which is nearly the order of use.
        self._cacheable: set[WeightChunk] = set()
        self._cache: dict[WeightChunk, Tensor] = {}
        self._max_cache_bytes: int | None = None
        self._prefetches: dict[WeightChunk, Future[Tensor]] = {}
        self._buffer = torch.empty(0, dtype=dtype, device=device)
        self._reader = create_device_thread(self._buffer.device)  # Unlike `device`, this has the GPU's index.
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queued_matmuls: deque[tuple[Any, Tensor]] = deque()  # A CUDA event and a chunk for each.

    def __deepcopy__(self, _: object) -> "WeightStream":
        """Copies of a model share its weights."""
        return self

    def add_matrix(self, matrix: StoredTensor) -> list[WeightChunk]:
        weight = matrix.memory_map()
        row_count, column_count = weight.shape
        rows_per_chunk = max(1, MAX_CHUNK_ELEMENTS // column_count)
        chunks = []
        for start in range(0, row_count, rows_per_chunk):
            stop = min(start + rows_per_chunk, row_count)
            chunks.append(WeightChunk(matrix, start, stop, (stop - start) * column_count * weight.itemsize))
        self._chunks += chunks
        return chunks

    def get_stored_bytes(self) -> int:
        return sum(chunk.stored_bytes for chunk in self._chunks)

    def limit_cache(self, max_bytes: int) -> None:
        """Cache up to `max_bytes` of chunks on the device after their first use. Later calls can only lower the limit.

        The cached chunks are spread evenly, so that the others are fetched while these are multiplied.
        """
        if self._max_cache_bytes is not None and max_bytes >= self._max_cache_bytes:
            return
        self._max_cache_bytes = max_bytes
        cached_fraction = max_bytes / self.get_stored_bytes()
        budget_bytes = 0.0
        self._cacheable = set()
        for chunk in self._chunks:
            budget_bytes += cached_fraction * chunk.stored_bytes
            if budget_bytes >= chunk.stored_bytes:
                budget_bytes -= chunk.stored_bytes
                self._cacheable.add(chunk)
        self._wait_for_gpu(max_queued=0)
        self._cache = {chunk: weight for chunk, weight in self._cache.items() if chunk in self._cacheable}

    def clear_cache(self) -> bool:
        """Disable the cache, and return whether that freed memory."""
        had_chunks = bool(self._cache)
        self.limit_cache(0)
        return had_chunks

    @contextmanager
    def use_chunk(self, chunk: WeightChunk) -> Iterator[Tensor]:
        """Yield the chunk on the device, in the compute dtype. The tensor is valid only inside the block."""
        stored = self._get_chunk(chunk)
        try:
            yield self._convert_dtype(stored)
        finally:
            if self._copy_stream is not None:
                # The copy stream could reuse this memory, so keep a reference until the GPU has finished the matmul.
                self._queued_matmuls.append((torch.cuda.current_stream(self.device).record_event(), stored))
                self._wait_for_gpu(max_queued=MAX_QUEUED_MATMULS)

    def _get_chunk(self, chunk: WeightChunk) -> Tensor:
        """Return the chunk in its stored dtype, and start prefetching the next few."""
        later_chunks = self._chunks[self._chunks.index(chunk) + 1 :]
        upcoming = islice((later for later in later_chunks if later not in self._cache), PREFETCH_CHUNK_COUNT)
        self._prefetches = {
            needed: self._prefetches.get(needed) or self._reader.submit(self._fetch_chunk, needed)
            for needed in [chunk, *upcoming]
            if needed not in self._cache
        }

        if chunk in self._cache:
            return self._cache[chunk]
        stored = self._prefetches.pop(chunk).result()
        if chunk in self._cacheable:
            # On a CPU, `stored` is only a view of the file, so caching it takes a copy.
            self._cache[chunk] = stored.clone() if self._copy_stream is None else stored
        return stored

    def _fetch_chunk(self, chunk: WeightChunk) -> Tensor:
        rows = chunk.matrix.memory_map()[chunk.start : chunk.stop]
        if self._copy_stream is None:
            rows.view(torch.uint8).numpy().ravel()[:: mmap.PAGESIZE].max()  # Touching each page reads it from disk.
            return rows
        with torch.cuda.stream(self._copy_stream):
            device_rows = rows.pin_memory().to(self.device, non_blocking=True)
        self._copy_stream.synchronize()  # This blocks only the reader thread.
        return device_rows

    def _convert_dtype(self, stored: Tensor) -> Tensor:
        if stored.dtype == self.dtype:
            return stored
        # The buffer is reused, because page faults on new memory would cost ten times as much as the conversion.
        if len(self._buffer) < stored.numel():
            self._buffer = self._buffer.new_empty(0)  # Free the old buffer before allocating the larger one.
            self._buffer = self._buffer.new_empty(stored.numel())
        return self._buffer[: stored.numel()].view(stored.shape).copy_(stored)

    def _wait_for_gpu(self, max_queued: int) -> None:
        while len(self._queued_matmuls) > max_queued:
            event, _ = self._queued_matmuls[0]
            event.synchronize()
            self._queued_matmuls.popleft()


class StreamedLinear(nn.Module):
    def __init__(self, stream: WeightStream, matrix: StoredTensor, bias: Tensor | None) -> None:
        super().__init__()
        self.stream = stream
        self.chunks = stream.add_matrix(matrix)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = []
        for chunk in self.chunks:
            bias = None if self.bias is None else self.bias[chunk.start : chunk.stop]
            with self.stream.use_chunk(chunk) as weight:
                outputs.append(apply_linear(inputs, weight, bias))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class StreamedEmbedding(nn.Module):
    """Reads only the rows of the tokens in the batch."""

    def __init__(self, matrix: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix = matrix
        self.dtype = dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.matrix.memory_map()[token_ids.cpu()].to(token_ids.device, self.dtype)


def find_weight_stream(model: nn.Module) -> WeightStream | None:
    return next((module.stream for module in model.modules() if isinstance(module, StreamedLinear)), None)
