"""Loading a judge at its first use, or in the background while a generator runs, and isolating its settings."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from aurora.common.memory import limit_cuda_memory, release_memory, suppress_out_of_memory
from geneval2.judges import Judge
from geneval2.judges.backend_base import BackgroundLoad, JudgeBackend


class JudgeLoader:
    """Loads a backend's judge once, and keeps it."""

    def __init__(self, backend: JudgeBackend, batch_size: int | None = None) -> None:
        self.backend = backend
        self.batch_size = batch_size
        self.judge: Judge | None = None
        self._load_in_background: BackgroundLoad | None = None
        self.loading: Future[Callable[[], Judge]] | None = None

    @contextmanager
    def use_judge(self) -> Iterator[Judge]:
        """Yield the loaded judge, isolated from the caller's settings.

        A caller's autocast would change the scores, and loading a model would advance the caller's random generator.
        Some of these settings are process-wide, so a generator must never run during this block, on any thread.
        """
        if self.backend.spec.function:  # It runs under its own settings, and may not use torch.
            self.judge = self.judge or self.backend.load_judge()
            yield self.judge
            return

        import torch

        from aurora.common.matmul import use_exact_float32

        if loading := self.loading:
            self.loading = None
            with suppress_out_of_memory():  # The ordinary load plans for the memory that is free now.
                self.judge = loading.result()()
            del loading  # Its traceback would keep a partly loaded model alive.
        spec = self.backend.spec
        memory_limit = limit_cuda_memory(spec.device, spec.memory_limit_bytes)
        with use_exact_float32(spec.device), torch.random.fork_rng([]), memory_limit:
            self.judge = self.judge or self.backend.load_judge(self.batch_size)
            yield self.judge

    def prepare_for_generator(self) -> None:
        """Unload a judge that is streamed or has a memory limit, or prepare to load one in the background."""
        if self.judge and (self.backend.spec.memory_limit_bytes or self.judge.stream):
            self.unload_judge()
        elif not self.is_loading_or_loaded:
            self._load_in_background = self.backend.prepare_background_load(self.batch_size)

    def unload_judge(self) -> None:
        """Free the judge's memory. A background load can't be interrupted, so this waits for it."""
        if self.loading:
            wait([self.loading])
        self.judge = self.loading = self._load_in_background = None
        release_memory()

    def start_loading_if_it_fits(self) -> None:
        """Start to load the judge, if it fits beside a generator. Call this once the generator has run a batch."""
        load, self._load_in_background = self._load_in_background, None
        if load and not self.is_loading_or_loaded and self.backend.fits_beside_generator():
            pool = ThreadPoolExecutor(1)
            self.loading = pool.submit(load)
            pool.shutdown(wait=False)

    @property
    def is_loading_or_loaded(self) -> bool:
        return bool(self.judge or self.loading)
