"""Aurora's bidirectional text encoder, and a frozen T5 or T5Gemma as an alternative."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from aurora.common.devices import get_compute_dtype
from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.networks.config import TextEncoderConfig
from aurora.networks.layers import RMSNorm, SelfAttention, SwiGLU, build_rope_table
from aurora.networks.pretrained import find_text_encoder
from aurora.networks.tokenizer import BOS, EOS, NULL, PAD

ENCODER_CLASS_NAMES = {"t5": "T5EncoderModel", "t5gemma": "T5GemmaEncoderModel"}


class TextBlock(nn.Module):
    def __init__(self, config: TextEncoderConfig) -> None:
        super().__init__()
        self.norm1 = RMSNorm(config.width)
        self.attn = SelfAttention(config.width, config.heads, config.kv_heads, qk_norm=False)
        self.norm2 = RMSNorm(config.width)
        self.mlp = SwiGLU(config.width, config.mlp_width)

    def forward(self, x: Tensor, rope: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), rope, mask)
        return x + self.mlp(self.norm2(x))


class TextEncoder(nn.Module):
    """Aurora's text encoder, with its null prompt and its masked-language-model head.

    Args:
        config: The sizes and optional parts. The defaults are those of AuroraIMG2-100M.
    """

    rope: Tensor

    def __init__(self, config: TextEncoderConfig = TextEncoderConfig()) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.token_embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(TextBlock(config) for _ in range(config.depth))
        self.norm = RMSNorm(config.width)
        if config.learned_null_prompt:
            self.null_prompt = nn.Parameter(0.02 * torch.randn(config.max_tokens, config.width))
        if config.mlm_head:
            self.mlm_head = nn.Linear(config.width, config.width, bias=False)
        rope = build_rope_table(torch.arange(config.max_tokens), head_dim=config.width // config.heads)
        self.register_buffer("rope", rope, persistent=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Encode right-padded ids as features (batch, tokens, width). `mask` is false on padding."""
        x = self.token_embedding(ids)
        for block in self.blocks:
            x = block(x, self.rope[:, : ids.shape[1]], mask)
        return self.norm(x)

    def encode_null_prompt(self) -> Tensor:
        """Return the unconditional input for classifier-free guidance: (tokens, width), without padding."""
        if self.config.learned_null_prompt:
            return self.null_prompt
        ids = torch.tensor([[BOS, NULL, EOS]], device=self.rope.device)
        return self(ids, ids != PAD)[0]

    def compute_token_logits(self, features: Tensor) -> Tensor:
        """Predict masked tokens. The output layer is tied to the embedding."""
        return F.linear(self.mlm_head(features), self.token_embedding.weight)


def _read_model_type(directory: Path) -> str:
    model_type = read_json(directory / "config.json").get("model_type")
    if model_type not in ENCODER_CLASS_NAMES:
        raise InputError(f"The text encoder in {directory} is {model_type}, not T5 or T5Gemma.")
    return model_type


def read_feature_width(directory: Path) -> int:
    config = read_json(directory / "config.json")
    return config["d_model"] if _read_model_type(directory) == "t5" else config["encoder"]["hidden_size"]


def load_pretrained_tokenizer(directory: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(directory)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer in {directory}: {error}") from error
    if tokenizer.pad_token_id != PAD:
        raise InputError(f"The tokenizer in {directory} must pad with {PAD}, as T5's and T5Gemma's do.")
    return tokenizer.backend_tokenizer


def _load_encoder(directory: Path, device: torch.device) -> Any:
    import transformers

    model_class = getattr(transformers, ENCODER_CLASS_NAMES[_read_model_type(directory)])
    try:
        with torch.inference_mode(False):
            model, info = model_class.from_pretrained(
                directory, dtype=get_compute_dtype(device), is_encoder_decoder=False, output_loading_info=True
            )
            model.to(device).eval().requires_grad_(False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the text encoder in {directory}: {error}") from error
    if missing := sorted(info["missing_keys"]):  # transformers would fill them with random values
        raise InputError(f"The text encoder in {directory} lacks weights such as {missing[0]}.")
    return model


class FrozenTextEncoder(nn.Module):
    """A pretrained encoder. Only the null prompt is trained and saved."""

    def __init__(self, config: TextEncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.directory = find_text_encoder(config.pretrained)
        # The encoder is loaded on first use. Copies of this module, such as EMAs, share it, and it is freed with them.
        self._get_encoder = lru_cache(1)(partial(_load_encoder, self.directory))
        self.null_prompt = nn.Parameter(0.02 * torch.randn(config.max_tokens, config.width))

    def encode_null_prompt(self) -> Tensor:
        return self.null_prompt

    @torch.no_grad()
    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        encoder = self._get_encoder(ids.device)
        return encoder(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
