"""Compute FID and CMMD between two sets of images."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from aurora.common.cli import run_command
from aurora.common.devices import choose_device
from aurora.common.errors import InputError, format_list
from aurora.common.image_io.archives import count_packed_images, unpack_rows
from aurora.common.image_io.collection import exclude_refusals, open_image_collection
from aurora.common.image_io.directories import ImageDirectory
from aurora.common.image_io.entries import Columns, ImageEntry, get_image_path
from aurora.common.image_io.file_discovery import log_unused_files
from aurora.common.image_io.headers import read_entry_headers
from geneval2.images.loading import find_unreadable_images

logger = logging.getLogger(__name__)

MIN_IMAGE_COUNT = 2


@dataclass(frozen=True)
class Options:
    directories: tyro.conf.Positional[tuple[Path, Path]]
    """The two directories of images. Either can also be a run directory, an archive, Parquet, a table or a map."""
    features: str | None = None
    """A CLIP or DINOv2 model to use instead of Inception and CLIP, such as facebook/dinov2-small. The metrics are
    then named after it."""
    device: str | None = None
    """The device: cpu, cuda or cuda:N. The default is CUDA if it is available."""


def _accepts_loose_images(directory: ImageDirectory, entries: Sequence[ImageEntry]) -> bool:
    """Reject loose images beside a larger packed set, since either could be the one that the user means."""
    image_count = len(directory.images)
    if image_count >= MIN_IMAGE_COUNT and count_packed_images(directory.packed, image_count + 1) > image_count:
        raise InputError(
            f"{directory.root} has {image_count} loose images, and more in archives or data files. Give the path of "
            f"one set, or move the other away:{format_list(list(map(str, directory.packed)), 5)}"
        )
    return image_count >= MIN_IMAGE_COUNT


def list_images(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Each set needs at least {MIN_IMAGE_COUNT} images.")
    columns = Columns(is_expected=lambda text: False, requires_captions=False)
    source = open_image_collection(path, columns, _accepts_loose_images)
    if source.directory and not source.shards:  # A directory may be a sample of the set that its table lists.
        listed = [entry for entry in source.entries if isinstance(entry.image, Path)]
        absent = {entry.image for entry in listed if not os.path.lexists(entry.image)}
        log_unused_files(sorted(absent), "a table lists them, but they don't exist")
        source = source._replace(entries=[entry for entry in listed if entry.image not in absent])
    entries = source.exclude_unlisted() + unpack_rows(source.shards, columns)
    paths = list(map(get_image_path, exclude_refusals(entries, read_entry_headers(entries))))
    if len(paths) < MIN_IMAGE_COUNT:
        raise InputError(f"Each set needs at least {MIN_IMAGE_COUNT} images, and {path} has {len(paths)}.")
    if errors := [f"{file}: {reason}" for file, reason in find_unreadable_images(paths).items()]:
        raise InputError(f"Can't read {len(errors)} images:{format_list(errors)}")
    return paths


def main(options: Options) -> None:
    first, second = (list_images(directory) for directory in options.directories)

    from evals.image_quality.metrics import ImageQualityMetrics

    metrics = ImageQualityMetrics(options.features, choose_device(options.device))
    distances = metrics.compute_distances(metrics.extract_features(first), metrics.extract_features(second))
    for name, value in distances.items():
        print(f"{name}: {value:.4f}")
    logger.info(f"From {len(first)} and {len(second)} images. Compare metrics only at equal counts.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
