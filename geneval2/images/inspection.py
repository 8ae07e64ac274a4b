"""Detecting blank, identical and transparent images, and saving a preview of each."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.files import write_atomically
from aurora.common.hashing import hash_each_file
from aurora.common.image_io.file_discovery import IGNORE_MARKER_FILE
from aurora.common.logs import create_progress_bar
from aurora.common.threads import create_worker_pool
from geneval2.images.loading import decode_within_limits, drop_alpha

BLANK_RANGE = 8  # In a blank image, no channel varies by more levels than this. It allows for compression noise.
PREVIEW_SIDE = 512


@dataclass(frozen=True, kw_only=True)
class ImageProperties:
    file_sha256: str
    pixels_sha256: str  # The same for two files that decode to the same RGB pixels.
    blank: bool
    transparent: bool

    @property
    def preview_name(self) -> str:
        return get_preview_name(self.file_sha256)


@dataclass(frozen=True, kw_only=True)
class ImageCounts:
    """The number of scored images, and the numbers of those that may distort a score."""

    total: int
    blank: int
    identical: int  # Those with the same pixels as another. Blank images are counted only as blank.
    transparent: int

    def format_warning(self) -> str | None:
        kinds = {
            "blank": self.blank,
            "identical to another": self.identical,
            "transparent in some pixels, and the judge ignores the alpha channel": self.transparent,
        }
        findings = [f"{count} {'is' if count == 1 else 'are'} {kind}" for kind, count in kinds.items() if count]
        return f"Of the {self.total} images, {'; '.join(findings)}. All are scored as they are." if findings else None


def inspect_images(paths: Sequence[Path], preview_directory: Path) -> list[ImageProperties]:
    """Return each image's properties. Its JPEG preview caches them, so only an image that has none is decoded."""
    checksums = hash_each_file(paths)
    paths_by_checksum = dict(zip(checksums, paths, strict=True))

    def get_properties(checksum: str) -> ImageProperties:
        path = paths_by_checksum[checksum]
        preview_path = preview_directory / get_preview_name(checksum)
        with suppress(OSError, KeyError), Image.open(preview_path) as preview:
            return ImageProperties(**json.loads(preview.info["comment"]))
        return _save_preview(_decode_file(path, path), checksum, preview_path)

    with create_worker_pool() as pool:
        results = pool.map(get_properties, paths_by_checksum)
        progress = create_progress_bar(results, "Inspecting", total=len(paths_by_checksum), unit="image")
        by_checksum = dict(zip(paths_by_checksum, progress, strict=True))
    return [by_checksum[checksum] for checksum in checksums]


def decode_and_inspect(
    source: bytes | Image.Image, path: Path, checksum: str, preview_directory: Path | None
) -> Image.Image:
    """Return the RGB image of the file at `path`, from its content or pixels, and save any missing preview."""
    image = source if isinstance(source, Image.Image) else _decode_file(source, path)
    if preview_directory and not (preview_path := preview_directory / get_preview_name(checksum)).exists():
        _save_preview(image, checksum, preview_path)
    return drop_alpha(image)


def count_images(images: Sequence[ImageProperties]) -> ImageCounts:
    use_counts = Counter(image.pixels_sha256 for image in images if not image.blank)
    return ImageCounts(
        total=len(images),
        blank=sum(image.blank for image in images),
        identical=sum(count for count in use_counts.values() if count > 1),
        transparent=sum(image.transparent for image in images),
    )


def validate_distinct_images(
    images_by_seed: Sequence[Sequence[ImageProperties]], paths: Sequence[Sequence[Path]]
) -> None:
    """Reject a seed that is mostly one image, or mostly a copy of another seed. Both arguments are [seed][prompt].

    A safety filter produces many identical blank images, so those are rejected only if all images are blank.
    """
    for images, seed_paths in zip(images_by_seed, paths, strict=True):
        pixel_hashes = [image.pixels_sha256 for image in images]
        for pixel_hash, count in Counter(pixel_hashes).items():
            first = pixel_hashes.index(pixel_hash)
            is_dominant = count == len(images) if images[first].blank else count > len(images) / 2
            if count > 1 and is_dominant:
                raise InputError(
                    f"{count} of the {len(images)} prompts have the same image, {seed_paths[first]}. "
                    "Check the code that saved the images."
                )
    for seed, other_seed in combinations(range(len(images_by_seed)), 2):
        pairs = enumerate(zip(images_by_seed[seed], images_by_seed[other_seed], strict=True))
        copied = [index for index, (a, b) in pairs if a.pixels_sha256 == b.pixels_sha256 and not a.blank]
        if len(copied) > len(images_by_seed[seed]) / 2:
            raise InputError(
                f"Two seeds have the same image for {len(copied)} of {len(images_by_seed[seed])} prompts, such as "
                f"{paths[seed][copied[0]]} and {paths[other_seed][copied[0]]}. Give each seed once."
            )


def validate_repeated_files(paths: Sequence[Sequence[Path]], preview_directory: Path) -> None:
    """If some files are equal, run `validate_distinct_images` now, instead of after the judge has decoded them."""
    checksums = hash_each_file(path for seed_paths in paths for path in seed_paths)
    if len(set(checksums)) < len(checksums):
        validate_distinct_images([inspect_images(seed_paths, preview_directory) for seed_paths in paths], paths)


def get_preview_name(checksum: str) -> str:
    return f"{checksum[:20]}.jpg"


def _decode_file(source: Path | bytes, path: Path) -> Image.Image:
    try:
        return decode_within_limits(source)
    except (InputError, OSError, SyntaxError, ValueError) as error:  # Pillow raises SyntaxError for a malformed chunk.
        raise InputError(f"Can't decode {path}: {error}. Replace it, and rerun. Finished work is saved.") from error


def _save_preview(decoded: Image.Image, checksum: str, preview_path: Path) -> ImageProperties:
    """Inspect the image, and save its preview with the properties as its comment."""
    image = drop_alpha(decoded)
    pixels_hash = hashlib.sha256(repr(image.size).encode())
    pixels_hash.update(image.tobytes())
    properties = ImageProperties(
        file_sha256=checksum,
        pixels_sha256=pixels_hash.hexdigest(),
        blank=bool(np.ptp(image.getextrema(), axis=1).max() <= BLANK_RANGE),
        transparent=decoded.has_transparency_data and decoded.convert("RGBA").getchannel("A").getextrema()[0] != 255,
    )
    scale = min(1, PREVIEW_SIDE / max(image.size))
    size = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
    # Averaging whole pixels first is eight times as fast at 1024².
    preview = image.resize(size, reducing_gap=1) if scale < 1 else image
    with write_atomically(preview_path) as partial:
        if not (marker := preview_path.with_name(IGNORE_MARKER_FILE)).exists():
            marker.write_text("These are previews for reports. Score the originals.\n")
        preview.save(partial, "JPEG", quality=88, subsampling=0, comment=json.dumps(asdict(properties)))
    return properties
