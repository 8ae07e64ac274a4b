"""The record of each kind of image source, and the portable form of the paths in it.

Paths are stored relative wherever possible, so that another checkout resolves them to its own files.
"""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from aurora.checkpoints import Origin
from aurora.common.errors import InputError
from aurora.sampling.settings import SamplerSettings


@dataclass(frozen=True, kw_only=True)
class _Source:
    kind: str
    name: str
    sha256: str  # The checksum of the weights, or of the supplied files.
    notice: str | None = None  # A demo model's warning, which every output repeats.


@dataclass(frozen=True, kw_only=True)
class ModelRecord(_Source):
    """A model that this package loaded, so its settings are known and it can be rerun."""

    settings: dict[str, object]  # A pipeline may take any arguments.
    ckpt: str | None = None
    step: int | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord(ModelRecord):
    kind: Literal["checkpoint"]
    run: str | None  # The training run's directory. The bundled demo model has none.
    origin: Origin | None = None  # Set if the run was converted from a release.
    vae: str | None = None  # The value of --vae.


@dataclass(frozen=True)
class LoraRecord:
    name: str  # A Hub name or a path.
    sha256: str
    scale: float
    revision: str | None = None  # The Hub commit.


@dataclass(frozen=True, kw_only=True)
class Observation:
    """The settings observed in a pipeline call. None means that the value could not be observed."""

    scheduler: str | None = None  # The class name.
    steps: int | None = None  # The scheduler's number of steps.
    denoiser_calls: int | None = None
    guidance: float | None = None
    height: int
    width: int
    ignored_settings: list[str] = field(default_factory=list)  # Other values of these gave the same image.


@dataclass(frozen=True, kw_only=True)
class PipelineRecord(ModelRecord):
    kind: Literal["pipeline", "release"]
    revision: str | None  # The Hub commit. None for a local directory.
    variant: str | None = None
    rewrites_prompts: bool = False  # Whether its built-in language model rewrote each prompt first.
    lora: LoraRecord | None = None  # If set, `sha256` covers the adapter and its scale too.
    observed: Observation | None = None


@dataclass(frozen=True, kw_only=True)
class FunctionRecord(_Source):
    kind: Literal["function"]
    version: str | int | float | None
    seeded: bool  # Whether the function takes seeds.
    settings: dict[str, object] = field(default_factory=dict)  # The keywords that it was called with.
    imported: bool = False  # Whether `name` is the package.module:function that a command imported.


@dataclass(frozen=True, kw_only=True)
class SuppliedRecord(_Source):
    kind: Literal["images", "scores"]
    rewrites_prompts: bool = False  # Whether the files themselves show that the prompts were rewritten.


SourceRecord = Annotated[
    CheckpointRecord | PipelineRecord | FunctionRecord | SuppliedRecord, Field(discriminator="kind")
]


def get_sweep_point(source: SourceRecord) -> dict[str, Any]:
    """Return a model's coordinates in a sweep's grid, as a map from factor to level."""
    if isinstance(source, SuppliedRecord):
        return {"model": source.name}
    if isinstance(source, ModelRecord) and source.ckpt:
        return {"ckpt": source.ckpt, "step": source.step, **asdict(SamplerSettings.from_mapping(source.settings))}
    point: dict[str, Any] = {"model": source.name}
    if isinstance(source, PipelineRecord):
        lora = source.lora
        point |= {"lora": lora.name if lora else None, "lora_scale": lora.scale if lora else None}
    return point | {name: value for name, value in source.settings.items() if isinstance(value, str | int | float)}


def make_portable(name: str) -> str:
    """Make an absolute path in the current git checkout relative to the working directory. Keep any other name."""
    path = Path(name)
    if not path.is_absolute():
        return name
    working_directory = Path.cwd()
    checkouts = (parent for parent in (working_directory, *working_directory.parents) if (parent / ".git").exists())
    project_root = next(checkouts, working_directory)
    # An ancestor is resolved in case it is a link to the project. Links inside the project are kept.
    for ancestor in reversed([path, *path.parents]):
        if ancestor.resolve().is_relative_to(project_root):
            return Path(os.path.relpath(ancestor.resolve() / path.relative_to(ancestor))).as_posix()
    return name


def make_source_portable(source: SourceRecord) -> SourceRecord:
    if isinstance(source, CheckpointRecord):
        return replace(
            source, run=source.run and make_portable(source.run), vae=source.vae and make_portable(source.vae)
        )
    if isinstance(source, PipelineRecord):
        lora = source.lora and replace(source.lora, name=make_portable(source.lora.name))
        return replace(source, name=make_portable(source.name), lora=lora)
    return source


def resolve_recorded_path(name: str, flag: str) -> str:
    """Return a baseline's recorded path. An absolute one is ambiguous, and rejected, if this checkout has a copy."""
    path = Path(name)
    if not Path(make_portable(name)).is_absolute():
        return name
    for start in range(1, len(path.parts)):
        counterpart = Path(*path.parts[start:])
        if counterpart.exists() and counterpart.resolve() != path.resolve():
            raise InputError(
                f"The baseline records {path}, and the working directory has {counterpart}. Choose one with {flag}."
            )
    return name
