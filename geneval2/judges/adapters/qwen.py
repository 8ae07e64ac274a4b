"""The adapters for Qwen-VL. Its vision encoder takes all images as one sequence of patches, and its text has M-RoPE."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, override

import numpy as np
from PIL import Image

from geneval2.judges.adapters.base import ModelAdapter
from geneval2.judges.answer_rules import EXACT_RULE, OFFICIAL_RULE

if TYPE_CHECKING:
    from torch import Tensor, nn

SEGMENT_ATTENTION = "geneval2_segments"


class QwenVLAdapter(ModelAdapter):
    image_input_names = ("image_grid_thw",)
    supports_packing = True

    @override
    def compute_position_ids(self, model: Any, inputs: Any) -> "Tensor":
        position_ids, _ = model.model.get_rope_index(
            inputs["input_ids"], mm_token_type_ids=inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
        )
        return position_ids[:, 0]  # From (axes, 1, tokens).

    @override
    def resize_image(self, image_processor: Any, image: Image.Image, inputs: Any) -> "Tensor":
        import torch
        from torchvision.transforms.v2.functional import resize

        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)  # (3, height, width)
        size = (inputs["image_grid_thw"][0, 1:] * image_processor.patch_size).tolist()
        if size == [image.height, image.width]:
            return pixels
        return resize(pixels.contiguous(), size, int(image_processor.resample), antialias=True)

    @override
    def compute_pixel_values(self, image_processor: Any, pixels: Sequence["Tensor"]) -> "Tensor":
        outputs = image_processor(
            list(pixels), do_resize=False, input_data_format="channels_first", return_tensors="pt"
        )
        return outputs["pixel_values"]

    @override
    def optimize_vision_encoder(self, model: Any) -> None:
        from transformers import AttentionInterface

        encoder = model.model.visual
        encoder.patch_embed.forward = partial(_embed_patches, encoder.patch_embed.proj)
        AttentionInterface.register(SEGMENT_ATTENTION, _compute_segment_attention)
        encoder.set_attn_implementation(SEGMENT_ATTENTION)
        for block in encoder.blocks:
            block.attn.register_forward_pre_hook(_merge_segments, with_kwargs=True)

    @override
    def shrink_config(self, config: Any) -> None:
        super().shrink_config(config)
        config.vision_config.out_hidden_size = config.get_text_config().hidden_size


class Qwen3VLAdapter(QwenVLAdapter):
    label = "Qwen3-VL"
    native_rule = OFFICIAL_RULE
    supports_vllm = True
    tiny_vision_config: Mapping[str, Any] = {"depth": 4, "num_heads": 2, "deepstack_visual_indexes": [0, 1, 2]}


class Qwen3VLMoeAdapter(ModelAdapter):
    label = "Qwen3-VL MoE"
    native_rule = OFFICIAL_RULE
    supports_vllm = True


class Qwen25VLAdapter(QwenVLAdapter):
    label = "Qwen2.5-VL"
    native_rule = EXACT_RULE
    tiny_vision_config: Mapping[str, Any] = {"depth": 2, "num_heads": 2, "fullatt_block_indexes": [1]}

    @override
    def to_parameter_name(self, checkpoint_key: str) -> str:
        """The published checkpoints store the vision encoder under `visual`, and the decoder under `model`."""
        name = re.sub(r"^visual\.", "model.visual.", checkpoint_key)
        return re.sub(r"^model\.(?!language_model\.|visual\.)", "model.language_model.", name)


def _embed_patches(convolution: "nn.Conv3d", patches: "Tensor") -> "Tensor":
    """Apply the patch embedding as a matmul. It is equal to the Conv3d, whose kernel covers a patch, and far faster."""
    from aurora.common.matmul import apply_linear

    return apply_linear(patches.to(convolution.weight.dtype), convolution.weight.flatten(1), convolution.bias)


def _merge_segments(_: "nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Make a vision block call attention once for all segments. A segment is an image, or a window in Qwen2.5-VL.

    transformers copies the segment boundaries from the device in every block, and calls attention for each segment.
    This hook copies them once, and presents the block with a single segment.
    """
    import torch

    lengths = _read_segment_lengths(kwargs["cu_seqlens"])
    return args, kwargs | {"cu_seqlens": torch.tensor([0, sum(lengths)]), "segment_lengths": lengths}


@lru_cache(maxsize=2)  # A tensor is hashed by identity, and a forward pass has two: for images and for windows.
def _read_segment_lengths(boundaries: "Tensor") -> list[int]:
    return [stop - start for start, stop in pairwise(boundaries.tolist())]


def _compute_segment_attention(
    _: "nn.Module",
    query: "Tensor",
    key: "Tensor",
    value: "Tensor",
    *,
    scaling: float,
    segment_lengths: Sequence[int],
    **__: Any,
) -> tuple["Tensor", None]:
    """Attend within each segment, batching neighbors of equal length. The inputs are (1, heads, patches, head size)."""
    import torch

    outputs = []
    start = 0
    for length, group in groupby(segment_lengths):
        stop = start + length * len(list(group))
        # Each is (segments, heads, length, head size).
        q, k, v = (each[0, :, start:stop].unflatten(1, (-1, length)).transpose(0, 1) for each in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scaling)
        outputs.append(output.transpose(1, 2).flatten(0, 1))  # (segments × length, heads, head size)
        start = stop
    return torch.cat(outputs)[None], None  # (1, patches, heads, head size)
