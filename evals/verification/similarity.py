"""The distance between a stored image and one that was generated again. scripts/check_verification.py measures it."""

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 64  # Rounding changes fine texture far more than it changes the composition.
MIN_CONTRAST = 8.0  # In levels out of 255. Without this floor, two nearly blank images would be far apart.


def compute_image_distance(first: Image.Image, second: Image.Image) -> float:
    """Return the RMS difference of two RGB images relative to their contrast: 0 if equal, and about 1 if unrelated."""
    if first.size != second.size:
        return np.inf
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    pixels = np.array([image.resize(size, Image.Resampling.BOX) for image in (first, second)], float)  # (2, h, w, 3)
    contrast = np.sqrt(pixels.var(axis=(1, 2)).mean(-1).sum())
    return float(np.sqrt(np.square(pixels[0] - pixels[1]).mean()) / max(contrast, MIN_CONTRAST))
