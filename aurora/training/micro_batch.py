"""Estimate the micro-batch size from the model's sizes. The memory probe then verifies it."""

from collections.abc import Sequence

import torch

from aurora.common.devices import get_compute_dtype
from aurora.common.memory import count_parameters
from aurora.networks.config import DenoiserConfig, ModelConfig, TextEncoderConfig
from aurora.networks.model import Aurora

CPU_ACTIVATION_BYTES = 6e9  # Fixed rather than measured, because the micro-batch size affects a run's rounding.
KERNEL_BYTES = 2e9  # The CUDA context, the libraries' workspaces and the optimizers' temporaries.
FROZEN_TEXT_PARAMETERS = 3e9  # An upper bound for T5Gemma's encoder, the largest one in TEXT_ENCODERS.
COMPILED_CAPACITY_FACTOR = 1.5  # Fused kernels store fewer intermediate results.


def _count_block_activations(config: TextEncoderConfig | DenoiserConfig, tokens: int) -> int:
    return config.depth * tokens * (30 * config.width + 6 * config.mlp_width)


def estimate_text_activations(config: ModelConfig) -> int:
    """Estimate how many activations one caption stores for the backward pass, without compilation."""
    text = config.text_encoder
    if text.pretrained:
        return 0
    return _count_block_activations(text, text.max_tokens) + 2 * text.max_tokens * text.vocab_size


def estimate_joint_activations(config: ModelConfig) -> int:
    """Estimate the activations of one stage 2 sample. Its caption is encoded twice: unchanged, and masked."""
    tokens = config.denoiser.tokens
    if config.denoiser.backbone != "aurora":
        tokens += config.text_encoder.max_tokens
    return _count_block_activations(config.denoiser, tokens) + 2 * estimate_text_activations(config)


def estimate_micro_batch(
    model: Aurora, activations: int, emas: Sequence[float], device: torch.device, compiled: bool
) -> int:
    """Return the largest power of two that should fit, given `activations` per sample."""
    item_bytes = get_compute_dtype(device).itemsize
    available_bytes = CPU_ACTIVATION_BYTES
    if device.type != "cpu":
        # In float32: the weights, the gradients, DDP's buckets, two optimizer moments, and each EMA.
        resident_bytes = 4 * (5 + len(emas)) * count_parameters(model) + KERNEL_BYTES
        if model.config.text_encoder.pretrained:
            resident_bytes += FROZEN_TEXT_PARAMETERS * item_bytes
        available_bytes = 0.9 * torch.cuda.get_device_properties(device).total_memory - resident_bytes
        available_bytes *= COMPILED_CAPACITY_FACTOR if compiled else 1
    sample_count = int(available_bytes / (activations * item_bytes))
    return 1 << (max(1, sample_count).bit_length() - 1)
