"""Encode your images and captions as shards for aurora.train --data."""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from aurora.checkpoints import find_codec, read_config, resolve_codec_name
from aurora.common.cli import run_command
from aurora.common.devices import choose_device, get_default_batch_size
from aurora.common.errors import InputError
from aurora.networks.config import FLUX2_DECODER

DEFAULT_SIZE = 256  # The image size in Aurora's model card.


@dataclass(frozen=True)
class Options:
    source: tyro.conf.Positional[str]
    """A directory of images with .txt captions or with a metadata.csv or metadata.jsonl. It can also be such a
    table, a zip or tar of such a directory, an evaluation's run directory, or anything that `datasets` loads."""
    out: Path
    """The output directory for the shards."""
    run: Path | None = None
    """Use this training run's codec and image size, to fine-tune it."""
    vae: str | None = None
    """The autoencoder: flux2 (the default), flux or dc-ae, or the Hub name or directory of one of those types."""
    size: int | None = None
    """The side length of the center crop; by default 256."""
    image_column: str | None = None
    """The column of images. By default the one called image, file_name, jpg, png or webp."""
    caption_columns: tuple[str, ...] = ()
    """The columns of captions. By default the one called text, caption, captions, prompt or txt."""
    subset: str | None = None
    """A dataset's configuration."""
    split: str = "train"
    """The split to read, if a dataset, a table or subdirectory names divide the images."""
    skip_bad: bool = False
    """Report and skip images that can't be read or have no caption, instead of stopping."""
    allow_poor_codec: bool = False
    """Continue even if the codec reconstructs the images poorly."""
    batch_size: int | None = None
    """The number of images to encode at once; by default 8 on a CPU and 50 on a GPU."""
    device: str | None = None
    """cpu, cuda or cuda:N; by default the GPU if there is one."""


def main(options: Options) -> None:
    from aurora.common.image_io.entries import Columns
    from aurora.data.encoding import STAGING_DIRECTORY, encode_images, sample_crops, validate_codec, validate_images
    from aurora.data.images import find_training_images
    from aurora.networks.codecs import load_codec

    out = options.out
    device = choose_device(options.device)
    if options.run and (options.vae or options.size):
        raise InputError("--run sets the codec and the size. Omit --vae and --size.")
    if options.batch_size is not None and options.batch_size < 1:
        raise InputError(f"--batch-size must be at least 1, not {options.batch_size}.")
    if any(out.glob("*.npz")) or (any(out.glob("codec.*")) and not (out / STAGING_DIRECTORY).exists()):
        raise InputError(f"{out} already holds prepared data. Choose another --out.")
    columns = Columns(options.image_column, options.caption_columns)
    entries = find_training_images(options.source, columns, options.subset, options.split)
    if isinstance(entries, list) and not options.skip_bad:
        validate_images(entries)

    base_directory = options.run or Path()
    model_config = read_config(options.run) if options.run else None
    codec_name = resolve_codec_name(
        model_config.codec if model_config else options.vae or FLUX2_DECODER, base_directory
    )
    codec_path = find_codec(base_directory, codec_name)
    codec = load_codec(codec_name, codec_path).to(device)
    if model_config:
        size = model_config.denoiser.grid * codec.stride
    else:
        size = DEFAULT_SIZE if options.size is None else options.size
    if size < 1 or size % codec.stride:
        raise InputError(f"--size must be a multiple of {codec.stride}, not {size}.")

    crops, entries = sample_crops(entries, size)
    validate_codec(codec, crops, out, device, options.allow_poor_codec)
    batch_size = options.batch_size or get_default_batch_size(device)
    image_count = encode_images(entries, out, codec_name, codec_path, codec, size, device, batch_size, options.skip_bad)
    print(f"Wrote {image_count:,} images to {out}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
