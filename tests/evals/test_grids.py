"""Runs that read or write official 2×2 grids, and runs with missing or black images."""

import json
import runpy
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aurora.sampling.solver import derive_noise_seed
from evals import geneval2
from evals.records.reading import read_run
from tests.evals.helpers import read_pixels

RECORDS = [
    {"prompt": f"a {noun}", "vqa_list": [[f"Is there a {noun}?", "Yes"]], "category": category, "id": prompt_id}
    for noun, category, prompt_id in [("fox", "anime", "000"), ("man", "human", "000"), ("cup", "object", "007")]
]
USER_CODE = """
import hashlib
import numpy as np
from PIL import Image
from aurora.sampling.solver import derive_noise_seed

def generate(prompts, seeds):
    generators = [np.random.default_rng([seed, *prompt.encode()]) for prompt, seed in zip(prompts, seeds)]
    return [Image.fromarray(generator.integers(0, 256, (32, 48, 3), np.uint8)) for generator in generators]

def generate_with_black(prompts, seeds):
    is_black = [prompt == "a fox" or seed == derive_noise_seed("a cup", 2) for prompt, seed in zip(prompts, seeds)]
    images = generate(prompts, seeds)
    return [Image.new("RGB", image.size) if black else image for image, black in zip(images, is_black)]

def generate_with_refusal(prompts, seeds):
    pairs = zip(generate(prompts, seeds), seeds)
    return [None if seed == derive_noise_seed("a cup", 2) else image for image, seed in pairs]

def judge(image, questions):
    # The probability identifies the judged pixels.
    return [int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:4]) / 2**32 for _ in questions]
"""


@pytest.fixture
def run_benchmark(run_cli, write_module):
    write_module(USER_CODE)

    def run_with_flags(benchmark, *flags):
        # DPG-Bench's IDs are unique without a category.
        records = (
            RECORDS if benchmark != "dpg" else [each | {"id": each["category"], "category": None} for each in RECORDS]
        )
        Path("prompts.json").write_text(json.dumps(records))
        common_flags = ["--benchmark-data", "prompts.json", "--judge-function", "my_model:judge"]
        return run_cli(geneval2, "--benchmark", benchmark, *common_flags, *flags)

    return run_with_flags


@pytest.fixture
def run_oneig(run_benchmark):
    return partial(run_benchmark, "oneig-alignment")


def get_generator_flags(function="generate", grid_directory="grids"):
    return [
        "--generator",
        f"my_model:{function}",
        "--name",
        "my model",
        "--write-grids",
        grid_directory,
        "--out",
        "run",
    ]


def generate_pixels(prompt, seed):
    [image] = runpy.run_path("my_model.py")["generate"]([prompt], [derive_noise_seed(prompt, seed)])
    return np.asarray(image)


def write_noise(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(path)


def test_generated_run_judges_the_grids_of_the_official_generation_script(run_oneig):
    assert run_oneig(*get_generator_flags())[0] == 0
    tiles = [generate_pixels("a cup", seed) for seed in range(4)]
    Image.fromarray(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])).save(expected := BytesIO(), "WEBP")
    assert Path("grids/object/my-model/007.webp").read_bytes() == expected.getvalue()
    assert np.array_equal(Image.open(read_run(Path("run")).images[1][2]), np.asarray(Image.open(expected))[:32, 48:])
    assert run_oneig("--images", "grids", "--out", "rescored")[0] == 0
    assert read_run(Path("rescored")).scores == read_run(Path("run")).scores


def test_generate_only_writes_lossless_dpg_grids(run_benchmark):
    assert run_benchmark("dpg", *get_generator_flags(), "--generate-only")[0] == 0
    assert run_benchmark("dpg", "--images", "grids", "--out", "rescored")[0] == 0
    expected = [generate_pixels(record["prompt"], seed) for seed in range(4) for record in RECORDS]
    assert np.array_equal(read_pixels("rescored"), expected)


def test_existing_grid_is_never_replaced(run_oneig):
    flags = [*get_generator_flags(), "--generate-only"]
    write_noise(existing := Path("grids/human/my-model/000.webp"), seed=0)
    content = existing.read_bytes()
    status, _, error = run_oneig(*flags)
    assert status == 2
    assert str(existing) in error
    assert {path: path.read_bytes() for path in Path("grids").rglob("*.webp")} == {existing: content}
    existing.unlink()
    assert [run_oneig(*flags)[0] for _ in range(2)] == [0, 0]


def test_generated_black_images_need_allow_missing(run_oneig):
    flags = get_generator_flags("generate_with_black")
    status, _, error = run_oneig(*flags)
    assert status == 2
    assert "object_007, seed 2" in error
    assert not Path("run/answers.jsonl").exists()
    assert run_oneig(*flags, "--allow-missing")[0] == 0
    assert run_oneig("--images", "grids", "--allow-missing", "--out", "rescored")[0] == 0
    run, rescored = read_run(Path("run")), read_run(Path("rescored"))
    assert [[len(scores) for scores in seed] for seed in run.scores] == [[1, 1], [1, 1], [1, 0], [1, 1]]
    assert rescored.scores == run.scores
    assert run.provenance.missing_image_count == rescored.provenance.missing_image_count == 5


def test_refusal_in_a_grid_scores_zero(run_oneig):
    assert run_oneig(*get_generator_flags("generate_with_refusal"), "--allow-refusals")[0] == 0
    run = read_run(Path("run"))
    assert [seed[2] == [0] for seed in run.scores] == [False, False, True, False]
    assert run.record.refused == 1


def test_missing_and_black_grids_are_listed_together(run_oneig):
    write_noise("grids/anime/ours/000.png", seed=0)
    write_noise("grids/human/ours/000.png", seed=1)
    with Image.open("grids/human/ours/000.png") as grid:
        grid.paste((0, 0, 0), (16, 0, 32, 16))
        grid.save("grids/human/ours/000.png")
    status, _, error = run_oneig("--images", "grids", "--out", "run")
    assert status == 2
    assert "(1): object_007" in error
    assert "000.png, tile 2 of 4" in error
    assert not Path("run").exists()


def test_separate_images_with_a_gap_keep_their_scores_in_grids(run_oneig):
    for index, record in enumerate(RECORDS):
        for sample in range(4 if index else 3):
            write_noise(f"set/{record['category']}_{record['id']}_{sample}.png", [index, sample])
    flags = ["--allow-missing", "--trained-on-benchmark", "--write-grids", "grids", "--out", "run"]
    assert run_oneig("--images", "set", *flags)[0] == 0
    assert run_oneig("--images", "grids", "--allow-missing", "--out", "rescored")[0] == 0
    run, rescored = read_run(Path("run")), read_run(Path("rescored"))
    assert run.scores[3][0] == []
    assert rescored.scores == run.scores
    assert rescored.provenance.trained_on_benchmark


@pytest.mark.parametrize("benchmark", ["dpg", "geneval2"])
def test_allow_missing_omits_prompts_of_a_map(run_benchmark, benchmark):
    paths = {record["prompt"]: f"{record['category']}-image.png" for record in RECORDS}
    Path("map.json").write_text(json.dumps(paths))
    write_noise(paths["a fox"], seed=0)
    write_noise(paths["a cup"], seed=1)
    assert run_benchmark(benchmark, "--images", "map.json", "--out", "run")[0] == 2
    assert run_benchmark(benchmark, "--images", "map.json", "--allow-missing", "--out", "run")[0] == 0
    run = read_run(Path("run"))
    assert [prompt.text for prompt in run.prompts] == ["a fox", "a cup"]
    assert run.provenance.missing_image_count == 1


def test_rerun_cuts_changed_grids_and_damaged_tiles_again(run_benchmark):
    for index, record in enumerate(RECORDS):
        write_noise(f"grids/{record['category']}.png", index)
    assert run_benchmark("dpg", "--images", "grids", "--out", "run")[0] == 0
    before = read_run(Path("run"))
    write_noise("grids/anime.png", seed=9)
    write_noise(before.images[0][1], seed=10)
    assert run_benchmark("dpg", "--images", "grids", "--out", "run")[0] == 0
    after = read_run(Path("run"))
    assert [seed[1:] for seed in after.scores] == [seed[1:] for seed in before.scores]
    assert all(new[0] != old[0] for new, old in zip(after.scores, before.scores, strict=True))
