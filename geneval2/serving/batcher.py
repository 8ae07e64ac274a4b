"""The queue between HTTP requests and the judge. Worker threads preprocess items, which are then judged in batches."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aurora.common.errors import CheckFailed, InputError, is_out_of_memory
from aurora.common.memory import release_memory
from geneval2.judges import Answer, Judge, validate_finite
from geneval2.prompts.schema import Atom
from geneval2.serving import validation
from geneval2.serving.validation import Item, QueueFullError

logger = logging.getLogger(__name__)

PREPROCESSING_THREAD_COUNT = 2
# A partial batch waits this fraction of the previous batch's time, since that batch's clients are about to send more.
BATCH_DELAY_FRACTION = 0.04
MAX_BATCH_DELAY_SECONDS = 0.2

Job = Future[list[Answer]]


@dataclass
class BatcherCounts:
    """The field names are keys in the response of /health."""

    batches: int = 0
    judged: int = 0
    dropped: int = 0  # Images whose clients disconnected.


class Batcher:
    def __init__(self, judge: Judge, validate_atoms: Callable[[Iterable[Atom]], None]) -> None:
        """`validate_atoms` raises InputError for atoms that the judge can't score."""
        self.judge = judge
        self.validate_atoms = validate_atoms
        self.counts = BatcherCounts()
        self._condition = threading.Condition()  # Guards the fields below.
        self._unanswered: set[Job] = set()
        self._waiting: dict[Job, Item] = {}  # This and the next are in order of arrival.
        self._prepared: dict[Job, Any] = {}
        self._is_closed = False

    @property
    def queued_count(self) -> int:
        return len(self._unanswered)

    def submit_items(self, items: Sequence[Item]) -> list[Job]:
        """Queue all the items, or none. Canceling a job removes it from the queue."""
        with self._condition:
            if self.queued_count + len(items) > validation.MAX_QUEUED_IMAGES:
                raise QueueFullError
            jobs = [Job() for _ in items]
            for job, item in zip(jobs, items, strict=True):
                job.add_done_callback(self._remove_job)
                self._unanswered.add(job)
                self._waiting[job] = item
            self._condition.notify_all()
        return jobs

    def close(self) -> None:
        """Make `run_loop` return after its current batch."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def run_loop(self) -> None:
        """Judge batches on the calling thread until `close` is called."""
        threads = [threading.Thread(target=self._run_worker, daemon=True) for _ in range(PREPROCESSING_THREAD_COUNT)]
        for thread in threads:
            thread.start()
        batch_seconds = 0.0
        while not self._is_closed:
            if batch := self._take_batch(min(BATCH_DELAY_FRACTION * batch_seconds, MAX_BATCH_DELAY_SECONDS)):
                start = time.perf_counter()
                self._complete_jobs(batch)
                batch_seconds = time.perf_counter() - start
        for thread in threads:
            thread.join()

    def _remove_job(self, job: Job) -> None:
        with self._condition:
            self._unanswered.discard(job)
            self._waiting.pop(job, None)
            self._prepared.pop(job, None)
            self.counts.dropped += job.cancelled()
            self._condition.notify_all()

    def _has_full_batch(self) -> bool:
        return bool(self._prepared) and not self.judge.fits_in_batch(list(self._prepared.values()))

    def _is_preprocessing_done(self) -> bool:
        return self._is_closed or self._has_full_batch() or len(self._prepared) == self.queued_count

    def _run_worker(self) -> None:
        """Prepare at most one batch ahead of the judge, because a prepared image is far larger than its file."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._is_closed or (self._waiting and not self._has_full_batch()))
                if self._is_closed:
                    return
                job = next(iter(self._waiting))
                item = self._waiting.pop(job)
            self._prepare_item(job, item)

    def _prepare_item(self, job: Job, item: Item) -> None:
        try:
            self.validate_atoms(item.atoms)
            prepared = self.judge.prepare_request(item.decode_image())
        except Exception as error:
            with suppress(InvalidStateError):  # The client may have disconnected meanwhile.
                job.set_exception(_to_client_error(error))
            return
        with self._condition:
            if job in self._unanswered:
                self._prepared[job] = prepared
                self._condition.notify_all()

    def _take_batch(self, delay_seconds: float) -> dict[Job, Any]:
        batch: dict[Job, Any] = {}
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or self._prepared)
            self._condition.wait_for(lambda: self._is_closed or self._has_full_batch(), delay_seconds)
            # Wait briefly for images that have already arrived, or eight at once would be judged as one and then seven.
            self._condition.wait_for(self._is_preprocessing_done, MAX_BATCH_DELAY_SECONDS)
            for job, prepared in list(self._prepared.items()):
                if batch and not self.judge.fits_in_batch([*batch.values(), prepared]):
                    break
                del self._prepared[job]
                if job.set_running_or_notify_cancel():
                    batch[job] = prepared
            self._condition.notify_all()
        return batch

    def _complete_jobs(self, batch: dict[Job, Any]) -> None:
        results = self._score_batch(list(batch.values()))
        self.counts.batches += 1
        self.counts.judged += len(batch)
        for job, result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                job.set_exception(result)
            else:
                job.set_result(result)

    def _score_batch(self, batch: Sequence[Any]) -> Sequence[list[Answer] | Exception]:
        """Score a batch. If it fails, score its images one by one, so that only the faulty one gets the error."""
        try:
            return [validate_finite(answers, "this image") for answers in self.judge.score_prepared(batch)]
        except Exception as error:
            client_error = _to_client_error(error)
        release_memory()
        if len(batch) == 1:
            return [client_error]
        return [result for prepared in batch for result in self._score_batch([prepared])]


def _to_client_error(error: Exception) -> Exception:
    """Copy an error without its traceback, which references tensors. An unexpected error's text is only logged."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, CheckFailed):
        return CheckFailed(str(error))
    if is_out_of_memory(error):
        return CheckFailed("The judge ran out of memory on this image.")
    logger.error("The judge failed.", exc_info=error)
    return CheckFailed(f"The judge failed with {type(error).__name__}. The server's log has the cause.")
