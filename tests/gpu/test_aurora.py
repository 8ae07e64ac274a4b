"""Sampling, training and preparing data on a real GPU."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from aurora import AuroraPipeline, prepare
from aurora.checkpoints import DEMO_RUN
from aurora.common.compilation import is_compiled
from aurora.common.errors import CheckFailed
from aurora.data.shards import open_shard
from aurora.sampling.settings import SamplerSettings
from tests import tiny
from tests.aurora.test_pipeline import stack_pixels
from tests.aurora.test_train import assert_close, read_log, train_smoke

PROMPTS = ["two blue cats", "three red cars to the left of a penguin", "a kite"]


@pytest.mark.parametrize("compiled", [False, True])
def test_gpu_images_match_cpu_within_bfloat16_error(compiled):
    on_cpu = AuroraPipeline.from_run(DEMO_RUN)
    on_gpu = AuroraPipeline.from_run(DEMO_RUN).to("cuda")
    if compiled:
        on_gpu.compile_for_job(10**9, 50)
    for prompts in (PROMPTS, PROMPTS[::-1], PROMPTS[:2]):  # A repeated shape, and then a smaller final batch.
        cpu, gpu = (pipe.generate(prompts, range(len(prompts)), SamplerSettings(steps=10)) for pipe in (on_cpu, on_gpu))
        assert abs(stack_pixels(cpu) - stack_pixels(gpu)).mean() < 3
    assert is_compiled(on_gpu.model.denoiser) == compiled


def test_faulty_compiled_sampler_stops_generation(monkeypatch):
    compile_function = torch.compile

    def compile_with_fault(forward, **options):
        """Compile a block that swaps the rotary table's cosines and sines."""
        return compile_function(
            lambda x, modulation, rope, texts: forward(x, modulation, rope.flip(0), texts), **options
        )

    monkeypatch.setattr(torch, "compile", compile_with_fault)
    pipeline = AuroraPipeline.from_run(DEMO_RUN).to("cuda")
    pipeline.compile_for_job(10**9, 50)
    with pytest.raises(CheckFailed, match="compiled Block differs"):
        pipeline.generate(PROMPTS, range(len(PROMPTS)), SamplerSettings(steps=2))


def test_compiled_training_resumes(caplog):
    caplog.set_level(logging.INFO)
    assert train_smoke("--compile", True, "--keep", 0) == 0
    assert "bfloat16, compiled" in caplog.text
    uninterrupted = shutil.copytree("run", "uninterrupted")
    shutil.rmtree("run/checkpoints/step-20")
    assert train_smoke("--compile", True) == 0
    assert_close("run", uninterrupted, 0.05)


@pytest.mark.parametrize("backbone", ["dit", "mmdit", "dit-air", "uvit", "prx"])
def test_each_backbone_learns(backbone):
    assert train_smoke("--model.denoiser.backbone", backbone) == 0
    first, *_, last = read_log("run", "validation.jsonl")
    assert last["flow_raw"] < first["flow_raw"]


def test_prepared_latents_match_cpu():
    tiny.write_vae(Path("vae"))
    Path("images").mkdir()
    for seed, prompt in enumerate(PROMPTS):
        tiny.make_image(seed, (90, 70)).save(f"images/{seed}.png")
        Path(f"images/{seed}.txt").write_text(prompt)

    def prepare_latents(device):
        prepare.main(prepare.Options("images", Path(device), vae="vae", allow_poor_codec=True, device=device))
        [shard] = Path(device).rglob("*.npz")
        return open_shard(shard).map_latents().astype(float)

    cpu = prepare_latents("cpu")
    assert np.linalg.norm(prepare_latents("cuda") - cpu) < 0.05 * np.linalg.norm(cpu)
