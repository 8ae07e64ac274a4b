"""Encoding images into shards of latents, and checking beforehand that the codec can reconstruct them."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, islice, tee
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from aurora.checkpoints import CODEC_FILE
from aurora.common.devices import use_autocast
from aurora.common.errors import InputError, format_list
from aurora.common.files import copy_file, write_file, write_json
from aurora.common.image_io.entries import ImageEntry
from aurora.common.image_io.file_discovery import IGNORE_MARKER_FILE
from aurora.common.image_io.formats import encode_png
from aurora.common.logs import create_progress_bar
from aurora.data.dataset import CODEC_RECORD
from aurora.data.images import TrainingImages, crop_center
from aurora.data.shards import format_shard_name, write_shard
from aurora.networks.codecs import Codec
from aurora.networks.config import CELL_CODEC

logger = logging.getLogger(__name__)

SHARD_SIZE = 1000
HOLD_OUT_EVERY = 20
STAGING_DIRECTORY = ".unfinished"  # The trainer ignores directories whose names start with a dot.
HELD_OUT_DIRECTORY = "held-out"  # The held-out crops are also saved here as PNGs, as the reference images for FID.
PREVIEW_PATH = Path("reconstruction/preview.png")
SAMPLE_SIZE = 8
STREAM_LOOKAHEAD = 64  # A stream's sample comes from this many of its first images, which are buffered in memory.
POOL_SIZE = 4  # Pixels are average-pooled before comparison, because even a good autoencoder changes fine texture.
MIN_VARIANCE = 0.01  # A lower bound on an image's variance, so that invisible errors don't fail a nearly blank image.
MIN_EXPLAINED_VARIANCE = 0.8
Crop = tuple[np.ndarray, list[str]]  # (pixels, captions)


def _try_crop(entry: ImageEntry, size: int) -> Crop | InputError:
    try:
        return crop_center(entry, size), entry.captions
    except InputError as error:
        return InputError(str(error))  # The original's traceback would keep the decoded image in memory.


def validate_images(entries: list[ImageEntry]) -> None:
    """Raise an InputError that lists every entry with an unreadable image or no caption."""
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda entry: _try_crop(entry, 8), entries)
        progress = create_progress_bar(results, "Checking", total=len(entries), unit="image")
        errors = [str(result) for result in progress if isinstance(result, InputError)]
    if errors:
        raise InputError(f"{len(errors)} of {len(entries)} images are unusable (see --skip-bad):{format_list(errors)}")


def _crop_images(entries: Iterable[ImageEntry], size: int, skip_bad: bool) -> Iterator[Crop]:
    with ThreadPoolExecutor() as pool:
        for chunk in batched(entries, 64):
            for result in pool.map(lambda entry: _try_crop(entry, size), chunk):
                if not isinstance(result, InputError):
                    yield result
                elif skip_bad:
                    logger.warning("Skipped: %s", result)
                else:
                    raise InputError(f"{result} Remove it, or skip such images with aurora.prepare --skip-bad.")


def _group_crops(crops: Iterable[Crop]) -> Iterator[tuple[bool, list[Crop]]]:
    """Group crops into shards, and yield (is held out, crops). Every 20th is held out, up to one full shard."""
    training: list[Crop] = []
    held_out: list[Crop] = []
    for number, crop in enumerate(crops, start=1):
        if number % HOLD_OUT_EVERY == 0 and len(held_out) < SHARD_SIZE:
            held_out.append(crop)
        else:
            training.append(crop)
        if len(training) == SHARD_SIZE:
            yield False, training
            training = []
    if training:
        yield False, training
    if held_out:
        yield True, held_out


@torch.inference_mode()
def _encode_pixels(codec: Codec, pixels: np.ndarray, device: str, batch_size: int) -> np.ndarray:
    with use_autocast(torch.device(device)):
        batches = torch.from_numpy(pixels).permute(0, 3, 1, 2).split(batch_size)
        latents = torch.cat([codec.encode(batch.to(device) / 127.5 - 1).half().cpu() for batch in batches])
    if not latents.isfinite().all():
        raise InputError("The codec's encoder gave NaN or infinite latents. Check its weights.")
    return latents.numpy()


def encode_images(
    entries: Iterable[ImageEntry],
    output_directory: Path,
    codec_name: str,
    codec_path: Path,
    codec: Codec,
    size: int,
    device: str,
    batch_size: int,
    skip_bad: bool,
) -> int:
    """Encode images into shards, and return the image count. Shards are staged until all are written."""
    staging = output_directory / STAGING_DIRECTORY
    shutil.rmtree(staging / HELD_OUT_DIRECTORY, ignore_errors=True)
    staging.mkdir(parents=True, exist_ok=True)
    if codec_name == CELL_CODEC:
        copy_file(codec_path, output_directory / CODEC_FILE)
    else:
        (output_directory / CODEC_FILE).unlink(missing_ok=True)  # An interrupted run with another codec may leave it.
        write_json(output_directory / CODEC_RECORD, {"codec": codec_name})
    shard_paths: list[Path] = []
    image_count = 0
    total = len(entries) if isinstance(entries, Sized) else None
    with create_progress_bar(description="Encoding", total=total, unit="image", delay=0) as progress:
        for is_held_out, crops in _group_crops(_crop_images(entries, size, skip_bad)):
            pixels = np.stack([crop for crop, _ in crops])
            captions = [texts for _, texts in crops]
            # A staged shard is named for a hash of its inputs, so that a rerun can reuse it.
            description = json.dumps([str(codec_path.resolve()), len(shard_paths), captions]).encode()
            path = staging / f"{hashlib.sha256(description + pixels.tobytes()).hexdigest()}.npz"
            if not path.exists():
                write_shard(path, _encode_pixels(codec, pixels, device, batch_size), captions)
            if is_held_out:
                (staging / HELD_OUT_DIRECTORY).mkdir()
                for index, crop in enumerate(pixels):
                    Image.fromarray(crop).save(staging / HELD_OUT_DIRECTORY / f"{index}.png", compress_level=1)
                shard_paths.insert(0, path)  # The trainer holds out the first shard.
            else:
                shard_paths.append(path)
            image_count += len(crops)
            progress.update(len(crops))
    if not shard_paths:
        raise InputError("The source has no images.")
    if (staging / HELD_OUT_DIRECTORY).exists():
        (staging / HELD_OUT_DIRECTORY).rename(output_directory / HELD_OUT_DIRECTORY)
    for index, path in enumerate(shard_paths):
        path.rename(output_directory / format_shard_name("pictures", index, len(shard_paths)))
    shutil.rmtree(staging)
    return image_count


def sample_crops(entries: TrainingImages, size: int) -> tuple[list[np.ndarray], TrainingImages]:
    """Return a few crops, from across a list or from the start of a stream, and the entries with none consumed."""
    if isinstance(entries, list):
        stride = max(1, len(entries) // SAMPLE_SIZE)
        candidates: Iterator[ImageEntry] = chain(*(entries[start::stride] for start in range(stride)))
    else:
        lookahead, entries = tee(entries)
        candidates = islice(lookahead, STREAM_LOOKAHEAD)
    results = (_try_crop(entry, size) for entry in candidates)
    crops = (result[0] for result in results if not isinstance(result, InputError))  # Encoding reports the errors.
    return list(islice(crops, SAMPLE_SIZE)), entries


def compute_explained_variance(pixels: Tensor, decoded: Tensor) -> float:
    """Return the median fraction of an image's variance that its reconstruction explains. Pixels are from -1 to 1.

    Unlike PSNR, this doesn't reward an image for having little contrast.
    """
    original, reconstructed = (F.avg_pool2d(images, POOL_SIZE, ceil_mode=True) for images in (pixels, decoded))
    error = (original - reconstructed).square().mean((1, 2, 3))
    variance = original.var((2, 3), correction=0).mean(1).clamp(min=MIN_VARIANCE)
    return (1 - error / variance).nan_to_num(0).clamp(min=0).median().item()


def validate_codec(
    codec: Codec, crops: list[np.ndarray], output_directory: Path, device: str, allow_poor_codec: bool
) -> None:
    """Encode and decode `crops`, save a preview, and raise InputError if the reconstructions are poor."""
    if not crops:
        return
    pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.inference_mode(), use_autocast(torch.device(device)):
        decoded = torch.cat([codec.decode(codec.encode(crop.to(device))).float().cpu() for crop in pixels.split(1)])
    preview_path = output_directory / PREVIEW_PATH
    _save_preview(pixels, decoded, preview_path)
    explained = compute_explained_variance(pixels, decoded)
    message = f"The codec keeps {explained:.0%} of the variance of {len(crops)} of your images. See {preview_path}."
    if explained < MIN_EXPLAINED_VARIANCE and not allow_poor_codec:
        raise InputError(
            f"{message}\nThat is below {MIN_EXPLAINED_VARIANCE:.0%}, so a model would learn the reconstructions and "
            "not your images. The demo's codec fits only its synthetic images. Omit --run to train a new model, choose "
            "another --vae, or continue with --allow-poor-codec."
        )
    logger.info("%s", message)


def _save_preview(pixels: Tensor, decoded: Tensor, path: Path) -> None:
    """Save the images in a row, above their reconstructions."""
    grid = torch.cat([torch.cat(list(row), dim=2) for row in (pixels, decoded.nan_to_num())], dim=1)
    image = Image.fromarray(((grid + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
    write_file(path.with_name(IGNORE_MARKER_FILE), "This directory holds a preview, and is never read as data.\n")
    write_file(path, encode_png(image))
