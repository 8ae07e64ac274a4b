"""What a run observes about a pipeline: its settings, its dependence on the batch, and truncated prompts."""

import json
import shutil
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

from aurora import export
from aurora.common.errors import InputError
from aurora.sampling.solver import derive_noise_seed
from evals import regression
from evals.records.reading import read_run
from evals.sources.diffusers.source import create_pipeline_source
from geneval2 import load_prompts
from geneval2.images.loading import to_image
from tests import tiny_pipelines as tiny
from tests.evals.helpers import load_and_observe, read_pixels

SMALL = {"steps": 2, "height": 32, "width": 32}
PROMPTS = ["a dog", "seven yellow umbrellas to the left of three wooden bears"]


@pytest.fixture
def run_subset(run_evaluation):
    return partial(run_evaluation, "--limit", 2, "--out", "out")


def load_model(pipeline, settings):
    pipeline.save_pretrained("model")
    return create_pipeline_source("model", settings, "cpu", False).load_model(2)


def read_source_record():
    return read_run(Path("out")).record.provenance.source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "other_settings", "ignored_setting"),
    [
        (partial(tiny.build_flux2_klein, is_distilled=True), {}, {"cfg": 9}),
        (partial(tiny.build_flux, guidance_embeds=False), {}, {"cfg": 3.5}),
        (tiny.build_flux, {}, {"negative_prompt": "blurry"}),
        (tiny.build_flux, {}, {"true_cfg_scale": 4}),
        (tiny.build_qwen_image, {}, {"cfg": 4}),
        (tiny.build_qwen_image, {"true_cfg_scale": 1}, {"negative_prompt": "blurry"}),
        (tiny.build_z_image, {"cfg": 0}, {"cfg_truncation": 0.5}),
        (tiny.build_sdxl, {}, {"eta": 1}),
        (tiny.build_sdxl, {}, {"cross_attention_kwargs": {"scale": 0.5}}),
        (tiny.build_sd3, {}, {"skip_layer_guidance_scale": 2}),
    ],
)
def test_ignored_setting_is_rejected(build, other_settings, ignored_setting):
    [name] = ignored_setting
    with pytest.raises(InputError, match=f"Leave out {name}. .* would ignore it"):
        load_model(build(), SMALL | other_settings | ignored_setting)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (tiny.build_qwen_image, {"max_sequence_length": 256}),  # These prompts are shorter, but the limit applies.
        (tiny.build_sdxl, {"cfg": 0, "original_size": [32, 32]}),
        (
            tiny.build_sd3,
            {"steps": 10, "skip_guidance_layers": [0], "skip_layer_guidance_scale": 2},
        ),  # Only step 2 uses it.
    ],
)
def test_conditional_setting_is_accepted(build, settings):
    assert len(load_model(build(), SMALL | settings).generate(PROMPTS, [0, 1])) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"height": 33}, "height 32, not the given 33"), ({"sigmas": [1, 0.6, 0.3]}, "steps 3, not the given 2")],
)
def test_altered_setting_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        load_model(tiny.build_flux(), SMALL | settings)


def test_inconclusive_probe_accepts_settings():
    pipeline = tiny.build_flux()
    pipeline.transformer.proj_out.weight.data.zero_()
    assert len(load_model(pipeline, SMALL | {"cfg": 2}).generate(PROMPTS, [0, 1])) == 2


def test_guided_few_step_model_requires_cfg():
    with pytest.raises(InputError, match="Give --cfg for"):
        load_model(tiny.build_z_image(), SMALL)


@pytest.mark.slow
def test_observation_is_recorded_and_cached(run_subset, monkeypatch):
    tiny.build_sd3().save_pretrained("model")
    assert run_subset("--pipeline", "model", "--steps", 3)[0] == 0
    record = read_source_record()
    observed = record.observed
    assert (observed.scheduler, observed.steps, observed.guidance) == ("FlowMatchEulerDiscreteScheduler", 3, 7)
    assert (observed.height, observed.width) == read_pixels("out").shape[1:3]
    assert record.settings.keys() == {"steps", "cfg", "max_sequence_length", "dtype"}

    monkeypatch.delattr("evals.sources.diffusers.runner.load_pipeline")
    assert run_subset("--pipeline", "model", "--steps", 3)[0] == 0
    assert read_source_record() == record


@pytest.mark.slow
def test_scheduler_override_is_applied_and_recorded(run_subset, run_cli):
    tiny.build_sdxl().save_pretrained("model")
    flags = ["--pipeline", "model", "--steps", 2, "--cfg", 1, "--scheduler", "LCMScheduler"]
    status, _, err = run_subset(*flags, "--pipeline-args", '{"scheduler_config": {"timestep_scaling": 1}}')
    assert status == 0, err
    assert read_source_record().observed.scheduler == "LCMScheduler"

    pipeline = diffusers.DiffusionPipeline.from_pretrained("model")
    pipeline.scheduler = diffusers.LCMScheduler.from_config(pipeline.scheduler.config, timestep_scaling=1)
    text = read_run(Path("out")).prompts[0].text
    generator = torch.Generator().manual_seed(derive_noise_seed(text, 0))
    [expected] = pipeline(text, num_inference_steps=2, guidance_scale=1, generator=generator).images
    assert abs(read_pixels("out")[0] - expected).max() <= 1
    assert run_cli(regression, "--baseline", "out")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheduler": "EulerDiscreteScheduler"}, "prediction type epsilon, and this model has flow_prediction"),
        ({"scheduler": "AutoencoderKL"}, "not FlowMatchEulerDiscreteScheduler by AutoencoderKL"),
        ({"scheduler": "Euler"}, "has no Euler"),
        ({"scheduler_config": {"shfit": 3}}, "doesn't take shfit"),
        ({"scheduler_config": {"time_shift_type": "cubic"}}, "time_shift_type"),
        ({"scheduler_config": {"base_shift": 0.9}}, "Leave out scheduler_config"),  # Only dynamic shifting uses it.
    ],
)
def test_incompatible_scheduler_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        load_model(tiny.build_flux(), SMALL | settings)


def test_batch_invariant_pipeline_is_batched():
    assert load_model(tiny.build_qwen_image(), SMALL).max_batch_size == 4


def test_padding_sensitive_pipeline_is_not_batched(monkeypatch):
    encode = diffusers.QwenImagePipeline.encode_prompt
    monkeypatch.setattr(
        diffusers.QwenImagePipeline, "encode_prompt", lambda *args, **kwargs: (encode(*args, **kwargs)[0], None)
    )
    model = load_model(tiny.build_qwen_image(), SMALL)
    assert np.array_equal(model.generate(PROMPTS, [0, 1])[0], model.generate(PROMPTS[:1], [0])[0])


@pytest.mark.slow
def test_rgba_output_in_any_field_is_converted(monkeypatch):
    from diffusers.pipelines.flux import pipeline_flux
    from diffusers.pipelines.kandinsky5.pipeline_output import KandinskyImagePipelineOutput

    def add_alpha(images):
        return KandinskyImagePipelineOutput(image=np.concatenate([images, images[..., :1]], axis=-1))

    [expected] = load_model(tiny.build_flux(), SMALL).generate(["a dog"], [0])
    monkeypatch.setattr(pipeline_flux, "FluxPipelineOutput", add_alpha)
    [actual] = load_model(tiny.build_flux(), SMALL).generate(["a dog"], [0])
    assert to_image(actual, "a dog") == to_image(expected, "a dog")


def save_modular_pipeline(build):
    build().save_pretrained("standard")
    pipeline = diffusers.ModularPipeline.from_pretrained("standard")
    pipeline.load_components()
    pipeline.save_pretrained("modular")
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny.build_flux, tiny.build_sdxl])
def test_modular_pipeline_matches_documented_call(run_subset, build):
    pipeline = save_modular_pipeline(build)
    flags = ["--pipeline", "modular", "--steps", 2, "--cfg", 2, "--pipeline-args", '{"height": 32, "width": 32}']
    status, _, err = run_subset(*flags)
    assert status == 0, err
    assert read_source_record().observed.guidance == 2

    arguments = {"num_inference_steps": 2, "height": 32, "width": 32, "output": "images"}
    if "guider" in pipeline.components:
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=2))
    else:
        arguments["guidance_scale"] = 2
    for prompt, actual in zip(read_run(Path("out")).prompts, read_pixels("out"), strict=True):
        generator = torch.Generator().manual_seed(derive_noise_seed(prompt.text, 0))
        assert abs(actual - pipeline(prompt=prompt.text, generator=generator, **arguments)[0]).max() <= 1


def test_probe_preserves_denoiser_signature():
    save_modular_pipeline(tiny.build_qwen_image)
    assert load_and_observe(create_pipeline_source("modular", SMALL, "cpu", False))[1].denoiser_calls == 4


@pytest.mark.slow
@pytest.mark.parametrize(("cfg", "guidance", "denoiser_calls"), [(0, None, 2), (5, 5, 4)])
def test_cfg_switches_a_disabled_guider(run_subset, cfg, guidance, denoiser_calls):
    save_modular_pipeline(tiny.build_z_image)
    status, _, err = run_subset("--pipeline", "modular", "--cfg", cfg, "--pipeline-args", json.dumps(SMALL))
    assert status == 0, err
    observed = read_source_record().observed
    assert (observed.guidance, observed.denoiser_calls) == (guidance, denoiser_calls)


def test_modular_index_with_only_external_components_loads():
    tiny.build_flux().save_pretrained("standard")
    diffusers.ModularPipeline.from_pretrained("standard").save_pretrained("modular")
    assert load_and_observe(create_pipeline_source("modular", SMALL, "cpu", False))[1].denoiser_calls == 2


def test_external_component_is_loaded_and_hashed():
    save_modular_pipeline(tiny.build_flux)
    shutil.rmtree("modular/transformer")
    index = json.loads(Path("modular/modular_model_index.json").read_text())
    index["transformer"][2]["pretrained_model_name_or_path"] = "standard"
    Path("modular/modular_model_index.json").write_text(json.dumps(index))
    source = create_pipeline_source("modular", SMALL, "cpu", False)
    assert load_and_observe(source)[1].denoiser_calls == 2

    tiny.amplify_weights(tiny.build_flux().transformer).save_pretrained("standard/transformer")
    assert create_pipeline_source("modular", SMALL, "cpu", False).key != source.key


@pytest.fixture(params=["pipeline", "export", "checkpoint"])
def model_flags(request, tiny_run):
    if request.param == "checkpoint":
        return ["--run", tiny_run, "--steps", 1]
    if request.param == "export":
        export.main(export.Options(out=Path("model"), run=tiny_run))
        return ["--pipeline", "model", "--trust-remote-code", "--steps", 2]
    tiny.build_qwen_image().save_pretrained("model")  # It truncates the text encoder's output, not its input.
    arguments = json.dumps({"height": 32, "width": 32, "max_sequence_length": 400})
    return ["--pipeline", "model", "--steps", 2, "--pipeline-args", arguments]


@pytest.mark.slow
def test_truncated_prompts_are_reported(run_subset, model_flags, prompt_file):
    assert run_subset(*model_flags)[0] == 0
    run = read_run(Path("out"))
    assert run.record.truncated == 0

    rewrites = {prompt.text: prompt.text for prompt in load_prompts(prompt_file)}
    rewrites[run.prompts[0].text] += ", in soft light" * 20
    Path("rewrites.json").write_text(json.dumps(rewrites))
    status, out, err = run_subset(*model_flags, "--rewrites", "rewrites.json")
    assert status == 0, err
    assert "truncated 1 of the 2 prompts" in out


@pytest.mark.slow
def test_prompts_identical_after_truncation_are_rejected(run_subset, model_flags, prompt_file):
    rewrites = {prompt.text: "In soft light, " * 20 + prompt.text for prompt in load_prompts(prompt_file)}
    Path("rewrites.json").write_text(json.dumps(rewrites))
    status, _, err = run_subset(*model_flags, "--rewrites", "rewrites.json")
    assert status == 2 and "truncates these two prompts to the same input" in err
    assert not list(Path("out").rglob("*.png"))
