"""Supplying a judge with decoded images, from memory or from worker threads. Each decode also yields the preview."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from aurora.common.errors import InputError
from aurora.common.hashing import hash_each_file
from aurora.common.threads import map_ahead
from geneval2.images.inspection import decode_and_inspect
from geneval2.judges import JudgeRequest
from geneval2.prompts.schema import Atom

MAX_QUEUED_BYTES = 64 << 20  # Of images that are decoded ahead of the judge.
MAX_QUEUED_IMAGES = 64
MAX_BUFFERED_BYTES = 512 << 20  # Of generated images that wait for the judge: 2,048 at 256², or 128 at 1024².


class ImageTransform(NamedTuple):
    """A benchmark's change to each image before the judge sees it."""

    name: str  # Part of each answer's cache key, so it must change whenever `apply` does.
    apply: Callable[[Image.Image], Image.Image]  # From RGB to RGB. It runs on worker threads, and keeps its argument.


class ImageQuestions(NamedTuple):
    """An image file, and what the judge is asked about it."""

    path: Path
    atoms: Sequence[Atom]
    preview_directory: Path | None = None
    transform: ImageTransform | None = None


def count_image_bytes(image: Image.Image) -> int:
    return 4 * image.width * image.height  # Pillow pads each RGB pixel to four bytes.


def load_ahead[T](load: Callable[[T], JudgeRequest], items: Iterable[T]) -> Iterator[JudgeRequest]:
    """Like `map`, on worker threads and with a bound on the memory of the images that wait."""
    return map_ahead(
        load, items, lambda request: min(MAX_QUEUED_IMAGES, MAX_QUEUED_BYTES // count_image_bytes(request.image))
    )


class ImageBuffer:
    """Generated images that the judge hasn't seen yet, by the checksum of their files."""

    def __init__(self) -> None:
        self._images: dict[str, Image.Image] = {}
        self._checksums: dict[Path, str] = {}

    def add_image(self, path: Path, checksum: str, image: Image.Image) -> None:
        self._images[checksum] = image
        self._checksums[path] = checksum

    def __contains__(self, path: Path) -> bool:
        return self._checksums.get(path) in self._images

    def remove_all(self) -> None:
        self._images.clear()
        self._checksums.clear()

    def hash_files(self, paths: Sequence[Path]) -> list[str]:
        """Return each file's checksum, without reading those whose images are in the buffer."""
        unknown = [path for path in paths if path not in self]
        checksums = self._checksums | dict(zip(unknown, hash_each_file(unknown), strict=True))
        return [checksums[path] for path in paths]

    @property
    def is_full(self) -> bool:
        return sum(map(count_image_bytes, self._images.values())) >= MAX_BUFFERED_BYTES

    def load_request(self, item: ImageQuestions, checksum: str) -> JudgeRequest:
        """Take the image whose file has `checksum` out of the buffer, or else decode that file."""
        source = self._images.pop(checksum, None) or item.path.read_bytes()
        if isinstance(source, bytes) and hashlib.sha256(source).hexdigest() != checksum:
            # Its answers would be cached under the earlier file's key.
            raise InputError(f"{item.path} changed during the run. Rerun the command to score the new file.")
        image = decode_and_inspect(source, item.path, checksum, item.preview_directory)
        return JudgeRequest(item.transform.apply(image) if item.transform else image, item.atoms)
