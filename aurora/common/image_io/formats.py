"""Decoding any image format that Pillow opens, and encoding generated images as PNGs with metadata and a checksum."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo, putchunk

from aurora.common.errors import InputError

COMMENT_KEY = "Comment"
# The comment of the gray PNG that replaces a refused image. Cached PNGs store it, so it must not change.
REFUSAL_COMMENT = "The model refused this prompt."
QUALIFIERS_KEY = "geneval2"  # The text chunk that holds a generated image's `RunQualifiers` as JSON.
FLOAT_TOLERANCE = 0.01
# A float image whose maximum is between 1 and this is ambiguous: it overshoots 0 to 1, or is dark in 0 to 255.
MIN_PEAK_OF_255 = 16
_END_CHUNK_BYTES = 12
_CHECKSUM_PREFIX = b"Seal\0"  # The keyword of the checksum's text chunk, and its terminator.
_CHECKSUM_CHUNK_BYTES = 12 + len(_CHECKSUM_PREFIX) + 64


def decode_image(
    source: Path | bytes | Image.Image, validate_header: Callable[[Image.Image], None] = lambda image: None
) -> Image.Image:
    """Decode to 8 bits per channel, with the EXIF rotation applied and transparency kept.

    `validate_header` runs before any pixel is decoded.
    """
    if isinstance(source, Image.Image):
        validate_header(source)
        return _to_8_bits(ImageOps.exif_transpose(source), source.format)
    try:
        with Image.open(BytesIO(source) if isinstance(source, bytes) else source) as image:
            return decode_image(image, validate_header)
    except Image.UnidentifiedImageError as error:
        raise InputError(
            "it is not an image that Pillow can open; it may be empty, corrupt, a Git LFS pointer, or in a format that "
            "needs a plugin"
        ) from error


def _to_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    """Scale 16-bit, 32-bit and float grayscale images, which Pillow's `convert` would clip to white or black."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    low = values.min()
    high = values.max()
    is_float = image.mode == "F"
    is_16_bit = image.mode.startswith("I;16") or file_format == "PPM"  # Pillow opens a 16-bit PGM as 32-bit.
    if is_float and low >= -FLOAT_TOLERANCE and high <= 1 + FLOAT_TOLERANCE:
        scaled = (values.clip(0, 1) * 255).round()
    elif is_float and low >= 0 and MIN_PEAK_OF_255 <= high <= 255:
        scaled = values.round()
    elif not is_float and low >= 0 and high < 1 << 16:
        scaled = values >> 8 if is_16_bit or high > 255 else values
    else:
        raise InputError(f"its values run from {low:g} to {high:g}, so black and white are unknown; save it in 8 bits")
    return Image.fromarray(scaled.astype(np.uint8))


def encode_png(image: Image.Image, comment: str | None = None, qualifiers: Mapping[str, object] = {}) -> bytes:
    """Encode `image` with `comment`, and with the entries of `qualifiers` that are truthy."""
    info = PngInfo()
    buffer = BytesIO()
    if comment:
        info.add_text(COMMENT_KEY, comment)
    if truthy := {name: value for name, value in qualifiers.items() if value}:
        info.add_text(QUALIFIERS_KEY, json.dumps(truthy))
    # Every setting is lossless. On photographs, run-length matching is both faster and smaller than zlib's level 1.
    image.save(buffer, "PNG", pnginfo=info, compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def add_png_checksum(png: bytes, cache_key: str) -> bytes:
    """Append a text chunk with the SHA-256 of `cache_key` and the file's content."""
    body = png[:-_END_CHUNK_BYTES]
    chunk = BytesIO()
    putchunk(chunk, b"tEXt", _CHECKSUM_PREFIX + hashlib.sha256(cache_key.encode() + body).hexdigest().encode())
    return body + chunk.getvalue() + png[-_END_CHUNK_BYTES:]


def has_png_checksum(png: bytes) -> bool:
    """Return whether `add_png_checksum` wrote the file, whether or not the checksum is still valid."""
    return _CHECKSUM_PREFIX in png[-_CHECKSUM_CHUNK_BYTES - _END_CHUNK_BYTES :]


def has_valid_png_checksum(png: bytes, cache_key: str) -> bool:
    """Return False for a file that was truncated, edited, or written for another `cache_key`."""
    without_checksum = png[: -_CHECKSUM_CHUNK_BYTES - _END_CHUNK_BYTES] + png[-_END_CHUNK_BYTES:]
    return add_png_checksum(without_checksum, cache_key) == png
