"""Loading a judge's model, resident or streamed. A tensor that is missing or has the wrong shape is an error."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from aurora.common.errors import InputError, is_out_of_memory
from geneval2.judges.offload.memory_plan import build_empty_model, load_model_config, plan_memory
from geneval2.judges.offload.streaming import StoredTensor, StreamedEmbedding, StreamedLinear, WeightStream
from geneval2.judges.spec import JudgeSpec


def load_model(spec: JudgeSpec) -> tuple[Any, int, Callable[[int], None]]:
    """Load or stream the model. Return it, its batch size in tokens, and its `reserve_activation_memory`."""
    plan = plan_memory(spec)
    model, stream = load_streamed_model(spec) if plan.streamed else (load_resident_model(spec), None)

    def reserve_activation_memory(token_count: int) -> None:
        """Evict cached weights until the batch fits. Raise InputError if it exceeds --judge-memory."""
        cache_bytes = plan.get_weight_cache_bytes(token_count)
        if stream:
            stream.limit_cache(cache_bytes)

    batch_tokens = plan.get_batch_tokens()
    reserve_activation_memory(batch_tokens)
    return model, batch_tokens, reserve_activation_memory


def validate_weight_files(spec: JudgeSpec) -> None:
    for path in spec.list_weight_files():
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"The judge's file {path} is damaged ({error}). Download it again.") from error


def load_resident_model(spec: JudgeSpec) -> Any:
    try:
        model, loading_info = AutoModelForImageTextToText.from_pretrained(
            spec.model_directory,
            dtype=getattr(torch, spec.dtype),
            device_map=spec.device,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"Can't load the judge {spec.name}: {str(error)[:400]}") from error
    _validate_none_missing(spec, loading_info["missing_keys"])  # transformers fills them with random values.
    return model.eval()


def prepare_resident_model(spec: JudgeSpec) -> Callable[[], Callable[[], Any]]:
    """Build the model without weights, and return a function that reads them and may run beside a generator.

    `from_pretrained` may not: it changes torch's default dtype and initializers for every thread. That function returns
    another, which assigns the weights on the generator's thread. While a generator loads, accelerate moves every
    parameter that any thread assigns to the meta device.
    """
    device = torch.empty(0, device=spec.device).device  # "cuda" is this thread's current GPU, but not another's.
    dtype = getattr(torch, spec.dtype)
    with torch.random.fork_rng([]):
        model = build_empty_model(load_model_config(spec.model_directory), dtype)
    stored = _locate_parameters(spec, model)

    def assign_weights(parameters: dict[Tensor, nn.Parameter]) -> Any:
        for module in model.modules():
            _fill_module(module, parameters.__getitem__, device)
        return model

    def read_weights() -> Callable[[], Any]:
        stream = None
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread would otherwise open a context on GPU 0.
            stream = torch.cuda.Stream(device)  # The default stream would delay the generator's kernels.
        with torch.cuda.stream(stream) if stream else nullcontext():
            parameters = {parameter: _read_parameter(tensor, device, dtype) for parameter, tensor in stored.items()}
        if stream:
            stream.synchronize()
        return partial(assign_weights, parameters)

    return read_weights


def _read_parameter(stored: StoredTensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(stored.memory_map().to(device, dtype, copy=True), requires_grad=False)


def _fill_module(module: nn.Module, load_parameter: Callable[[Tensor], nn.Parameter], device: torch.device) -> None:
    """Replace the module's own empty parameters, and move its own buffers to `device`."""
    for key, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, key, load_parameter(parameter))
    for key, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, key, buffer.to(device))


def load_streamed_model(spec: JudgeSpec) -> tuple[Any, WeightStream]:
    """Leave the linear layers and the token embedding in their files, and load the small remainder."""
    if spec.has_peft_adapter:
        raise InputError(f"{spec.name} has a PEFT adapter, which can't be streamed. Merge it into the weights first.")
    device = torch.device(spec.device)
    dtype = getattr(torch, spec.dtype)
    model = build_empty_model(load_model_config(spec.model_directory), dtype)
    stored = _locate_parameters(spec, model)
    stream = WeightStream(device, dtype)

    def load_parameter(parameter: Tensor) -> nn.Parameter:
        return _read_parameter(stored[parameter], device, dtype)

    embedding = model.get_input_embeddings()
    for name, module in list(model.named_modules()):
        if module is embedding:
            model.set_submodule(name, StreamedEmbedding(stored[module.weight], dtype))
        elif isinstance(module, nn.Linear):
            bias = None if module.bias is None else load_parameter(module.bias)
            model.set_submodule(name, StreamedLinear(stream, stored[module.weight], bias))
        else:
            _fill_module(module, load_parameter, device)
    return model, stream


def _locate_parameters(spec: JudgeSpec, model: Any) -> dict[Tensor, StoredTensor]:
    """Find each parameter in the weight files. Tied parameters are one object, stored under either name."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matches = defaultdict(list)
    for path in spec.list_weight_files():
        with safe_open(path, "numpy") as tensors:
            shapes = {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118
        for key, shape in shapes.items():
            parameter = parameters.get(key if key in parameters else spec.adapter.to_parameter_name(key))
            if parameter is None:
                continue
            if shape != parameter.shape:
                raise InputError(
                    f"Can't load the judge {spec.name}: {key} has the shape {shape}, "
                    f"but its config implies {tuple(parameter.shape)}."
                )
            matches[parameter].append(StoredTensor(path, key))
    _validate_none_missing(spec, [name for name, parameter in parameters.items() if parameter not in matches])
    for first, *others in matches.values():
        if not all(torch.equal(first.memory_map(), other.memory_map()) for other in others):
            raise InputError(f"The config of {spec.name} ties {first.key} to {others[0].key}, but they differ.")
    return {parameter: first for parameter, (first, *_) in matches.items()}


def _validate_none_missing(spec: JudgeSpec, missing_names: Collection[str]) -> None:
    if missing_names:
        raise InputError(
            f"The judge {spec.name} lacks {len(missing_names)} of its weights, such as {min(missing_names)}."
        )
