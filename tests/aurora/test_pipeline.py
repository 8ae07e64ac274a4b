import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from aurora import AuroraPipeline, sample
from aurora.checkpoints import DEMO_RUN, TOKENIZER_FILE, find_checkpoint, get_step_directory, write_config
from aurora.common.errors import InputError
from aurora.networks.codecs import Autoencoder
from aurora.networks.config import ModelConfig
from aurora.networks.model import Aurora, save_states
from aurora.sampling.settings import SamplerSettings
from tests import tiny

FEW_STEPS = SamplerSettings(steps=3)


def stack_pixels(images):
    return np.stack(images).astype(int)


@pytest.mark.exhaustive
def test_full_size_model_generates_with_full_size_decoder(reference_data, tmp_path):
    from diffusers import AutoencoderKLFlux2

    torch.manual_seed(0)
    vae = AutoencoderKLFlux2.from_config(
        json.loads((reference_data / "specs/flux2-small-decoder-config.json").read_text())
    )
    assert sum(p.numel() for p in vae.decoder.parameters()) == 27_946_179
    vae.save_pretrained(tmp_path / "vae")
    model = Aurora(ModelConfig(codec="vae"))
    for name, parameter in model.named_parameters():
        if "patch_out" in name or "cross.out" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    write_config(tmp_path, model.config)
    tiny.build_tokenizer().save(str(tmp_path / TOKENIZER_FILE))
    save_states(get_step_directory(tmp_path, 1), {"ema0.999": model.state_dict()})

    noise = torch.randn(1, 128, 16, 16).repeat(2, 1, 1, 1)
    cat, dog = AuroraPipeline.from_run(tmp_path)(["a cat", "two dogs"], num_inference_steps=2, latents=noise).images
    assert cat.size == (256, 256) and cat.mode == "RGB"
    assert stack_pixels([cat]).std() > 5 and abs(stack_pixels([cat]) - stack_pixels([dog])).mean() > 1
    shutil.rmtree(tmp_path / "checkpoints")


def test_flux2_unpacking_matches_diffusers():
    from diffusers import AutoencoderKLFlux2, Flux2Pipeline

    vae = AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=4, latent_channels=2, layers_per_block=1)
    mean = vae.bn.running_mean.normal_()
    variance = vae.bn.running_var.uniform_(0, 2)
    latents = torch.randn(2, 8, 2, 3)
    unpacked = Flux2Pipeline._unpatchify_latents(latents * (variance + 1e-4).sqrt().view(8, 1, 1) + mean.view(8, 1, 1))
    torch.testing.assert_close(Autoencoder(vae).decode(latents), vae.decode(unpacked).sample.clamp(-1, 1))


def test_cell_codec_round_trips():
    codec = tiny.build_codec()
    latents = 0.1 * torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(codec.encode(codec.decode(latents)), latents, atol=1e-3, rtol=0)


def test_model_card_call_arguments_take_effect(tiny_run):
    pipe = AuroraPipeline.from_run(tiny_run).to("cpu")

    def call_pipeline(seed=0, **changes):
        arguments = {"num_inference_steps": 3, "guidance_scale": 4.0, "shift": 1.5, "guidance_off_below": 0.05}
        return pipe(prompt=["a cat", "a dog"], generator=torch.Generator().manual_seed(seed), **arguments | changes)

    base = stack_pixels(call_pipeline().images)
    assert (base == stack_pixels(call_pipeline(return_dict=False)[0])).all()
    assert abs(call_pipeline(output_type="np").images * 255 - base).max() <= 0.501
    assert call_pipeline(num_images_per_prompt=3, output_type="latent").images.shape == (6, 8, 4, 4)
    for change in (
        {"seed": 1},
        {"num_inference_steps": 2},
        {"guidance_scale": 1},
        {"shift": 4},
        {"guidance_off_below": 1},
    ):
        assert (base != stack_pixels(call_pipeline(**change).images)).any(), change


def test_image_does_not_depend_on_its_batch(tiny_run):
    pipe = AuroraPipeline.from_run(tiny_run)
    batched = pipe.generate(["six red cars under a dog", "a cat"], [3, 7], FEW_STEPS)
    assert abs(stack_pixels(batched[1:]) - stack_pixels(pipe.generate(["a cat"], [7], FEW_STEPS))).max() <= 1


@pytest.mark.slow
def test_long_job_is_compiled_without_changing_images(tiny_run, compiler):
    pipe = AuroraPipeline.from_run(tiny_run)
    arguments = (["a cat", "two red dogs"], [0, 0], FEW_STEPS)
    eager = stack_pixels(pipe.generate(*arguments))
    assert not pipe.compile_for_job(image_count=800, steps=50) and pipe.compile_for_job(image_count=10**9, steps=50)
    assert abs(stack_pixels(pipe.generate(*arguments)) - eager).max() <= 1
    assert torch._dynamo.utils.counters["inductor"], "Compilation fell back to eager mode."


@pytest.mark.parametrize("fault", ["missing", "extra", "shape", "nan"])
def test_checkpoints_load_strictly(tiny_run, tmp_path, fault):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    state = load_file(find_checkpoint(tiny_run).weights)
    gates = state.pop("denoiser.skip_gates")
    state |= {
        "missing": {},
        "extra": {"denoiser.skip_gates": gates, "denoiser.skip_gates2": gates.clone()},
        "shape": {"denoiser.skip_gates": gates[:1]},
        "nan": {"denoiser.skip_gates": gates * torch.nan},
    }[fault]
    save_file(state, find_checkpoint(run).weights)
    with pytest.raises(InputError, match="skip_gates"):
        AuroraPipeline.from_run(run)


@pytest.mark.parametrize("field", ["grid", "rope_base", "codec"])
def test_invalid_config_field_is_named(tiny_run, tmp_path, field):
    (tmp_path / "model.json").write_text(
        re.sub(f'"{field}": [^,\n]+', f'"{field}": null', (tiny_run / "model.json").read_text())
    )
    with pytest.raises(InputError, match=f"{field} is None"):
        find_checkpoint(tmp_path)


def test_last_step_is_default_and_missing_weights_are_errors(tiny_run):
    assert find_checkpoint(tiny_run).step == 10
    with pytest.raises(InputError, match="It has: ema0.999, raw"):
        find_checkpoint(tiny_run, "ema0.9995")
    with pytest.raises(InputError, match="It has: 2, 10"):
        find_checkpoint(tiny_run, step=3)


def test_sample_command_labels_the_demo_and_overwrites_nothing(capsys, caplog):
    for _ in range(2):
        sample.main(sample.Options(prompts=("two red cars",), steps=2))
    paths = capsys.readouterr().out.split()
    assert len(set(paths)) == 2
    assert "not comparable" in caplog.text
    assert all("Demo" in Image.open(path).info["Comment"] for path in paths)


def test_demo_model_is_small_with_one_ema():
    assert sum(path.stat().st_size for path in DEMO_RUN.rglob("*") if path.is_file()) <= 15e6
    assert [path.name for path in DEMO_RUN.glob("checkpoints/*/*")] == ["ema0.999.safetensors"]
