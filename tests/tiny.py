"""Builders of tiny instances of the real model classes, with seeded random weights and no download."""

import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from PIL import Image

from aurora.checkpoints import CODEC_FILE, TOKENIZER_FILE, get_step_directory, write_config
from aurora.networks.codecs import CellCodec
from aurora.networks.config import CELL_CODEC, DenoiserConfig, ModelConfig, TextEncoderConfig
from aurora.networks.model import Aurora, save_states
from aurora.networks.tokenizer import train_tokenizer
from evals.records.summary import Provenance
from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_REVISION
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.files import hash_prompts
from geneval2.prompts.schema import NUMBER_WORDS
from geneval2.synthetic.grammar import generate_prompts

CONFIG = ModelConfig(
    TextEncoderConfig(vocab_size=400, max_tokens=40, width=16, depth=2, heads=2, kv_heads=1, mlp_width=32),
    DenoiserConfig(channels=8, grid=4, width=32, depth=4, heads=4, mlp_width=32, text_width=16),
    CELL_CODEC,
)
FLUX2_CONFIG = replace(CONFIG, denoiser=replace(CONFIG.denoiser, channels=128), codec="vae")
OFFICIAL_RECORD = JudgeRecord(
    name=OFFICIAL_JUDGE,
    revision=OFFICIAL_REVISION,
    sha256="0" * 64,
    official=True,
    quantized=False,
    answer_rule="first-token",
    backend="packed",
    dtype="float32",
)
CHAT_TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>"
)


def build_model(config=CONFIG, seed=0, weight_noise=0.1):
    """Build Aurora with noise on every weight, so that no zero-initialized layer hides a bug."""
    torch.manual_seed(seed)
    result = Aurora(config).eval()
    with torch.no_grad():
        for parameter in result.parameters():
            parameter += weight_noise * torch.randn_like(parameter)
    return result


def build_tokenizer():
    return train_tokenizer([prompt.text for prompt in generate_prompts(200)], CONFIG.text_encoder.vocab_size)


def build_codec():
    cells = torch.randn(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return CellCodec.fit_to_cells(cells, torch.zeros(3, 8, 8), CONFIG.denoiser.channels)


def write_vae(directory):
    """Write FLUX.2's autoencoder with the real latent shape and few hidden channels."""
    from diffusers import AutoencoderKLFlux2

    torch.manual_seed(0)
    vae = AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=4, layers_per_block=1)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    vae.save_pretrained(directory)
    return directory


def write_other_vae(directory, kind):
    """Write the Flux VAE or DC-AE with its real compression, latent channels and scaling, and few hidden channels."""
    from diffusers import AutoencoderDC, AutoencoderKL

    torch.manual_seed(0)
    if kind == "flux":
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        scaling = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
        vae = AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks, **scaling)
    else:
        sizes = {"block_out_channels": [8] * 5 + [32], "layers_per_block": [1] * 6}
        encoder_decoder_sizes = {
            f"{part}_{name}": value for part in ("encoder", "decoder") for name, value in sizes.items()
        }
        vae = AutoencoderDC(latent_channels=32, scaling_factor=0.41407, **encoder_decoder_sizes)
    vae.save_pretrained(directory)
    return vae.eval()


def write_real_shards(directory, images=4, subsets=("imaginative", "text"), shards=2, grid=16):
    """Write shards like Aurora's data set: its file names, float16 latents, pickled captions and an unused array."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    texts = (prompt.text for prompt in generate_prompts(images * len(subsets) * shards))
    for subset in subsets:
        for shard in range(shards):
            caps = np.empty(images, object)
            caps[:] = [[text, f"A photograph of {text}, in soft light."] for text in islice(texts, images)]
            lat = rng.standard_normal((images, 128, grid, grid)).astype(np.float16)
            np.savez(directory / f"fluxdb-{subset}-{shard:05}-of-{shards:05}.npz", clip=np.zeros(3), lat=lat, caps=caps)
    return directory


def write_run(directory):
    directory.mkdir()
    write_config(directory, CONFIG, trained_on_synthetic=True)
    build_tokenizer().save(str(directory / TOKENIZER_FILE))
    build_codec().save_weights(directory / CODEC_FILE)
    for step in (2, 10):
        names = ("raw", "ema0.999")
        save_states(
            get_step_directory(directory, step),
            {name: build_model(seed=step + i).state_dict() for i, name in enumerate(names)},
        )
    return directory


def write_flux2_run(directory, config=FLUX2_CONFIG, weight_noise=0.1):
    write_vae(directory / "vae")
    write_config(directory, replace(config, codec="vae"))
    build_tokenizer().save(str(directory / TOKENIZER_FILE))
    save_states(
        get_step_directory(directory, 1), {"ema0.999": build_model(config, weight_noise=weight_noise).state_dict()}
    )
    return directory


def write_judge(directory, seed=0):
    import transformers as hf

    texts = [atom.question for prompt in generate_prompts(100) for atom in prompt.atoms]
    texts += ["Answer in one word.", "Yes yes No no", *NUMBER_WORDS[:8]] * 50
    special = ["<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    text_tokenizer = hf.Qwen2Tokenizer().train_new_from_iterator(
        [texts], 500, new_special_tokens=special, show_progress=False
    )
    images = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 256**2})
    hf.Qwen3VLProcessor(
        images, text_tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    _, start, end, image_token_id, video_token_id = text_tokenizer.convert_tokens_to_ids(special)
    size = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = hf.Qwen3VLConfig(
        text_config={
            "vocab_size": len(text_tokenizer),
            "num_hidden_layers": 2,
            "rope_parameters": rope,
            **heads,
            **size,
        },
        vision_config={"depth": 2, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0], **size},
        image_token_id=image_token_id,
        video_token_id=video_token_id,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(seed)
    hf.Qwen3VLForConditionalGeneration(config).save_pretrained(directory)
    return directory


def write_qwen2_5_judge(qwen3_judge, directory):
    """Write a Qwen2.5-VL with windowed vision attention, tied embeddings and the published tensor names."""
    import transformers as hf

    text_tokenizer = hf.AutoTokenizer.from_pretrained(qwen3_judge)
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 256**2})
    hf.Qwen2_5_VLProcessor(images, text_tokenizer, hf.Qwen2VLVideoProcessor(), CHAT_TEMPLATE).save_pretrained(directory)
    size = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    qwen3 = hf.AutoConfig.from_pretrained(qwen3_judge)
    tokens = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = hf.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(text_tokenizer),
            "num_hidden_layers": 2,
            "rope_parameters": rope,
            **heads,
            **size,
        },
        vision_config={"depth": 3, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": [1], **size},
        tie_word_embeddings=True,
        **{name: getattr(qwen3, name) for name in tokens},
    )
    torch.manual_seed(0)
    hf.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(directory)
    return directory


def write_quantized_judge(judge, directory):
    """Copy `judge` with 4-bit text layers, in the compressed-tensors format of most "AWQ" models."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import AutoModelForImageTextToText

    quantized_model = AutoModelForImageTextToText.from_pretrained(judge)
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    config = QuantizationConfig(config_groups={"text": scheme}, ignore=["lm_head", "re:.*visual.*"])
    apply_quantization_config(quantized_model, config)
    for module in quantized_model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(quantized_model, "pack-quantized")
    compressor.compress_model(quantized_model)
    quantized_model.save_pretrained(shutil.copytree(judge, directory))
    compressor.update_config(directory)
    return directory


def force_streaming(monkeypatch, keep_bytes=0):
    """Make every judge stream its weights, in chunks small enough to split a tiny judge's larger matrices."""
    from geneval2.judges.offload import loading, memory_plan, streaming

    monkeypatch.setattr(loading, "plan_memory", lambda spec: replace(memory_plan.plan_memory(spec), streamed=True))
    monkeypatch.setattr(memory_plan, "fits_beside_generator", lambda spec: False)
    monkeypatch.setattr(memory_plan.MemoryPlan, "get_weight_cache_bytes", lambda *_: keep_bytes)
    monkeypatch.setattr(streaming, "MAX_CHUNK_ELEMENTS", 2000)


def make_image(seed, size=(64, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)).resize(size)


def make_scores(prompts, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return [(scale * rng.beta(0.5, 0.3, len(prompt.atoms))).tolist() for prompt in prompts]


def make_provenance(prompts, source, judge, seeds=(0,)):
    return Provenance(
        source=source, seeds=list(seeds), judge=judge, data_sha256=hash_prompts(prompts), device="cpu", versions={}
    )
