"""The `JudgeBackend` interface. A backend resolves its settings, defines its cache key, and loads a `Judge`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from aurora.common.hashing import CacheKey
from geneval2.judges import Judge
from geneval2.judges.spec import JudgeSettings, JudgeSpec
from geneval2.prompts.schema import Atom

# The names of the cache key's fields. They are hashed, so rewording one would invalidate every cached answer.
JUDGE_FIELD = "the judge"
ANSWER_RULE_FIELD = "the answer rule"
BACKEND_FIELD = "the backend"
DTYPE_FIELD = "the dtype"
DEVICE_FIELD = "the device"
SERVER_FIELD = "the server"
VERSION_FIELD = "the scoring code's version"

# It reads the weights on any thread, and returns a function that builds the judge on the generator's thread.
BackgroundLoad = Callable[[], Callable[[], Judge]]


class PlannedImage(NamedTuple):
    size: tuple[int, int] | None  # None until the image has been generated.
    atoms: Sequence[Atom]


class JudgeBackend(ABC):
    """One way to run a judge. To add one, subclass this and list it in `BACKENDS` and `ModelBackendName`."""

    is_remote = False  # Whether the model runs in another program, which this process doesn't start.

    def __init__(self, spec: JudgeSpec) -> None:
        self.spec = spec

    @classmethod
    @abstractmethod
    def resolve_spec(cls, settings: JudgeSettings) -> JudgeSpec:
        """Validate the settings, and locate or download the model.

        Args:
            settings: The requested judge. A setting that this backend would ignore raises InputError.

        Returns:
            The model's identity and its effective settings.
        """

    def get_cache_key_fields(self) -> CacheKey:
        """List everything that can change an answer, apart from the image and its questions.

        Returns:
            JSON values by field name. Subclasses extend these.
        """
        return {
            JUDGE_FIELD: self.spec.to_record().identity,
            ANSWER_RULE_FIELD: self.spec.answer_rule,
            BACKEND_FIELD: self.spec.backend,
            DTYPE_FIELD: self.spec.dtype,
        }

    @abstractmethod
    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        """Check, without loading the weights, that the judge can run and can score these atoms.

        Args:
            atoms: The questions and answers. One that can't be scored raises InputError.
        """

    @abstractmethod
    def describe_run(self, images: Sequence[PlannedImage]) -> str:
        """Describe the work ahead.

        Args:
            images: The images that have no cached answers. There is at least one.

        Returns:
            A log line with where the judge runs and, if it is known, how long it will take.
        """

    @abstractmethod
    def load_judge(self, batch_size: int | None = None) -> Judge:
        """Load the model, or connect to it.

        Args:
            batch_size: The maximum number of images in a batch or in flight. None selects the backend's default.

        Returns:
            A judge that is ready to score.
        """

    def prepare_background_load(self, batch_size: int | None = None) -> BackgroundLoad | None:
        """Do the part of `load_judge` that changes process-wide state, such as torch's default dtype.

        Args:
            batch_size: As for `load_judge`.

        Returns:
            The rest of the load, or None if the judge must load after generation.
        """
        return None

    def fits_beside_generator(self) -> bool:
        """Return whether the judge and a full batch fit beside a generator that is loaded and has run a batch."""
        return False
