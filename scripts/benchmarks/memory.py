"""The peak anonymous memory of a process and its children.

Anonymous memory (`RssAnon`) excludes mapped files, which the kernel can evict under memory pressure. Linux keeps
no high-water mark for it, so a thread samples it.
"""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

SAMPLING_INTERVAL_SECONDS = 0.05


def read_anonymous_bytes(pid: int) -> int:
    """Return the current anonymous memory of a process and its descendants, or 0 if it has exited."""
    try:
        children = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return 0
    total = 0
    for process_id in [pid, *(child.pid for child in children)]:
        with suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{process_id}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    total += int(line.split()[1]) * 1024
    return total


class PeakMemory:
    """Sample a process and its children while the block runs.

    with PeakMemory(process.pid) as memory:
        process.wait()
    print(memory.peak_bytes)
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.peak_bytes = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def __enter__(self) -> Self:
        self._sample_memory()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._sample_memory()

    def reset_peak(self) -> int:
        """Return the peak so far, and reset it to 0."""
        self._sample_memory()
        with self._lock:
            peak = self.peak_bytes
            self.peak_bytes = 0
        return peak

    def _sample_memory(self) -> None:
        with self._lock:
            self.peak_bytes = max(self.peak_bytes, read_anonymous_bytes(self.pid))

    def _sample_until_stopped(self) -> None:
        while not self._stopped.wait(SAMPLING_INTERVAL_SECONDS):
            self._sample_memory()
