"""A LoRA run equals the fused pipeline's, and an adapter that wouldn't apply completely is rejected."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from aurora.common.errors import InputError
from evals import geneval2, regression, sweep
from evals.records.reading import read_run
from evals.sources.diffusers.lora import Lora, find_adapter
from evals.sources.diffusers.lora_fusion import fuse_adapter
from evals.sources.diffusers.source import create_pipeline_source
from geneval2 import load_prompts
from tests import tiny_pipelines

SMALL = {"steps": 2, "height": 16, "width": 16}
RANK = 2
UNET_LAYER = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"


def create_source(directory, lora=None, **overrides):
    return create_pipeline_source(directory, SMALL | overrides, "cpu", False, lora=lora)


def generate_images(directory, lora=None, **overrides):
    return np.asarray(create_source(directory, lora, **overrides).load_model(2).generate(["a dog", "two cats"], [0, 1]))


def create_random_adapter(pipeline, components):
    """Return LoRA matrices for the attention layers of these components, under diffusers' names."""
    torch.manual_seed(1)
    tensors = {}
    for component in components:
        for name, layer in getattr(pipeline, component).named_modules():
            if name.endswith(("to_q", "to_v", "q_proj", "out_proj")):
                tensors[f"{component}.{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 2
                tensors[f"{component}.{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 2
    return tensors


def save_fused(pipeline, tensors, scale):
    """Fuse by the definition, W + scale * B A, with neither peft nor diffusers' loader."""
    for key, down in tensors.items():
        if key.endswith(".lora_A.weight"):
            component, name = key.removesuffix(".lora_A.weight").split(".", 1)
            up = tensors[key.replace("lora_A", "lora_B")]
            getattr(pipeline, component).get_submodule(name).weight.data += scale * up @ down
    pipeline.save_pretrained("fused")


def assert_equals_fused(lora):
    adapted = generate_images("base", lora)
    assert abs(adapted - generate_images("fused")).max() < 1e-4
    assert abs(adapted - generate_images("base")).max() > 1e-3


@pytest.fixture
def sd_pipeline():
    pipeline = tiny_pipelines.build_stable_diffusion()
    pipeline.save_pretrained("base")
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "components"),
    [
        ("stable_diffusion", ["unet", "text_encoder"]),
        ("stable_diffusion", ["text_encoder"]),
        ("sdxl", ["unet", "text_encoder", "text_encoder_2"]),
        ("flux", ["transformer", "text_encoder"]),
        ("qwen_image", ["transformer"]),
    ],
)
def test_lora_matches_fused_pipeline(family, components):
    pipeline = getattr(tiny_pipelines, f"build_{family}")()
    pipeline.save_pretrained("base")
    tensors = create_random_adapter(pipeline, components)
    save_file(tensors, "style.safetensors")
    save_fused(pipeline, tensors, 0.7)
    assert_equals_fused(Lora("style.safetensors", 0.7))


def convert_to_kohya(tensors, alpha):
    converted = {}
    for key, tensor in tensors.items():
        layer, matrix, _ = key.rsplit(".", 2)
        layer = "lora_" + layer.replace("text_encoder.", "te.text_model.").replace(".", "_")
        converted[f"{layer}.lora_{'down' if matrix == 'lora_A' else 'up'}.weight"] = tensor
        converted[f"{layer}.alpha"] = torch.tensor(alpha)
    return converted


@pytest.mark.slow
def test_kohya_alpha_is_applied(sd_pipeline):
    tensors = create_random_adapter(sd_pipeline, ["unet", "text_encoder"])
    save_file(convert_to_kohya(tensors, 1.0), "style.safetensors")
    save_fused(sd_pipeline, tensors, -0.5 / RANK)
    assert_equals_fused(Lora("style.safetensors", -0.5))


@pytest.mark.slow
@pytest.mark.parametrize("naming", ["kohya's", "the denoiser's"])
def test_per_layer_alpha_and_rank_are_applied(sd_pipeline, naming):
    tensors = create_random_adapter(sd_pipeline, ["unet"])
    stored = {}
    for index, key in enumerate(key for key in list(tensors) if "lora_A" in key):
        up = key.replace("lora_A", "lora_B")
        rank = 1 if index % 3 == 0 else RANK
        alpha = [1.0, 1.0, 3.0, None][index % 4]
        pair = {key: tensors[key][:rank].clone(), up: tensors[up][:, :rank].clone()}
        if naming == "kohya's":
            named = convert_to_kohya(pair, alpha or 0.0)
        else:
            named = pair | {key.replace("lora_A.weight", "alpha"): torch.tensor(alpha or 0.0)}
        stored |= {name.removeprefix("unet."): each for name, each in named.items() if alpha or "alpha" not in name}
        tensors |= {key: pair[key], up: pair[up] * (alpha or rank) / rank}
    save_file(stored, "style.safetensors")
    save_fused(sd_pipeline, tensors, 0.5)
    assert_equals_fused(Lora("style.safetensors", 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("matrices", [("lora_A", "lora_B"), ("lora_down", "lora_up")])
def test_alpha_is_applied_once(matrices):
    pipeline = tiny_pipelines.build_flux()
    pipeline.save_pretrained("base")
    tensors = create_random_adapter(pipeline, ["transformer"])
    stored = {key.replace("lora_A", matrices[0]).replace("lora_B", matrices[1]): each for key, each in tensors.items()}
    alphas = {f"{key.partition('.lora')[0]}.alpha": torch.tensor(0.5) for key in tensors}
    save_file(stored | alphas, "style.safetensors")
    save_fused(pipeline, tensors, 0.5 / RANK)
    assert_equals_fused(Lora("style.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("saved_by", ["peft", "the denoiser", "the pipeline"])
def test_training_output_alpha_is_applied(saved_by):
    pipeline = tiny_pipelines.build_flux()
    pipeline.save_pretrained("base")
    config = LoraConfig(r=RANK, lora_alpha=3 * RANK, target_modules=["to_q", "to_v"], init_lora_weights=False)
    trained = copy.deepcopy(pipeline.transformer)
    if saved_by == "peft":
        get_peft_model(trained, config).save_pretrained("style")
    else:
        trained.add_adapter(config)
    tensors = get_peft_model_state_dict(trained)
    if saved_by == "the denoiser":
        trained.save_lora_adapter("style")
    elif saved_by == "the pipeline":
        pipeline.save_lora_weights("style", tensors, transformer_lora_adapter_metadata=config.to_dict())
    save_fused(pipeline, {f"transformer.{key}": tensor for key, tensor in tensors.items()}, 0.5 * 3)
    assert_equals_fused(Lora("style", 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("down", "up", "alpha"), [("lora_A.default", "lora_B.default", None), ("lora_down", "lora_up", 0.5 * RANK)]
)
def test_unprefixed_names_are_converted(down, up, alpha):
    pipeline = tiny_pipelines.build_qwen_image()
    pipeline.save_pretrained("base")
    tensors = create_random_adapter(pipeline, ["transformer"])
    stored = {
        key.removeprefix("transformer.").replace("lora_A", down).replace("lora_B", up): tensor
        for key, tensor in tensors.items()
    }
    alphas = {f"{key.partition('.lora')[0]}.alpha": torch.tensor(alpha) for key in stored} if alpha else {}
    save_file(stored | alphas, "style.safetensors")
    save_fused(pipeline, tensors, alpha / RANK if alpha else 1)
    assert_equals_fused(Lora("style.safetensors"))


@pytest.mark.slow
def test_peft_config_applies_to_any_file_name():
    pipeline = tiny_pipelines.build_flux()
    pipeline.save_pretrained("base")
    tensors = create_random_adapter(pipeline, ["transformer"])
    LoraConfig(r=RANK, lora_alpha=3 * RANK, target_modules=["to_q", "to_v", "add_q_proj"]).save_pretrained("style")
    save_file(tensors, "style/pytorch_lora_weights.safetensors")
    save_fused(pipeline, tensors, 3)
    assert_equals_fused(Lora("style"))


def test_adapter_is_not_merged_into_quantized_weights():
    class QuantizedParameter(torch.nn.Parameter):
        """bitsandbytes and GGUF store their weights in such a subclass."""

    pipeline = tiny_pipelines.build_flux()
    tensors = create_random_adapter(pipeline, ["transformer"])
    save_file(tensors, "style.safetensors")
    attention = pipeline.transformer.transformer_blocks[0].attn
    weight = attention.to_q.weight.detach().clone()
    attention.to_q.weight = QuantizedParameter(weight.clone())
    fuse_adapter(pipeline, find_adapter(Lora("style.safetensors", 0.5)), torch.float32)

    down, up = (tensors[f"transformer.transformer_blocks.0.attn.to_q.lora_{name}.weight"] for name in "AB")
    inputs = torch.randn(3, weight.shape[1])
    torch.testing.assert_close(attention.to_q(inputs), inputs @ (weight + 0.5 * up @ down).T + attention.to_q.bias)
    assert torch.equal(attention.to_q.get_base_layer().weight, weight)


@pytest.mark.slow
def test_float32_adapter_applies_without_modifying_base_files(sd_pipeline):
    save_file(create_random_adapter(sd_pipeline, ["unet", "text_encoder"]), "style.safetensors")
    before = create_source("base").record.sha256
    assert (
        generate_images("base", Lora("style.safetensors"), dtype="bfloat16")
        != generate_images("base", dtype="bfloat16")
    ).any()
    generate_images("base", Lora("style.safetensors"))
    assert create_source("base").record.sha256 == before


def test_adapter_and_scale_identify_the_source(sd_pipeline):
    tensors = create_random_adapter(sd_pipeline, ["unet"])
    save_file(tensors, "style.safetensors")
    sources = [
        create_source("base"),
        create_source("base", Lora("style.safetensors")),
        create_source("base", Lora("style.safetensors", 2)),
    ]
    assert create_source("base", Lora("style.safetensors", 2.0)).key == sources[2].key
    save_file({key: 2 * tensor for key, tensor in tensors.items()}, "style.safetensors")
    sources.append(create_source("base", Lora("style.safetensors")))
    assert len({each.key for each in sources}) == len({each.get_default_directory() for each in sources}) == 4
    assert (sources[2].record.lora.name, sources[2].record.lora.scale) == (str(Path("style.safetensors").absolute()), 2)


@pytest.mark.slow
def test_gate_reruns_recorded_lora(sd_pipeline, run_cli, tiny_judge, prompt_file):
    save_file(create_random_adapter(sd_pipeline, ["unet"]), "style.safetensors")
    flags = ["--judge", tiny_judge, "--benchmark-data", prompt_file, "--pipeline", "base", "--steps", 2, "--limit", 2]
    status, _, err = run_cli(geneval2, *flags, "--lora", "style.safetensors", "--lora-scale", 0.5, "--out", "out")
    assert status == 0, err
    assert read_run(Path("out")).summary["provenance"]["source"]["lora"]["scale"] == 0.5
    status, out, err = run_cli(regression, "--baseline", "out")
    assert status == 0 and "The weights are the same" in out, err


@pytest.mark.slow
def test_lora_sweep_matches_individual_runs(sd_pipeline, run_cli, tiny_judge, prompt_file):
    save_file(create_random_adapter(sd_pipeline, ["unet"]), "style.safetensors")
    Path("rewrites.json").write_text(
        json.dumps({each.text: f"photo {each.text}" for each in load_prompts(prompt_file)})
    )
    flags = ["--judge", tiny_judge, "--benchmark-data", prompt_file, "--pipeline", "base", "--steps", 2, "--limit", 2]
    for extra_flags in ([], ["--lora", "style.safetensors"], ["--rewrites", "rewrites.json"]):
        assert run_cli(geneval2, *flags, *extra_flags)[0] == 0
    runs = [read_run(directory) for directory in Path("runs").iterdir()]
    assert len({run.record.metrics["gm"].value for run in runs}) == 3

    status, out, err = run_cli(
        sweep, *flags, "--lora", "none", "style.safetensors", "--lora-scale", 0.5, 1, "--out", "grid"
    )
    swept = {row["gm"]["value"] for row in json.loads(Path("grid/sweep.json").read_text())["ranking"]}
    assert status == 0 and len(swept) == 3 and "LoRA scale" in out, err
    assert {run.record.metrics["gm"].value for run in runs if not run.record.rewritten} < swept


def create_layer_tensors(name):
    return {f"{name}.lora_A.weight": torch.rand(RANK, 8), f"{name}.lora_B.weight": torch.rand(8, RANK)}


FAULTS = {
    "for another denoiser": (lambda _: create_layer_tensors("transformer.blocks.0.to_q"), "trained for another model"),
    "for other layers": (lambda _: create_layer_tensors("unet.up_blocks.9.to_q"), "trained for"),
    "an extra layer": (lambda good: good | create_layer_tensors("unet.up_blocks.9.to_q"), "only in part"),
    "an extra text layer": (
        lambda good: good | create_layer_tensors("text_encoder.encoder.layers.9.mlp.fc1"),
        "only in part",
    ),
    "an extra component": (
        lambda good: good | create_layer_tensors("text_encoder_2.encoder.layers.0.mlp.fc1"),
        "only in part",
    ),
    "dropped by diffusers": (
        lambda good: convert_to_kohya(good, 1.0) | {"lora_unet_a.dora_scale": torch.ones(8)},
        "in part",
    ),
    "a lone matrix": (lambda good: {k: v for k, v in good.items() if f"{UNET_LAYER}.lora_A" not in k}, "lacks|whole"),
    "another width": (lambda good: good | {f"unet.{UNET_LAYER}.lora_A.weight": torch.ones(RANK, 5)}, "trained for"),
    "untrained": (lambda good: {k: v * ("lora_A" in k) for k, v in good.items()}, "changes nothing"),
    "NaN": (lambda good: {k: v * torch.nan for k, v in good.items()}, "NaN"),
    "a whole model": (lambda _: {"conv.weight": torch.ones(2)}, "no LoRA matrices"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_mismatched_adapter_is_rejected(sd_pipeline, fault):
    inject_fault, message = FAULTS[fault]
    save_file(inject_fault(create_random_adapter(sd_pipeline, ["unet", "text_encoder"])), "style.safetensors")
    with pytest.raises(InputError, match=message):
        generate_images("base", Lora("style.safetensors"))


def test_invalid_lora_is_rejected_before_loading(sd_pipeline):
    for directory in ("pickled", "several", "peft"):
        Path(directory).mkdir()
    for file in ("several/a", "several/b", "peft/adapter_model"):
        save_file(create_layer_tensors("unet.a"), f"{file}.safetensors")
    torch.save(load_file("several/a.safetensors"), "pickled/pytorch_lora_weights.bin")
    Path("renamed.safetensors").write_bytes(Path("pickled/pytorch_lora_weights.bin").read_bytes())
    for lora, message in {
        Lora("several/a.safetensors", 0): "other than 0",
        Lora("several/a.safetensors", float("nan")): "finite",
        Lora("several/a.safetensors", revision="main"): "no revision",
        Lora("several/c.safetensors"): "doesn't exist",
        Lora("several"): "several/b.safetensors",
        Lora("pickled"): "is a pickle",
        Lora("pickled/pytorch_lora_weights.bin"): "is a pickle",
        Lora("renamed.safetensors"): "Can't read",
        Lora("peft"): "adapter_config.json",
        Lora("base"): "whole pipeline",
    }.items():
        with pytest.raises(InputError, match=message):
            create_source("base", lora)
