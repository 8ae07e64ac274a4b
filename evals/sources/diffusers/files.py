"""Resolve a diffusers pipeline's files, select its weights, hash them, and get consent for any custom code."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError, format_list
from aurora.common.files import read_json
from aurora.common.hashing import hash_files, hash_json
from aurora.common.hub import (
    download_partial_snapshot,
    download_snapshot,
    download_weights,
    list_local_files,
    list_repository_files,
    require_consent,
)

INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
# The files that can change an image. A README and its images are excluded, so editing them keeps the checksum.
COMPONENT_SETTINGS = ["*.py", "*.json", "*.txt", "*.model", "*.jinja"]
SETTINGS = ["*.py", INDEX, *(f"*/{pattern}" for pattern in COMPONENT_SETTINGS)]
MODULAR_SETTINGS = [MODULAR_INDEX, "modular_config.json"]
WEIGHTS = ["*/*.safetensors", "*/*.bin"]

# For example, unet/diffusion_pytorch_model.fp16.safetensors or text_encoder/model.fp16-00001-of-00002.safetensors.
_WEIGHTS_FILE = re.compile(r"(?P<component>[^/]+)/[^/.]+(\.(?P<variant>\w+)(-\d+-of-\d+)?)?\.(safetensors|bin)")
_LOADED_NAMES = re.compile(r"(diffusion_pytorch_model|pytorch_model|model)[.-]")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_PRECISIONS = ("fp32", "fp16", "bf16")  # In order of preference.


@dataclass(frozen=True)
class PipelineFiles:
    directory: Path
    revision: str | None
    sha256: str
    index: dict[str, Any]
    has_code: bool
    variant: str | None  # Such as "fp16", if the default weights are absent.
    weights: dict[str, int]  # The size of each weights file that will be loaded.
    to_download: list[str]
    component_directories: dict[str, Path]

    @property
    def class_name(self) -> str:
        return str(self.index["_class_name"])

    @property
    def is_modular(self) -> bool:
        return _is_modular(self.index)

    @property
    def entry_file(self) -> str | None:
        """The file with the pipeline's class, unless that is one of diffusers'."""
        name = self.index["_class_name"]
        file = f"{name[0]}.py" if isinstance(name, list) else "pipeline.py"
        return file if (self.directory / file).is_file() else None


def _is_modular(index: Collection[str]) -> bool:
    return "_blocks_class_name" in index


def _has_custom_code(directory: Path, parts: dict[str, list[Any]]) -> bool:
    """Return whether the directory has Python code for the pipeline's class or for any of its components."""
    files = ["pipeline.py"]
    for part, (module, *_) in parts.items():
        files.append(f"{module}.py" if part == "_class_name" else f"{part}/{module}.py")
    return any((directory / file).is_file() for file in files)


def _hash_directory(directory: Path, components: Collection[str], weights: Collection[str]) -> str:
    """Hash the top-level files and the components' files. Other subdirectories are ignored.

    File names aren't hashed, so unused copies of `weights` are sorted last: swapping one in then changes the order.
    """
    files = [path for pattern in [*SETTINGS, *WEIGHTS] for path in directory.glob(pattern)]
    used = [path for path in files if path.parent == directory or path.parent.name in components]
    loaded = {directory / path for path in weights}
    copies = {copy for path in loaded for copy in path.parent.iterdir() if copy.suffix in (".safetensors", ".bin")}
    unused_copies = copies - loaded
    return hash_files(sorted(used, key=lambda path: (path in unused_copies, path)))


def _describe_non_pipeline(name: str, paths: Collection[str]) -> str:
    """Return the error message, with a hint for each format that the weights files among `paths` could have."""
    message = f"{name} is not a diffusers pipeline: it needs a {INDEX} or {MODULAR_INDEX} that names its class."
    if weights := [path for path in paths if "/" not in path and path.endswith((".safetensors", ".ckpt"))]:
        message += (
            f" If it is a LoRA, give its base model to --pipeline, and add --lora {name}\n"
            "If it is a single-file checkpoint, convert it once with its pipeline's class, as in\n"
            f"  StableDiffusionXLPipeline.from_single_file({weights[0]!r}).save_pretrained('DIRECTORY')"
        )
    if any(path.endswith(".gguf") for path in paths):
        message += " diffusers can't save GGUF weights in a pipeline. Load them in a function, and use --generator."
    return message


def _fetch_external(location: str, spec: dict[str, Any]) -> Path:
    """Return the directory of a modular pipeline's component that is stored in another repository or directory."""
    subfolder = Path(spec.get("subfolder") or "")
    if Path(location).is_dir():
        return location / subfolder
    patterns = [str(subfolder / pattern) for pattern in [*COMPONENT_SETTINGS, "*.safetensors"]]
    return download_snapshot(location, "a component in", patterns, spec.get("revision")) / subfolder


def _list_required_files(paths: Collection[str], components: Collection[str], weights: Collection[str]) -> list[str]:
    """Return `weights`, and every file of the components that have no weights, such as a tokenizer."""
    weightless = set(components) - {path.partition("/")[0] for path in weights}
    return [*weights, *(path for path in paths if path.partition("/")[0] in weightless)]


def _resolve_directory(name: str, revision: str | None) -> tuple[Path, str | None, dict[str, int]]:
    """Return the pipeline's directory, its Hub commit if it has one, and its file sizes. No weights are downloaded."""
    if Path(name).is_file() or name.endswith((".safetensors", ".ckpt", ".gguf")):
        raise InputError(_describe_non_pipeline(name, [Path(name).name]))
    if not Path(name).is_dir():
        snapshot = download_partial_snapshot(name, "the pipeline", [*SETTINGS, *MODULAR_SETTINGS], revision)
        return snapshot, snapshot.name, list_repository_files(name, snapshot)
    if revision:
        raise InputError(f"{name} is a local directory, so it has no revision to choose. Leave out --revision.")
    return Path(name), None, list_local_files(Path(name))


def find_pipeline(name: str, trusted: bool, revision: str | None = None) -> PipelineFiles:
    """Resolve a Hub name or a directory. Weights are listed in `to_download`, or downloaded for custom code."""
    directory, commit, sizes = _resolve_directory(name, revision)
    indexes = [read_json(directory / file) for file in (INDEX, MODULAR_INDEX) if (directory / file).is_file()]
    index = indexes[0] if indexes else None
    if not (isinstance(index, dict) and index.get("_class_name")):
        raise InputError(_describe_non_pipeline(name, sizes))
    # The index lists each component as [module, class], or as [null, null] if the pipeline omits it.
    # A modular pipeline's index adds the component's location.
    parts = {part: value for part, value in index.items() if isinstance(value, list) and value}
    specs = {part: spec for part, (*_, spec) in parts.items() if isinstance(spec, dict)}
    locations = {part: spec.get("pretrained_model_name_or_path") or spec.get("repo") for part, spec in specs.items()}
    present = [part for part, (module, *_) in parts.items() if module or locations.get(part)]
    components = [part for part in present if part != "safety_checker"]
    has_code = _has_custom_code(directory, parts) or (_is_modular(index) and any(directory.glob("*.py")))
    if has_code:
        require_consent(name, trusted)
    if has_code and commit:  # Its code may read any of the files, and the checksum covers them all.
        download_weights(name, directory, [path for path in sizes if any(fnmatch(path, each) for each in WEIGHTS)])

    variant = choose_variant(sizes, parts)
    weights = {path: sizes[path] for path in select_weight_files(sizes, components, variant)}
    if commit and not has_code:
        # The cache may contain other variants' files too, so identify the weights by their commit and variant.
        sha256 = hash_json([commit, variant] if variant else commit)
        required = _list_required_files(sizes, components, weights)
        to_download = [path for path in required if not (directory / path).is_file()]
    else:
        sha256 = _hash_directory(directory, parts, weights)
        to_download = []
    directories = {part: directory / part for part in present}
    if _is_modular(index):
        external = [part for part in present if not (directory / part).is_dir()]
        directories |= {part: _fetch_external(str(locations[part]), specs[part]) for part in external}
        files = [path for part in external for path in sorted(directories[part].glob("*.*"))]
        config = {key: value for key, value in index.items() if key not in parts}
        sha256 = hash_json([sha256, config, hash_files(files)])
    return PipelineFiles(directory, commit, sha256, index, has_code, variant, weights, to_download, directories)


def choose_variant(paths: Iterable[str], components: Collection[str]) -> str | None:
    """Return the variant to load for components without default weights. `paths` are relative to the pipeline."""
    variants: dict[str, set[str | None]] = defaultdict(set)
    for path in paths:
        match = _WEIGHTS_FILE.fullmatch(path)
        if match and match["component"] in components:
            variants[match["component"]].add(match["variant"])
    without_default = {component: available for component, available in variants.items() if None not in available}
    if not without_default:
        return None
    common = set.intersection(*without_default.values())
    if len(common) == 1:
        return common.pop()
    for precision in _PRECISIONS:
        if precision in common:
            return precision
    choices = [f"{component}: {', '.join(sorted(map(str, names)))}" for component, names in without_default.items()]
    raise InputError(
        f"Can't tell which variant of the weights to load. Keep one for all components.{format_list(choices)}"
    )


def select_weight_files(paths: Iterable[str], components: Collection[str], variant: str | None) -> list[str]:
    """Return one copy of each component's weights. Repositories often contain several precisions and formats."""
    copies: dict[str, dict[tuple[bool, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(paths):
        match = _WEIGHTS_FILE.fullmatch(path)
        if not match or match["component"] not in components or match["variant"] not in (variant, None):
            continue
        if _LOADED_NAMES.match(Path(path).name):
            preference = (match["variant"] == variant, path.endswith(".safetensors"), bool(_SHARD.search(path)))
            copies[match["component"]][preference].append(path)
    return [path for choices in copies.values() for path in choices[max(choices)]]
