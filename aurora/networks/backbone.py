"""The interface that the trainer and the sampler use for every backbone, and the layers that backbones share."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aurora.networks.config import DenoiserConfig
from aurora.networks.layers import RMSNorm, build_rope_table, compute_attention, split_heads

TIME_FEATURES = 256


class TextKeys(NamedTuple):
    """The text's keys and values for one block. A batch of one text is shared by any number of latents."""

    keys: Tensor  # (batch, kv_heads, tokens, head_dim)
    values: Tensor  # (batch, kv_heads, tokens, head_dim)
    mask: Tensor | None  # (batch, tokens), false on padding


class Context(NamedTuple):
    """A backbone's text conditioning. It doesn't depend on the timestep, so the sampler computes it once."""

    pooled: Tensor | None = None  # (batch, width), added to the timestep embedding
    blocks: Sequence[TextKeys] = ()  # One entry for each block.
    stream: Sequence[Tensor] = ()  # The text tokens and their mask, for backbones that update the text.


def compute_time_features(t: Tensor, span: int) -> Tensor:
    """Compute sinusoidal timestep features: (batch,) to (batch, TIME_FEATURES)."""
    frequencies = torch.exp(-math.log(10000) * torch.arange(TIME_FEATURES // 2, device=t.device) / span)
    angles = 1000 * t.float()[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def build_two_layer_mlp(input_width: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_width, width), nn.SiLU(), nn.Linear(width, width))


def zero_initialize(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def average_tokens(text: Tensor, mask: Tensor | None) -> Tensor:
    """Average the text features over the non-padding tokens: (batch, tokens, width) to (batch, width)."""
    if mask is None:
        return text.mean(1)
    return (text * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class CrossAttention(nn.Module):
    def __init__(self, config: DenoiserConfig, text_width: int) -> None:
        super().__init__()
        self.head_dim = config.width // config.heads
        self.q = nn.Linear(config.width, config.width, bias=False)
        self.kv = nn.Linear(text_width, 2 * config.cross_kv_heads * self.head_dim, bias=False)
        self.q_norm = RMSNorm(self.head_dim) if config.cross_qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim) if config.cross_qk_norm else nn.Identity()
        self.out = zero_initialize(nn.Linear(config.width, config.width, bias=False))

    def project_text(self, text: Tensor, mask: Tensor | None) -> TextKeys:
        keys, values = split_heads(self.kv(text), self.head_dim).chunk(2, dim=1)
        return TextKeys(self.k_norm(keys), values, mask)

    def forward(self, x: Tensor, texts: Sequence[TextKeys]) -> Tensor:
        outputs = []
        for part, text in zip(self.q(x).chunk(len(texts)), texts, strict=True):
            # Latents that share one text are flattened into one long sequence of queries.
            q = split_heads(part.reshape(len(text.keys), -1, part.shape[-1]), self.head_dim)
            outputs.append(compute_attention(self.q_norm(q), *text).reshape(part.shape))
        return self.out(torch.cat(outputs))


class Backbone(nn.Module):
    """Predicts the velocity of a noisy latent.

    A subclass creates the modules listed here, and implements `encode_context`, `_run_blocks` and `_apply_final_norm`.
    """

    rope: Tensor
    patch_in: nn.Linear
    time_mlp: nn.Sequential
    blocks: nn.ModuleList
    patch_out: nn.Linear
    time_span = TIME_FEATURES // 2  # The index at which the timestep features' frequency would reach 1/10000.

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.config = config
        side = config.grid // config.patch
        indices = torch.arange(side**2)
        head_dim = config.width // config.heads
        rope = build_rope_table(indices // side, indices % side, head_dim=head_dim, base=config.rope_base)
        self.register_buffer("rope", rope, persistent=False)

    def encode_context(self, text: Tensor, mask: Tensor | None = None) -> Context:
        """Compute the conditioning from text features (batch, tokens, width). `mask` is false on padding."""
        raise NotImplementedError

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        """Yield the image tokens (batch, tokens, width) after each block."""
        raise NotImplementedError

    def _apply_final_norm(self, x: Tensor, condition: Tensor) -> Tensor:
        raise NotImplementedError

    def _embed_and_run(
        self, latents: Tensor, t: Tensor, contexts: Sequence[Context]
    ) -> tuple[Tensor, Iterator[Tensor]]:
        """Return the conditioning vector (batch, width), and an iterator that runs the blocks one at a time."""
        condition = self.time_mlp(compute_time_features(t, self.time_span).to(latents.dtype))
        pooled = [context.pooled for context in contexts if context.pooled is not None]
        if pooled:
            row_count = len(latents) // len(pooled)
            condition = condition + torch.cat([vector.expand(row_count, -1) for vector in pooled])
        # (batch, channels, grid, grid) to (batch, tokens, patch_width)
        patches = F.pixel_unshuffle(latents, self.config.patch).flatten(2).transpose(1, 2)
        x = self.patch_in(patches).to(latents.dtype)
        return condition, self._run_blocks(x, condition, contexts)

    def compute_features(self, block: int, latents: Tensor, t: Tensor, *contexts: Context) -> Tensor:
        """Return the output of one block, counted from 1. Later blocks don't run."""
        _, outputs = self._embed_and_run(latents, t, contexts)
        return next(islice(outputs, block - 1, None))

    def forward_with_features(
        self, block: int, latents: Tensor, t: Tensor, *contexts: Context
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity, and also the output of one block, counted from 1."""
        condition, outputs = self._embed_and_run(latents, t, contexts)
        for number, x in enumerate(outputs, start=1):
            if number == block:
                features = x
        patches = self.patch_out(self._apply_final_norm(x, condition)).transpose(1, 2)  # (batch, patch_width, tokens)
        side = self.config.grid // self.config.patch
        return F.pixel_shuffle(patches.unflatten(2, (side, side)), self.config.patch), features

    def forward(self, latents: Tensor, t: Tensor, *contexts: Context) -> Tensor:
        """Predict the velocity at times `t` (1 is noise). The batch is split evenly among the contexts, in order."""
        velocity, _ = self.forward_with_features(len(self.blocks), latents, t, *contexts)
        return velocity
