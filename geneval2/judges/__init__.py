"""A judge computes the probability of each expected answer about an image. Importing this package imports no torch.

`backends.resolve_judge` turns settings into a `JudgeSpec`, from which a `JudgeBackend` loads a `Judge`. `cache` wraps
the backend with the answer cache, and `adapters` holds the code that differs between model families.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from aurora.common.errors import CheckFailed
from geneval2.prompts.schema import Atom

if TYPE_CHECKING:
    from geneval2.judges.offload.streaming import WeightStream


class JudgeRequest(NamedTuple):
    image: Image.Image
    atoms: Sequence[Atom]


class Answer(NamedTuple):
    probability: float  # The probability of the expected answer.
    greedy: str  # The most likely first token. Under the whole-answer rule, the greedy reply as far as it was decoded.
    seen: int | None = None  # For a count question, the most likely count.


class ScoredAtom(NamedTuple):
    load_image: Callable[[], Image.Image]
    atom: Atom
    answer: Answer


class CachedImage(NamedTuple):
    path: Path
    load_request: Callable[[], JudgeRequest]
    answers: list[Answer]


class Judge(ABC):
    """The scoring interface of a backend. `JudgeBackend.load_judge` creates one. Only `score` is required."""

    # Called during a batch with its progress in images: 1.5 is half of a batch of three.
    on_progress: Callable[[float], None] = staticmethod(lambda image_count: None)
    stream: "WeightStream | None" = None  # Set if the weights are streamed from disk.
    allows_worker_threads = True  # Whether other threads may load the next images while it scores.

    @abstractmethod
    def score(self, requests: Iterable[JudgeRequest]) -> Iterator[list[Answer]]:
        """Answer each request's questions.

        Args:
            requests: The images and their atoms. They are consumed lazily, so the images need not all fit in memory.

        Returns:
            For each request in order, one answer per atom.
        """

    def score_as_completed(self, requests: Iterable[JudgeRequest]) -> Iterator[dict[int, list[Answer]]]:
        """Yield answers by request index as soon as they are ready, one batch at a time and possibly out of order."""
        return ({index: answers} for index, answers in enumerate(self.score(requests)))

    def run_spot_check(self, scored_atoms: Sequence[ScoredAtom]) -> list[float]:
        """Rescore some atoms with a reference implementation, if there is one, and return the log differences."""
        return []

    def validate_cached_answers(self, images: Sequence[CachedImage]) -> None:  # noqa: B027
        """Raise InputError if this judge would not give these answers. Only a function's cache key can't show that."""

    # The reward server forms its own batches with the next three methods, and calls the first two from other threads.

    def prepare_request(self, request: JudgeRequest) -> Any:
        """Run the preprocessing that needs no weights."""
        return request

    def fits_in_batch(self, prepared: Sequence[Any]) -> bool:
        """Return whether these results of `prepare_request` fit in one batch."""
        return len(prepared) <= 1

    def score_prepared(self, prepared: Iterable[Any]) -> Iterator[list[Answer]]:
        """Like `score`, for results of `prepare_request`."""
        return self.score(prepared)


def validate_finite(answers: list[Answer], image_name: object) -> list[Answer]:
    """Return `answers`, or raise CheckFailed if a probability is NaN or infinite."""
    if not all(math.isfinite(answer.probability) for answer in answers):
        raise CheckFailed(f"The judge gave NaN for {image_name}. Check its weights and --judge-dtype.")
    return answers
