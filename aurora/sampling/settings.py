"""The sampler's settings. Flags, records, cache keys, sweeps and the published check are derived from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from itertools import product
from types import GenericAlias
from typing import Any, Literal, Self, get_args

from aurora.common.errors import InputError

# Increment this whenever the same weights and settings give different pixels, to invalidate cached images.
# tests/test_goldens.py fails if the outputs change and this number doesn't.
SAMPLER_VERSION = 1
MULTISTEP_VERSION = 2  # The same for a change to the multistep solver alone, which leaves Euler's images valid.
MULTISTEP_VERSION_KEY = "the multistep solver's version"  # Hashed into cache keys: never reword it.

Solver = Literal["euler", "multistep"]


def _define_setting(default: Any, label: str, help: str, in_model_card: bool = False) -> Any:
    return field(default=default, metadata={"label": label, "help": help, "in_model_card": in_model_card})


@dataclass(frozen=True)
class SamplerSettings:
    """The defaults are those of Aurora's model card. A new setting's default must not change the images."""

    steps: int = _define_setting(50, "Sampler steps", "The number of solver steps.", in_model_card=True)
    cfg: float = _define_setting(4.0, "CFG", "The guidance scale. 1 turns guidance off.", in_model_card=True)
    shift: float = _define_setting(1.5, "Shift", "Above 1, more steps are spent at high noise.", in_model_card=True)
    guidance_off_below: float = _define_setting(
        0.05, "Guidance cut-off", "Guidance is off at or below this time.", in_model_card=True
    )
    solver: Solver = _define_setting("euler", "Solver", "multistep is second-order, and needs about 20 steps.")

    def __post_init__(self) -> None:
        if self.solver not in get_args(Solver):
            raise InputError(f"solver must be {' or '.join(get_args(Solver))}, not {self.solver!r}.")
        if self.steps < 1:
            raise InputError(f"steps must be at least 1, not {self.steps}.")
        if not 0 <= self.cfg < math.inf:
            raise InputError(f"cfg must be 0 or more (1 turns guidance off), not {self.cfg}.")
        if not 0 < self.shift < math.inf:
            raise InputError(f"shift must be above 0, not {self.shift}.")
        if not 0 <= self.guidance_off_below <= 1:
            raise InputError(f"guidance_off_below must be from 0 to 1, not {self.guidance_off_below}.")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build settings from flags or a record. Other keys are ignored, and absent settings take their defaults."""
        return cls(**{setting.name: values[setting.name] for setting in fields(cls) if setting.name in values})

    def get_solver_version(self) -> dict[str, object]:
        """Return the solver's part of a cache key. It is empty for Euler, which SAMPLER_VERSION covers."""
        return {MULTISTEP_VERSION_KEY: MULTISTEP_VERSION} if self.solver == "multistep" else {}

    def to_record(self) -> dict[str, Any]:
        """Return the model card's settings and any other non-default one, so new settings change no stored record."""
        return {
            setting.name: getattr(self, setting.name)
            for setting in fields(self)
            if setting.metadata["in_model_card"] or getattr(self, setting.name) != setting.default
        }


SETTING_LABELS = {setting.name: setting.metadata["label"] for setting in fields(SamplerSettings)}


def _make_flags(name: str, flag_type: Callable[[Any], Any], flag_default: Callable[[Any], Any], note: str = "") -> Any:
    """Make a dataclass with a field for each sampler setting.

    `flag_type` and `flag_default` map a setting's type and default to those of its flag. `note` is added to each
    flag's help, with the setting's default in place of {}.
    """
    flags = []
    for setting in fields(SamplerSettings):
        help_text = setting.metadata["help"] + note.format(setting.default)
        flag = field(default=flag_default(setting.default), metadata={"help": help_text})
        flags.append((setting.name, flag_type(setting.type), flag))
    return make_dataclass(name, flags, frozen=True, kw_only=True)


# Each flag takes one value.
SamplerFlags: Any = _make_flags("SamplerFlags", lambda annotation: annotation, lambda default: default)
# Each flag is None unless it is passed.
SamplerOverrides: Any = _make_flags(
    "SamplerOverrides",
    lambda annotation: annotation | None,
    lambda _: None,
    " By default {} for --ckpt, and the pipeline's own for --pipeline.",
)
# Each flag takes several values, for a sweep.
SamplerGrid: Any = _make_flags(
    "SamplerGrid",
    lambda annotation: GenericAlias(tuple, (annotation, ...)),
    lambda _: (),
    " Pass each value to sweep. By default {} for Aurora.",
)


def get_explicit_settings(options: object) -> dict[str, Any]:
    """Return the settings that the user passed. `options` inherits from `SamplerOverrides`."""
    return {name: getattr(options, name) for name in SETTING_LABELS if getattr(options, name) is not None}


def expand_settings_grid(options: object) -> list[dict[str, Any]]:
    """Return every distinct combination of the flags' values. `options` inherits from `SamplerGrid`."""
    axes = {name: dict.fromkeys(getattr(options, name)) for name in SETTING_LABELS if getattr(options, name)}
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
