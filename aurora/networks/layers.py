"""The layers that the text encoder and the backbones share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """Normalizes in float32 and returns the input's dtype, so that autocast keeps its fast kernels."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).to(x.dtype)


def build_rope_table(*axes: Tensor, head_dim: int, base: float = 10000.0) -> Tensor:
    """Return cosines and sines, (2, tokens, head_dim / 2). Each position axis rotates an equal part of the head."""
    pairs = head_dim // 2 // len(axes)
    frequencies = base ** -(torch.arange(pairs, dtype=torch.float32) / pairs)
    angles = torch.cat([positions[:, None] * frequencies for positions in axes], dim=-1)
    return torch.stack([angles.cos(), angles.sin()])


def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary embedding to interleaved pairs."""
    cos, sin = rope
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(x.dtype)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """Reshape (batch, tokens, heads × head_dim) to (batch, heads, tokens, head_dim)."""
    return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute grouped-query attention, and return (batch, tokens, heads × head_dim).

    `k` and `v` are (batch, kv_heads, keys, head_dim). `mask` is (batch, keys), and false on padding.
    """
    batch, heads, tokens, head_dim = q.shape
    # Fold each group's query heads into the token axis. In this form, the fused kernels also accept a mask.
    grouped = q.reshape(batch, k.shape[1], -1, head_dim)
    out = F.scaled_dot_product_attention(grouped, k, v, None if mask is None else mask[:, None, None])
    return out.reshape(batch, heads, tokens, head_dim).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, qk_norm: bool) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.split = [heads, kv_heads, kv_heads]
        self.qkv = nn.Linear(width, sum(self.split) * self.head_dim, bias=False)
        self.q_norm = RMSNorm(self.head_dim) if qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim) if qk_norm else nn.Identity()
        self.out = nn.Linear(width, width, bias=False)

    def project_qkv(self, x: Tensor, rope: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = split_heads(self.qkv(x), self.head_dim).split(self.split, dim=1)
        q = self.q_norm(q)
        k = self.k_norm(k)
        if rope is None:
            return q, k, v
        return apply_rope(q, rope), apply_rope(k, rope), v

    def forward(self, x: Tensor, rope: Tensor | None, mask: Tensor | None = None) -> Tensor:
        return self.out(compute_attention(*self.project_qkv(x, rope), mask))


class MLP(nn.Sequential):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__(nn.Linear(width, hidden_width), nn.GELU("tanh"), nn.Linear(hidden_width, width))


class SwiGLU(nn.Module):
    activation: Callable[[Tensor], Tensor] = staticmethod(F.silu)

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * hidden_width, bias=False)
        self.out_proj = nn.Linear(hidden_width, width, bias=False)

    def mix_tokens(self, value: Tensor) -> Tensor:
        """Return `value` unchanged. A subclass can mix it across tokens."""
        return value

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.in_proj(x).chunk(2, dim=-1)
        return self.out_proj(self.activation(gate) * self.mix_tokens(value))
