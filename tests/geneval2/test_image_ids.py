"""Matching images by a benchmark's IDs, and telling grids from separate images."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from aurora.common.errors import InputError
from geneval2.images import grids
from geneval2.images.identifiers import IdNaming
from geneval2.images.loading import load_image
from geneval2.images.matching import find_image_set
from geneval2.images.missing import MISSING_IMAGE
from geneval2.prompts.subsets import PromptSubset
from tests.geneval2.image_sets import PROMPTS, SOURCE, get_expected_levels, write_files, write_image

# The numeric IDs are also valid indices, of other prompts.
DPG = [replace(prompt, id=name) for prompt, name in zip(PROMPTS, ["vrd1", "3", "0", "vrd16", "1", "2"], strict=True)]
ONEIG = [
    replace(prompt, category=["anime", "human", "object"][index // 2], id=f"00{index % 2}")
    for index, prompt in enumerate(PROMPTS)
]


def write_named(prompts, naming, sample_count=1, indices=range(6)):
    for index in indices:
        for sample in range(sample_count):
            name = naming.format(i=index, s=sample, id=prompts[index].id, category=prompts[index].category)
            write_image(SOURCE / name, index, sample)


def read_levels(prompts, source=SOURCE, pattern=None, model=None):
    """Return the gray levels that `write_image` gave the matched images, with None for a missing one."""
    naming = IdNaming(model, {"partiprompts97"})
    paths = find_image_set(source, PromptSubset(prompts), pattern, None, MISSING_IMAGE, naming).paths
    return [[None if path == MISSING_IMAGE else load_image(path).getpixel((0, 0))[0] for path in row] for row in paths]


@pytest.mark.parametrize(
    ("prompts", "naming", "sample_count"),
    [
        (DPG, "{id}.png", 1),
        (DPG, "{id}_{s}.png", 4),
        (DPG, "{id}/{s}.png", 4),
        (DPG, "{s}/{id}.JPG", 4),
        (DPG, "{i}.png", 1),
        (DPG, "{i}_{s}.png", 4),
        (DPG, "p{i:04d}/{s}.png", 4),
        (ONEIG, "{category}/anime-xl/{id}.webp", 1),
        (ONEIG, "my-model/{category}/{id}.png", 1),
        (ONEIG, "{category}_{id}_{s}.png", 4),
        (ONEIG, "{category}/my-model/{id}/{s}.png", 4),
        (ONEIG, "{category}/seed{s}/{id}.png", 4),
        (ONEIG, "{i:03d}.png", 1),
    ],
)
def test_names_by_id_or_index(prompts, naming, sample_count):
    write_named(prompts, naming, sample_count)
    assert read_levels(prompts) == get_expected_levels(sample_count)


def test_bare_numbers_with_gaps_are_ids():
    write_named(DPG, "{id}.png", indices=[1, 2])
    assert read_levels(DPG) == [[None, 20, 40, None, None, None]]


@pytest.mark.parametrize(("naming", "indices"), [("{id}.png", [2, 4, 5]), ("{i}.png", [0, 1, 2]), ("{i}.png", [0, 4])])
def test_numbers_that_could_be_ids_or_indices_need_a_pattern(naming, indices):
    write_named(DPG, naming, indices=indices)
    with pytest.raises(InputError, match=r"IDs or the prompts' indices.*--image-pattern"):
        read_levels(DPG)
    expected = [20 * index if index in indices else None for index in range(6)]
    assert read_levels(DPG, pattern=naming.replace("{i}", "{index}")) == [expected]


def test_several_models_need_a_flag():
    write_named(ONEIG, "{category}/ours/{id}.webp")
    write_named(ONEIG[::-1], "{category}/theirs/{id}.webp")
    write_image(SOURCE / "text/ours/000.webp", 9)
    with pytest.raises(InputError, match=r"(?s)--image-model.*ours.*theirs"):
        read_levels(ONEIG)
    with pytest.raises(InputError, match=r"(?s)names no directory.*ours"):
        read_levels(ONEIG, model="absent")
    assert read_levels(ONEIG, model="ours") == get_expected_levels()
    assert read_levels(ONEIG, pattern="{category}/theirs/{id}") == [get_expected_levels()[0][::-1]]


def test_one_category_needs_its_directory():
    write_named(ONEIG, "{category}/ours/{id}.webp")
    assert read_levels(ONEIG, SOURCE / "human/ours") == [[None, None, 40, 60, None, None]]
    with pytest.raises(InputError, match="named for their categories"):
        read_levels(ONEIG, (SOURCE / "human/ours").rename("copy"))


def test_archive_and_unscored_id(isolated_image_cache, caplog):
    write_named(DPG, "{id}.png")
    write_image(SOURCE / "partiprompts97.png", 9)
    assert read_levels(DPG, Path(shutil.make_archive("grids", "zip", ".", SOURCE))) == get_expected_levels()
    assert "Not used" not in caplog.text


@pytest.mark.parametrize("other_naming", ["{id}.webp", "{id}_0.png"])
def test_two_kinds_of_file_for_one_id_are_rejected(other_naming):
    write_named(DPG, "{id}.png")
    write_named(DPG, other_naming)
    with pytest.raises(InputError, match="have the same ID"):
        read_levels(DPG)


def test_caption_that_contradicts_an_id_is_rejected():
    write_named(DPG, "{id}.png")
    write_files({"vrd1.txt": DPG[1].text})
    with pytest.raises(InputError, match="disagree with the captions"):
        read_levels(DPG)


def test_missing_sample_is_a_gap():
    write_named(ONEIG, "{category}/{id}_{s}.png", 4)
    (SOURCE / "anime/001_3.png").unlink()
    assert read_levels(ONEIG)[3] == [6, None, 46, 66, 86, 106]


def test_cut_ignores_odd_edge_and_exif_rotation():
    pixels = np.random.default_rng(0).integers(0, 256, (7, 11, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save("grid.png", exif=exif)
    expected = [pixels[:3, :5], pixels[:3, 5:10], pixels[3:6, :5], pixels[3:6, 5:10]]
    tiles = grids.cut_grid(grids.load_grid(Path("grid.png")))
    assert np.array_equal(list(map(np.asarray, tiles)), expected)


def create_smooth_image(seed, size=(64, 64)):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


@pytest.mark.parametrize("layout", ["grids", "separate"])
def test_pixels_that_contradict_the_names_need_a_flag(layout):
    paths = [Path(f"{index}.png") for index in range(3)]
    for index, path in enumerate(paths):
        tiles = [create_smooth_image(4 * index + tile) for tile in range(4)]
        (grids.paste_grid(tiles) if layout == "grids" else tiles[0]).save(path)
    assert grids.infer_layout(paths, is_official_layout=layout == "grids") == layout
    with pytest.raises(InputError, match="--image-layout"):
        grids.infer_layout(paths, is_official_layout=layout != "grids")
