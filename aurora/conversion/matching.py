"""Match a release's tensors to our modules' parameters, and detect which optional parts the release has."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from aurora.common.errors import InputError
from aurora.networks.config import DenoiserConfig, TextEncoderConfig, list_optional_parts

Shapes = dict[str, torch.Size]
# A tensor's block index (None outside the blocks), and its shape without dimensions of size 1.
Signature = tuple[int | None, tuple[int, ...]]


@dataclass(frozen=True)
class TensorMatch[C]:
    config: C  # With the optional parts that the release lacks disabled.
    state: dict[str, Tensor]  # Under our names, in float32.
    renamed: dict[str, str]  # The release's name for each of our tensors that was not matched by name.


def _list_shapes[C](module_class: Callable[[C], nn.Module], config: C) -> Shapes:
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in module_class(config).state_dict().items()}


def _find_block_indices(names: Iterable[str], depth: int) -> dict[str, int]:
    """Map each name of the form LIST.INDEX.REST to its index, for the lists that have `depth` entries."""
    lists: dict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        if parts := re.match(r"([^.]+)\.(\d+)\.", name):
            lists[parts[1]][name] = int(parts[2])
    block_lists = [indices for indices in lists.values() if set(indices.values()) == set(range(depth))]
    return {name: index for indices in block_lists for name, index in indices.items()}


def _squeeze_shape(shape: torch.Size) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _group_by_signature(shapes: Shapes, excluded: Mapping[str, Any], depth: int) -> dict[Signature, list[str]]:
    block_indices = _find_block_indices(shapes, depth)
    groups = defaultdict(list)
    for name, shape in shapes.items():
        if name not in excluded:
            groups[block_indices.get(name), _squeeze_shape(shape)].append(name)
    return groups


def _stack_parameter_lists(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stack NAME.0, NAME.1 and so on into NAME, because our modules store per-block vectors as one matrix."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        groups[re.sub(r"\.\d+$", "", name)].append(tensor)
    return {name: group[0] if name in tensors else torch.stack(group) for name, group in groups.items()}


def _pair_names(expected: Shapes, supplied: Shapes, depth: int) -> dict[str, str]:
    """Map our names to the release's: equal names first, and then equal blocks and shapes.

    Several tensors with one signature, such as the two layers of an MLP, are paired in order of definition.
    """
    pairs = {name: name for name in expected if name in supplied}
    candidates = _group_by_signature(supplied, pairs, depth)
    for signature, names in _group_by_signature(expected, pairs, depth).items():
        if len(candidates[signature]) == len(names):
            pairs |= zip(names, candidates[signature], strict=True)
    return pairs


def match_tensors[C: (TextEncoderConfig, DenoiserConfig)](
    component: str, module_class: Callable[[C], nn.Module], config: C, tensors: Mapping[str, Tensor]
) -> TensorMatch[C]:
    """Match every tensor of a release's component to exactly one parameter of `module_class`.

    `tensors` must be in order of definition. An optional part of `config` is disabled if none of its tensors is found.
    """
    tensors = _stack_parameter_lists(tensors)
    supplied = {name: tensor.shape for name, tensor in tensors.items()}
    all_shapes = _list_shapes(module_class, config)
    pairs = _pair_names(all_shapes, supplied, config.depth)
    absent_parts: dict[str, Any] = {}
    for part in list_optional_parts(config):
        override: dict[str, Any] = {part: False}
        part_names = all_shapes.keys() - _list_shapes(module_class, replace(config, **override)).keys()
        if part_names.isdisjoint(pairs):
            absent_parts |= override
    config = replace(config, **absent_parts)

    expected = _list_shapes(module_class, config)
    for name, shape in supplied.items():
        if name not in pairs.values():
            raise InputError(f"The release's {component} has {name} {tuple(shape)}, which matches none of our tensors.")
    for name, shape in expected.items():
        if name not in pairs:
            raise InputError(f"The release's {component} has no tensor for our {name} {tuple(shape)}.")
        tensor = tensors[pairs[name]]
        if _squeeze_shape(tensor.shape) != _squeeze_shape(shape):
            raise InputError(
                f"The release's {component} has {name} of shape {tuple(tensor.shape)}, but the sizes in its "
                f"config.json give {tuple(shape)}."
            )
        if not (tensor.is_floating_point() and tensor.isfinite().all()):
            raise InputError(f"The release's {component} has values in {pairs[name]} that are not finite floats.")
    state = {name: tensors[pairs[name]].detach().float().reshape(shape) for name, shape in expected.items()}
    return TensorMatch(config, state, {name: source for name, source in pairs.items() if name != source})
