"""Read the signature of a user's generator: how it takes seeds, and which settings it has."""

import inspect
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from typing import Any

from aurora.common.errors import InputError


class Seeding(Enum):
    """How a function receives its seeds."""

    NONE = auto()
    LIST = auto()  # generate(prompts, seeds=[…])
    SINGLE = auto()  # generate([prompt], seed=…), so each call returns one image.


def detect_seeding(generate: Callable[..., Any]) -> Seeding:
    parameters = _get_parameters(generate)
    if "seeds" in parameters:
        return Seeding.LIST
    if "seed" in parameters:
        return Seeding.SINGLE
    if unsupported := parameters.keys() & {"generator", "generators", "rng"}:
        raise InputError(
            f"The function takes `{unsupported.pop()}`, which would never get the run's seeds. "
            "Wrap it in one that takes (prompts, seeds), with a seed for each prompt."
        )
    takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return Seeding.LIST if takes_any_keyword else Seeding.NONE


def validate_settings(generate: Callable[..., Any], settings: Collection[str], name: str) -> None:
    if unknown := [setting for setting in settings if setting not in _get_parameters(generate)]:
        raise InputError(f"{name} has no parameter called {unknown[0]}, so that setting would have no effect.")


def _get_parameters(generate: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if not callable(generate):
        raise InputError(f"The generator must be a function from prompts to images, not {type(generate).__name__}.")
    # A torch module's own signature is (*args, **kwargs), whatever its forward method takes.
    return inspect.signature(getattr(generate, "forward", generate)).parameters
