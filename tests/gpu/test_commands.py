"""Whole commands on a real GPU, which they use by default."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from aurora import export
from aurora.checkpoints import DEMO_RUN
from evals import architectures, evaluate, fid, geneval2, regression, sweep
from evals.records.reading import read_run
from geneval2 import SoftTIFA
from tests import processes, tiny
from tests.evals.helpers import read_pixels
from tests.evals.test_fid import parse_metrics


def test_run_defaults_to_gpu_and_passes_gate(run_cli, judge_flags):
    status, _, err = run_cli(geneval2, "--run", DEMO_RUN, "--ckpt", "ema0.999", *judge_flags, "--out", "base")
    assert status == 0 and f"on {torch.cuda.get_device_name()} in bfloat16" in err
    status, out, _ = run_cli(regression, "--baseline", "base")
    assert status == 0 and "gate: passed" in out


def test_export_images_match_checkpoint(run_cli, judge_flags):
    export.main(export.Options(out=Path("exported"), run=DEMO_RUN))
    assert run_cli(geneval2, "--pipeline", "exported", "--trust-remote-code", *judge_flags, "--out", "a")[0] == 0
    assert run_cli(geneval2, "--run", DEMO_RUN, "--ckpt", "ema0.999", *judge_flags, "--out", "b")[0] == 0
    assert abs(read_pixels("a") - read_pixels("b")).mean() < 1


def test_torchrun_scores_match_single_process(run_cli, tiny_flags):
    flags = ["--ckpt", "ema0.999", *tiny_flags]
    subprocess.run(processes.build_torchrun_command(1, "evals.geneval2", *flags, "--out", "a"), check=True)
    assert run_cli(geneval2, *flags, "--out", "b")[0] == 0
    assert read_run(Path("a")).scores == read_run(Path("b")).scores


def test_function_can_return_cuda_tensors(tiny_judge, prompt_file):
    def generate_images(prompts, seeds):
        return torch.full((len(prompts), 3, 64, 64), 0.25, dtype=torch.bfloat16, device="cuda")

    run = evaluate(generate_images, "gray", judge=SoftTIFA(tiny_judge, prompt_file))
    assert np.unique(read_pixels(run.folder)).tolist() == [64]


def test_sweep_scores_every_point(run_cli, tiny_flags):
    status, out, err = run_cli(sweep, *tiny_flags, "--out", "sweep")
    assert status == 0 and "ema0.999" in out and "raw" in out, err


def test_study_times_runs_on_gpu(run_cli):
    status, _, err = run_cli(architectures, "--preset", "smoke", "--values", "prx", "--seeds", 0, "--out", "study")
    assert status == 0, err
    assert list(json.loads(Path("study/summary.json").read_text())["backbones"]) == ["prx"]
    assert torch.cuda.get_device_name() in Path("study/report.md").read_text()


def test_fid_distances_match_cpu(run_cli):
    import transformers as hf

    torch.manual_seed(0)
    hf.Dinov2Model(hf.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).save_pretrained("dino")
    hf.BitImageProcessor().save_pretrained("dino")
    for seed in range(8):
        Path("ab"[seed % 2]).mkdir(exist_ok=True)
        tiny.make_image(seed).save(f"{'ab'[seed % 2]}/{seed}.png")
    cpu, gpu = (
        parse_metrics(run_cli(fid, "a", "b", "--features", "dino", "--device", device)[1]) for device in ("cpu", "cuda")
    )
    assert len(cpu) == 2 and gpu == pytest.approx(cpu, rel=0.01)
