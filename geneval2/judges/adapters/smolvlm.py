"""The adapter for SmolVLM and Idefics3."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

from PIL import Image

from geneval2.judges.adapters.base import ModelAdapter

if TYPE_CHECKING:
    from torch import Tensor


class SmolVLMAdapter(ModelAdapter):
    label = "SmolVLM"
    processor_options: Mapping[str, Any] = {"do_image_splitting": False}  # Each image is one tile.
    image_input_names = ("pixel_attention_mask",)
    supports_packing = True
    tiny_vision_config: Mapping[str, Any] = {"num_hidden_layers": 1, "num_attention_heads": 2}

    @override
    def compute_position_ids(self, model: Any, inputs: Any) -> "Tensor":
        import torch

        return torch.arange(inputs["input_ids"].shape[1])[None]

    @override
    def resize_image(self, image_processor: Any, image: Image.Image, inputs: Any) -> "Tensor":
        outputs = image_processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
        return outputs["pixel_values"].byte()  # (1, tiles, 3, height, width)

    @override
    def compute_pixel_values(self, image_processor: Any, pixels: Sequence["Tensor"]) -> "Tensor":
        import torch

        return image_processor.rescale_and_normalize(
            torch.cat(list(pixels)),
            image_processor.do_rescale,
            image_processor.rescale_factor,
            image_processor.do_normalize,
            tuple(image_processor.image_mean),
            tuple(image_processor.image_std),
        )
