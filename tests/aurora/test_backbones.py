import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from aurora import AuroraPipeline, prepare, train
from aurora.checkpoints import find_checkpoint, read_config
from aurora.networks.codecs import Autoencoder
from aurora.networks.config import BackboneName, DenoiserConfig
from aurora.networks.study_backbones import PRX
from evals import geneval2
from tests import tiny

BACKBONES = get_args(BackboneName)


def build_backbone(name, patch=1):
    config = replace(tiny.CONFIG, denoiser=replace(tiny.CONFIG.denoiser, backbone=name, patch=patch))
    return tiny.build_model(config).denoiser


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
@settings(max_examples=8)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=2), st.integers(0, 5), st.sampled_from([1, 2]))
@torch.no_grad()
def test_output_is_independent_of_padding_and_other_rows(name, lengths, padding, patch):
    network = build_backbone(name, patch)
    latents = torch.randn(4, 8, 4, 4)
    t = torch.rand(4)
    text = torch.randn(2, max(lengths) + padding, 16)
    null = torch.randn(1, 7, 16)
    mask = torch.arange(text.shape[1]) < torch.tensor(lengths)[:, None]
    batched = network(latents, t, network.encode_context(text, mask), network.encode_context(null))
    unpadded = [text[:1, : lengths[0]], text[1:, : lengths[1]], null, null]
    unbatched = torch.cat(
        [network(latents[[row]], t[[row]], network.encode_context(each)) for row, each in enumerate(unpadded)]
    )
    torch.testing.assert_close(batched, unbatched, atol=1e-4, rtol=0)
    text[0, lengths[0] - 1] += torch.randn(16)
    change = (network(latents[:2], t[:2], network.encode_context(text, mask)) - batched[:2]).abs()
    assert change[0].max() > 1e-3 > change[1].max()


@torch.no_grad()
def test_prx_equals_diffusers_with_cached_text():
    from diffusers import PRXTransformer2DModel

    torch.manual_seed(0)
    reference = PRXTransformer2DModel(4, 2, 12, 32, 3.5, 2, 3, [8, 8])
    for parameter in reference.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    names = {
        "img_in": "patch_in",
        "txt_in": "text_in",
        "time_in.in_layer": "time_mlp.0",
        "time_in.out_layer": "time_mlp.2",
        "final_layer.linear": "patch_out",
        "final_layer.adaLN_modulation.1": "final_ada",
        "attention.img_qkv_proj": "attn.qkv",
        "attention.norm_q": "attn.q_norm",
        "attention.norm_k": "attn.k_norm",
        "attention.txt_kv_proj": "text_kv",
        "attention.norm_added_k": "text_k_norm",
        "attention.to_out.0": "attn.out",
        "modulation.lin": "ada",
        "gate_proj": "mlp.in_proj",
        "down_proj": "mlp.out_proj",
    }
    state = {re.sub("|".join(names), lambda old: names[old[0]], key): v for key, v in reference.state_dict().items()}
    for block in range(3):
        key = f"blocks.{block}.mlp.in_proj.weight"
        state[key] = torch.cat([state[key], state.pop(f"blocks.{block}.up_proj.weight")])
    state["time_mlp.0.weight"] = state["time_mlp.0.weight"].roll(128, 1)  # diffusers has the cosines first.
    model = PRX(DenoiserConfig(4, 6, 32, 3, 2, 2, 112, 12, patch=2))
    model.load_state_dict(state)

    text = torch.randn(2, 5, 12)
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    cached = model.encode_context(text, mask)
    for t in torch.rand(3, 2):
        latents = torch.randn(2, 4, 6, 6)
        torch.testing.assert_close(
            model(latents, t, cached), reference(latents, t, text, mask).sample, atol=1e-4, rtol=0
        )
        assert model(latents, t, cached).equal(model(latents, t, model.encode_context(text, mask)))


def assert_trains_resumes_and_is_scored(run_cli, judge, prompts, *flags):
    arguments = [
        str(flag) for flag in ["--preset", "smoke", "--out", "run", "--steps", 10, "--checkpoint-every", 5, *flags]
    ]
    train.main([*arguments, "--weight-decay", "0"])
    early, late = (load_file(find_checkpoint(Path("run"), "raw", step).weights) for step in (5, 10))
    assert not [name for name in late if late[name].equal(early[name])]
    shutil.rmtree("run/checkpoints/step-10")
    train.main([*arguments, "--weight-decay", "0"])
    torch.testing.assert_close(load_file(find_checkpoint(Path("run"), "raw").weights), late, atol=0, rtol=0)
    scoring = ["--judge", judge, "--benchmark-data", prompts, "--limit", 2, "--steps", 2]
    assert run_cli(geneval2, "--run", "run", "--ckpt", "ema0.999", *scoring)[0] == 0
    return read_config(Path("run"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES[1:])
def test_backbone_trains_resumes_and_is_scored(run_cli, tiny_judge, prompt_file, name):
    flags = ["--model.denoiser.backbone", name, "--model.denoiser.patch", 2]
    assert assert_trains_resumes_and_is_scored(run_cli, tiny_judge, prompt_file, *flags).denoiser.backbone == name


def write_t5gemma(directory):
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [
        "<pad>",
        "<eos>",
        "<unk>",
        "red",
        "green",
        "blue",
        "squares",
        "one",
        "two",
        "three",
        "four",
        "on",
        "the",
        "left",
        "right",
    ]
    vocabulary = {word: 70_000 * (number > 2) + number for number, word in enumerate(words)}
    vocabulary |= {f"unused{number}": number for number in range(3, 70_003)}  # IDs exceed 16 bits, as in Gemma.
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    size = {"vocab_size": 70_020, "hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    stack_config = size | {"num_attention_heads": 2, "num_key_value_heads": 1}
    hf.T5GemmaForConditionalGeneration(
        hf.T5GemmaConfig(encoder=stack_config, decoder=stack_config, vocab_size=70_020)
    ).save_pretrained(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5-small", "t5gemma"])
def test_frozen_encoder_matches_transformers(run_cli, tiny_judge, prompt_file, tmp_path, family):
    import transformers as hf

    from aurora.networks.tokenizer import tokenize_prompts

    name = str(write_t5gemma(tmp_path / "gemma")) if family == "t5gemma" else family
    config = assert_trains_resumes_and_is_scored(
        run_cli, tiny_judge, prompt_file, "--model.text-encoder.pretrained", name, "--batch-size", 4
    )
    recorded = config.text_encoder.pretrained
    assert recorded == name or re.fullmatch("google-t5/t5-small@[0-9a-f]{40}", recorded)
    pipe = AuroraPipeline.from_run("run")
    prompts = ["two red squares on the left", "blue"]
    actual = pipe.model.text_encoder(*tokenize_prompts(pipe.tokenizer, prompts, 16))
    source = recorded.partition("@")[0]
    encoder = hf.AutoModelForSeq2SeqLM.from_pretrained(source).get_encoder()
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    for features, prompt in zip(actual, prompts, strict=True):
        [expected] = encoder(input_ids=tokenizer(prompt, return_tensors="pt").input_ids).last_hidden_state
        torch.testing.assert_close(features[: len(expected)], expected, atol=1e-4, rtol=0)
    assert [key for key in pipe.model.state_dict() if "text_encoder" in key] == ["text_encoder.null_prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flux", "dc-ae"])
@torch.no_grad()
def test_autoencoder_scaling_is_applied_and_recorded(tmp_path, kind):
    vae = tiny.write_other_vae(tmp_path / "vae", kind)
    codec = Autoencoder.from_directory(tmp_path / "vae")
    pixels = 2 * torch.rand(1, 3, 64, 64) - 1
    raw = vae.encode(pixels).latent_dist.mode() if kind == "flux" else vae.encode(pixels).latent
    latents = (raw - 0.1159) * 0.3611 if kind == "flux" else raw * 0.41407
    assert codec.stride == {"flux": 8, "dc-ae": 32}[kind] == 64 // latents.shape[-1]
    torch.testing.assert_close(codec.encode(pixels), latents)
    torch.testing.assert_close(codec.decode(latents), F.hardtanh(vae.decode(raw).sample), atol=1e-4, rtol=0)

    Path("images").mkdir()
    tiny.make_image(0).save("images/a.png")
    Path("images/a.txt").write_text("a")
    prepare.main(prepare.Options("images", Path("data"), vae="vae", size=64, allow_poor_codec=True))
    with torch.enable_grad():
        train.main(["--preset", "smoke", "--data", "data", "--out", "run", "--steps", "1"])
    assert read_config(Path("run")).codec == str(tmp_path / "vae")
    assert np.shape(AuroraPipeline.from_run("run")("a", 1).images[0]) == (64, 64, 3)
