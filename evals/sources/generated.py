"""The base class of sources that generate images, with its image cache, and detection of truncated prompts."""

import hashlib
import logging
import re
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, cast, override

from PIL import Image

from aurora.common.devices import get_compute_dtype
from aurora.common.errors import InputError, format_list
from aurora.common.files import write_file
from aurora.common.hashing import CacheKey, hash_json, record_cache_key
from aurora.common.image_io.formats import REFUSAL_COMMENT, add_png_checksum, encode_png, has_valid_png_checksum
from aurora.common.image_io.headers import read_header
from aurora.common.logs import ImageProgress
from aurora.common.memory import run_with_batch_backoff
from aurora.common.records import to_json
from aurora.common.threads import create_worker_pool
from aurora.sampling.cost_model import LoadedModel
from evals.records.output_directory import get_default_directory
from evals.records.source import ModelRecord
from evals.records.summary import RunQualifiers
from evals.sources import BatchListener, ImageRequest, ImageRequests, ImageSource, SavedImage
from geneval2.images.loading import to_image

logger = logging.getLogger(__name__)

KEYS_FILE = "keys.json"
# The names of cache key fields are hashed, so rewording one invalidates every cached image.
MODEL_FIELD = "the model"
DEVICE_FIELD = "the device"

_EXTRA_WORDS = " beside seven purple umbrellas"  # A tokenizer may drop an unknown letter, but not these words.
_LAST_LETTER = re.compile(r"\w\W*$")


def encode_refusal() -> bytes:
    return encode_png(Image.new("RGB", (64, 64), "gray"), REFUSAL_COMMENT)


def get_image_key(source_key: str, request: ImageRequest) -> str:
    """Return the key in an image's PNG checksum. `source_key` is also the name of the image's directory."""
    return hash_json([source_key, *request])


def validate_batch(images: Any, count: int) -> Any:
    if not hasattr(images, "__len__") or len(images) != count:
        raise InputError(f"The generator must return a list of {count} images for {count} prompts.")
    return images


class GeneratedSource(ImageSource):
    """Caches each image under `key`, so that a rerun generates only the missing ones."""

    can_generate = True
    device: str
    allows_refusals = False  # If true, a refused prompt scores 0. Otherwise it stops the run.

    @abstractmethod
    def load_model(self, image_count: int) -> LoadedModel:
        """Load the model for a job of `image_count` images."""

    @abstractmethod
    def get_key_fields(self) -> CacheKey:
        """Return everything that can change an image, apart from its prompt and seed."""

    def record_batch(self, batch: ImageRequests) -> None:
        """Called on rank 0 after each batch that produced an image."""

    @cached_property
    def key(self) -> str:
        return hash_json(self.get_key_fields())[:12]

    @property
    @override
    def identity(self) -> object:
        return self.key

    def describe_device(self) -> str:
        """Return the device type and dtype for the cache key. All GPUs are equivalent, so that ranks share a cache."""
        return "cpu" if self.device == "cpu" else f"cuda in {get_compute_dtype(self.device)}"

    @override
    def get_default_directory(self) -> Path:
        """Name the directory for the weights and settings alone, so that a library upgrade finds the same one."""
        record = cast(ModelRecord, self.record)
        name = Path(record.name).name + (f"-{record.ckpt}" if record.ckpt else "")
        return get_default_directory(name, hash_json([record.sha256, record.settings]))

    def get_image_directory(self, run_directory: Path) -> Path:
        return run_directory.absolute() / "images" / self.key

    @override
    def get_image_paths(self, run_directory: Path, texts: Sequence[str], seeds: Sequence[int]) -> dict[int, list[Path]]:
        directory = self.get_image_directory(run_directory)
        return {seed: [directory / f"{hash_json(text)[:16]}-seed{seed}.png" for text in texts] for seed in seeds}

    @override
    def was_refused(self, path: Path) -> bool:
        return self.allows_refusals and read_header(path).is_refusal

    @override
    def find_missing_images(self, requests: ImageRequests) -> list[Path]:
        """Return each path whose file is not exactly what this source wrote for that prompt and seed."""

        def is_done(path: Path) -> bool:
            return self._is_cached(path, requests[path]) and (self.allows_refusals or not read_header(path).is_refusal)

        with create_worker_pool() as pool:
            return [path for path, done in zip(requests, pool.map(is_done, requests), strict=True) if not done]

    def _is_cached(self, path: Path, request: ImageRequest) -> bool:
        """A run asks several times for each image, so a valid file is read again only if it has changed."""
        if not path.is_file():
            return False
        image_key = get_image_key(self.key, request)
        status = path.stat()
        state = (path, image_key, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        if state not in self._valid_file_states and has_valid_png_checksum(path.read_bytes(), image_key):
            self._valid_file_states.add(state)
        return state in self._valid_file_states

    @cached_property
    def _valid_file_states(self) -> set[tuple[object, ...]]:
        return set()

    @override
    def generate_images(
        self,
        requests: ImageRequests,
        batch_size: int | None = None,
        qualifiers: RunQualifiers = RunQualifiers(),
        is_rank_zero: bool = True,
        on_saved: BatchListener = lambda images: None,
    ) -> None:
        # Fill one directory at a time, in order. Batch prompts of similar length, which need the least padding.
        directories = list(dict.fromkeys(path.parent for path in requests))
        missing = self.find_missing_images(requests)
        missing.sort(key=lambda path: (directories.index(path.parent), len(requests[path].prompt)))
        if not missing:
            return
        if altered := [path for path in missing if path.exists() and not self._is_cached(path, requests[path])]:
            logger.warning(
                f"{len(altered)} cached images, such as {altered[0]}, are not the files that this model generated. "
                "They are generated again. To score images from elsewhere, use --images."
            )
        if is_rank_zero:
            for cache_directory in {path.parents[1] for path in missing}:
                has_other_images = any(directory.name != self.key for directory in cache_directory.glob("*/"))
                record_cache_key(cache_directory / KEYS_FILE, self.get_key_fields(), "images", has_other_images)
        self._generate_missing(requests, missing, batch_size, qualifiers, is_rank_zero, on_saved)

    def _generate_missing(
        self,
        requests: ImageRequests,
        missing: Sequence[Path],
        batch_size: int | None,
        qualifiers: RunQualifiers,
        is_rank_zero: bool,
        on_saved: BatchListener,
    ) -> None:
        model = self.load_model(len(missing))
        batch_size = batch_size or model.choose_batch_size(self.device)
        if is_rank_zero:
            model.log_plan(len(missing), batch_size, self.device)
        progress = ImageProgress("Generating", len(requests), len(requests) - len(missing), quiet=not is_rank_zero)

        indices = {path: index for index, path in enumerate(missing)}
        prepared: dict[tuple[Path, ...], Future[dict[str, Any]]] = {}  # For the next batch, unless its size changes.

        def prepare_batch(paths: Sequence[Path]) -> dict[str, Any]:
            return model.prepare([requests[path].prompt for path in paths], [requests[path].seed for path in paths])

        def generate_batch(paths: Sequence[Path]) -> list[Image.Image | None]:
            future = prepared.pop(tuple(paths), None)
            keywords = future.result() if future else prepare_batch(paths)
            start = indices[paths[-1]] + 1
            if next_paths := tuple(missing[start : start + len(paths)]):
                prepared[next_paths] = preparer.submit(prepare_batch, next_paths)
            prompts, seeds = zip(*(requests[path] for path in paths), strict=True)
            images = validate_batch(model.generate(prompts, seeds, **keywords), len(prompts))
            if model.returns_new_images:
                return images
            pairs = zip(images, prompts, strict=True)
            return [None if image is None else to_image(image, prompt) for image, prompt in pairs]

        def save_image(path: Path, image: Image.Image | None) -> SavedImage | None:
            png = encode_png(image, self.record.notice, to_json(qualifiers)) if image else encode_refusal()
            content = add_png_checksum(png, get_image_key(self.key, requests[path]))
            write_file(path, content)
            return SavedImage(path, hashlib.sha256(content).hexdigest(), image) if image else None

        # While a batch is generated, the previous one is written and the next one is prepared.
        with progress, create_worker_pool() as writers, ThreadPoolExecutor(1) as preparer:
            pending_writes: Iterable[SavedImage | None] = ()
            for paths, images in run_with_batch_backoff(generate_batch, missing, batch_size):
                saved = list(filter(None, pending_writes))  # Wait for the previous batch, and raise any error of it.
                pending_writes = writers.map(save_image, paths, images)
                if is_rank_zero and any(images):
                    self.record_batch({path: requests[path] for path in paths})
                progress.add_completed(len(paths))
                refused = [requests[path].prompt for path, image in zip(paths, images, strict=True) if image is None]
                if refused and not self.allows_refusals:
                    raise InputError(
                        f"The model gave no image for {refused[0]!r}. Rerun to retry. To score refused prompts as 0, "
                        "add --allow-refusals, or allow_refusals=True in Python. Finished images are cached."
                    )
                on_saved(saved)
            on_saved(list(filter(None, pending_writes)))


def find_truncated[T](
    texts: Iterable[str], encode: Callable[[str], T], are_equal: Callable[[T, T], bool], allows_identical: bool = False
) -> list[str]:
    """Return the texts whose encoding changes neither with more words nor without their last letter.

    Raises:
        InputError: If truncation gives two different texts the same encoding, unless `allows_identical` is set.
    """

    def is_truncated(text: str, encoding: T) -> bool:
        return all(are_equal(encoding, encode(other)) for other in (text + _EXTRA_WORDS, _LAST_LETTER.sub("", text)))

    def is_near_limit(text: str) -> bool:
        """Test the text at twice its length, which allows for texts that have more tokens per byte than others."""
        try:
            return is_truncated(f"{text} {text}", encode(f"{text} {text}"))
        except InputError:  # Some pipelines reject a long prompt instead of truncating it.
            return True

    # A text encoder can have billions of parameters, so bisection skips the texts that are far below the limit.
    by_length = sorted(set(texts), key=lambda text: (len(text.encode()), text))
    candidates = by_length[bisect_left(by_length, True, key=is_near_limit) :]

    truncated = []
    identical_texts: set[str] = set()
    previous: tuple[str, T] | None = None
    for text in sorted(candidates):  # Truncation keeps a prefix, so texts with equal encodings are adjacent.
        encoding = encode(text)
        if is_truncated(text, encoding):
            truncated.append(text)
            if previous and are_equal(previous[1], encoding):
                identical_texts |= {previous[0], text}
        if identical_texts and not allows_identical:
            raise InputError(
                "The text encoder truncates these two prompts to the same input, so the model can't tell them "
                f"apart:{format_list([_abbreviate_text(each) for each in sorted(identical_texts)])}\n"
                "Shorten the prompts or rewrites, or raise a pipeline's max_sequence_length with --pipeline-args."
            )
        previous = (text, encoding)
    if identical_texts:
        logger.warning(f"The text encoder truncates {len(identical_texts)} prompts to the same input as another.")
    return truncated


def _abbreviate_text(text: str) -> str:
    return repr(text if len(text) <= 120 else f"{text[:50]}…{text[-60:]}")
