"""Compiling a network's blocks, with a persistent cache, a check against eager mode, and a fallback to it."""

import copy
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from aurora.common.errors import CheckFailed, is_out_of_memory
from aurora.common.hashing import hash_json

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"  # Triton's kernels are stored below it, unless TRITON_CACHE_DIR is set.
RECOMPILE_LIMIT = 32  # A block needs a graph per batch size and gradient mode, which can exceed torch's limit of 8.

# How far a compiled output may be from the eager one, as a fraction of the block's update to the residual stream.
FLOAT32_TOLERANCE = 0.01
HALF_PRECISION_TOLERANCE = 0.2
OUTPUT_ROUNDING_EPSILONS = 4  # In addition, for rounding the residual stream itself, which can dwarf the update.


def compile_blocks(blocks: Iterable[Any], dynamic: bool | None = None, verify: bool = False) -> None:
    """Compile each block at its first call. If that fails, log the cause and run all of them in eager mode.

    With `verify`, a block's first call with each input shape also runs eagerly, and a mismatch raises CheckFailed.
    """
    _select_cache_directory()
    group = list(blocks)
    _restore_eager_forward(group)
    for block in group:
        block.forward = _CompiledForward(block, group, dynamic, verify)


def is_compiled(module: Any) -> bool:
    """Return whether any submodule runs compiled. A compilation failure is known only after the first call."""
    return any(isinstance(submodule.forward, _CompiledForward) for submodule in module.modules())


def _select_cache_directory() -> None:
    """Move Inductor's cache from the temporary directory to the user's cache, unless the user has chosen another."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = Path(default_cache_dir())
    if Path(os.environ.get(CACHE_VARIABLE, default)) != default:  # Importing Dynamo sets the variable to the default.
        return
    # Inductor builds with -march=native, and machines with different CPUs can share a home directory.
    extensions = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    cpu_key = hash_json([torch.backends.cpu.get_cpu_capability(), extensions])[:8]
    directory = user_cache_path("geneval2") / "compiled" / f"torch-{torch.__version__}-{cpu_key}"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if os.access(directory, os.W_OK):
        os.environ[CACHE_VARIABLE] = str(directory)


class _CompiledForward:
    """Replaces a block's `forward`. Unlike `Module.compile`, it can be undone."""

    def __init__(self, block: Any, group: list[Any], dynamic: bool | None, verify: bool) -> None:
        import torch._dynamo
        import torch._functorch.config

        self.__wrapped__ = block.forward
        self._compiled = torch.compile(block.forward, dynamic=dynamic)
        self._block_name = type(block).__name__
        self._group = group
        self._verify = verify
        self._verified_signatures: set[tuple[object, ...]] = set()
        self._dynamo_config = torch._dynamo.config.patch(suppress_errors=False, recompile_limit=RECOMPILE_LIMIT)
        # The backward graph would otherwise be compiled inside backward(), where its failure can't be caught.
        self._backward_config = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._verify:
            return self._run_compiled(*args, **kwargs)
        signature = tuple((tensor.shape, tensor.dtype) for tensor in _list_tensors((args, kwargs)))
        if signature in self._verified_signatures:
            return self._run_compiled(*args, **kwargs)
        output = self._run_verified(*args, **kwargs)
        self._verified_signatures.add(signature)
        return output

    def _run_verified(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the compiled output, or raise CheckFailed if it is not close to the eager one."""
        # A block may modify its inputs in place, so the eager call gets copies, and the limits are computed first.
        eager_args, eager_kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        references = _list_tensors(self.__wrapped__(*eager_args, **eager_kwargs))
        limits = [_compute_error_limit(expected, _list_tensors((args, kwargs))) for expected in references]
        output = self._run_compiled(*args, **kwargs)
        for actual, expected, limit in zip(_list_tensors(output), references, limits, strict=True):
            error = _compute_distance(actual, expected)
            # This also rejects NaN, unless eager mode has it too. The pipeline reports that as the model's fault.
            if not error <= limit and expected.isfinite().all():
                raise CheckFailed(
                    f"The compiled {self._block_name} differs from the eager one by {error:.2g} in L2 norm, for an "
                    f"output of shape {tuple(expected.shape)}. The limit is {limit:.2g}. The batch was discarded.\n"
                    "Set TORCH_COMPILE_DISABLE=1 to run in eager mode, and report this with your torch version."
                )
        return output

    def _run_compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._dynamo_config, self._backward_config:
                return self._compiled(*args, **kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            first_paragraph = str(error).partition("\n\n")[0]
            cause = " ".join(first_paragraph.split())[:500]
        output = self.__wrapped__(*args, **kwargs)  # If the arguments are wrong, this raises the ordinary error.
        _restore_eager_forward(self._group)
        _log_failed_compilation(cause)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Give a copied block its eager `forward`. The compiled one would use the original block's weights."""
        return copy.deepcopy(self.__wrapped__, memo)


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _compute_distance(first: Tensor, second: Tensor) -> float:
    return (first.float() - second.float()).norm().item()


def _compute_error_limit(output: Tensor, inputs: Sequence[Tensor]) -> float:
    """Return the largest L2 distance from a block's `output` that rounding can explain.

    The limit scales with the block's update, because a wrong update can be a small part of the whole output. The
    residual stream is taken to be the nearest input of the same shape.
    """
    if not output.is_floating_point():
        return 0.0
    output_norm = output.float().norm().item()
    distances = [_compute_distance(output, tensor) for tensor in inputs if tensor.shape == output.shape]
    has_half_tensor = any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in [output, *inputs])
    is_half_precision = has_half_tensor or torch.is_autocast_enabled(output.device.type)
    tolerance = HALF_PRECISION_TOLERANCE if is_half_precision else FLOAT32_TOLERANCE
    rounding_error = OUTPUT_ROUNDING_EPSILONS * torch.finfo(output.dtype).eps * output_norm
    return tolerance * min(distances, default=output_norm) + rounding_error


def _restore_eager_forward(blocks: Iterable[Any]) -> None:
    for block in blocks:
        if isinstance(block.forward, _CompiledForward):
            block.forward = block.forward.__wrapped__


@cache  # Several networks usually fail for the same cause, which is logged once.
def _log_failed_compilation(cause: str) -> None:
    logger.warning("warning: compilation failed, so the job continues in eager mode, which is slower. %s", cause)
