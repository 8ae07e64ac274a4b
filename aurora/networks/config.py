"""The networks' sizes and optional parts. Every default is from the model card of AuroraIMG2-100M.

Each boolean field is a part that the 100M added to its 50M predecessor.
"""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

FLUX2_DECODER = "black-forest-labs/FLUX.2-small-decoder"
TAEF2 = "madebyollin/taef2@bd244ebfe4398c84fbf312a2f1c868c676b500e3"
TAEF2_FILE = "taef2.safetensors"
CELL_CODEC = "cells"
AUTOENCODERS = {  # Short names for OWNER/MODEL or OWNER/MODEL/SUBDIRECTORY on the Hub.
    "flux2": FLUX2_DECODER,
    "flux": "black-forest-labs/FLUX.1-dev/vae",
    "dc-ae": "mit-han-lab/dc-ae-f32c32-sana-1.1-diffusers",
    "taef2": TAEF2,
}
TEXT_ENCODERS = {"t5-small": "google-t5/t5-small", "t5gemma": "google/t5gemma-2b-2b-ul2"}
BackboneName = Literal["aurora", "dit", "mmdit", "dit-air", "uvit", "prx"]
MODEL_FILES = ["config.json", "diffusion_pytorch_model.safetensors"]  # The files in a diffusers model's directory.


@dataclass(frozen=True)
class TextEncoderConfig:
    vocab_size: int = 16384  # The size of the tokenizer's vocabulary.
    max_tokens: int = 192  # The longest prompt, including its start and end tokens.
    width: int = 512  # The hidden size.
    depth: int = 12  # The number of blocks.
    heads: int = 8  # The number of query heads.
    kv_heads: int = 2  # The number of key/value heads.
    mlp_width: int = 1536  # The hidden size of each MLP.
    pretrained: str = ""  # A frozen T5 or T5Gemma to use instead: a directory, or a Hub name with an optional @commit.
    learned_null_prompt: bool = True  # Whether the null prompt is a learned table, or else encoded from the null token.
    mlm_head: bool = True  # Whether there is a head for masked-token prediction.


@dataclass(frozen=True)
class DenoiserConfig:
    channels: int = 128  # The number of latent channels.
    grid: int = 16  # The height and width of a latent.
    width: int = 512  # The hidden size.
    depth: int = 24  # The number of blocks.
    heads: int = 8  # The number of attention heads.
    cross_kv_heads: int = 2  # The number of key/value heads in cross-attention.
    mlp_width: int = 1536  # The hidden size of each MLP.
    text_width: int = 512  # The width of the text encoder's features.
    rope_base: float = 10000.0  # The base of the rotary embedding's frequencies.
    backbone: BackboneName = "aurora"  # Aurora's architecture, or one from the PRX study.
    patch: int = 1  # The side of the latent patch that becomes one token.
    pooled_text: bool = True  # Whether an MLP of the mean text feature is added to the timestep embedding.
    long_skips: bool = True  # Whether gated skip connections link the first half of the blocks to the second.
    depthwise_conv: bool = True  # Whether each MLP has a 3×3 convolution on its value branch.
    cross_qk_norm: bool = True  # Whether cross-attention normalizes its queries and keys.
    final_modulation: bool = True  # Whether the conditioning vector shifts and scales the last norm.
    output_bias: bool = True  # Whether the output projection has a bias.

    @property
    def tokens(self) -> int:
        return (self.grid // self.patch) ** 2

    @property
    def patch_width(self) -> int:
        return self.channels * self.patch**2

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return (self.channels, self.grid, self.grid)


@dataclass(frozen=True)
class ModelConfig:
    text_encoder: TextEncoderConfig = field(default_factory=TextEncoderConfig)
    denoiser: DenoiserConfig = field(default_factory=DenoiserConfig)
    codec: str = FLUX2_DECODER  # An autoencoder's Hub name or directory, or "cells" for the demo's codec.
    decoder: str = ""  # A Hub name or directory whose decoder replaces the codec's, such as taef2.

    @property
    def decoder_name(self) -> str:
        return self.decoder or self.codec


def list_optional_parts(config: TextEncoderConfig | DenoiserConfig) -> list[str]:
    """Return the names of the boolean fields, each of which enables one part of the network."""
    return [field.name for field in fields(config) if field.type is bool]


_OMITTED_DEFAULTS = [
    ("decoder", ""),
    *((name, True) for config in (TextEncoderConfig(), DenoiserConfig()) for name in list_optional_parts(config)),
]


def serialize_config(config: Any) -> dict[str, Any]:
    """Return a config or recipe in its stored form, which omits the optional parts and `decoder` at their defaults.

    Stored runs and studies are resumed by comparing or hashing this form, and some were written without those keys.
    """
    return asdict(config, dict_factory=lambda items: dict(item for item in items if item not in _OMITTED_DEFAULTS))
