"""Image file formats and bit depths are converted to 8-bit RGB."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aurora.common.errors import InputError
from geneval2.images.loading import load_image, to_image
from tests.geneval2.image_sets import SOURCE, get_expected_levels, read_gray_levels


@pytest.mark.parametrize("suffix", ["avif", "gif", "jp2", "ppm", "qoi", "tga"])
def test_any_format_that_pillow_opens_is_read(suffix):
    SOURCE.mkdir()
    for index in range(6):
        Image.new("RGB", (8, 8), (20 * index,) * 3).save(SOURCE / f"{index}.{suffix}")
    assert np.allclose(read_gray_levels(), get_expected_levels(), atol=2)


GRAY_LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", GRAY_LEVELS.astype(np.uint16) * 257),
        ("a.pgm", GRAY_LEVELS.astype(np.uint16) * 257),
        ("a.tif", (GRAY_LEVELS.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GRAY_LEVELS.astype(np.int32) * 257),
        ("a.tif", GRAY_LEVELS.astype(np.int32)),
        ("a.tif", GRAY_LEVELS.astype(np.float32) / 255),
        ("a.tif", GRAY_LEVELS.astype(np.float32)),
    ],
)
def test_high_bit_depth_grayscale_is_scaled(name, pixels):
    Image.fromarray(pixels).save(name)
    for image in (load_image(Path(name)), to_image(Path(name).read_bytes(), ""), to_image(Image.open(name), "")):
        assert (np.asarray(image) == GRAY_LEVELS[..., None]).all()


@pytest.mark.parametrize("extremes", [(-1, 1), (0, 1.5), (0, 4000), (0, np.nan)])
def test_floats_of_unknown_range_are_rejected(extremes):
    Image.fromarray(np.array([extremes], np.float32)).save("a.tif")
    with pytest.raises(InputError, match="black and white are unknown"):
        load_image(Path("a.tif"))
