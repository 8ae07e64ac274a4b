"""Builders of the real model classes with seeded random weights, so that timing needs no download."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch

from aurora import AuroraPipeline
from aurora.checkpoints import RELEASED_WEIGHTS, TOKENIZER_FILE, find_checkpoint, get_step_directory, write_config
from aurora.common.files import read_json, write_atomically, write_json
from aurora.export import export_checkpoint
from aurora.networks.codecs import Autoencoder
from aurora.networks.config import DenoiserConfig, ModelConfig
from aurora.networks.model import Aurora, save_states
from aurora.networks.tokenizer import train_tokenizer
from aurora.training.config import build_smoke_config
from benchmarks.timing import PartConfig
from geneval2.judges.spec import CONFIG_FILE_PATTERNS

CPU_LAYERS = 3
WEIGHT_STD = 0.02  # Qwen3-VL's initializer_range.
SLICE_LENGTH = 2**22


def load_judge_config(config: PartConfig) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(config.judge_files)


def write_random_judge(config: PartConfig, size: Literal["tiny", "wide", "full"] | None = None) -> Path:
    """Write a Qwen3-VL with the real processor, unless it exists, and return its directory.

    "full" has the 8B's shape, and is the default on a GPU. "wide" has its widths and a twelfth of its depth.
    """
    from transformers import AutoModelForImageTextToText

    size = size or config.select_size("tiny", "wide", "full")
    directory = config.work_directory / f"judge-{size}"
    model_config = load_judge_config(config)
    if directory.exists():
        return directory
    text = model_config.text_config
    vision = model_config.vision_config
    if size == "wide":
        text.num_hidden_layers = CPU_LAYERS
        vision.depth = 2
        vision.deepstack_visual_indexes = [0]
    elif size == "tiny":
        text.hidden_size = vision.hidden_size = vision.out_hidden_size = 64
        text.intermediate_size = vision.intermediate_size = 128
        text.num_hidden_layers = 4
        text.num_attention_heads = 4
        text.num_key_value_heads = 2
        text.head_dim = 32
        text.rope_parameters["mrope_section"] = [6, 5, 5]
        vision.depth = 4
        vision.num_heads = 2
        vision.deepstack_visual_indexes = [0, 1, 2]
    with torch.device("meta"):
        dtype = torch.bfloat16 if size == "full" else torch.float32
        model = AutoModelForImageTextToText.from_config(model_config, dtype=dtype)
    fill_random_weights(model.to_empty(device=config.device))
    with write_atomically(directory) as temporary_directory:
        model.save_pretrained(temporary_directory)
        for file in (file for pattern in CONFIG_FILE_PATTERNS for file in config.judge_files.glob(pattern)):
            if not ((temporary_directory / file.name).exists() or "safetensors" in file.name):
                shutil.copyfile(file, temporary_directory / file.name)
    return directory


@torch.no_grad()
def fill_random_weights(model: Any) -> None:
    """Set biases to 0 and norm scales to 1, and fill each matrix with random slices of one seeded normal sample.

    Drawing all of the 8B's values would take a CPU minutes.
    """
    generator = torch.Generator().manual_seed(0)
    sample = torch.normal(0, WEIGHT_STD, (2 * SLICE_LENGTH,), generator=generator).to(model.device, model.dtype)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(0 if name.endswith("bias") else 1)
            continue
        for chunk in parameter.view(-1).split(SLICE_LENGTH):
            offset = int(torch.randint(SLICE_LENGTH, (), generator=generator))
            chunk.copy_(sample[offset : offset + len(chunk)])


def perturb_weights(model: torch.nn.Module) -> None:
    """Add noise to every weight, so that zero-initialized layers can't hide a difference between implementations."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


def build_random_pipeline(config: PartConfig) -> AuroraPipeline:
    """Build the model card's model, with an autoencoder with the shape of FLUX.2's small decoder."""
    from diffusers import AutoencoderKLFlux2

    torch.manual_seed(0)
    model_config = ModelConfig()
    sizes = dict[str, Any](decoder_block_out_channels=(96, 192, 384, 384))
    if config.small:
        smoke_config = build_smoke_config().model
        model_config = replace(smoke_config, denoiser=replace(smoke_config.denoiser, channels=DenoiserConfig.channels))
        sizes = {"block_out_channels": (8,) * 4, "norm_num_groups": 4}
    perturb_weights(model := Aurora(model_config).eval())
    tokenizer = train_tokenizer([prompt.text for prompt in config.all_prompts], model_config.text_encoder.vocab_size)
    return AuroraPipeline(model, tokenizer, Autoencoder(AutoencoderKLFlux2(**sizes))).to(config.device)


def write_random_release(part_config: PartConfig, release: Path) -> None:
    """Write `build_random_pipeline`'s model to the directory `release`, in the layout of the Hub's release."""
    pipeline = build_random_pipeline(replace(part_config, device="cpu"))
    model = cast(Aurora, pipeline.model)
    config = model.config
    denoiser = replace(config.denoiser, grid=DenoiserConfig.grid)  # Even a tiny model gets the release's latents.
    with tempfile.TemporaryDirectory(dir=release.parent) as temporary_directory:
        run = Path(temporary_directory)
        write_config(run, replace(config, denoiser=denoiser, codec="vae"))
        pipeline.tokenizer.save(str(run / TOKENIZER_FILE))
        vae: Any = pipeline.codec.vae
        vae.save_pretrained(run / "vae")
        save_states(get_step_directory(run, 1), {RELEASED_WEIGHTS: model.state_dict()})
        export_checkpoint(find_checkpoint(run, RELEASED_WEIGHTS), release)

    # The real release has no `_exported_by` key, so the command must work without it.
    index = read_json(release / "model_index.json")
    del index["_exported_by"]
    write_json(release / "model_index.json", index)
