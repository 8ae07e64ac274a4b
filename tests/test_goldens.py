"""Caches are keyed by version constants, not by source code, so a change in outputs must increment one.

goldens.json has reference outputs for each version. If you changed the outputs on purpose, increment the constant,
and add the outputs that the failure prints under the new number. Never edit an existing entry.
"""

import json
import zlib
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

from aurora import AuroraPipeline
from aurora.checkpoints import DEMO_RUN
from aurora.networks.codecs import Autoencoder
from aurora.networks.config import BackboneName
from aurora.networks.model import Aurora
from aurora.sampling import settings, solver
from aurora.sampling.settings import SamplerSettings
from evals.sources import function
from evals.sources.diffusers import source as diffusers_source
from evals.study.presets import replace_backbone
from geneval2 import SoftTIFA, load_prompts
from geneval2.judges import answer_rules
from tests import tiny

GOLDENS = json.loads(Path(__file__).with_name("goldens.json").read_text())
PROMPTS = ["two red cars", "a cat under a umbrella"]
FEW_STEPS = SamplerSettings(steps=4, guidance_off_below=0.4)  # The last step is unguided.


def set_fixed_weights(module):
    """Fill the weights from NumPy's RandomState, which is stable across releases, unlike torch's generator."""
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(value.shape)
            scale = value[0].numel() ** -0.5 if value.ndim > 1 else 0.1
            value.copy_(torch.tensor(scale * noise + (value.ndim == 1 and not name.endswith("bias"))))
    return module.eval()


def compute_fingerprint(array):
    """Return three fixed random projections, which are sensitive to any change but robust to rounding."""
    values = np.asarray(array, float).ravel()
    return (np.random.RandomState(0).standard_normal((3, values.size)) @ values / values.size**0.5).tolist()


def fingerprint_images(images):
    return compute_fingerprint(np.array([np.asarray(image) for image in images]) / 255)


def compute_sampler_outputs(_):
    outputs = fingerprint_images(AuroraPipeline.from_run(DEMO_RUN).generate(PROMPTS, [0, 1], FEW_STEPS))
    for backbone in get_args(BackboneName):
        model = set_fixed_weights(
            Aurora(replace(tiny.CONFIG, denoiser=replace_backbone(tiny.CONFIG.denoiser, backbone)))
        )
        ids = torch.tensor([[2, 9, 30, 3, 0, 0], [2, 7, 8, 41, 50, 3]])
        noise = solver.generate_seeded_noise(PROMPTS, [0, 1], tiny.CONFIG.denoiser.latent_shape)
        outputs += compute_fingerprint(solver.sample_latents(model, ids, ids > 0, noise, FEW_STEPS))
    codec = set_fixed_weights(Autoencoder.from_directory(tiny.write_vae(Path("vae"))))
    return outputs + compute_fingerprint(codec.decode(solver.generate_seeded_noise(PROMPTS, [0, 1], (128, 2, 2))))


def compute_multistep_outputs(_):
    return fingerprint_images(
        AuroraPipeline.from_run(DEMO_RUN).generate(PROMPTS, [0, 1], replace(FEW_STEPS, solver="multistep"))
    )


def compute_pipeline_outputs(version_1):
    source = diffusers_source.create_pipeline_source(str(version_1 / "export"), {"steps": 2}, "cpu", trusted=True)
    aurora_noise_images = source.load_model(2).generate(PROMPTS, [0, 1])
    del source.files.index["_exported_by"]  # It is now seeded like a third-party pipeline.
    return fingerprint_images(aurora_noise_images) + fingerprint_images(source.load_model(2).generate(PROMPTS, [0, 1]))


def compute_function_outputs(_):
    source = function.FunctionSource(lambda prompts, seeds: seeds, "seeds", "1", "cpu")
    return source.load_model(2).generate(PROMPTS, [0, 1])


def compute_judge_outputs(version_1):
    prompts = load_prompts(version_1 / "prompts.jsonl")[:2]
    images = [version_1 / f"inputs/images/{number}.png" for number in range(2)]
    judges = [SoftTIFA(version_1 / "judge", answer_rule=rule, device="cpu") for rule in ("first-token", "whole-answer")]
    return np.log([atom for judge in judges for score in judge.score(images, prompts) for atom in score.atoms]).tolist()


VERSIONS = {
    "SAMPLER_VERSION": (settings, compute_sampler_outputs),
    "MULTISTEP_VERSION": (settings, compute_multistep_outputs),
    "PIPELINE_VERSION": (diffusers_source, compute_pipeline_outputs),
    "FUNCTION_VERSION": (function, compute_function_outputs),
    "JUDGE_VERSION": (answer_rules, compute_judge_outputs),
}


def check_golden(name, version_1):
    module, compute = VERSIONS[name]
    version = str(getattr(module, name))
    outputs = compute(version_1)
    hint = f"If this is intended, increment {name}, and add this under the new number: {np.round(outputs, 5).tolist()}"
    np.testing.assert_allclose(outputs, GOLDENS[name].get(version, np.nan), atol=1e-3, rtol=0, err_msg=hint)


@pytest.mark.parametrize("name", VERSIONS)
def test_outputs_match_their_version(name, version_1):
    check_golden(name, version_1)


def test_golden_detects_small_sampler_change(version_1, monkeypatch):
    time_grid = solver.build_time_grid
    monkeypatch.setattr(solver, "build_time_grid", lambda steps, shift: time_grid(steps, shift * 1.01))
    with pytest.raises(AssertionError, match="increment SAMPLER_VERSION"):
        check_golden("SAMPLER_VERSION", version_1)
