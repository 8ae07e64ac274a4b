"""Grids of 2×2 images, as OneIG-Bench and DPG-Bench store them: cutting, pasting, encoding and recognizing them."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from aurora.common.errors import InputError
from aurora.common.files import write_file
from aurora.common.hashing import hash_json
from aurora.common.image_io.formats import add_png_checksum, encode_png, has_valid_png_checksum
from aurora.common.image_io.headers import ImageHeader, encode_exif
from aurora.common.threads import create_worker_pool
from geneval2.images.loading import decode_within_limits, drop_alpha

ImageLayout = Literal["grids", "separate"]

TILE_COUNT = 4
WEBP_QUALITY = 80  # Pillow's default, which OneIG-Bench's generation script uses.
MAX_INSPECTED_FILE_COUNT = 16
MIN_INSPECTED_SIDE = 16
# One pixel difference clearly exceeds another if it is above this multiple of it, plus this many levels.
CONTRAST_FACTOR = 3
CONTRAST_LEVELS = 4


def load_grid(source: Path | bytes) -> Image.Image:
    """Decode a grid without its EXIF rotation, which the official scripts ignore."""
    with Image.open(BytesIO(source) if isinstance(source, bytes) else source) as image:
        image.getexif().pop(ExifTags.Base.Orientation, None)
        grid = decode_within_limits(image)
    return grid.convert("RGBA" if grid.has_transparency_data else "RGB")


def cut_grid(grid: Image.Image) -> list[Image.Image]:
    """Return the tiles in row-major order. An odd last row or column of pixels belongs to none."""
    width = grid.width // 2
    height = grid.height // 2
    if not (width and height):
        raise InputError(f"An image of {grid.width}×{grid.height} pixels can't be a 2×2 grid.")
    return [grid.crop((left, top, left + width, top + height)) for top in (0, height) for left in (0, width)]


def paste_grid(tiles: Sequence[Image.Image | None]) -> Image.Image | None:
    """Invert `cut_grid`. A tile that is None becomes black. Return None if the other tiles differ in size."""
    sizes = {tile.size for tile in tiles if tile} or {(MIN_INSPECTED_SIDE, MIN_INSPECTED_SIDE)}
    if len(sizes) > 1:
        return None
    [(width, height)] = sizes
    grid = Image.new("RGB", (2 * width, 2 * height))
    for index, tile in enumerate(tiles):
        if tile:
            grid.paste(drop_alpha(tile), (index % 2 * width, index // 2 * height))
    return grid


def is_black(image: Image.Image) -> bool:
    return drop_alpha(image).getbbox() is None


def encode_with_header(image: Image.Image, header: ImageHeader) -> bytes:
    """Encode a PNG that keeps the comment and the qualifiers of `header`."""
    return encode_png(image, header.comment, json.loads(header.qualifiers_json or "{}"))


def encode_webp(grid: Image.Image, header: ImageHeader, lossless: bool) -> bytes:
    buffer = BytesIO()
    grid.save(buffer, "WEBP", quality=WEBP_QUALITY, lossless=lossless, exif=encode_exif(header))
    return buffer.getvalue()


def get_decoded_tile_paths(paths: Sequence[Path]) -> list[Path]:
    """Return where to cache the tiles of the lossy grid of `paths`: in a sibling of their directory."""
    directory = paths[0].parent.with_name(hash_json([paths[0].parent.name, "decoded tiles"])[:12])
    stem = hash_json([path.name for path in paths])[:16]
    return [directory / f"{stem}-tile{index}.png" for index in range(TILE_COUNT)]


def has_cached_tiles(paths: Sequence[Path], cache_key: str) -> bool:
    return all(
        path.is_file() and has_valid_png_checksum(path.read_bytes(), f"{cache_key}/{index}")
        for index, path in enumerate(paths)
    )


def write_tiles(paths: Sequence[Path], pngs: Sequence[bytes], cache_key: str) -> None:
    for index, (path, png) in enumerate(zip(paths, pngs, strict=True)):
        write_file(path, add_png_checksum(png, f"{cache_key}/{index}"))


def detect_layout(image: Image.Image) -> ImageLayout | None:
    """Classify an image by the pixels on both sides of its center lines. Flat or noisy content gives None."""
    if min(image.size) < MIN_INSPECTED_SIDE:
        return None
    pixels = np.asarray(drop_alpha(image))
    layouts = {_classify_center_line(pixels), _classify_center_line(pixels.swapaxes(0, 1))}
    if "separate" in layouts:  # This includes a strip of 1×4 images, which is continuous along one axis.
        return "separate"
    return "grids" if layouts == {"grids"} else None


def _classify_center_line(rows: np.ndarray) -> ImageLayout | None:
    def compute_difference(*pairs: tuple[int, int]) -> float:
        return float(np.mean([np.abs(rows[first].astype(int) - rows[second]) for first, second in pairs]))

    center = len(rows) // 2
    across_center = compute_difference((center - 1, center))
    adjacent = compute_difference((center - 4, center - 3), (center + 2, center + 3))
    # In a grid, these are the opposite edges of a tile, which differ about as much as the edges of two tiles.
    distant = compute_difference((0, center - 1), (center, 2 * center - 1))
    if across_center > CONTRAST_FACTOR * adjacent + CONTRAST_LEVELS:
        return "grids"
    return "separate" if distant > CONTRAST_FACTOR * across_center + CONTRAST_LEVELS else None


def infer_layout(paths: Sequence[Path], is_official_layout: bool) -> ImageLayout:
    """Return the layout that the files' names imply. Raise InputError if a sample of their pixels contradicts it."""
    sample = paths[:: math.ceil(len(paths) / MAX_INSPECTED_FILE_COUNT)]
    with create_worker_pool() as pool:
        layouts = list(pool.map(lambda path: detect_layout(load_grid(path)), sample))
    expected: ImageLayout = "grids" if is_official_layout else "separate"
    other: ImageLayout = "separate" if is_official_layout else "grids"
    counts = Counter(layouts)
    if counts[other] > counts[expected] and counts[other] >= len(sample) / 4:
        names = "are named like the official 2×2 grids" if is_official_layout else "are arranged as separate images"
        pixels = "are continuous across a center line" if is_official_layout else "have the seams of a 2×2 grid"
        raise InputError(
            f"The --images {names}, but {counts[other]} of the {len(sample)} that were inspected {pixels}, such as "
            f"{sample[layouts.index(other)]}. Add --image-layout grids if each file holds 2×2 images, or "
            "--image-layout separate if it holds one."
        )
    return expected
