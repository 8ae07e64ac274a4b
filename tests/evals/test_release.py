"""The released model, simulated by a local diffusers directory with the model card's call arguments."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evals import geneval2
from evals.records.reading import read_run
from evals.sources.diffusers.source import RELEASE

PIPELINE = """
import json
from pathlib import Path

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput

Path("ran").touch()


class StubPipeline(DiffusionPipeline):
    def __init__(self, vae):
        super().__init__()
        self.register_modules(vae=vae)

    def __call__(self, prompt, num_inference_steps=1, guidance_scale=1, {arguments}):
        Path("call.json").write_text(json.dumps([num_inference_steps, guidance_scale, shift, guidance_off_below]))
        noise = locals().get("latents")
        if noise is None:
            noise = torch.randn(1, 128, 16, 16, generator=generator, device=generator.device)
        return ImagePipelineOutput(self.numpy_to_pil(noise[:, :3].sigmoid().permute(0, 2, 3, 1).cpu().numpy()))
"""
MODEL_CARD_PARAMETERS = "shift=1, guidance_off_below=0, num_images_per_prompt=1, generator=None"


@pytest.fixture
def run_release(run_cli, tiny_judge, prompt_file, tmp_path, monkeypatch):
    from diffusers import AutoencoderKL

    directory = tmp_path / "0123abcd"  # a Hub snapshot is named for its commit
    AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).save_pretrained(directory / "vae")
    (directory / "model_index.json").write_text(
        json.dumps({"_class_name": "StubPipeline", "vae": ["diffusers", "AutoencoderKL"]})
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {RELEASE: directory}[name])

    def run_command(arguments, *flags):
        (directory / "pipeline.py").write_text(PIPELINE.format(arguments=arguments))
        return run_cli(geneval2, "--ckpt", "ema0.999", "--judge", tiny_judge, "--benchmark-data", prompt_file, *flags)

    return run_command


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [MODEL_CARD_PARAMETERS, MODEL_CARD_PARAMETERS + ", latents=None"])
def test_release_uses_documented_settings_and_fixed_noise(run_release, arguments):
    assert run_release(arguments, "--trust-remote-code", "--out", "a")[0] == 0
    assert json.loads(Path("call.json").read_text()) == [50, 4.0, 1.5, 0.05]
    assert run_release(arguments, "--trust-remote-code", "--out", "b", "--limit", 3, "--release", "0123abcd")[0] == 0
    full_run = read_run(Path("a"))
    subset_run = read_run(Path("b"))
    assert (full_run.summary["provenance"]["source"]["name"], full_run.summary["provenance"]["source"]["revision"]) == (
        RELEASE,
        "0123abcd",
    )
    assert len({path.read_bytes() for path in full_run.images[0]}) == 8
    for prompt, path in zip(subset_run.prompts, subset_run.images[0], strict=True):
        assert np.array_equal(Image.open(path), Image.open(full_run.images[0][full_run.prompts.index(prompt)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminal", "reply", "runs"), [(True, "y\n", True), (True, "\n", False), (False, "y\n", False)]
)
def test_release_code_requires_consent(run_release, monkeypatch, terminal, reply, runs):
    stdin = io.StringIO(reply)
    stdin.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", stdin)
    status, _, _ = run_release(f"{MODEL_CARD_PARAMETERS}, case_{terminal}_{runs}=None", "--limit", 1)
    assert (status, Path("ran").exists()) == (0 if runs else 2, runs)


def test_unsupported_setting_is_rejected(run_release):
    status, _, err = run_release("generator=None, **ignored", "--trust-remote-code")
    assert status == 2 and "doesn't take shift, guidance_off_below" in err
