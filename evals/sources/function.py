"""A user's function from prompts to images, as an image source.

Nothing shows when a function's weights change. So unless the user gives it a version, its images are cached under a
random attempt ID. A later call resumes an unfinished attempt only if the function still reproduces its images.
"""

import logging
import os
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np
from PIL import Image

from aurora.common.code_identity import PROJECT_PACKAGES, is_library_path
from aurora.common.distributed import DistributedContext
from aurora.common.files import read_json, write_json
from aurora.common.hashing import CacheKey, hash_file, hash_json
from aurora.common.image_io.headers import read_header
from aurora.common.records import parse_record, to_json
from aurora.common.user_code import UserEnvironment, UserFunction
from aurora.sampling.cost_model import LoadedModel
from evals.records.output_directory import get_default_directory
from evals.records.source import FunctionRecord
from evals.sources import ImageRequest, ImageRequests
from evals.sources.generated import GeneratedSource, validate_batch
from evals.sources.user_code import Seeding, detect_seeding, validate_settings
from geneval2.images.loading import to_image

logger = logging.getLogger(__name__)

# Increment this whenever a function would receive different seeds for the same run. tests/test_goldens.py checks it.
FUNCTION_VERSION = 1
# These field names are hashed into the cache key.
FUNCTION_FIELD = "the function or its version"
SEEDING_VERSION_FIELD = "the seeding's version"

UNFINISHED_FILE = "images/unfinished.json"  # Contains the ID of the unfinished attempt.
EVIDENCE_FILE = "evidence.json"
MAX_PIXEL_DIFFERENCE = 0.5  # The mean difference, out of 255, below which two images count as equal.


@dataclass(frozen=True)
class RecordedBatch:
    """One call of the function. It is repeated whole, because an image may depend on the rest of its batch."""

    requests: list[ImageRequest]
    paths: list[str]  # Relative to the run directory.


@dataclass(frozen=True)
class ResumeEvidence:
    module_checksums: dict[str, str]
    batches: list[RecordedBatch]  # The first and the latest, which have the shortest and the longest prompts so far.


@dataclass(eq=False)
class FunctionSource(GeneratedSource):
    has_known_weights = False

    generate: Callable[..., Any]
    name: str
    version: str | None
    device: str
    settings: Mapping[str, object] = field(default_factory=dict)  # Passed to `generate` as keywords.
    allows_refusals: bool = False
    is_imported: bool = False  # Whether `name` is the package.module:function of --generator.
    attempt: str | None = None  # The attempt ID, which is used only without a version.
    attempt_directory: Path | None = None  # The run directory in which the attempt began.
    environment: UserEnvironment = field(default_factory=UserEnvironment)

    def __post_init__(self) -> None:
        self.seeding = detect_seeding(self.generate)
        validate_settings(self.generate, self.settings, self.name)
        self.module_checksums = hash_user_modules() if self.version is None else {}

    @cached_property
    def record(self) -> FunctionRecord:
        seeded = self.seeding != Seeding.NONE
        identity = [self.name, self.attempt if self.version is None else self.version, seeded]
        return FunctionRecord(
            kind="function",
            name=self.name,
            version=self.version,
            seeded=seeded,
            settings=dict(self.settings),
            imported=self.is_imported,
            sha256=hash_json([*identity, self.settings] if self.settings else identity),
        )

    @property
    @override
    def identity(self) -> object:
        return [self.name, self.version, self.settings]

    @property
    @override
    def sweep_point(self) -> dict[str, Any]:
        return {"model": self.name, **self.settings}

    @override
    def get_key_fields(self) -> CacheKey:
        return {FUNCTION_FIELD: self.record.sha256, SEEDING_VERSION_FIELD: FUNCTION_VERSION}

    @override
    def get_default_directory(self) -> Path:
        """Return the same directory for a command's rerun, and a new one for each unversioned call of `evaluate`."""
        name = Path(self.name).name.replace(":", "-")
        if self.version is not None:
            return get_default_directory(name, self.record.sha256)
        key = hash_json([self.name, self.settings]) if self.is_imported else uuid.uuid4().hex
        return get_default_directory(name, key)

    @override
    def start_run(
        self, run_directory: Path, texts: Sequence[str], distributed: DistributedContext, is_official: bool = False
    ) -> None:
        def begin_attempt() -> str:
            attempt = self.attempt or self._find_resumable_attempt(run_directory) or uuid.uuid4().hex
            write_json(run_directory / UNFINISHED_FILE, attempt)
            return attempt

        if self.version is None:
            self.attempt = distributed.run_on_rank_zero(begin_attempt)
            self.attempt_directory = self.attempt_directory or run_directory.absolute()

    @override
    def finish_run(self, run_directory: Path) -> None:
        (run_directory / UNFINISHED_FILE).unlink(missing_ok=True)

    @override
    def record_batch(self, batch: ImageRequests) -> None:
        directory = self.attempt_directory
        if not directory:
            return
        # Another benchmark's images are in a sibling directory.
        latest = RecordedBatch(list(batch.values()), [os.path.relpath(path, directory) for path in batch])
        # The first call may have imported more modules. A file that was edited since keeps its old checksum.
        evidence = self._read_evidence(directory) or ResumeEvidence(hash_user_modules() | self.module_checksums, [])
        evidence = replace(evidence, batches=[*evidence.batches[:1], latest])
        write_json(self.get_image_directory(directory) / EVIDENCE_FILE, to_json(evidence))

    def _read_evidence(self, run_directory: Path) -> ResumeEvidence | None:
        path = self.get_image_directory(run_directory) / EVIDENCE_FILE
        return parse_record(ResumeEvidence, read_json(path), path) if path.exists() else None

    def _find_resumable_attempt(self, run_directory: Path) -> str | None:
        path = run_directory / UNFINISHED_FILE
        if not path.exists():
            return None
        previous = replace(self, attempt=parse_record(str, read_json(path), path))
        if not any(previous.get_image_directory(run_directory).glob("*.png")):
            return None
        if reason := previous._find_restart_reason(run_directory):
            logger.warning(
                f"The unfinished run in {run_directory} restarts, because {reason}. Its images are kept. "
                "A function that is given a version resumes without this check."
            )
            return None
        logger.info(f"Resuming the unfinished run in {run_directory}: {self.name} reproduces its images.")
        return previous.attempt

    def _find_restart_reason(self, run_directory: Path) -> str | None:
        """Return why this attempt's images may be another model's, or None if the evidence rules that out."""
        evidence = self._read_evidence(run_directory)
        is_confirmed = False
        for batch in evidence.batches if evidence else []:
            paths = [run_directory / path for path in batch.paths]
            if all(map(self._is_cached, paths, batch.requests)):  # The process may have died before writing the batch.
                prompts, seeds = zip(*batch.requests, strict=True)
                images = validate_batch(self._generate_batch(prompts, seeds), len(paths))
                if not _match_cached_images(images, paths, prompts):
                    return f"{self.name} doesn't reproduce its images"
                is_confirmed = True
        if not (evidence and is_confirmed):
            return "there is no evidence of which model generated its images"
        for name, checksum in hash_user_modules().items():
            if evidence.module_checksums.get(name, checksum) != checksum:
                return f"the module {name} has changed"
        return None

    @override
    def load_model(self, image_count: int) -> LoadedModel:
        return LoadedModel(self._generate_batch)

    def _generate_batch(self, prompts: Sequence[str], seeds: Sequence[int]) -> Any:
        from aurora.sampling.solver import derive_noise_seed

        if self.seeding == Seeding.NONE:
            return self._call_function(prompts)
        noise_seeds = [derive_noise_seed(prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        if self.seeding == Seeding.SINGLE:
            return [self._generate_image(prompt, seed) for prompt, seed in zip(prompts, noise_seeds, strict=True)]
        return self._call_function(prompts, seeds=noise_seeds)

    def _generate_image(self, prompt: str, seed: int) -> Image.Image | None:
        """Generate one image and decode it immediately, since the next call may reuse its file or buffer."""
        [image] = validate_batch(self._call_function([prompt], seed=seed), 1)
        return None if image is None else to_image(image, prompt)

    def _call_function(self, prompts: Sequence[str], **seeds: object) -> Any:
        function = UserFunction(self.generate, self.name, self.environment, self.is_imported)
        images = function.call_isolated(list(prompts), **seeds, **self.settings)
        if isinstance(images, list | tuple):  # Resolve paths in the function's own working directory.
            directory = self.environment.working_directory
            return [directory / image if isinstance(image, str | Path) else image for image in images]
        return images


def hash_user_modules() -> dict[str, str]:
    """Return the checksum of each loaded module that is not part of Python, of a library or of this package."""
    checksums = {}
    for name, module in list(sys.modules.items()):
        filename = getattr(module, "__dict__", {}).get("__file__")  # getattr(module, "__file__") would load a lazy one.
        if isinstance(filename, str) and name.partition(".")[0] not in PROJECT_PACKAGES:
            path = Path(filename)
            if not is_library_path(path) and path.is_file():
                checksums[name] = hash_file(path)
    return checksums


def _match_cached_images(images: Sequence[Any], paths: Sequence[Path], prompts: Sequence[str]) -> bool:
    """Return whether `images` equal those at `paths`. A refusal shows nothing about the model, so it is skipped."""
    matches = []
    for image, path, prompt in zip(images, paths, prompts, strict=True):
        if image is not None and not read_header(path).is_refusal:
            actual, expected = (np.asarray(to_image(each, prompt), float) for each in (image, path))
            matches.append(actual.shape == expected.shape and abs(actual - expected).mean() < MAX_PIXEL_DIFFERENCE)
    return bool(matches) and all(matches)
