"""The five backbones of Photoroom's PRX study, behind the interface of Aurora's denoiser."""

from collections.abc import Iterator, Sequence
from functools import partial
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
from aurora.networks.layers import MLP, RMSNorm, SelfAttention, SwiGLU, compute_attention, split_heads


def apply_adaptive_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def join_streams(contexts: Sequence[Context], image: Tensor) -> tuple[Tensor, Tensor]:
    """Return each latent's text tokens, padded to one length, and the mask for joint attention.

    The tokens are (batch, text tokens, width). The mask is (batch, image tokens + text tokens), in that order.
    """
    row_count = len(image) // len(contexts)
    length = max(context.stream[0].shape[1] for context in contexts)
    tokens = []
    masks = []
    for context in contexts:
        text, mask = context.stream
        padding = length - text.shape[1]
        tokens.append(F.pad(text, (0, 0, 0, padding)).expand(row_count, -1, -1))
        masks.append(F.pad(mask, (0, padding)).expand(row_count, -1))
    text_tokens = torch.cat(tokens).to(image.dtype)
    joint_mask = F.pad(torch.cat(masks), (image.shape[1], 0), value=True)
    return text_tokens, joint_mask


class StudyBackbone(Backbone):
    """The input and output layers that the five backbones share."""

    def __init__(self, config: DenoiserConfig, adaptive: bool = True, pooled: bool = False) -> None:
        super().__init__(config)
        self.patch_in = nn.Linear(config.patch_width, config.width)
        self.time_mlp = build_two_layer_mlp(TIME_FEATURES, config.width)
        self.text_in = nn.Linear(config.text_width, config.width)
        if adaptive:
            self.final_ada = zero_initialize(nn.Linear(config.width, 2 * config.width))
        self.patch_out = zero_initialize(nn.Linear(config.width, config.patch_width))
        self.pool = nn.Linear(config.text_width, config.width) if pooled else None

    def encode_context(self, text: Tensor, mask: Tensor | None = None) -> Context:
        """Return the text as a token stream. DiT and PRX override this to return each block's keys and values."""
        pooled = None if self.pool is None else self.pool(average_tokens(text, mask))
        if mask is None:
            mask = text.new_ones(text.shape[:2], dtype=torch.bool)
        return Context(pooled, stream=(self.text_in(text), mask))

    def _apply_final_norm(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.final_ada(F.silu(condition))[:, None].chunk(2, dim=-1)
        return apply_adaptive_norm(x, shift, scale)


class DiTBlock(nn.Module):
    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.mod_table = nn.Parameter(torch.randn(6, config.width) / config.width**0.5)
        self.attn = SelfAttention(config.width, config.heads, config.heads, qk_norm=True)
        self.cross = CrossAttention(config, config.width)
        self.mlp = MLP(config.width, config.mlp_width)

    def forward(self, x: Tensor, modulation: Tensor, rope: Tensor, texts: Sequence[TextKeys]) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = (modulation + self.mod_table).chunk(6, dim=1)
        x = x + gate1 * self.attn(apply_adaptive_norm(x, shift1, scale1), rope)
        x = x + self.cross(x, texts)
        return x + gate2 * self.mlp(apply_adaptive_norm(x, shift2, scale2))


class DiT(StudyBackbone):
    """PixArt-α's DiT: cross-attention to the text, and one shared adaLN with a learned offset per block."""

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__(config)
        self.ada = nn.Linear(config.width, 6 * config.width)
        self.blocks = nn.ModuleList(DiTBlock(config) for _ in range(config.depth))

    def encode_context(self, text: Tensor, mask: Tensor | None = None) -> Context:
        text = self.text_in(text)
        return Context(blocks=[cast(DiTBlock, block).cross.project_text(text, mask) for block in self.blocks])

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        modulation = self.ada(F.silu(condition)).unflatten(-1, (6, -1))
        for index, block in enumerate(self.blocks):
            x = block(x, modulation, self.rope, [context.blocks[index] for context in contexts])
            yield x


class ModalityStream(nn.Module):
    """One modality's half of a block. The last block doesn't update the text, so it lacks the layers for that."""

    def __init__(self, config: DenoiserConfig, is_updated: bool = True) -> None:
        super().__init__()
        self.ada = zero_initialize(nn.Linear(config.width, (6 if is_updated else 2) * config.width))
        self.attn = SelfAttention(config.width, config.heads, config.heads, qk_norm=True)
        if is_updated:
            self.mlp = MLP(config.width, config.mlp_width)
        else:
            del self.attn.out
            self.attn.q_norm = nn.Identity()

    def project_qkv(
        self, x: Tensor, condition: Tensor, rope: Tensor | None
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the queries, keys and values, and the remaining modulation, for `apply_residuals`."""
        shift, scale, *rest = self.ada(condition).split(x.shape[-1], dim=-1)
        return self.attn.project_qkv(apply_adaptive_norm(x, shift, scale), rope), rest

    def apply_residuals(self, x: Tensor, attended: Tensor, modulation: Sequence[Tensor]) -> Tensor:
        if not modulation:
            return x
        gate1, shift, scale, gate2 = modulation
        x = x + gate1 * self.attn.out(attended)
        return x + gate2 * self.mlp(apply_adaptive_norm(x, shift, scale))


class JointBlock(nn.Module):
    def __init__(self, config: DenoiserConfig, is_last: bool) -> None:
        super().__init__()
        self.image = ModalityStream(config)
        self.text = ModalityStream(config, is_updated=not is_last)

    def forward(self, x: Tensor, text: Tensor, condition: Tensor, rope: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        image_qkv, image_modulation = self.image.project_qkv(x, condition, rope)
        text_qkv, text_modulation = self.text.project_qkv(text, condition, None)
        # Each is (batch, heads, image tokens + text tokens, head_dim).
        q, k, v = (torch.cat(pair, dim=2) for pair in zip(image_qkv, text_qkv, strict=True))
        image_attended, text_attended = compute_attention(q, k, v, mask).tensor_split([x.shape[1]], dim=1)
        x = self.image.apply_residuals(x, image_attended, image_modulation)
        text = self.text.apply_residuals(text, text_attended, text_modulation)
        return x, text


class MMDiT(StudyBackbone):
    """An image stream and a text stream, each with its own weights and adaLN, joined in attention."""

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__(config, pooled=True)
        self.blocks = nn.ModuleList(JointBlock(config, index == config.depth - 1) for index in range(config.depth))

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        text, mask = join_streams(contexts, x)
        condition = F.silu(condition)[:, None]
        for block in self.blocks:
            x, text = block(x, text, condition, self.rope, mask)
            yield x


class AirBlock(nn.Module):
    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.attn = SelfAttention(config.width, config.heads, config.heads, qk_norm=True)
        self.mlp = MLP(config.width, config.mlp_width)

    def forward(self, x: Tensor, modulation: Tensor, rope: Tensor, mask: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=-1)
        x = x + gate1 * self.attn(apply_adaptive_norm(x, shift1, scale1), rope, mask)
        return x + gate2 * self.mlp(apply_adaptive_norm(x, shift2, scale2))


class DiTAir(StudyBackbone):
    """Image and text tokens in one stream, with one adaLN for all blocks."""

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__(config, pooled=True)
        self.ada = nn.Linear(config.width, 6 * config.width)
        self.blocks = nn.ModuleList(AirBlock(config) for _ in range(config.depth))

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        text, mask = join_streams(contexts, x)
        cos, sin = self.rope
        text_padding = (0, 0, 0, text.shape[1])
        # Text tokens get cos = 1 and sin = 0, so they aren't rotated.
        rope = torch.stack([F.pad(cos, text_padding, value=1), F.pad(sin, text_padding)])
        tokens = torch.cat([x, text], dim=1)
        modulation = self.ada(F.silu(condition))[:, None]
        for block in self.blocks:
            tokens = block(tokens, modulation, rope, mask)
            yield tokens[:, : x.shape[1]]


class UViTBlock(nn.Module):
    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width)
        self.norm2 = nn.LayerNorm(config.width)
        self.attn = SelfAttention(config.width, config.heads, config.heads, qk_norm=True)
        self.mlp = MLP(config.width, config.mlp_width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), None, mask)
        return x + self.mlp(self.norm2(x))


class UViT(StudyBackbone):
    """The timestep and the text are tokens, there is no adaLN, and long skip connections are concatenated."""

    def __init__(self, config: DenoiserConfig, text_tokens: int) -> None:
        super().__init__(config, adaptive=False)
        self.positions = nn.Parameter(0.02 * torch.randn(1 + config.tokens + text_tokens, config.width))
        self.blocks = nn.ModuleList(UViTBlock(config) for _ in range(config.depth))
        self.skips = nn.ModuleList(nn.Linear(2 * config.width, config.width) for _ in range(config.depth // 2))
        self.norm = nn.LayerNorm(config.width)

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        text, mask = join_streams(contexts, x)
        # The text goes last, so that its padding doesn't change any other token's position.
        tokens = torch.cat([condition[:, None].to(x.dtype), x, text], dim=1)
        tokens = tokens + self.positions[: tokens.shape[1]]
        mask = F.pad(mask, (1, 0), value=True)
        skip_inputs: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            mirror = len(self.blocks) - 1 - index  # The block at the other end of this one's skip connection.
            if mirror < index:
                tokens = self.skips[mirror](torch.cat([tokens, skip_inputs.pop()], dim=-1)).to(x.dtype)
            tokens = block(tokens, mask)
            if index < mirror:
                skip_inputs.append(tokens)
            yield tokens[:, 1 : 1 + x.shape[1]]

    def _apply_final_norm(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.norm(x)


class GeGLU(SwiGLU):
    activation = staticmethod(partial(F.gelu, approximate="tanh"))


class PRXBlock(nn.Module):
    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.ada = zero_initialize(nn.Linear(config.width, 6 * config.width))
        self.attn = SelfAttention(config.width, config.heads, config.heads, qk_norm=True)
        self.text_kv = nn.Linear(config.width, 2 * config.width, bias=False)
        self.text_k_norm = RMSNorm(self.attn.head_dim)
        self.mlp = GeGLU(config.width, config.mlp_width)

    def project_text(self, text: Tensor, mask: Tensor | None) -> TextKeys:
        keys, values = split_heads(self.text_kv(text), self.attn.head_dim).chunk(2, dim=1)
        return TextKeys(self.text_k_norm(keys), values, mask)

    def _compute_joint_attention(self, q: Tensor, k: Tensor, v: Tensor, text: TextKeys) -> Tensor:
        """Attend from the image's queries to the text's keys followed by the image's own."""
        keys = torch.cat([text.keys.expand(len(q), -1, -1, -1), k], dim=2)
        values = torch.cat([text.values.expand(len(q), -1, -1, -1), v], dim=2)
        mask = None if text.mask is None else F.pad(text.mask, (0, k.shape[2]), value=True)
        return compute_attention(q, keys, values, mask)

    def forward(self, x: Tensor, condition: Tensor, rope: Tensor, texts: Sequence[TextKeys]) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.ada(condition).chunk(6, dim=-1)
        qkv = self.attn.project_qkv(apply_adaptive_norm(x, shift1, scale1), rope)
        q, k, v = (part.chunk(len(texts)) for part in qkv)  # One chunk of the batch for each text.
        attended = torch.cat([self._compute_joint_attention(*parts) for parts in zip(q, k, v, texts, strict=True)])
        x = x + gate1 * self.attn.out(attended)
        return x + gate2 * self.mlp(apply_adaptive_norm(x, shift2, scale2))


class PRX(StudyBackbone):
    """Only image tokens have queries and are updated. The text isn't modulated, so its keys are computed once."""

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(PRXBlock(config) for _ in range(config.depth))

    def encode_context(self, text: Tensor, mask: Tensor | None = None) -> Context:
        text = self.text_in(text)
        return Context(blocks=[cast(PRXBlock, block).project_text(text, mask) for block in self.blocks])

    def _run_blocks(self, x: Tensor, condition: Tensor, contexts: Sequence[Context]) -> Iterator[Tensor]:
        condition = F.silu(condition)[:, None]
        for index, block in enumerate(self.blocks):
            x = block(x, condition, self.rope, [context.blocks[index] for context in contexts])
            yield x
