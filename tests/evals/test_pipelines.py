import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from aurora import export
from aurora.common.errors import InputError
from aurora.sampling import cost_model
from aurora.sampling.solver import derive_noise_seed
from evals import regression
from evals.records.reading import read_run
from evals.sources.diffusers.files import choose_variant
from tests.evals.helpers import read_pixels


@pytest.fixture(scope="module")
def stable_diffusion(tmp_path_factory):
    """The real classes at a tiny size, with a safety checker that blacks out every image."""
    import diffusers
    import transformers as hf
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("pipelines") / "sd"
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 1, **size}
    checker = StableDiffusionSafetyChecker(hf.CLIPConfig(text_config=text, vision_config=size, projection_dim=4))
    checker.concept_embeds_weights.data.fill_(-2)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    small = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**small),
        hf.CLIPTextModel(hf.CLIPTextConfig(**text)),
        hf.CLIPTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[], model_max_length=77),
        diffusers.UNet2DConditionModel(16, cross_attention_dim=16, attention_head_dim=2, **blocks, **small),
        diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),  # it draws noise at every step
        checker,
        hf.CLIPImageProcessor(),
    ).save_pretrained(directory)
    return directory


@pytest.mark.slow
def test_pipeline_uses_defaults_and_per_image_seeds(run_evaluation, stable_diffusion):
    from diffusers import DiffusionPipeline

    assert run_evaluation("--pipeline", stable_diffusion, "--limit", 2, "--seeds", 3, "--out", "out")[0] == 0
    run = read_run(Path("out"))
    settings = run.summary["provenance"]["source"]["settings"]
    text = run.prompts[1].text
    assert (settings["steps"], settings["cfg"], settings["dtype"]) == (
        50,
        7.5,
        "float32",
    ) and "against" not in run.summary
    pipe = DiffusionPipeline.from_pretrained(stable_diffusion, safety_checker=None)
    [expected] = pipe(text, generator=torch.Generator().manual_seed(derive_noise_seed(text, 3))).images
    assert abs(read_pixels("out")[1] - expected).max() <= 1 and read_pixels("out").std() > 5


@pytest.mark.slow
def test_settings_are_applied_recorded_and_gated(run_evaluation, run_cli, stable_diffusion):
    flags = ["--pipeline", stable_diffusion, "--steps", 2, "--limit", 3, "--out", "out"]
    assert run_evaluation(*flags)[0] == 0
    before = read_pixels("out")
    assert run_evaluation(*flags, "--cfg", 2)[0] == 0 and (read_pixels("out") != before).any()
    assert run_evaluation(*flags, "--pipeline-args", '{"height": 24, "width": 16}')[0] == 0
    assert (
        read_pixels("out").shape == (3, 24, 16, 3)
        and read_run(Path("out")).summary["provenance"]["source"]["settings"]["height"] == 24
    )
    assert run_cli(regression, "--baseline", "out")[0] == 0
    for invalid_flags, message in {
        ("--shift", 3): "doesn't take shift",
        ("--pipeline-args", '{"hieght": 8}'): "doesn't take hieght",
        ("--pipeline-args", '{"height": 9, "width": 9}'): "divisible by 8",
        ("--pipeline-args", '{"guidance_rescale": 1e308}'): "nan",
        ("--pipeline", "."): "not a diffusers pipeline",
        ("--step", 3): "no effect",
    }.items():
        status, _, err = run_evaluation(*flags, *invalid_flags)
        assert status == 2 and message in err


@pytest.mark.slow
def test_export_matches_checkpoint_scores(run_evaluation, tiny_run):
    export.main(export.Options(out=Path("exported"), run=tiny_run))
    assert "--trust-remote-code" in run_evaluation("--pipeline", "exported")[2]
    assert run_evaluation("--pipeline", "exported", "--trust-remote-code", "--steps", 3, "--out", "a")[0] == 0
    assert run_evaluation("--ckpt", "ema0.999", "--run", tiny_run, "--steps", 3, "--out", "b")[0] == 0
    exported = read_run(Path("a"))
    native = read_run(Path("b"))
    assert exported.scores == native.scores and exported.summary["notice"] == native.summary["notice"]
    assert (
        exported.summary["provenance"]["source"]["settings"].items()
        >= native.summary["provenance"]["source"]["settings"].items()
    )


def test_component_code_requires_consent(run_evaluation, stable_diffusion):
    directory = shutil.copytree(stable_diffusion, Path("sd"))
    (directory / "vae/mine.py").write_text("open('ran', 'w')")
    index = json.loads((directory / "model_index.json").read_text()) | {"vae": ["mine", "Mine"]}
    (directory / "model_index.json").write_text(json.dumps(index))
    assert "--trust-remote-code" in run_evaluation("--pipeline", directory)[2] and not Path("ran").exists()


@pytest.mark.slow
def test_out_of_memory_retry_restores_vae_dtype(run_evaluation, stable_diffusion, monkeypatch):
    from diffusers import AutoencoderKL, DiffusionPipeline

    DiffusionPipeline.from_pretrained(stable_diffusion).to(torch.bfloat16).save_pretrained("half")
    decode = AutoencoderKL.decode
    sizes = []

    def decode_with_memory_limit(self, latents, **options):
        sizes.append(len(latents))
        if len(latents) > 2:
            self.double()  # as SDXL leaves its decoder in another dtype
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return decode(self, latents, **options)

    monkeypatch.setattr(AutoencoderKL, "decode", decode_with_memory_limit)
    flags = ["--pipeline", "half", "--steps", 2, "--limit", 4, "--pipeline-args", '{"negative_prompt": "blurry"}']
    status, _, err = run_evaluation(*flags)
    assert (status, sizes[-3:]) == (0, [4, 2, 2]), err  # The earlier calls are probes.


@pytest.mark.slow
def test_variant_only_directory_loads(run_evaluation, stable_diffusion):
    from diffusers import DiffusionPipeline

    DiffusionPipeline.from_pretrained(stable_diffusion).to(torch.float16).save_pretrained("half", variant="fp16")
    assert run_evaluation("--pipeline", "half", "--steps", 1, "--limit", 1, "--out", "out")[0] == 0
    assert read_run(Path("out")).summary["provenance"]["source"]["variant"] == "fp16"


def test_variant_selection():
    parts = ["unet", "vae"]
    assert choose_variant(["unet/model.safetensors", "unet/model.fp16.safetensors"], parts) is None
    assert choose_variant(["unet/model.bf16-00001-of-00002.safetensors", "vae/model.bin"], parts) == "bf16"
    with pytest.raises(InputError, match="which variant"):
        choose_variant(["unet/model.ema.safetensors", "unet/model.non_ema.safetensors"], parts)


@pytest.mark.parametrize("file", ["text_encoder/model.safetensors", "unet/diffusion_pytorch_model.safetensors"])
def test_missing_tensor_is_rejected(run_evaluation, stable_diffusion, file):
    weights = load_file(stable_diffusion / file)
    del weights[min(weights)]
    save_file(weights, shutil.copytree(stable_diffusion, Path("sd")) / file, {"format": "pt"})
    status, _, err = run_evaluation("--pipeline", "sd", "--steps", 1)
    assert status == 2 and "lack 1 of" in err and Path(file).parent.name in err


@pytest.mark.slow
def test_global_rng_is_seeded_per_image(run_evaluation, stable_diffusion, monkeypatch):
    from diffusers import EulerAncestralDiscreteScheduler as Scheduler

    step = Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda *args, return_dict: step(*args, return_dict=return_dict))
    flags = ["--pipeline", stable_diffusion, "--steps", 3, "--limit", 3]
    for out, batch_size in (("a", 3), ("b", 1)):
        assert run_evaluation(*flags, "--batch-size", batch_size, "--out", out)[0] == 0
        torch.manual_seed(batch_size)
    assert np.array_equal(read_pixels("a"), read_pixels("b"))


@pytest.mark.slow
def test_long_job_is_compiled(run_evaluation, tiny_run, compiler, monkeypatch):
    export.main(export.Options(out=Path("exported"), run=tiny_run))
    flags = ["--pipeline", "exported", "--trust-remote-code", "--steps", 4, "--limit", 2]
    _, _, err = run_evaluation(*flags, "--out", "eager")
    assert "Generating 2 images on cpu in float32, uncompiled, batch size 2: " in err

    torch._dynamo.utils.counters.clear()
    monkeypatch.setitem(cost_model.COMPILE_ABOVE_FLOPS, "cpu", 1)
    _, _, err = run_evaluation(*flags, "--out", "compiled")
    assert "float32, compiled" in err and "compilation failed" not in err and torch._dynamo.utils.counters["inductor"]
    assert abs(read_pixels("compiled") - read_pixels("eager")).max() <= 1


@pytest.mark.parametrize(("seconds", "size"), [(1, 8), (35, 4), (400, 1)])
def test_default_batch_size_bounds_duration(seconds, size):
    model = cost_model.LoadedModel(print, cost_model.ImageCost(5e12, seconds, torch.float32))
    assert model.choose_batch_size("cpu") == size


@pytest.mark.slow
def test_gate_uses_recorded_revision(run_evaluation, run_cli, stable_diffusion, monkeypatch):
    snapshots = {commit: shutil.copytree(stable_diffusion, Path(commit).absolute()) for commit in ("aaa", "bbb")}
    main = ["aaa"]
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: snapshots[revision or main[0]])
    assert run_evaluation("--pipeline", "owner/sd", "--steps", 2, "--out", "baseline")[0] == 0
    main[0] = "bbb"  # Someone edits the README.
    for flags in ([], ["--pipeline", "owner/sd"]):
        status, out, _ = run_cli(regression, "--baseline", "baseline", *flags)
        assert status == 0 and "The weights are the same" in out
