"""The `ModelAdapter` interface: everything that differs between families of vision-language models.

Adapters import torch and transformers inside their methods, because `--help` and reports import this package.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image

from geneval2.judges.answer_rules import AnswerRule

if TYPE_CHECKING:
    from torch import Tensor

TINY_TEXT_LAYER_COUNT = 4  # Qwen3-VL adds DeepStack features after each of its first three layers.


class ModelAdapter:
    """The base class describes an unregistered family, which runs only with --backend plain and calls no method here.

    A subclass that sets `supports_packing` sets `tiny_vision_config`, and implements the methods that raise
    NotImplementedError.
    """

    label = "another family"
    # A benchmark's rule is the default only for the family that it was designed for. Others default to whole-answer.
    native_rule: AnswerRule = "whole-answer"
    processor_options: Mapping[str, Any] = {}  # Keywords for AutoProcessor.from_pretrained.
    image_input_names: tuple[str, ...] = ()  # The processor's outputs that depend only on an image's size.
    supports_packing = False  # Whether the packed judge and weight streaming have been verified on this family.
    supports_vllm = False
    tiny_vision_config: Mapping[str, Any] = {}  # The vision encoder's depth and head count in the self-check's model.

    def compute_position_ids(self, model: Any, inputs: Any) -> "Tensor":
        """Compute the position IDs that the model would use for one unpacked sequence.

        Args:
            model: The transformers model.
            inputs: The processor's output for one image and one question.

        Returns:
            A tensor of shape (axes, tokens). M-RoPE has three axes, and ordinary RoPE has one.
        """
        raise NotImplementedError

    def resize_image(self, image_processor: Any, image: Image.Image, inputs: Any) -> "Tensor":
        """Do the image processor's work up to normalization. This runs on a worker thread.

        Args:
            image_processor: The judge's image processor.
            image: An RGB image.
            inputs: The processor's output for an image of the same size, without `pixel_values`.

        Returns:
            uint8 pixels.
        """
        raise NotImplementedError

    def compute_pixel_values(self, image_processor: Any, pixels: Sequence["Tensor"]) -> "Tensor":
        """Do the rest of the image processor's work, on the judge's device.

        Args:
            image_processor: The judge's image processor.
            pixels: For each image of a batch, the result of `resize_image`.

        Returns:
            The processor's `pixel_values` for those images, concatenated.
        """
        raise NotImplementedError

    def get_decoder(self, model: Any) -> Any:
        """Return the model's text decoder, which must have Llama-style `layers` and a final `norm`."""
        return model.get_decoder()

    def optimize_vision_encoder(self, model: Any) -> None:
        """Speed up image encoding in place, without changing its results.

        Args:
            model: The packed judge's copy of the model. Its modules may be replaced, but its tensors are shared.
        """

    def shrink_config(self, config: Any) -> None:
        """Reduce a config in place to a few narrow layers, for the self-check.

        Args:
            config: The model's config. Its head size is preserved, so that the rotary embedding is too.
        """
        text = config.get_text_config()
        has_explicit_head_size = getattr(text, "head_dim", None) is not None
        text.hidden_size = 32 if has_explicit_head_size else 2 * text.hidden_size // text.num_attention_heads
        text.intermediate_size = 64
        text.num_attention_heads = 2
        text.num_key_value_heads = 1
        text.num_hidden_layers = TINY_TEXT_LAYER_COUNT
        if layer_types := getattr(text, "layer_types", None):
            text.layer_types = (layer_types * TINY_TEXT_LAYER_COUNT)[:TINY_TEXT_LAYER_COUNT]
        config.vision_config.update({"hidden_size": 32, "intermediate_size": 64, **self.tiny_vision_config})

    def to_parameter_name(self, checkpoint_key: str) -> str:
        """Map a tensor's key in the weight files to its parameter name in the model, for weight streaming.

        Args:
            checkpoint_key: A key that is not already a parameter name.

        Returns:
            The parameter name. A parameter that no key maps to is reported as missing.
        """
        return checkpoint_key
