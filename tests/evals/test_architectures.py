import json
import shutil
from pathlib import Path

import pytest

from aurora.checkpoints import read_config
from evals import architectures
from evals.reports.study_report import PUBLISHED_RESULTS_PATH
from evals.study.stages import count_full_size_parameters
from tests import processes, tiny


@pytest.fixture
def run_study(run_cli):
    processes.start_fork_server()

    def run_command(*flags):
        status, _, err = run_cli(architectures, "--preset", "smoke", "--out", "study", *flags)
        return json.loads(Path("study/summary.json").read_text()) if status == 0 else err

    return run_command


def test_parameter_counts_match_published_except_mmdit():
    from diffusers import PRXTransformer2DModel
    from torch import device

    counts = count_full_size_parameters()
    post = json.loads(PUBLISHED_RESULTS_PATH.read_text())["backbones"]
    assert [name for name, row in post.items() if abs(counts[name] / row["parameters"] - 1) > 0.1] == ["mmdit"]
    assert counts["mmdit"] == pytest.approx(16 * 36 * 1792**2, rel=0.02)
    with device("meta"):
        assert counts["prx"] == PRXTransformer2DModel().num_parameters()


@pytest.mark.slow
@pytest.mark.real_plots
def test_backbones_share_a_recipe_and_resume(run_study):
    first = run_study("--seeds", 0)["backbones"]
    assert list(first) == ["aurora", "dit", "mmdit", "dit-air", "uvit", "prx"]
    recipes = [json.loads(path.read_text()) for path in Path("study/runs").glob("*/training.json")]
    for recipe in recipes:
        for key in ("backbone", "mlp_width", "cross_kv_heads"):
            del recipe["model"]["denoiser"][key]
    assert recipes == recipes[:1] * 6 and len({row["MSE"]["value"] for row in first.values()}) == 6

    assert run_study("--seeds", 0)["backbones"] == first
    trained = Path("study/runs/dit-seed0/log.jsonl").read_bytes()
    shutil.rmtree("study/runs/prx-seed0/checkpoints")
    second = run_study("--values", "dit", "prx")["backbones"]
    assert Path("study/runs/dit-seed0/log.jsonl").read_bytes() == trained
    mse = second["prx"]["MSE"]
    assert mse["seeds"][0] == first["prx"]["MSE"]["value"] and mse["low"] < mse["value"] < mse["high"]
    assert "3,100M" in Path("study/report.md").read_text() and Path("study/plots/study.png").exists()
    assert "another recipe" in run_study("--steps", 7) and "no backbone" in run_study("--values", "unet")


@pytest.mark.slow
def test_autoencoder_study_reports_every_metric(run_study, tmp_path, tiny_judge):
    directories = [tiny.write_other_vae(tmp_path / kind, kind) and tmp_path / kind for kind in ("flux", "dc-ae")]
    flags = ["--vary", "autoencoder", "--values", *directories, "--seeds", 0, "--limit", 2]
    summary = run_study(*flags, "--judge", tiny_judge, "--features", "facebook/dinov2-small")
    assert summary["images"] == 6 and list(summary["autoencoders"]) == ["flux", "dc-ae"]
    assert {"FD (dinov2-small)", "GenEval 2 GM", "peak_gigabytes"} < summary["autoencoders"]["flux"].keys()
    assert [read_config(Path(f"study/runs/{kind}-seed0")).denoiser.patch for kind in ("flux", "dc-ae")] == [2, 1]
    same_name = shutil.copytree(directories[1], tmp_path / "other/flux")
    assert "flux-seed0" in run_study("--vary", "autoencoder", "--values", same_name, "--seeds", 0)


@pytest.mark.slow
def test_text_encoders_can_be_varied(run_study):
    summary = run_study("--vary", "text-encoder", "--values", "aurora", "t5-small", "--seeds", 0, "--steps", 2)
    assert list(summary["text_encoders"]) == ["aurora", "t5-small"]
    assert read_config(Path("study/runs/t5-small-seed0")).denoiser.text_width == 512
