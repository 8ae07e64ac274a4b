"""A judge's network, adapted to run several images and their question trees as one sequence without padding."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from aurora.common.devices import disable_cudnn_attention
from aurora.common.matmul import apply_linear
from geneval2.judges.adapters import ModelAdapter

ROOT = -1
TREE_ATTENTION = "geneval2_tree"
NORM_NAMES = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")


class TokenTree:
    """A prefix tree (trie) of token sequences, laid out as one sequence."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []  # The position that each token would have in its own sequence.
        self._nodes: dict[tuple[int, int], int] = {}

    def add_sequence(self, tokens: Sequence[int], parent: int = ROOT) -> int:
        """Add a sequence below the node `parent`, and return the node of its last token."""
        node = parent
        for token in tokens:
            if (node, token) not in self._nodes:
                self._nodes[node, token] = len(self.tokens)
                self.tokens.append(token)
                self.parents.append(node)
                self.depths.append(0 if node == ROOT else self.depths[node] + 1)
            node = self._nodes[node, token]
        return node

    def build_attention_mask(self) -> np.ndarray:
        """Build a mask (tokens, tokens), where [i, j] is true if token j is token i or one of its ancestors."""
        mask = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                mask[node] |= mask[parent]
        return mask


class AttentionLayout(NamedTuple):
    """Converts between the packed sequence and a padded batch of images, which only attention needs."""

    padded_indices: Tensor  # (images, max prefix + max tree): indices into the packed sequence
    max_prefix_length: int
    mask: Tensor  # (images, 1, max tree, max prefix + max tree): added to the trees' attention scores
    packed_indices: Tensor  # (tokens,): indices into the flattened padded batch

    @classmethod
    def from_trees(
        cls, prefix_lengths: Sequence[int], tree_masks: Sequence[np.ndarray], dtype: torch.dtype, device: torch.device
    ) -> Self:
        """Build the layout of a sequence in which each image's prefix is followed by its tree."""
        max_prefix_length = max(prefix_lengths)
        max_tree_length = max(map(len, tree_masks))
        is_token = np.zeros((len(tree_masks), max_prefix_length + max_tree_length), bool)
        is_visible = np.zeros((len(tree_masks), 1, max_tree_length, max_prefix_length + max_tree_length), bool)
        for row, (prefix_length, tree_mask) in enumerate(zip(prefix_lengths, tree_masks, strict=True)):
            nodes = slice(max_prefix_length, max_prefix_length + len(tree_mask))
            is_token[row, :prefix_length] = True
            is_token[row, nodes] = True
            is_visible[row, 0, :, :prefix_length] = True
            is_visible[row, 0, : len(tree_mask), nodes] = tree_mask
        padded_indices = is_token.cumsum().reshape(is_token.shape) - 1  # Padding repeats the preceding token.
        return cls(
            padded_indices=torch.from_numpy(padded_indices).to(device),
            max_prefix_length=max_prefix_length,
            mask=torch.where(torch.from_numpy(is_visible).to(device), 0, -torch.inf).to(dtype),
            packed_indices=torch.from_numpy(np.flatnonzero(is_token)).to(device),
        )


def compute_tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _: None,
    *,
    scaling: float,
    layout: AttentionLayout,
    **__: Any,
) -> tuple[Tensor, None]:
    """Attend within each image. The inputs are (1, heads, tokens, head size).

    A prefix uses causal attention, which needs no mask and skips half the work. A token of a tree attends to its
    image's prefix, to its ancestors and to itself.
    """

    def to_padded_batch(states: Tensor) -> Tensor:
        return states[0].transpose(0, 1)[layout.padded_indices].transpose(1, 2)  # (images, heads, tokens, head size)

    group_size = query.shape[1] // key.shape[1]  # In grouped-query attention, the query heads per key head.
    query = to_padded_batch(query)
    key = to_padded_batch(key).repeat_interleave(group_size, dim=1)
    value = to_padded_batch(value).repeat_interleave(group_size, dim=1)

    end = layout.max_prefix_length
    prefixes = F.scaled_dot_product_attention(
        query[:, :, :end], key[:, :, :end], value[:, :, :end], is_causal=True, scale=scaling
    )
    trees = F.scaled_dot_product_attention(query[:, :, end:], key, value, layout.mask, scale=scaling)
    outputs = torch.cat([prefixes.transpose(1, 2), trees.transpose(1, 2)], dim=1)  # (images, tokens, heads, head size)
    return outputs.flatten(0, 1)[layout.packed_indices][None], None  # (1, tokens, heads, head size)


class TreeModel:
    """Shares the weights of the transformers model, and leaves that model unchanged for the plain judge."""

    def __init__(self, model: Any, adapter: ModelAdapter, image_processor: Any = None) -> None:
        self._compute_pixel_values = partial(adapter.compute_pixel_values, image_processor)
        # Copy the modules but share their tensors: deepcopy reuses whatever is already in its memo.
        memo = {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]}
        model = copy.deepcopy(model, memo)
        decoder = adapter.get_decoder(model)
        AttentionInterface.register(TREE_ATTENTION, compute_tree_attention)
        decoder.set_attn_implementation(TREE_ATTENTION)
        adapter.optimize_vision_encoder(model)
        if model.device.type == "cuda":
            _optimize_for_gpu(decoder)
        elif model.dtype == torch.float32:
            _optimize_for_cpu(model, decoder)

        # After the last attention layer, tokens no longer affect each other. So the last MLP, the final norm and the
        # output layer are removed from the model, and `compute_logits` runs them only at the requested positions.
        last_layer = decoder.layers[-1]
        self._body = model.model
        self._last_mlp = nn.Sequential(last_layer.post_attention_layernorm, last_layer.mlp)
        self._head = nn.Sequential(decoder.norm, model.lm_head)
        # The hooks must not refer to `self`: a cycle would keep the weights until garbage is collected.
        progress = self._progress = SimpleNamespace(report=None)
        for count, layer in enumerate(decoder.layers, start=1):
            layer.register_forward_hook(lambda *_, fraction=count / len(decoder.layers): progress.report(fraction))
        last_layer.post_attention_layernorm = nn.Identity()
        last_layer.mlp = _Zero()
        decoder.norm = nn.Identity()

    def compute_logits(
        self,
        inputs: dict[str, Tensor],
        layout: AttentionLayout,
        positions: Tensor,
        on_progress: Callable[[float], None],
        pixels: Sequence[Tensor] = (),
    ) -> Tensor:
        """Compute the logits (positions, vocabulary). `on_progress` receives the fraction of layers completed.

        `pixels` has each image as uint8, which is an eighth of the bytes of Qwen's normalized patches.
        """
        self._progress.report = on_progress
        if pixels:
            on_device = [image.to(positions.device) for image in pixels]
            inputs = inputs | {"pixel_values": self._compute_pixel_values(on_device)}
        with disable_cudnn_attention():
            hidden = self._body(**inputs, layout=layout, use_cache=False).last_hidden_state  # (1, tokens, width)
            hidden = hidden[0, positions]  # (positions, width)
        return self._head(hidden + self._last_mlp(hidden))


def _optimize_for_gpu(decoder: Any) -> None:
    """Use torch's RMSNorm, which is one kernel. The one in transformers takes eight, mostly on a float32 copy."""
    for name, norm in list(decoder.layers.named_modules()):
        if name.endswith(NORM_NAMES):
            fused_norm = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
            fused_norm.weight = norm.weight
            decoder.layers.set_submodule(name, fused_norm)


def _optimize_for_cpu(model: Any, decoder: Any) -> None:
    """Use the fastest float32 matmul, and allocate fewer large temporary tensors, which is slow on a CPU."""
    for module in model.modules():
        is_plain_linear = type(module) is nn.Linear and "forward" not in vars(module)  # A quantizer may replace it.
        if is_plain_linear:
            module.forward = partial(apply_linear, weight=module.weight, bias=module.bias)
    for layer in decoder.layers:
        layer.input_layernorm = _CpuRMSNorm(layer.input_layernorm)
        layer.post_attention_layernorm = _CpuRMSNorm(layer.post_attention_layernorm)
        if decoder.config.hidden_act == "silu":
            layer.mlp = _CpuSwiGLU(layer.mlp)


class _Zero(nn.Module):
    """Replaces an MLP, and adds zero to the residual stream."""

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(())


class _CpuRMSNorm(nn.Module):
    """Allocates one tensor of the input's size, where transformers allocates three."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self.epsilon = norm.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        mean_square = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square() / hidden.shape[-1]
        return (hidden * (mean_square + self.epsilon).rsqrt()).mul_(self.weight)


class _CpuSwiGLU(nn.Module):
    """Allocates two tensors of the MLP's width, where transformers allocates four."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, hidden: Tensor) -> Tensor:
        gate = F.silu(self.mlp.gate_proj(hidden), inplace=True)
        return self.mlp.down_proj(gate.mul_(self.mlp.up_proj(hidden)))
