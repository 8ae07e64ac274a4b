"""Supplied images in zip and tar archives, WebDataset shards and Parquet files."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.image_io import archives
from geneval2.images.matching import find_images
from tests.geneval2.image_sets import (
    CAPTION_FILES,
    REVERSED_CAPTIONS,
    SOURCE,
    SUBSET,
    TEXTS,
    get_expected_levels,
    read_gray_levels,
    write_files,
    write_image,
    write_set,
)

pytestmark = pytest.mark.usefixtures("isolated_image_cache")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_archive_cache_is_content_addressed(kind):
    write_set("{i}_{s}.png", 2)
    write_files({"__MACOSX/._0_0.png": "x"})
    archive = Path(shutil.make_archive("packed", kind, ".", "set"))
    assert read_gray_levels(archive) == get_expected_levels(2)
    paths = find_images(archive, SUBSET)
    assert find_images(Path(shutil.copy(archive, f"copy-{archive.name}")), SUBSET) == paths
    archive.write_bytes(archive.read_bytes()[:700])
    with pytest.raises(InputError, match="Can't unpack|no images"):
        read_gray_levels(archive)


@pytest.mark.parametrize("kind", ["gztar", "bztar"])
def test_corrupt_compressed_tar_is_rejected(kind):
    SOURCE.mkdir()
    for index, noise in enumerate(np.random.default_rng(0).integers(0, 256, (6, 256, 256, 3), np.uint8)):
        Image.fromarray(noise).save(SOURCE / f"{index}.bmp")
    archive = Path(shutil.make_archive("packed", kind, "set"))
    data = bytearray(archive.read_bytes())
    data[-100_000] ^= 1
    archive.write_bytes(data)
    with pytest.raises(InputError, match="Can't unpack .* damaged"):
        read_gray_levels(archive)


def test_webdataset_shards_are_one_set():
    Path("shards").mkdir()
    write_set("{back}.png")
    write_files(CAPTION_FILES["json"])
    for shard in range(2):
        with tarfile.open(f"shards/{shard:05}.tar", "w") as tar:
            for number in range(3):
                for suffix in ("png", "json"):
                    tar.add(SOURCE / f"{3 * shard + number}.{suffix}", f"{number:09}.{suffix}")
    assert read_gray_levels("shards") == get_expected_levels()


def test_archive_stays_within_its_directory_and_limits(monkeypatch):
    with zipfile.ZipFile("outside.zip", "w") as archive:
        archive.writestr("../0.png", "x")
    with pytest.raises(InputError, match="leads outside"):
        read_gray_levels("outside.zip")
    write_set("{i}.png")
    monkeypatch.setattr(archives, "MAX_BYTES", 200)
    with pytest.raises(InputError, match="Unpack it yourself"):
        read_gray_levels(shutil.make_archive("packed", "zip", "set"))
    assert not list(Path().glob("cache/**/*.png"))


def test_parquet_with_image_bytes_or_paths_is_read():
    import datasets

    write_set("{back}.png")
    images = [{"bytes": (SOURCE / name).read_bytes(), "path": name} for name in REVERSED_CAPTIONS]
    table = datasets.Dataset.from_dict({"image": images, "prompt": TEXTS}).cast_column("image", datasets.Image())
    table.select([3, 1, 0, 5, 4, 2]).to_parquet("data [1]/train.parquet")
    assert read_gray_levels("data [1]/train.parquet") == read_gray_levels("data [1]") == get_expected_levels()
    table.save_to_disk("saved")
    assert read_gray_levels("saved") == get_expected_levels()
    table.remove_columns("prompt").to_parquet("no-prompts.parquet")
    with pytest.raises(InputError, match="column called prompt"):
        read_gray_levels("no-prompts.parquet")
    datasets.Dataset.from_dict({"file": list(REVERSED_CAPTIONS), "prompt": TEXTS}).to_parquet(SOURCE / "list.parquet")
    assert read_gray_levels() == get_expected_levels()


def write_parquet(*names):
    for sample, name in enumerate(names):
        images = [write_image(Path("one.png"), index, sample).read_bytes() for index in range(6)]
        (SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"image": images, "prompt": TEXTS}).to_parquet(SOURCE / name)


@pytest.mark.parametrize("names", [("base.parquet", "tuned.parquet"), ("step100/a.parquet", "step200/a.parquet")])
def test_parquet_files_of_two_models_are_not_averaged_as_seeds(names):
    write_parquet(*names)
    with pytest.raises(InputError, match="don't look like seeds"):
        read_gray_levels()
    assert read_gray_levels(SOURCE / names[0]) == get_expected_levels()


def test_seeds_may_span_parquet_shards():
    write_parquet("train-00000-of-00002-5f3a9c0e1b7d4a26.parquet", "train-00001-of-00002-ab12cd34ef56ab78.parquet")
    assert read_gray_levels() == get_expected_levels(2)
