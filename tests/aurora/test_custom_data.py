"""From a user's images to an export: the codec check, the demo notice, the recommended weights and the model card."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard
from matplotlib import cbook
from PIL import Image, ImageOps

from aurora import export, prepare, sample, train
from aurora.checkpoints import DEMO_NOTICE, DEMO_RUN, find_weights, get_step_directory, recommend_weights
from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError
from aurora.common.hashing import hash_file
from aurora.common.image_io.file_discovery import list_files
from aurora.data.dataset import mark_synthetic, open_dataset
from aurora.data.encoding import MIN_EXPLAINED_VARIANCE, PREVIEW_PATH, compute_explained_variance
from aurora.networks.model import Aurora
from aurora.training.config import build_demo_config
from aurora.training.run import _should_compile
from evals import model_card
from evals.study.workers import generate_synthetic_images, to_pixels
from geneval2.synthetic.grammar import generate_prompts


def load_photograph():
    return ImageOps.fit(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)), (256, 256))


def write_images(images):
    Path("images").mkdir()
    for number, image in enumerate(images):
        image.save(f"images/{number}.png")
        Path(f"images/{number}.txt").write_text("an image")


def edit_json(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


@pytest.mark.parametrize("contrast", [1, 0.3])
def test_demo_codec_rejects_photographs(run_cli, contrast):
    write_images([load_photograph().point(lambda value: 255 - contrast * (255 - value))])
    flags = ["images", "--run", DEMO_RUN, "--out", "images/shards"]
    status, _, err = run_cli(prepare, *flags)
    assert status == 2
    assert "--allow-poor-codec" in err
    assert not list(Path().rglob("*.npz"))
    assert Image.open("images/shards" / PREVIEW_PATH).size == (252, 504)
    assert run_cli(prepare, *flags, "--allow-poor-codec")[0] == 0
    assert not [path for path in list_files(Path("images")) if path.name == PREVIEW_PATH.name]
    assert [len(shard) for shard in open_dataset("images/shards").shards] == [1]


def test_demo_codec_accepts_synthetic_images(run_cli, font):
    write_images(scene.image for scene in generate_synthetic_images("test", 3))
    status, _, err = run_cli(prepare, "images", "--run", DEMO_RUN, "--out", "shards")
    assert status == 0
    assert re.search("keeps (9\\d|100)%", err)


def test_codec_may_lose_fine_detail():
    images = [load_photograph(), load_photograph().resize((32, 32)).resize((256, 256), Image.Resampling.BICUBIC)]
    original, blurred = to_pixels([np.asarray(image) for image in images]).split(1)
    assert (
        compute_explained_variance(original, blurred)
        > MIN_EXPLAINED_VARIANCE
        > compute_explained_variance(original, original.flip(2))
    )
    assert compute_explained_variance(original * 0, original * 0 + 0.01) > MIN_EXPLAINED_VARIANCE


def test_hints_name_only_flags_that_the_command_has(run_cli, monkeypatch):
    def make_failing_stub(error):
        def raise_error(*_, **__):
            raise error

        return raise_error

    write_images([load_photograph()])
    monkeypatch.setattr("huggingface_hub.snapshot_download", make_failing_stub(ConnectionError("offline")))
    monkeypatch.setattr(export, "export_checkpoint", make_failing_stub(MemoryError()))
    monkeypatch.setattr(sample, "find_checkpoint", make_failing_stub(MemoryError()))
    for module, flags in {prepare: ["images"], export: [], sample: ["a"]}.items():
        status, _, err = run_cli(module, *flags, "--out", "out")
        named = {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", err)}
        assert status == 2
        assert named <= module.Options.__dataclass_fields__.keys()


@pytest.mark.slow
def test_demo_notice_propagates_to_runs_and_exports(smoke_run):
    assert find_weights(smoke_run).notice is None
    assert find_weights(DEMO_RUN).notice == DEMO_NOTICE
    mark_synthetic(shutil.copytree(smoke_run / "smoke-data", Path("scenes")))
    train.main(["--preset", "smoke", "--steps", "2", "--data", "scenes", "--out", "drawn"])
    train.main(["--preset", "smoke", "--steps", "2", "--init", "drawn", "--out", "tuned"])
    train.main(["--extend", "tuned", "--steps", "3", "--out", "longer"])
    assert {find_weights(Path(run)).notice for run in ("drawn", "tuned", "longer")} == {DEMO_NOTICE}
    for run, is_synthetic in {Path("longer"): True, smoke_run: False}.items():
        export.main(export.Options(out=Path(f"export-{is_synthetic}"), run=run))
        for name in ("README.md", "model_index.json"):
            assert (DEMO_NOTICE in Path(f"export-{is_synthetic}", name).read_text()) == is_synthetic


def test_old_run_infers_its_data_origin_from_settings(version_1):
    run = shutil.copytree(version_1 / "interrupted", Path("run"))
    assert find_weights(run).notice is None
    demo_weights = {"sha256": hash_file(find_weights(DEMO_RUN).weights)}
    for change in ({"init": demo_weights}, {"init": None, "data": {"scenes-00001-of-00101.npz": "0"}}):
        edit_json(run / "training.json", lambda settings, change=change: settings | change)
        assert find_weights(run).notice == DEMO_NOTICE


@pytest.mark.parametrize(
    ("steps", "names", "expected"),
    [
        (235_000, "raw ema0.999 ema0.9995 ema0.9998", "ema0.999"),
        (3000, "raw ema0.99 ema0.999", "ema0.999"),
        (500, "raw ema0.99 ema0.999", "ema0.99"),
        (40, "raw ema0.99 ema0.999", "raw"),
        (235_000, "raw ema0.9 ema0.9995", "ema0.9995"),
        (40, "ema0.99 ema0.999", "ema0.99"),
    ],
)
def test_recommended_weights_depend_on_run_length(steps, names, expected):
    get_step_directory(Path(), 10).mkdir(parents=True)
    Path("training.json").write_text(json.dumps({"steps": steps}))
    for name in names.split():
        (get_step_directory(Path(), 10) / f"{name}.safetensors").touch()
    assert recommend_weights(Path()) == expected


@pytest.mark.slow
def test_commands_default_to_the_recommended_weights(run_cli, capsys):
    train.main(["--preset", "smoke", "--steps", "6", "--emas", "0.99", "0.5", "--out", "run"])
    assert capsys.readouterr().out.strip().endswith("--ckpt ema0.5")
    assert "Wrote ema0.5 of" in run_cli(export, "--run", "run", "--out", "export")[1]
    assert "Using ema0.5 of" in run_cli(sample, "a", "--run", "run", "--steps", 1)[2]
    for out, flags, expected in [("a", "", "ema0.5"), ("b", "--init-ckpt raw", "raw"), ("b", "", "raw")]:
        train.main(f"--preset smoke --steps 1 --init run --out {out} {flags}".split())
        assert json.loads(Path(out, "training.json").read_text())["init"]["ckpt"] == expected
    with pytest.raises(InputError, match="no weights called 'ema0.999'"):
        find_weights(Path("run"), "ema0.999")


def test_only_a_long_run_is_compiled():
    model = Aurora(build_demo_config().model)
    assert _should_compile(model, build_demo_config(), DistributedContext())
    assert not _should_compile(model, replace(build_demo_config(), steps=40), DistributedContext())


def test_exported_card_has_the_recipe_and_accepts_results(run_cli, smoke_run, make_run):
    status, out, _ = run_cli(export, "--run", smoke_run, "--out", "my model")
    assert status == 0
    assert "hf upload OWNER/NAME 'my model' ." in out
    results = make_run("scored", generate_prompts(8)).folder
    assert run_cli(model_card, "--card", "my model/README.md", "--results", results)[0] == 0
    card = ModelCard.load("my model/README.md")
    assert card.data.pipeline_tag == "text-to-image"
    assert "name = 'my model'" in card.text
    assert "batch_size: 12" in card.text
    assert str(smoke_run) not in card.text
    assert "scored" in card.text
    assert "Not measured yet" not in card.text
