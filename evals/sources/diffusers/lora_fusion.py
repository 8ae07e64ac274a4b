"""Fuse a LoRA adapter into a pipeline's weights, and reject one that doesn't apply completely.

diffusers only logs the tensors that it drops, so the images would be the base model's under the adapter's name.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from diffusers.utils import recurse_remove_peft_layers
from peft import PeftConfig, inject_adapter_in_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file
from torch import Tensor, nn

from aurora.common.errors import InputError, format_list, is_out_of_memory
from evals.sources.diffusers.arguments import find_denoiser
from evals.sources.diffusers.lora import Adapter

ADAPTER_NAME = "evaluated"
_DENOISER_PREFIX = re.compile(r"^(base_model\.model\.|transformer\.|unet\.)+")
_MISMATCH_HINT = "It may be incomplete, trained for another model, or in a format that diffusers doesn't convert."
Tensors = Mapping[str, Tensor]


def _select_matrices(tensors: Tensors) -> dict[str, Tensor]:
    """Return the tensors other than alphas, which become scales instead of parameters."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("alpha")}


def _convert_tensors(pipeline: Any, stored: Tensors) -> tuple[Tensors, list[str]]:
    """Convert any trainer's format to diffusers'. Return the result, and the names of the tensors that it dropped.

    A conversion renames, splits and scales tensors. So each gets a marker added, which autograd traces to the result.
    """
    options = {"unet_config": pipeline.unet.config} if hasattr(pipeline, "unet") else {}
    markers = {name: torch.zeros((), requires_grad=True) for name in _select_matrices(stored)}
    with torch.enable_grad():
        marked = {name: tensor + markers[name] if name in markers else tensor for name, tensor in stored.items()}
        converted = pipeline.lora_state_dict(marked, **options)
        converted = _select_matrices(converted[0] if isinstance(converted, tuple) else converted)
        if converted:
            torch.stack([tensor.sum().float() for tensor in converted.values()]).sum().backward()
    return converted, [name for name, marker in markers.items() if marker.grad is None]


def _inject_adapter(pipeline: Any, adapter: Adapter, stored: Tensors) -> tuple[Tensors, list[str]]:
    """Add the adapter's layers. Return the tensors that they should now hold, and the names of any dropped ones."""
    denoiser = find_denoiser(pipeline)
    if adapter.peft_config:
        tensors = {_DENOISER_PREFIX.sub("", name): tensor for name, tensor in stored.items()}
        inject_adapter_in_model(PeftConfig.from_pretrained(str(adapter.peft_config.parent)), denoiser, ADAPTER_NAME)
        set_peft_model_state_dict(denoiser, tensors, ADAPTER_NAME)
        return tensors, []

    directory = str(adapter.file.parent)
    options = {"weight_name": adapter.file.name, "use_safetensors": True, "adapter_name": ADAPTER_NAME}
    if hasattr(pipeline, "load_lora_weights"):
        with suppress(ValueError):  # If it loaded only some tensors, `_validate_full_match` lists the others.
            pipeline.load_lora_weights(directory, **options)
        if _find_adapter_layers(pipeline):
            return _convert_tensors(pipeline, stored)
    # The pipeline's loader skips or rejects a file that was saved from the denoiser alone, whose names have no prefix.
    prefix = next((name for name in ("transformer", "unet") if next(iter(stored)).startswith(f"{name}.")), None)
    denoiser.load_lora_adapter(directory, prefix=prefix, **options)
    return _select_matrices(stored), []


def _find_adapter_layers(pipeline: Any) -> list[Any]:
    models = [model for model in pipeline.components.values() if isinstance(model, nn.Module)]
    return [layer for model in models for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


def _hash_tensor(tensor: Tensor, dtype: torch.dtype) -> str:
    values = tensor.detach().to(dtype).float().cpu() + 0.0  # Adding zero turns -0.0 into 0.0, as the markers do.
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def _validate_full_match(
    name: str, layers: list[Any], expected: Tensors, dropped: list[str], dtype: torch.dtype
) -> None:
    """Raise unless `layers` contain exactly the `expected` tensors. Loaders rename them, so values are compared."""
    if not layers:
        raise InputError(f"The LoRA {name} matches no layer of the pipeline. {_MISMATCH_HINT}")
    loaded = [weight for layer in layers for key, weight in layer.named_parameters() if ADAPTER_NAME in key.split(".")]
    available = Counter(_hash_tensor(weight, dtype) for weight in loaded if not weight.is_meta)
    unused = list(dropped)
    for key, tensor in expected.items():
        checksum = _hash_tensor(tensor, dtype)
        available[checksum] -= 1
        if available[checksum] < 0:
            unused.append(key)
    if unused:
        raise InputError(
            f"The LoRA {name} matches the pipeline only in part: {len(unused)} of its tensors would be ignored. "
            f"{_MISMATCH_HINT}{format_list(unused, max_item_count=3)}"
        )
    if missing_count := len(loaded) - len(expected):
        raise InputError(f"The LoRA {name} lacks {missing_count} of its layers' tensors. Save or download it again.")


def _apply_alphas(layers: list[Any], stored: Tensors, dtype: torch.dtype) -> None:
    """Scale each layer by the alpha that is stored beside its matrices, over its rank. A missing alpha is the rank.

    diffusers gives every layer of a UNet the file's most common alpha, and ignores the alphas of some formats. Where it
    has multiplied them into the matrices instead, a layer no longer holds the stored values, and is skipped.
    """
    alphas = {name: stored.get(f"{name.partition('.lora')[0]}.alpha") for name in _select_matrices(stored)}
    if all(alpha is None for alpha in alphas.values()):
        return
    names = {_hash_tensor(stored[name], dtype): name for name in alphas}
    for layer in layers:
        if not isinstance(layer, LoraLayer) or ADAPTER_NAME not in layer.lora_A:
            continue
        down = names.get(_hash_tensor(layer.lora_A[ADAPTER_NAME].get_parameter("weight"), dtype))
        up = names.get(_hash_tensor(layer.lora_B[ADAPTER_NAME].get_parameter("weight"), dtype))
        if down and up:
            alpha = alphas[up]
            layer.scaling[ADAPTER_NAME] = 1.0 if alpha is None else float(alpha) / layer.r[ADAPTER_NAME]


def _is_quantized(layer: Any) -> bool:
    weight = layer.get_base_layer().weight
    return type(weight) is not nn.Parameter or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16)


def _apply_layer(layer: Any, scale: float, merges: bool) -> bool:
    """Scale one layer's adapter, merge it if `merges`, and return whether it changes the layer."""
    layer.scale_layer(scale)
    if not merges:
        return bool(layer.get_delta_weight(ADAPTER_NAME).any())
    before = layer.get_base_layer().weight.detach().clone()
    layer.merge(safe_merge=True)  # This raises on NaN.
    return not torch.equal(before, layer.get_base_layer().weight)


def fuse_adapter(pipeline: Any, adapter: Adapter, dtype: torch.dtype) -> None:
    """Merge `adapter` into the weights, so that the pipeline runs, offloads and compiles like the base model.

    With quantized weights the adapter's layers stay, since quantizing the sum would round most of a small update away.
    """
    name = adapter.record.name
    try:
        stored = load_file(adapter.file)
        expected, dropped = _inject_adapter(pipeline, adapter, stored)
        layers = _find_adapter_layers(pipeline)
        _validate_full_match(name, layers, expected, dropped, dtype)
        _apply_alphas(layers, stored, dtype)
        merges = not any(map(_is_quantized, layers))
        changed = [_apply_layer(layer, adapter.record.scale, merges) for layer in layers]
    except Exception as error:  # Each format's converter raises its own exception types.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"Can't apply the LoRA {name} to {type(pipeline).__name__}. {_MISMATCH_HINT} {error!r:.300}"
        ) from error
    if not any(changed):
        raise InputError(
            f"The LoRA {name} changes nothing: its matrices are zero, or too small for {dtype} at this scale. "
            "Check that it was saved after training."
        )
    for model in pipeline.components.values():
        if merges and isinstance(model, nn.Module):
            recurse_remove_peft_layers(model)
