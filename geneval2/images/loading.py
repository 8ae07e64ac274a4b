"""Loading images for a judge, from files (as the official script does) or from arrays and tensors."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.image_io.formats import decode_image
from aurora.common.threads import create_worker_pool

MAX_SIDE = 8192
MAX_BYTES = 512 << 20
MAX_ASPECT = 200  # This is Qwen3-VL's limit.


def _validate_size(image: Image.Image) -> None:
    if max(image.size) > min(MAX_SIDE, MAX_ASPECT * min(image.size)):
        raise InputError(
            f"it is {image.width}×{image.height}; the limits are {MAX_SIDE} pixels a side and {MAX_ASPECT} to 1"
        )


def decode_within_limits(source: Path | bytes | Image.Image) -> Image.Image:
    """Decode an image, keeping its transparency. One that exceeds the size limits raises InputError."""
    if isinstance(source, Path) and source.stat().st_size > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    return decode_image(source, _validate_size)


def load_image(source: Path | bytes | Image.Image) -> Image.Image:
    """Apply the EXIF rotation and drop the alpha channel, like `transformers.image_utils.load_image`."""
    return drop_alpha(decode_within_limits(source))


def drop_alpha(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" and not image.has_transparency_data else image.convert("RGB")


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Read (width, height) from the file's header. Return None if there is no such image yet."""
    try:
        with Image.open(path) as image:
            return image.size
    except OSError:
        return None


def _convert_array(image: Any) -> Image.Image:
    if hasattr(image, "detach"):  # A tensor, which may be on a GPU or in bfloat16.
        image = (image.detach().float() if image.is_floating_point() else image).cpu()
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] == 3 and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)  # (3, height, width) -> (height, width, 3)
    if array.ndim != 3 or array.shape[2] not in (3, 4) or array.shape[0] <= 4:  # 4 channels first could be latents.
        raise InputError(f"its shape is {array.shape}, not (3, height, width) or (height, width, 3 or 4)")
    if array.dtype.kind == "f" and ((array >= -0.01) & (array <= 1.01)).all():
        array = (array.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise InputError(f"it has {array.dtype} from {array.min()} to {array.max()}, not uint8 or floats from 0 to 1")
    return Image.fromarray(array)


def to_image(image: Any, description: str) -> Image.Image:
    """Convert a PIL image, a path, encoded bytes, an array or a tensor to RGB. `description` names it in errors."""
    try:
        if isinstance(image, str | Path):
            return load_image(Path(image))
        if isinstance(image, bytes | bytearray):
            return load_image(bytes(image))
        return load_image(image if isinstance(image, Image.Image) else _convert_array(image))
    except (InputError, OSError, TypeError, ValueError) as error:
        raise InputError(f"Can't use the image for {description!r}: {error}.") from error


def _is_intact_png(path: Path) -> bool:
    """Return whether the file is a plain PNG within the limits, whose checksums hold. This decodes no pixel."""
    with suppress(Exception), Image.open(path) as image:  # Decoding finds the cause of any error.
        _validate_size(image)
        is_plain = image.format == "PNG" and image.mode in ("RGB", "RGBA", "L", "P") and "exif" not in image.info
        if is_plain and path.stat().st_size <= MAX_BYTES:
            image.verify()
            return True
    return False


def find_unreadable_images(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the error for each file that is missing, too large or damaged.

    Only PNG has checksums, so a file of another format is decoded.
    """

    def get_load_error(path: Path) -> str | None:
        try:
            if not _is_intact_png(path):
                load_image(path)
        except FileNotFoundError:
            return "missing"
        except Exception as error:  # A corrupt header or EXIF block can raise nearly anything.
            return str(error)
        return None

    with create_worker_pool() as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_SIDE is a lower limit.
        return {path: error for path, error in zip(paths, pool.map(get_load_error, paths), strict=True) if error}
