"""The diffusion transformer that predicts the velocity of a noisy latent."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aurora.networks.backbone import (
    TIME_FEATURES,
    Backbone,
    Context,
    CrossAttention,
    TextKeys,
    average_tokens,
    build_two_layer_mlp,
    zero_initialize,
)
from aurora.networks.config import DenoiserConfig
from aurora.networks.layers import RMSNorm, SelfAttention, SwiGLU


class MixFFN(SwiGLU):
    """SwiGLU with a depthwise 3×3 convolution on the value branch."""

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__(config.width, config.mlp_width)
        self.grid = config.grid // config.patch
        self.conv = nn.Conv2d(config.mlp_width, config.mlp_width, 3, padding=1, groups=config.mlp_width, bias=False)
        nn.init.zeros_(self.conv.weight)

    def mix_tokens(self, value: Tensor) -> Tensor:
        # (batch, tokens, channels) to (batch, channels, grid, grid)
        image = value.contiguous().unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
        # The convolution is residual. It starts at zero, so on its own it would block the layer's gradient.
        return value + self.conv(image).permute(0, 2, 3, 1).flatten(1, 2)


class Block(nn.Module):
    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.mod_table = nn.Parameter(torch.zeros(6, config.width))
        self.norm1 = RMSNorm(config.width)
        self.attn = SelfAttention(config.width, config.heads, config.heads, qk_norm=True)
        self.norm2 = RMSNorm(config.width)
        self.cross = CrossAttention(config, config.text_width)
        self.norm3 = RMSNorm(config.width)
        self.mlp = MixFFN(config) if config.depthwise_conv else SwiGLU(config.width, config.mlp_width)

    def forward(self, x: Tensor, modulation: Tensor, rope: Tensor, texts: Sequence[TextKeys]) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = (modulation + self.mod_table).chunk(6, dim=1)
        x = x + gate1 * self.attn(self.norm1(x) * (1 + scale1) + shift1, rope)
        x = x + self.cross(self.norm2(x), texts)
        return x + gate2 * self.mlp(self.norm3(x) * (1 + scale2) + shift2)


class Denoiser(Backbone):
    """Aurora's denoiser.

    Args:
        config: The sizes and optional parts. The defaults are those of AuroraIMG2-100M.
    """

    time_span = TIME_FEATURES // 2 - 1

    def __init__(self, config: DenoiserConfig = DenoiserConfig()) -> None:
        super().__init__(config)
        self.patch_in = nn.Linear(config.patch_width, config.width, bias=False)
        self.time_mlp = build_two_layer_mlp(TIME_FEATURES, config.width)
        if config.pooled_text:
            self.pool_mlp = build_two_layer_mlp(config.text_width, config.width)
        self.ada = nn.Linear(config.width, 6 * config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        if config.long_skips:
            self.skip_gates = nn.Parameter(torch.zeros(config.depth // 2, config.width))
        self.norm = RMSNorm(config.width)
        if config.final_modulation:
            self.out_table = nn.Parameter(torch.zeros(2, config.width))
        self.patch_out = zero_initialize(nn.Linear(config.width, config.patch_width, bias=config.output_bias))

    def encode_context(self, text: Tensor, mask: Tensor | None = None) -> Context:
        pooled = self.pool_mlp(average_tokens(text, mask)) if self.config.pooled_text else None
        return Context(pooled, [cast(Block, block).cross.project_text(text, mask) for block in self.blocks])

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        modulation = self.ada(F.silu(condition)).unflatten(-1, (6, -1))  # (batch, 6, width)
        skips: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            mirror = len(self.blocks) - 1 - index  # The block at the other end of this one's skip connection.
            if self.config.long_skips and mirror < index:
                x = x + self.skip_gates[mirror] * skips[mirror]
            x = block(x, modulation, self.rope, [context.blocks[index] for context in contexts])
            if self.config.long_skips and index < mirror:
                skips.append(x)
            yield x

    def _apply_final_norm(self, x: Tensor, condition: Tensor) -> Tensor:
        if not self.config.final_modulation:
            return self.norm(x)
        shift, scale = (condition[:, None] + self.out_table).chunk(2, dim=1)
        return self.norm(x) * (1 + scale) + shift
