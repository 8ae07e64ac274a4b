"""The `ImageSource` interface, which supplies a run's images. `registry.py` lists and creates the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from aurora.common.distributed import DistributedContext
from evals.records.source import SourceRecord, get_sweep_point
from evals.records.summary import RunQualifiers
from geneval2.images.inspection import ImageProperties
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.schema import Prompt
from geneval2.scores.score_lists import ScoreLists


class ImageRequest(NamedTuple):
    prompt: str
    seed: int


ImageRequests = Mapping[Path, ImageRequest]  # Keyed by the path of the image's file.


class SavedImage(NamedTuple):
    """A generated image, once its file is written."""

    path: Path
    checksum: str  # The SHA-256 of the file.
    image: Image.Image


BatchListener = Callable[[Sequence[SavedImage]], None]


class ImageSource(ABC):
    """A model that generates images, or the user's image or score files.

    Creating a source loads no model, so a finished run can be repeated without one.
    """

    can_generate = False
    has_known_weights = True  # If false, `record` has no checksum of weights, and is valid only after `start_run`.
    inputs: Sequence[Path] = ()  # The user's files, which the run must not overwrite.
    qualifiers = RunQualifiers()
    omitted_prompts: Collection[Prompt] = ()  # Those that --allow-missing removes, because they lack usable images.
    scores: Sequence[ScoreLists] | None = None  # For each seed, if the source supplies scores instead of images.
    # For scores from a run directory: that run's judge, unless it was the official one, and its number of refusals.
    judge: JudgeRecord | None = None
    refused_count = 0

    @property
    @abstractmethod
    def record(self) -> SourceRecord:
        """The description of this source that the run's summary stores."""

    @property
    def identity(self) -> object:
        """A JSON value that identifies this source across invocations. It is valid before `start_run`."""
        return self.record.sha256

    @property
    def sweep_point(self) -> dict[str, Any]:
        """This source's level of each factor of a sweep. It is valid before `start_run`."""
        return get_sweep_point(self.record)

    @abstractmethod
    def get_default_directory(self) -> Path:
        """Return the run directory to use when the user specifies none."""

    @abstractmethod
    def get_image_paths(self, run_directory: Path, texts: Sequence[str], seeds: Sequence[int]) -> dict[int, list[Path]]:
        """Locate the run's images, which need not exist yet.

        Args:
            run_directory: The run's output directory.
            texts: The model's input for each prompt.
            seeds: The requested seeds. A source of supplied files ignores them, and numbers its sets from 0.

        Returns:
            For each seed, the path of each prompt's image.
        """

    def start_run(  # noqa: B027
        self, run_directory: Path, texts: Sequence[str], distributed: DistributedContext, is_official: bool = False
    ) -> None:
        """Prepare for a run. Every rank calls this after `run_directory` is locked, and before it reads `record`.

        `is_official` is whether `texts` are the benchmark's own, which the user can't shorten to avoid truncation.
        """

    def finish_run(self, run_directory: Path) -> None:  # noqa: B027
        """Clean up after a run. Rank 0 calls this after the results are written."""

    def find_missing_images(self, requests: ImageRequests) -> list[Path]:
        """Return the paths in `requests` that `generate_images` would write."""
        return []

    def generate_images(  # noqa: B027
        self,
        requests: ImageRequests,
        batch_size: int | None = None,
        qualifiers: RunQualifiers = RunQualifiers(),
        is_rank_zero: bool = True,
        on_saved: BatchListener = lambda images: None,
    ) -> None:
        """Generate the requested images that are not cached.

        Args:
            requests: This rank's images, at the paths that `get_image_paths` returned.
            batch_size: The maximum number of images in one call of the model. None chooses it automatically.
            qualifiers: Stored in each image's metadata.
            is_rank_zero: Whether this rank shows progress and writes the metadata that all ranks share.
            on_saved: Called on this thread after each call of the model, with the images of the previous call, which
                were saved meanwhile. A last call has the last images.
        """

    def check_images_before_judging(  # noqa: B027
        self, items: Sequence[Sequence[ImageQuestions]], judge: CachedJudge, run_directory: Path
    ) -> None:
        """Like `validate_images`, for the checks that needn't decode every image. `items` is indexed [seed][prompt]."""

    def validate_images(self, properties: Sequence[Sequence[ImageProperties]]) -> None:  # noqa: B027
        """Raise `InputError` if the images can't be those of the prompts. `properties` is indexed [seed][prompt]."""

    def validate_unchanged(self) -> None:  # noqa: B027
        """Raise `InputError` if the user's files no longer match `record`."""

    def was_refused(self, path: Path) -> bool:
        """Return whether the image at `path` is the placeholder for a prompt that the model refused."""
        return False

    def get_observed_record(self, run_directory: Path) -> SourceRecord:
        """Return `record`, corrected by what was observed while the run's images were generated."""
        return self.record

    def count_truncated(self, run_directory: Path, texts: Sequence[str]) -> int | None:
        """Count the `texts` that the model's text encoder truncated. Return None if that can't be observed."""
        return None
