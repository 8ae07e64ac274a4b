"""--vae in each command that decodes, on a tiny model and a TAEF2 with seeded weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from aurora import AuroraPipeline, convert, export, prepare, sample, train
from aurora.checkpoints import DEMO_RUN, find_checkpoint, read_config
from aurora.common.errors import InputError
from aurora.common.image_io.headers import read_header
from aurora.networks.codecs import Taef2Decoder
from aurora.networks.config import TAEF2_FILE
from evals import curve, geneval2, regression, sweep
from evals.records.reading import read_run
from evals.records.summary import RunQualifiers
from tests import tiny

REASON = "The images were decoded by TAEF2, not by the model's own decoder."


@pytest.fixture(autouse=True)
def write_models(isolated_working_directory):
    """Write run/ with a FLUX.2 autoencoder, and taef2/ in the Hub's layout."""
    tiny.write_flux2_run(Path("run"))
    tensors = {f"decoder.{name}": 2 * value for name, value in Taef2Decoder().state_dict().items()}
    Path("taef2").mkdir()
    save_file(tensors | {"encoder.layers.0.weight": torch.zeros(1)}, f"taef2/{TAEF2_FILE}")


@pytest.fixture
def judge_flags(tiny_judge, prompt_file):
    return ["--judge", tiny_judge, "--benchmark-data", prompt_file, "--steps", 2]


def read_first_image(run_directory):
    return np.asarray(Image.open(read_run(Path(run_directory)).images[0][0]), int)


@pytest.mark.slow
def test_taef2_marks_a_run_and_its_export_and_reuses_no_image(run_cli, judge_flags):
    assert run_cli(geneval2, "--run", "run", *judge_flags, "--out", "out")[0] == 0
    original = read_first_image("out")
    assert REASON not in read_run(Path("out")).record.reasons

    assert run_cli(geneval2, "--run", "run", "--vae", "taef2", *judge_flags, "--out", "out")[0] == 0
    assert REASON in read_run(Path("out")).record.reasons
    assert abs(read_first_image("out") - original).mean() > 5

    assert run_cli(export, "--run", "run", "--vae", "taef2", "--out", "export")[0] == 0
    assert run_cli(geneval2, "--pipeline", "export", "--trust-remote-code", *judge_flags, "--out", "exported")[0] == 0
    assert REASON in read_run(Path("exported")).record.reasons
    assert abs(read_first_image("exported") - read_first_image("out")).max() <= 1

    prompt = read_run(Path("out")).prompts[0].text
    _, path, _ = run_cli(sample, prompt, "--run", "run", "--vae", "taef2", "--steps", 2)
    assert abs(np.asarray(Image.open(path.strip())) - read_first_image("out")).max() <= 1
    image_path = Path(path.strip())
    assert RunQualifiers.from_json(read_header(image_path).qualifiers_json, image_path).substitute_decoder == "TAEF2"
    assert "own autoencoder" in run_cli(convert, "export", "--trust-remote-code", "--out", "converted")[2]


@pytest.mark.slow
def test_gate_reruns_with_the_baselines_decoder(run_cli, judge_flags):
    assert run_cli(geneval2, "--run", "run", "--vae", "taef2", *judge_flags, "--out", "baseline")[0] == 0
    status, out, _ = run_cli(regression, "--baseline", "baseline")
    assert status == 0 and "The weights are the same" in out


@pytest.mark.slow
def test_sweep_with_taef2_is_marked(run_cli, judge_flags):
    assert run_cli(sweep, "--run", "run", "--vae", "taef2", *judge_flags, "--cfg", 1, 2, "--out", "out")[0] == 0
    assert REASON in json.loads(Path("out/sweep.json").read_text())["reasons"]


def test_short_name_downloads_pinned_revision(monkeypatch):
    directory = Path("taef2").rename("snapshot")
    requests = []

    def download_snapshot(name, revision, allow_patterns, **_):
        requests.append((name, revision[:7], TAEF2_FILE in allow_patterns))
        return directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert isinstance(AuroraPipeline.from_run("run", vae="taef2").codec, Taef2Decoder)
    assert set(requests) == {("madebyollin/taef2", "bd244eb", True)}


def test_decoder_is_a_substitute_unless_identical_to_the_codec():
    shutil.copytree("run/vae", "copy")
    assert find_checkpoint(Path("run"), vae="copy").substitute_decoder is None
    config = Path("copy/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"batch_norm_eps": 0.1}))
    assert find_checkpoint(Path("run"), vae="copy").substitute_decoder == "copy"


def test_incompatible_decoder_is_rejected():
    tiny.write_other_vae(Path("flux-vae"), "flux")
    with pytest.raises(InputError, match="latents of 16 channels, but the model has 128"):
        AuroraPipeline.from_run("run", vae="flux-vae")
    with pytest.raises(InputError, match="a cell codec is model-specific"):
        AuroraPipeline.from_run(DEMO_RUN, vae="taef2")
    with pytest.raises(InputError, match="Pass its directory"):
        AuroraPipeline.from_run("run", vae=f"taef2/{TAEF2_FILE}")


def test_vae_is_rejected_where_it_has_no_effect(run_cli, judge_flags):
    assert "--vae needs a training run" in run_cli(geneval2, "--ckpt", "ema0.999", "--vae", "taef2", *judge_flags)[2]
    assert "--vae has no effect" in run_cli(geneval2, "--pipeline", "export", "--vae", "taef2", *judge_flags)[2]


def test_taef2_does_not_encode(run_cli):
    Path("images").mkdir()
    tiny.make_image(0).save("images/0.png")
    Path("images/0.txt").write_text("a kite")
    status, _, err = run_cli(prepare, "images", "--vae", "taef2", "--out", "shards")
    assert status == 2 and "decoding only" in err


def fine_tune(init, *flags):
    tiny.write_real_shards(Path("data"), grid=4)
    train.main(["--preset", "smoke", "--init", init, "--data", "data", "--steps", "2", "--out", "tuned", *flags])


@pytest.mark.slow
def test_vae_changes_only_the_sample_grids_of_a_training_run(run_cli, judge_flags):
    fine_tune("run")
    original_grid = Path("tuned/samples/step-2.png").read_bytes()
    shutil.rmtree("tuned")
    fine_tune("run", "--vae", "taef2")
    assert Path("tuned/samples/step-2.png").read_bytes() != original_grid
    assert find_checkpoint(Path("tuned")).substitute_decoder is None

    for flags in ([], ["--vae", "taef2"]):
        assert run_cli(curve, "--run", "tuned", *judge_flags, "--limit", 1, *flags)[0] == 0
    assert len(list(Path("tuned/geneval2").glob("points-*"))) == 2


@pytest.mark.slow
def test_converted_run_keeps_its_decoder_through_fine_tuning(run_cli):
    assert run_cli(export, "--run", "run", "--out", "release")[0] == 0
    assert run_cli(convert, "release", "--vae", "taef2", "--trust-remote-code", "--out", "converted")[0] == 0
    shutil.rmtree("taef2")
    shutil.rmtree("release")
    fine_tune("converted")
    checkpoint = find_checkpoint(Path("tuned"))
    assert (checkpoint.substitute_decoder, checkpoint.origin) == ("TAEF2", None)
    assert read_config(Path("tuned")).codec == str(Path("converted/vae").resolve())
