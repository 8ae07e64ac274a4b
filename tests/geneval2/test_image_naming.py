"""Supplied images are matched to prompts and samples by their paths, and ambiguous names are rejected."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aurora.common.errors import InputError
from geneval2.prompts.subsets import PromptSubset
from tests.geneval2.image_sets import (
    PROMPTS,
    SOURCE,
    TEXTS,
    get_expected_levels,
    read_gray_levels,
    write_files,
    write_image,
    write_set,
)


@pytest.mark.parametrize(
    ("naming", "samples"),
    [
        ("{i}_{s}.png", 2),
        ("{s}_{one}.png", 3),
        ("p{i:05}_s{s}.png", 2),
        ("prompt_{i:04}_v{s}.png", 4),
        ("{i:04}_seed{seed}.png", 1),
        ("p{i:05}/s{s}/cand0.png", 2),
        ("seed{s}/{i}.png", 2),
        ("{s}/{i}.png", 2),
        ("{i}/{s}.png", 2),
        ("{i:05}/samples/{s}.png", 6),
        ("{text}.png", 1),
        ("{slug}_{s}.png", 2),
        ("{back}_{slug}.png", 1),
        ("{text}/{s}.png", 2),
        ("{i}.jfif", 1),
        ("{i}", 1),
    ],
)
def test_common_naming_schemes_are_read(naming, samples):
    write_set(naming, samples)
    assert read_gray_levels() == get_expected_levels(samples)
    limited = PromptSubset(PROMPTS, 2)
    assert read_gray_levels(subset=limited) == get_expected_levels(samples, limited.indices)


@pytest.mark.parametrize(("naming", "samples"), [("p{i}_s{s}.png", 6), ("step{s}00/{i}.png", 2), ("{i}_{back}.png", 1)])
def test_ambiguous_naming_error_suggests_a_working_pattern(naming, samples):
    write_set(naming, samples)
    with pytest.raises(InputError) as error:
        read_gray_levels()
    [pattern] = shlex.split(re.search(r"--image-pattern ('.*?')", str(error.value))[1])
    assert read_gray_levels(pattern=pattern) == get_expected_levels(samples)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("p{sample}.png", "needs {index} once"),
        ("{index}{sample}.png", "between its numbers"),
        ("x{index}.png", "(?s)No image.*p0_s0.png"),
        ("*{index}*", "could be 0 or 1"),
        ("p{index}_*.png", "share a number"),
    ],
)
def test_invalid_pattern_is_rejected(pattern, message):
    write_set("p{i}_s{s}.png", 2)
    with pytest.raises(InputError, match=message):
        read_gray_levels(pattern=pattern)


def test_images_outside_the_pattern_are_logged(caplog):
    write_set("p{i}/s{s}/cand0.png", 2)
    write_image(SOURCE / "p0/s0/cand1.png", 5)
    assert read_gray_levels(pattern="p{index:05d}/s{sample}/cand0.png") == get_expected_levels(2)
    assert "cand1.png" in caplog.text


FIELDS = ["sample", "seed", "random", "constant", "counter"]


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data(), st.integers(1, 7), st.integers(0, 1), st.sampled_from([None, 1, 3]), st.randoms())
def test_any_naming_is_matched_correctly_or_rejected(data, samples, start, limit, rng):
    fields = data.draw(st.lists(st.sampled_from(FIELDS), unique=True, max_size=2))
    fields = data.draw(st.permutations(list(dict.fromkeys(["index", *fields, *["sample"] * (samples > 1)]))))
    labels = st.sampled_from(["", "p", "s", "seed", "img_", "v"])
    parts = [data.draw(labels) + f"{{{field}:0{data.draw(st.integers(1, 5))}}}" for field in fields]
    naming = parts[0] + "".join(data.draw(st.sampled_from("_-/ ")) + part for part in parts[1:]) + ".png"
    counters = rng.sample(range(6 * samples), 6 * samples)
    subset = PromptSubset(PROMPTS, limit)
    with TemporaryDirectory() as directory:
        for index in range(6):
            for sample in range(samples):
                numbers = {"index": index + start, "sample": sample, "seed": 42 + index + sample, "constant": 3}
                numbers |= {"random": 1000 + rng.randrange(10**6), "counter": 100 + counters.pop()}
                write_image(Path(directory, naming.format(**numbers)), index, sample)
        if stray := data.draw(st.sampled_from([None, None, "grid.png", "grid_6.png", "0 (1).png", "old/3.png"])):
            write_image(Path(directory, stray), 12)
        try:
            matches = read_gray_levels(directory, subset=subset)
        except InputError:
            assert stray or len(fields) > 1
            return
    assert [sorted(prompt_levels) for prompt_levels in zip(*matches, strict=True)] == [
        list(prompt_levels) for prompt_levels in zip(*get_expected_levels(samples, subset.indices), strict=True)
    ]


def test_name_truncated_to_another_prompt_matches_by_number():
    texts = ["a dog", "a dog and a cat", "a cow"]
    subset = PromptSubset([replace(prompt, text=text) for prompt, text in zip(PROMPTS, texts, strict=False)])
    for index, text in enumerate(texts):
        write_image(SOURCE / f"{index}_{text[:5]}.png", index)
    assert read_gray_levels(subset=subset) == get_expected_levels(indices=range(3))


@pytest.mark.parametrize("naming", ["{i}.png", "{text}.png"])
def test_two_models_are_not_averaged_as_seeds(naming):
    write_set(f"tuned/{naming}")
    write_set(f"base/{naming}")
    with pytest.raises(InputError, match="[Gg]ive one of"):
        read_gray_levels()


@pytest.mark.parametrize(
    "naming",
    [
        "cfg3.{s}/{i}.png",
        "{i}_lr1e-{s}.png",
        "2{s}steps/{i}.png",
        "{i}/samples/step{s}.png",
        "{text}/step{s}.png",
        "step{s}/{text}.png",
    ],
)
def test_two_settings_are_not_averaged_as_seeds(naming):
    write_set(naming, 2)
    with pytest.raises(InputError, match="don't look like seeds"):
        read_gray_levels()


def test_captioned_images_of_two_settings_are_read_only_with_a_pattern():
    write_set("{i}_cfg{s}.png", 2)
    write_files({f"{index}_cfg{cfg}.txt": text for index, text in enumerate(TEXTS) for cfg in range(2)})
    with pytest.raises(InputError, match="(?s)don't look like seeds.*cfg0.*cfg1"):
        read_gray_levels()
    assert read_gray_levels(pattern="{index}_cfg0.png") == get_expected_levels()


@pytest.mark.parametrize("naming", ["step100/seed{s}/{text}.png", "cfg3.5/{i}_{s}.png", "{text}/sd_{i}{s}.png"])
def test_seeds_of_one_setting_are_read(naming):
    write_set(naming, 2)
    assert read_gray_levels() == get_expected_levels(2)


def test_links_are_followed_unless_all_have_one_target():
    write_set("{i}.png", directory=Path("store"))
    SOURCE.mkdir()
    (SOURCE / "images").symlink_to("../store")
    assert read_gray_levels() == get_expected_levels()
    Path("same").mkdir()
    for index in range(6):
        Path(f"same/{index}.png").symlink_to("../store/0.png")
    with pytest.raises(InputError, match="links to one file"):
        read_gray_levels("same")
