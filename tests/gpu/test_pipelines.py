"""Tiny diffusers pipelines on a real GPU: their default dtype, seeding, offloading, compilation and LoRA."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from aurora.sampling import cost_model
from aurora.sampling.solver import derive_noise_seed
from evals import geneval2
from evals.records.reading import read_run
from evals.sources.diffusers import placement
from evals.sources.diffusers.lora import Lora
from evals.sources.diffusers.placement import Offload
from evals.sources.diffusers.source import create_pipeline_source
from tests import tiny_pipelines
from tests.evals.helpers import read_pixels
from tests.evals.test_lora import create_random_adapter, save_fused
from tests.evals.test_pipeline_families import FAMILIES
from tests.evals.test_pipeline_loading import EXTRA_SETTINGS, SMALL, get_denoiser


def load_pipeline(model_directory, lora=None, **settings):
    return create_pipeline_source(model_directory, SMALL | settings, "cuda", False, lora=lora).load_model(2)


def generate_pixels(model):
    return np.asarray(model.generate(["a dog", "two cats"], [0, 1]))


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_documented_call_in_bfloat16(run_cli, tiny_judge, prompt_file, family):
    build, flags, size, documented = FAMILIES[family]
    build().save_pretrained("model")
    flags = ["--pipeline", "model", "--steps", 2, "--pipeline-args", json.dumps(size), "--batch-size", 1, *flags]
    status, _, err = run_cli(geneval2, *flags, "--judge", tiny_judge, "--benchmark-data", prompt_file, "--out", "out")
    assert status == 0 and "in bfloat16" in err, err

    absent = {"text_encoder_3": None, "tokenizer_3": None} if family == "SD3 without T5" else {}
    pipeline = diffusers.DiffusionPipeline.from_pretrained("model", dtype=torch.bfloat16, **absent).to("cuda")
    for prompt, actual in zip(read_run(Path("out")).prompts, read_pixels("out"), strict=True):
        generator = torch.Generator().manual_seed(derive_noise_seed(prompt.text, 0))
        [direct] = pipeline(prompt=prompt.text, num_inference_steps=2, generator=generator, **size, **documented).images
        assert abs(actual - direct).max() <= 1 and actual.std() > 5


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux", "qwen_image", *EXTRA_SETTINGS])
def test_offloading_preserves_pixels_and_frees_gpu(monkeypatch, family):
    getattr(tiny_pipelines, f"build_{family}")().save_pretrained(family)
    settings = EXTRA_SETTINGS.get(family, {})
    expected = generate_pixels(load_pipeline(family, **settings))
    for offload in (Offload.MODEL, Offload.SEQUENTIAL):
        monkeypatch.setattr(placement, "_choose_offload", lambda *_, offload=offload: offload)
        model = load_pipeline(family, **settings)
        np.testing.assert_allclose(generate_pixels(model), expected, atol=1e-5)
        assert not any(parameter.is_cuda for parameter in get_denoiser(model).parameters())


def test_stochastic_scheduler_ignores_global_cuda_rng():
    tiny_pipelines.build_sd3(stochastic_sampling=True).save_pretrained("sd3")
    first = generate_pixels(load_pipeline("sd3"))
    torch.cuda.manual_seed(1)
    assert np.array_equal(generate_pixels(load_pipeline("sd3")), first)


@pytest.mark.parametrize("offload", [Offload.NONE, Offload.MODEL])
def test_compiled_blocks_preserve_images(monkeypatch, caplog, offload):
    tiny_pipelines.build_flux().save_pretrained("flux")
    expected = generate_pixels(load_pipeline("flux"))
    monkeypatch.setitem(cost_model.COMPILE_ABOVE_FLOPS, "cuda", 1)
    monkeypatch.setattr(placement, "_choose_offload", lambda *_: offload)
    model = load_pipeline("flux")
    for _ in range(2):  # Model offload moves the weights between the calls.
        assert abs(generate_pixels(model) - expected).mean() < 0.02
    assert model.compiled
    assert "compilation failed" not in caplog.text


def test_lora_run_matches_fused_pipeline():
    pipeline = tiny_pipelines.build_flux()
    pipeline.save_pretrained("base")
    tensors = create_random_adapter(pipeline, ["transformer", "text_encoder"])
    save_file(tensors, "adapter.safetensors")
    save_fused(pipeline, tensors, scale=1)
    adapted = generate_pixels(load_pipeline("base", Lora("adapter.safetensors")))
    fused = generate_pixels(load_pipeline("fused"))
    base = generate_pixels(load_pipeline("base"))
    assert abs(adapted - fused).mean() < 0.25 * abs(adapted - base).mean()
