"""Sizing a model from its config, and choosing its batch size and whether its weights are resident or streamed."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from aurora.common.errors import InputError
from aurora.common.files import read_text
from aurora.common.hub import DEMO_HINT
from aurora.common.logs import MAX_BATCH_SECONDS
from aurora.common.matmul import apply_linear, measure_matmul_throughput
from aurora.common.memory import GB, count_parameters, get_free_bytes, get_resident_bytes
from geneval2.judges.adapters import format_packed_families
from geneval2.judges.offload.streaming import estimate_buffer_bytes
from geneval2.judges.spec import JudgeSpec

# Batch sizes in tokens, including padding. Larger batches are no faster on a CPU, unless the weights are streamed.
CPU_BATCH_TOKENS = 1536
MAX_BATCH_TOKENS = 8192
MIN_BATCH_TOKENS = 512  # Enough for a 256² image and its questions.
LARGE_IMAGE_TOKENS = 4608  # Enough for a 2048² image and its questions.

MARGIN_BYTES = 300_000_000  # For the tokenizer, the images and the libraries' workspaces.
CPU_FRAGMENTATION = 1.5  # On a CPU, the heap grows to this multiple of a batch's live tensors.
EXPECTED_MFU = 0.85  # The fraction of the measured peak matmul throughput that a forward pass reaches.
READ_BYTES_PER_SECOND = 5e9  # From the page cache. It matters only when batches are small.


def load_model_config(model_directory: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(model_directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the judge's config in {model_directory}: {str(error)[:300]}") from error


def build_empty_model(config: Any, dtype: torch.dtype) -> Any:
    """Build the model with its parameters on the meta device. Its buffers, such as the rotary frequencies, are real."""
    from accelerate import init_empty_weights

    try:
        with init_empty_weights(include_buffers=False):
            model = AutoModelForImageTextToText.from_config(config, dtype=dtype, trust_remote_code=False)
    except ValueError as error:
        raise InputError(f"The judge is not a vision-language model of transformers: {str(error)[:200]}") from error
    model.tie_weights()
    return model.eval()


@dataclass(frozen=True)
class ModelProfile:
    parameter_count: int
    streamable_parameter_count: int  # The linear layers and the token embedding.
    max_matrix_elements: int
    activations_per_token: int  # The number of live values per token at the peak of a forward pass.
    flops_per_token: int
    flops_per_image_token: int  # The vision encoder's work, in addition to `flops_per_token`.

    def count_flops(self, token_count: int, image_token_count: int) -> int:
        return token_count * self.flops_per_token + image_token_count * self.flops_per_image_token


def profile_model(model_directory: Path) -> ModelProfile:
    return _profile_config(model_directory, read_text(model_directory / "config.json"))


@lru_cache(maxsize=4)
def _profile_config(model_directory: Path, config_text: str) -> ModelProfile:
    """`config_text` is only a cache key, so that an edited config is profiled again."""
    config = load_model_config(model_directory)
    model = build_empty_model(config, torch.float32)
    embedding = model.get_input_embeddings().weight
    matrices = {embedding, *(module.weight for module in model.modules() if isinstance(module, nn.Linear))}
    vocabulary_parameter_count = sum(matrix.numel() for matrix in {embedding, model.get_output_embeddings().weight})
    text_parameter_count = count_parameters(model.get_decoder()) - embedding.numel()
    vision_parameter_count = count_parameters(model) - text_parameter_count - vocabulary_parameter_count

    text = config.get_text_config()
    vision = getattr(config, "vision_config", text)
    # Each image token merges a square of patches. Configs have two names for its side.
    patches_per_token = getattr(vision, "spatial_merge_size", getattr(config, "scale_factor", 1)) ** 2
    # Fewer than one token in two needs a row of logits, even under the whole-answer rule.
    logits_per_token = text.vocab_size // 2
    vision_activations = patches_per_token * _estimate_layer_activations(vision)
    return ModelProfile(
        parameter_count=count_parameters(model),
        streamable_parameter_count=sum(matrix.numel() for matrix in matrices),
        max_matrix_elements=max(matrix.numel() for matrix in matrices),
        activations_per_token=max(_estimate_layer_activations(text), vision_activations, logits_per_token),
        flops_per_token=2 * text_parameter_count,
        flops_per_image_token=2 * vision_parameter_count * patches_per_token,
    )


def _estimate_layer_activations(config: Any) -> int:
    """Return an upper bound on a token's activations: three rows of the MLP's width, plus attention's copies."""
    width = getattr(config, "hidden_size", 0)
    return 3 * getattr(config, "intermediate_size", 4 * width) + 12 * width


@dataclass(frozen=True)
class MemoryPlan:
    spec: JudgeSpec
    profile: ModelProfile
    streamed: bool
    available_bytes: int  # For activations, and for the cached weights of a streamed model.
    max_cached_bytes: int = 0

    def get_batch_tokens(self) -> int:
        """Return the largest batch that adds speed, fits in memory, and takes at most MAX_BATCH_SECONDS."""
        speed_limit = CPU_BATCH_TOKENS if self.spec.device == "cpu" and not self.streamed else MAX_BATCH_TOKENS
        memory_limit = self.available_bytes // _estimate_bytes_per_token(self.spec, self.profile)
        time_limit = int(MAX_BATCH_SECONDS / self.estimate_seconds(token_count=1, image_token_count=1, pass_count=0))
        return max(1, min(speed_limit, memory_limit, time_limit) // MIN_BATCH_TOKENS) * MIN_BATCH_TOKENS

    def get_weight_cache_bytes(self, token_count: int) -> int:
        """Return the bytes of weights that fit beside a batch. Raise InputError if the batch exceeds --judge-memory."""
        activation_bytes = token_count * _estimate_bytes_per_token(self.spec, self.profile)
        free_bytes = self.available_bytes - activation_bytes
        if free_bytes < 0 and self.spec.memory_limit_bytes:
            limit = _format_memory_limit(self.spec.memory_limit_bytes - free_bytes)
            raise InputError(
                f"An image of {token_count:,} tokens needs --judge-memory {limit} or more. Finished work is saved."
            )
        if self.spec.device == "cpu":  # Cached weights are allocated among the activations, and fragment the heap.
            free_bytes -= activation_bytes
        return max(0, min(free_bytes, self.max_cached_bytes))

    def estimate_seconds(self, token_count: int, image_token_count: int, pass_count: float) -> float:
        """Estimate the time of `pass_count` forward passes that have `token_count` tokens in total."""
        peak_flops = measure_matmul_throughput(self.spec.device, getattr(torch, self.spec.dtype), apply_linear)
        stored_bytes = self.profile.parameter_count * getattr(torch, self.spec.stored_dtype).itemsize
        read_seconds = pass_count * stored_bytes / READ_BYTES_PER_SECOND if self.streamed else 0
        return self.profile.count_flops(token_count, image_token_count) / (EXPECTED_MFU * peak_flops) + read_seconds


def plan_memory(spec: JudgeSpec, engine_name: str | None = None) -> MemoryPlan:
    """Plan to hold the model in memory if it fits, and to stream it if not. This needs its config, but no weights.

    `engine_name` names the inference engine that loads the weights instead of transformers. Such an engine neither
    streams nor dequantizes them.
    """
    profile = profile_model(spec.model_directory)
    dtype = getattr(torch, spec.dtype)
    free_bytes = get_free_bytes(spec.device)
    available_bytes = free_bytes
    if spec.memory_limit_bytes:
        available_bytes = min(free_bytes, spec.memory_limit_bytes - get_resident_bytes(spec.device))
    bytes_per_token = _estimate_bytes_per_token(spec, profile)
    min_batch_bytes = MIN_BATCH_TOKENS * bytes_per_token

    stays_quantized = spec.quantization and (engine_name or not _is_dequantized_on_load(spec))
    weight_bytes = spec.get_weight_file_bytes() if stays_quantized else profile.parameter_count * dtype.itemsize
    required_bytes = weight_bytes + MARGIN_BYTES
    streaming_error = _check_streaming_support(spec, engine_name)
    # A model that can be streamed is held in memory only if large images would still fit.
    batch_bytes = min_batch_bytes if streaming_error else LARGE_IMAGE_TOKENS * bytes_per_token
    if required_bytes + batch_bytes <= available_bytes:
        return MemoryPlan(spec, profile, streamed=False, available_bytes=available_bytes - required_bytes)

    if not streaming_error:
        weight_bytes = (profile.parameter_count - profile.streamable_parameter_count) * dtype.itemsize
        stored_dtype = getattr(torch, spec.stored_dtype)
        buffer_bytes = estimate_buffer_bytes(profile.max_matrix_elements, spec.device, stored_dtype, dtype)
        required_bytes = weight_bytes + buffer_bytes + MARGIN_BYTES
        if required_bytes + min_batch_bytes <= available_bytes:
            # On a CPU, leave half the free memory to other processes and to the page cache, which is nearly as fast.
            max_cached_bytes = free_bytes // 2 if spec.device == "cpu" else free_bytes
            return MemoryPlan(spec, profile, True, available_bytes - required_bytes, max_cached_bytes)

    required_bytes += min_batch_bytes
    cause = f"{spec.device} has {free_bytes / GB:.1f} GB free"
    if required_bytes <= free_bytes:
        limit = _format_memory_limit(required_bytes + get_resident_bytes(spec.device))
        cause = f"with the memory that this process already uses, that takes --judge-memory {limit}"
    raise InputError(
        f"The judge {spec.name} needs about {required_bytes / GB:.1f} GB in {spec.dtype}; {cause}.\n"
        f"{streaming_error or 'That is with its weights streamed from disk.'} {DEMO_HINT}"
    )


def fits_beside_generator(spec: JudgeSpec) -> bool:
    """Return whether a resident model and its largest batch need at most half the memory that a generator leaves.

    The other half allows for a generator whose later batches are larger than its first.
    """
    profile = profile_model(spec.model_directory)
    weight_bytes = profile.parameter_count * getattr(torch, spec.dtype).itemsize
    required_bytes = weight_bytes + MARGIN_BYTES + MAX_BATCH_TOKENS * _estimate_bytes_per_token(spec, profile)
    free_bytes = get_free_bytes(spec.device)
    if spec.device != "cpu":  # Between batches, activations and offloaded weights aren't allocated.
        free_bytes -= torch.cuda.max_memory_allocated(spec.device) - torch.cuda.memory_allocated(spec.device)
    return required_bytes <= free_bytes / 2


def _estimate_bytes_per_token(spec: JudgeSpec, profile: ModelProfile) -> int:
    byte_count = profile.activations_per_token * getattr(torch, spec.dtype).itemsize
    return int(byte_count * CPU_FRAGMENTATION) if spec.device == "cpu" else byte_count


def _format_memory_limit(byte_count: int) -> str:
    """Format a value for --judge-memory, with a margin because the process's own size varies between runs."""
    return f"{byte_count / GB + 0.15:.1f}"


def _check_streaming_support(spec: JudgeSpec, engine_name: str | None) -> str | None:
    """Return why the model can't be streamed, or None if it can."""
    if engine_name:
        return f"{engine_name} must hold all the weights. --backend packed streams them."
    if spec.quantization:
        return "A quantized judge can't be streamed, but the unquantized one can."
    if not spec.adapter.supports_packing:
        return f"Only these families can be streamed: {format_packed_families()}."
    return None


def _is_dequantized_on_load(spec: JudgeSpec) -> bool:
    """Return whether transformers expands this quantized model to the size of an unquantized one."""
    if spec.quantization == "fp8":  # FP8 matmuls need compute capability 8.9 (Ada) or later.
        return spec.device == "cpu" or torch.cuda.get_device_capability(spec.device) < (8, 9)
    return spec.quantization == "compressed-tensors"
