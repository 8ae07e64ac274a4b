"""Tiny instances of the real pipeline classes, through the command and against the calls in their documentation."""

import json
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.deprecated.wuerstchen import PaellaVQModel
from safetensors.torch import save_file

from aurora.common.errors import InputError
from aurora.sampling.solver import derive_noise_seed
from evals.records.reading import read_run
from evals.sources.diffusers.lora import Lora
from evals.sources.diffusers.source import create_pipeline_source
from tests import tiny_pipelines as tiny
from tests.evals.helpers import load_and_observe, read_pixels

SMALL = {"height": 32, "width": 32}
UNBINNED = SMALL | {"use_resolution_binning": False}  # Binning would enlarge the image to a real model's size.
# For each family: its builder, our flags, its size, and what its documentation passes apart from prompt and steps.
FAMILIES = {
    "SD 2.1": (tiny.build_stable_diffusion, [], {}, {}),
    "SDXL": (tiny.build_sdxl, [], {}, {}),
    "SD3": (tiny.build_sd3, [], {}, {}),
    "SD3 without T5": (lambda: tiny.build_sd3(with_t5=False), [], {}, {}),
    "FLUX.1-dev": (tiny.build_flux, [], SMALL, {}),
    "FLUX.1-schnell": (lambda: tiny.build_flux(guidance_embeds=False), [], SMALL, {"guidance_scale": 0.0}),
    "FLUX.2-klein-base": (tiny.build_flux2_klein, [], SMALL, {"guidance_scale": 4.0}),
    "FLUX.2-klein": (lambda: tiny.build_flux2_klein(is_distilled=True), [], SMALL, {"guidance_scale": 1.0}),
    "Qwen-Image": (tiny.build_qwen_image, [], SMALL, {"true_cfg_scale": 4.0, "negative_prompt": " "}),
    "Sana": (tiny.build_sana, [], UNBINNED, {}),
    "PixArt": (tiny.build_pixart, [], {}, {}),
    "Z-Image": (tiny.build_z_image, ["--cfg", 5], SMALL, {}),
    "Z-Image-Turbo": (tiny.build_z_image, ["--cfg", 0], SMALL, {"guidance_scale": 0.0}),
    "PRX-distilled": (tiny.build_prx, ["--cfg", 1], UNBINNED, {"guidance_scale": 1.0}),
    "PRX": (tiny.build_prx, [], UNBINNED, {"guidance_scale": 5.0}),
}
QUICK_FAMILIES = {"SD3 without T5", "FLUX.2-klein", "Qwen-Image", "PRX"}
UNGUIDED_FAMILIES = {"FLUX.1-schnell", "FLUX.2-klein"}
OTHER_GUIDANCE = {
    "cfg": 9,
    "true_cfg_scale": 9,
    "negative_prompt": "a blurry dog",
    "guidance_rescale": 0.9,
    "cfg_normalization": 0.5,
    "cfg_truncation": -1,
}


@pytest.fixture(scope="module")
def save_family(tmp_path_factory):
    @cache
    def save_pipeline(family):
        directory = tmp_path_factory.mktemp("pipeline")
        FAMILIES[family][0]().save_pretrained(directory)
        return str(directory)

    return save_pipeline


def generate_pixels(directory, settings):
    source = create_pipeline_source(
        directory, settings, "cpu", False, recorded=True
    )  # One setting may disable another.
    return np.array(source.load_model(1).generate(["two red kites"], [0])) * 255


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [family if family in QUICK_FAMILIES else pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES],
)
def test_family_matches_documented_call(run_evaluation, save_family, family):
    _, flags, size, documented = FAMILIES[family]
    directory = save_family(family)
    flags = ["--pipeline", directory, "--steps", 2, "--pipeline-args", json.dumps(size), *flags]
    status, _, err = run_evaluation(*flags, "--limit", 2, "--out", "out")
    assert status == 0, err
    assert err.index(f"Settings of {directory}: ") < err.index("steps=2") < err.index("Generating")

    run = read_run(Path("out"))
    absent = {"text_encoder_3": None, "tokenizer_3": None} if family == "SD3 without T5" else {}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(directory, **absent)
    for prompt, actual in zip(run.prompts, read_pixels("out"), strict=True):
        generator = torch.Generator().manual_seed(derive_noise_seed(prompt.text, 0))
        [direct] = pipeline(prompt=prompt.text, num_inference_steps=2, generator=generator, **size, **documented).images
        assert abs(actual - direct).max() <= 1 and actual.std() > 5

    recorded = run.summary["provenance"]["source"]["settings"]
    source = create_pipeline_source(directory, recorded, "cpu", False, recorded=True)
    assert source.get_observed_record(Path("out")).settings == recorded
    guidance = [setting for setting in recorded if any(word in setting for word in ("cfg", "guidance", "negative"))]
    assert bool(guidance) == (family not in UNGUIDED_FAMILIES)
    if recorded.get("cfg") == 0:  # Booleans aren't probed, so this switch is recorded although guidance is off.
        guidance.remove("cfg_normalization")
    unchanged = generate_pixels(directory, recorded)
    for setting in guidance:
        assert abs(generate_pixels(directory, recorded | {setting: OTHER_GUIDANCE[setting]}) - unchanged).max() > 2, (
            setting
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (tiny.build_lumina, SMALL | {"negative_prompt": "blur"}),
        (tiny.build_deepfloyd, {}),
        (tiny.build_z_image_omni, SMALL | {"guidance_scale": 5.0}),
        (tiny.build_latent_consistency, {}),
        (tiny.build_cascade, {"height": 128, "width": 128, "prior_num_inference_steps": 2}),
    ],
)
def test_unlisted_pipeline_class_matches_direct_call(run_evaluation, monkeypatch, build, arguments):
    # diffusers saves Stable Cascade's decoder under a name that it doesn't export, and so can't load it.
    monkeypatch.setattr(diffusers, "PaellaVQModel", PaellaVQModel, raising=False)
    build().save_pretrained("model")
    flags = ["--pipeline", "model", "--steps", 2, "--pipeline-args", json.dumps(arguments), "--limit", 2]
    status, _, err = run_evaluation(*flags, "--out", "out")
    assert status == 0, err

    pipeline = diffusers.DiffusionPipeline.from_pretrained("model")
    for prompt, actual in zip(read_run(Path("out")).prompts, read_pixels("out"), strict=True):
        generator = torch.Generator().manual_seed(derive_noise_seed(prompt.text, 0))
        [expected] = pipeline(prompt=prompt.text, num_inference_steps=2, generator=generator, **arguments).images
        assert abs(actual - expected).max() <= 1
        assert actual.std() > 1


@pytest.mark.slow
def test_stochastic_scheduler_is_batch_invariant(run_evaluation):
    tiny.build_sd3(stochastic_sampling=True).save_pretrained("sd3")
    for out, batch_size in (("a", 2), ("b", 1)):
        torch.manual_seed(batch_size)
        assert (
            run_evaluation("--pipeline", "sd3", "--steps", 3, "--limit", 2, "--batch-size", batch_size, "--out", out)[0]
            == 0
        )
    assert np.array_equal(read_pixels("a"), read_pixels("b"))


@pytest.mark.slow
def test_sdxl_watermark_is_disabled(save_family, monkeypatch):
    from diffusers.pipelines.stable_diffusion_xl import pipeline_stable_diffusion_xl as module

    class Watermarker:
        def apply_watermark(self, images):
            return -images

    plain = generate_pixels(save_family("SDXL"), {"steps": 2})
    monkeypatch.setattr(module, "is_invisible_watermark_available", lambda: True)
    monkeypatch.setattr(module, "StableDiffusionXLWatermarker", Watermarker, raising=False)
    assert np.array_equal(generate_pixels(save_family("SDXL"), {"steps": 2}), plain)


def write_pipeline_configs(kind, name="model", transformer=None, unet=None, **index):
    """Write a pipeline directory without weights, which is enough to resolve its settings."""
    for component, config in {"transformer": transformer, "unet": unet}.items():
        Path(name, component).mkdir(parents=True)
        Path(name, component, "config.json").write_text(json.dumps(config or {}))
    Path(name, "model_index.json").write_text(json.dumps({"_class_name": f"{kind}Pipeline", **index}))
    return name


def get_record(directory, overrides, **options):
    return create_pipeline_source(directory, overrides, "cpu", False, **options).record


NO_EMBEDDING = {"transformer": {"guidance_embeds": False}}


@pytest.mark.parametrize(
    ("kind", "files", "overrides"),
    [
        ("Flux", NO_EMBEDDING, {"steps": 4}),
        ("Flux2Klein", {"is_distilled": True}, {"steps": 4}),
        ("Krea2", {"is_distilled": True}, {"steps": 8, "cfg": 0}),
        ("ZImage", {}, {"steps": 8, "cfg": 0}),
        ("StableDiffusionXL", {"name": "sdxl-turbo"}, {"steps": 1, "cfg": 0}),
        ("StableDiffusion", {"scheduler": ["diffusers", "LCMScheduler"]}, {"steps": 4, "cfg": 1}),
        ("PRX", {"name": "prx-512-t2i-sft-distilled"}, {"steps": 8, "cfg": 1}),
    ],
)
def test_few_step_model_requires_steps(kind, files, overrides):
    directory = write_pipeline_configs(kind, **files)
    with pytest.raises(InputError, match="Give --steps, and --cfg if it has guidance, for"):
        get_record(directory, {})
    assert get_record(directory, overrides).settings.items() >= overrides.items()


def test_few_step_adapter_is_detected_by_name():
    save_file({"unet.layer.lora_A.weight": torch.ones(1)}, "lcm-lora-sdxl.safetensors")
    with pytest.raises(InputError, match="Give --steps.* --scheduler"):
        get_record(write_pipeline_configs("StableDiffusionXL"), {}, lora=Lora("lcm-lora-sdxl.safetensors"))


@pytest.mark.parametrize(
    ("kind", "name", "steps"), [("SanaSprint", "distilled", 2), ("StableDiffusion", "turbo/hyperreal", 50)]
)
def test_other_models_use_default_steps(kind, name, steps):
    assert get_record(write_pipeline_configs(kind, name), {}).settings["steps"] == steps


@pytest.mark.parametrize(
    ("kind", "switch"),
    [
        ("ErnieImage", {"use_pe": True}),
        ("LongCatImage", {"enable_prompt_rewrite": True}),
        ("Flux2", {"caption_upsample_temperature": 0.15}),
        ("Ideogram4", {"prompt_upsampling": True}),
    ],
)
def test_prompt_rewriting_is_opt_in_and_marked(kind, switch):
    directory = write_pipeline_configs(kind, pe=["transformers", "Ministral3ForCausalLM"])
    source = create_pipeline_source(directory, {}, "cpu", False)
    [name] = switch
    assert not source.settings.get(name, source.parameters[name].default) and not source.record.rewrites_prompts
    assert get_record(directory, switch).rewrites_prompts


@pytest.mark.slow
def test_version_1_settings_reproduce_the_call():
    """Release 0.1.0 ran Qwen-Image without guidance, and recorded defaults that had no effect."""
    common = {"steps": 50, "max_sequence_length": 512, "dtype": "float32"}
    assert (
        "negative_prompt"
        not in get_record(write_pipeline_configs("QwenImage", "qwen", **NO_EMBEDDING), common, recorded=True).settings
    )
    tiny.build_flux2_klein(is_distilled=True).save_pretrained("klein")
    source = create_pipeline_source("klein", common | SMALL | {"cfg": 4.0}, "cpu", False, recorded=True)
    assert load_and_observe(source)[1].denoiser_calls == 50


def test_missing_library_is_named(monkeypatch):
    from diffusers.utils import dummy_torch_and_transformers_and_sentencepiece_objects as dummies
    from diffusers.utils import import_utils

    monkeypatch.setattr(diffusers, "KolorsPipeline", dummies.KolorsPipeline)
    monkeypatch.setattr(import_utils, "_sentencepiece_available", False)
    with pytest.raises(InputError, match="pip install sentencepiece"):
        get_record(write_pipeline_configs("Kolors", "kolors"), {})
    with pytest.raises(InputError, match="upgrade diffusers"):
        get_record(write_pipeline_configs("NextYears", "new"), {})
