"""Resolve a LoRA adapter's file, on disk or on the Hub, and hash it. `lora_fusion.py` applies it."""

import glob
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from aurora.common.errors import InputError, format_list
from aurora.common.hashing import hash_file, hash_files
from aurora.common.hub import download_snapshot, list_repository_files
from evals.records.source import LoraRecord

PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
DEFAULT_FILE_NAMES = ("pytorch_lora_weights.safetensors", PEFT_WEIGHTS)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NAME_HINT = "A LoRA is a file, a directory, OWNER/NAME or OWNER/NAME/FILE."


@dataclass(frozen=True)
class Lora:
    """The adapter that the user requested."""

    name: str
    scale: float = 1.0
    revision: str | None = None


@dataclass(frozen=True)
class Adapter:
    file: Path
    peft_config: Path | None  # peft stores an adapter's alpha, which sets its strength, in a separate file.
    record: LoraRecord


def _choose_file(name: str, paths: Collection[str]) -> str:
    """Return the adapter among the files of a directory or a repository."""
    if "model_index.json" in paths and not set(DEFAULT_FILE_NAMES) & set(paths):
        raise InputError(f"{name} is a whole pipeline. Give it to --pipeline, or name the adapter's file in it.")
    safetensors_paths = sorted(path for path in paths if path.endswith(".safetensors"))
    candidates = [path for path in safetensors_paths if "/" not in path] or safetensors_paths
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"{name} has several adapters. Give one of these to --lora:"
            + format_list([f"{name}/{path}" for path in candidates])
        )
    if any(path.endswith(_PICKLES) for path in paths):
        raise InputError(f"The LoRA {name} is a pickle, which could run code. Give it as a .safetensors file.")
    raise InputError(f"The LoRA {name} has no .safetensors file. {_NAME_HINT}")


def _download_adapter(lora: Lora) -> tuple[Path, str]:
    """Download the adapter alone, and return its file and the repository's commit."""
    parts = lora.name.strip("/").split("/")
    repository = "/".join(parts[:2])
    subpath = "/".join(parts[2:])
    snapshot = download_snapshot(repository, "the LoRA", [PEFT_CONFIG], lora.revision, _NAME_HINT)
    paths = list_repository_files(repository, snapshot)
    if subpath in paths:
        file = _choose_file(lora.name, [subpath])
    else:
        nested = [Path(path).relative_to(subpath).as_posix() for path in paths if Path(path).is_relative_to(subpath)]
        file = Path(subpath, _choose_file(lora.name, nested)).as_posix()
    required = [file, Path(file).with_name(PEFT_CONFIG).as_posix()]
    download_snapshot(repository, "the LoRA", [glob.escape(path) for path in required], snapshot.name, _NAME_HINT)
    return snapshot / file, snapshot.name


def find_adapter(lora: Lora) -> Adapter:
    if lora.scale == 0 or not math.isfinite(lora.scale):
        raise InputError("--lora-scale must be a finite number other than 0. For the base model, leave out --lora.")
    path = Path(lora.name).expanduser().absolute()
    is_file_name = lora.name.count("/") < 2 and lora.name.endswith((".safetensors", *_PICKLES))
    if lora.name and path.exists():
        if lora.revision:
            raise InputError(f"The LoRA {lora.name} is a local path, so it has no revision to choose.")
        name = str(path)
        if path.is_file():
            file = path.parent / _choose_file(name, [path.name])
        else:
            file = path / _choose_file(name, [each.relative_to(path).as_posix() for each in path.rglob("*")])
        commit = None
    elif is_file_name or lora.name.startswith(("/", ".", "~")) or "/" not in lora.name:  # It can't be a Hub name.
        raise InputError(f"The LoRA {lora.name!r} doesn't exist. {_NAME_HINT}")
    else:
        name = lora.name
        file, commit = _download_adapter(lora)

    try:
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            has_embedded_config = "lora_adapter_metadata" in (tensors.metadata() or {})
    except (SafetensorError, OSError) as error:
        raise InputError(f"Can't read the LoRA {file} ({error}). Save or download it again.") from error
    if not any("lora" in name.lower() or "lokr" in name for name in names):
        raise InputError(f"{file} has no LoRA matrices. If it holds a whole model, save that as a pipeline.")

    config_file = file.with_name(PEFT_CONFIG)
    if file.name == PEFT_WEIGHTS and not config_file.is_file():
        raise InputError(f"{file} needs its {PEFT_CONFIG} beside it, which sets the adapter's strength.")
    describes_other_file = file.name != PEFT_WEIGHTS and (has_embedded_config or file.with_name(PEFT_WEIGHTS).exists())
    config = config_file if config_file.is_file() and not describes_other_file else None
    sha256 = hash_files([file, config]) if config else hash_file(file)
    return Adapter(file, config, LoraRecord(name, sha256, float(lora.scale), commit))
