"""Supplied images are validated before they are scored, and a run keeps previews of what it scored."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from aurora.common.image_io.file_discovery import list_files
from evals import compare, geneval2
from evals.records.reading import read_run
from geneval2 import InputError, evaluation
from geneval2.judges import Answer
from geneval2.judges.answer_rules import DEMO_JUDGE
from geneval2.judges.image_queue import ImageBuffer, ImageQuestions
from geneval2.judges.shift_check import FIRST_SAMPLE_SIZE, check_for_shift
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny


def save_images(directory, images, suffix="png"):
    Path(directory).mkdir(exist_ok=True)
    for index, image in enumerate(images):
        image.save(f"{directory}/{index}.{suffix}")
    return directory


def create_images(first=0):
    return [tiny.make_image(first + index) for index in range(8)]


@pytest.fixture
def score_images(run_evaluation):
    return lambda *flags: run_evaluation("--images", *flags)


def test_blank_identical_and_transparent_images_are_scored_and_counted(score_images):
    images = create_images()
    images[0] = images[1] = images[2] = Image.new("RGB", (64, 64))
    images[3] = images[4]
    images[5] = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    images[5].paste(tiny.make_image(5, (16, 16)))
    images[6] = images[6].convert("RGBA")  # It has an alpha channel, but is opaque.
    status, out, _ = score_images(save_images("set", images), "--out", "out")
    run = read_run(Path("out"))
    assert status == 0 and run.summary["images"] == {"total": 8, "blank": 3, "identical": 2, "transparent": 1}
    assert out.index("3 are blank; 2 are identical to another; 1 is transparent") < out.index("Soft-TIFA GM")
    preview = Image.open(run.previews[0][5])
    assert preview.mode == "RGB" and preview.getpixel((60, 60)) == (0, 0, 0)
    assert run.previews[0][5].name in Path("out/report.html").read_text()
    assert not set(list_files(Path("out"))) & set(run.previews[0])  # A command that reads images excludes them.


@pytest.mark.parametrize("image", [tiny.make_image(0), Image.new("RGB", (64, 64))])
def test_same_image_for_all_prompts_is_rejected(score_images, image):
    Path("set").mkdir()
    for index in range(8):
        image.save(f"set/{index}.png", compress_level=index)
    status, _, error = score_images("set", "--out", "out")
    assert status == 2 and "8 of the 8 prompts have the same image" in error and not Path("out/summary.json").exists()


def test_reencoded_copy_is_rejected_as_seed(score_images):
    status, _, error = score_images(
        save_images("one", create_images()), save_images("two", create_images()[:7] + [tiny.make_image(9)], "bmp")
    )
    assert status == 2 and "Two seeds have the same image for 7 of 8" in error


@pytest.mark.slow
def test_comparison_shows_scored_images(score_images, run_cli):
    assert score_images(save_images("set", create_images()), "--out", "old")[0] == 0
    assert score_images(save_images("set", create_images(8)), "--out", "new")[0] == 0
    shutil.rmtree("set")
    assert run_cli(compare, "old", "new", "--out", "both")[0] == 0
    texts = [prompt.text for prompt in read_run(Path("old")).prompts]
    rows = re.findall(r'\| (.*?) \|.*?src="(.*?)".*?src="(.*?)"', Path("both/report.md").read_text())
    assert rows
    for text, *links in rows:
        for first, link in zip((0, 8), links, strict=True):
            scored = np.asarray(tiny.make_image(first + texts.index(text)), int)
            assert abs(scored - Image.open(f"both/{link}")).mean() < 3


@pytest.mark.slow
def test_changed_image_without_preview_is_hidden(score_images, run_cli):
    for name, first in (("old", 0), ("new", 8)):
        assert score_images(save_images("set", create_images(first)), "--out", name)[0] == 0
        Path(name, "previews.json").unlink()
    assert run_cli(compare, "old", "new", "--out", "both")[0] == 0
    assert re.search(r"\| no image \| <img", Path("both/report.md").read_text())


@pytest.mark.slow
def test_image_modified_during_run_is_detected(score_images, monkeypatch):
    save_images("set", create_images())
    load_request = ImageBuffer.load_request

    def replace_and_load(buffer, item, checksum):
        if item.path.name == "3.png":
            tiny.make_image(99).save(item.path)
        return load_request(buffer, item, checksum)

    with monkeypatch.context() as patch:
        patch.setattr(ImageBuffer, "load_request", replace_and_load)
        status, _, error = score_images("set", "--trust-order", "--out", "out")
    assert status == 2 and "changed during the run" in error
    save_images("set", create_images())
    assert score_images("set", "--out", "out")[0] == score_images("set", "--out", "clean")[0] == 0
    resumed, clean = (np.concatenate(read_run(Path(name)).scores[0]) for name in ("out", "clean"))
    np.testing.assert_allclose(resumed, clean, rtol=1e-4)


def run_shift_check(prompts_by_path, subset, rng=None):
    """Check with a stub judge that affirms the atoms of `prompts_by_path[path]`, or answers at random with `rng`.

    Return the items of each pass.
    """
    passes = []

    def answer_item(item):
        shown = prompts_by_path[item.path].atoms
        return [Answer(rng.integers(2) if rng else float(atom in shown), "") for atom in item.atoms]

    def score_groups(directory, groups, label):
        passes.extend(groups)
        return [list(map(answer_item, group)) for group in groups]

    items = [ImageQuestions(path, prompt.atoms) for path, prompt in zip(prompts_by_path, subset.prompts, strict=True)]
    judge = SimpleNamespace(score_groups=score_groups, has_unscored_items=lambda *_: True, spec=tiny.OFFICIAL_RECORD)
    check_for_shift(items, subset, judge, Path())
    return passes


@pytest.mark.parametrize("limit", [None, 40])
@pytest.mark.parametrize(("shift", "start", "side"), [(1, 0, "next"), (-1, 0, "previous"), (1, 100, "next")])
def test_partial_shift_is_detected(shift, start, side, limit):
    prompts = generate_prompts(200)
    benchmark = PromptSubset(prompts, limit)
    prompts_by_path = {Path(f"{row}.png"): prompts[(row + shift * (row >= start)) % 200] for row in benchmark.indices}
    with pytest.raises(InputError, match=f"shifted by one: .* of the {side} prompt"):
        run_shift_check(prompts_by_path, benchmark)


def test_shift_check_passes_correct_order_and_random_answers():
    prompts = generate_prompts(200)
    prompts_by_path = {Path(f"{row}.png"): prompt for row, prompt in enumerate(prompts)}
    assert len(run_shift_check(prompts_by_path, PromptSubset(prompts))) == FIRST_SAMPLE_SIZE
    for seed in range(100):
        run_shift_check(prompts_by_path, PromptSubset(prompts), np.random.default_rng(seed))


@pytest.mark.parametrize("prompt_count", [16, 200])
def test_small_run_is_checked_in_scoring_passes(prompt_count):
    subset = PromptSubset(generate_prompts(prompt_count), 16)
    paths = [Path(f"{index}.png") for index in range(16)]
    passes = run_shift_check(dict(zip(paths, subset.prompts, strict=True)), subset)
    assert [group[0].path for group in passes] == paths
    added = [{atom for item in group for atom in item.atoms} - set(group[0].atoms) for group in passes]
    assert 0 < sum(map(len, added)) <= 16
    with pytest.raises(InputError, match="shifted by one"):
        run_shift_check(dict(zip(paths, [*subset.prompts[1:], subset.prompts[0]], strict=True)), subset)


@pytest.mark.exhaustive
def test_real_judge_detects_shift(run_cli, reference_data):
    cases = reference_data / "cases"
    flags = ["--judge", DEMO_JUDGE, "--benchmark-data", cases / "prompts.jsonl"]
    status, _, error = run_cli(geneval2, *flags, "--images", cases / "images/shifted", "--out", "out")
    assert status == 2 and "shifted by one" in error and not Path("out/summary.json").exists()
    flags += ["--image_filepath_data", cases / "images/plain", "--method", "soft_tifa_gm", "--output_file", "o.json"]
    assert run_cli(evaluation, *flags)[0] == 0 and len(json.loads(Path("o.json").read_text())) == 8


def test_shift_within_subset_is_detected():
    benchmark = PromptSubset(generate_prompts(200), 40)
    prompts_by_path = {Path(f"{index}.png"): benchmark.prompts[(index + 1) % 40] for index in range(40)}
    with pytest.raises(InputError, match="shifted by one"):
        run_shift_check(prompts_by_path, benchmark)
