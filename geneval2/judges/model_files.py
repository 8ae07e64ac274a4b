"""A judge's files: downloading them, reading the config, and recognizing an official judge by its checksums."""

import fnmatch
import logging
from dataclasses import replace
from pathlib import Path

from aurora.common.devices import has_fast_bfloat16
from aurora.common.files import read_json
from aurora.common.hashing import hash_each_file, hash_json
from aurora.common.hub import download_snapshot, download_weights, list_repository_files
from aurora.common.memory import GB
from geneval2.judges.adapters import ADAPTERS, DEFAULT_ADAPTER
from geneval2.judges.pinned import (
    PINNED_JUDGES,
    QWEN2_5_VL_7B,
    QWEN3_VL_8B,
    find_pinned_by_checksums,
    find_pinned_by_name,
)
from geneval2.judges.spec import CONFIG_FILE_PATTERNS, WEIGHT_FILE_PATTERN, JudgeSettings, JudgeSpec

logger = logging.getLogger(__name__)


def read_judge_spec(settings: JudgeSettings) -> JudgeSpec:
    """Build a spec from the model's config.json. For a Hub model, this downloads everything except the weights."""
    name = settings.name
    revision = settings.revision
    is_local = Path(name).is_dir()
    if not is_local and (pinned := find_pinned_by_name(name)):
        name = pinned.name
        revision = pinned.revision
    model_directory = Path(name) if is_local else download_snapshot(name, "the judge", CONFIG_FILE_PATTERNS, revision)

    config = read_json(model_directory / "config.json")
    adapter = ADAPTERS.get(config.get("model_type"), DEFAULT_ADAPTER)
    sections = (config, config.get("text_config", {}))
    dtypes = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    stored_dtype = next(filter(None, dtypes), "float32")
    quantization_config = config.get("quantization_config")
    default_rule = settings.benchmark_rule if settings.benchmark_rule == adapter.native_rule else "whole-answer"
    return JudgeSpec(
        name=name,
        model_directory=model_directory,
        adapter=adapter,
        answer_rule=settings.answer_rule or default_rule,
        backend=settings.backend,
        device=settings.device,
        dtype=settings.dtype or choose_default_dtype(stored_dtype, settings.device),
        stored_dtype=stored_dtype,
        quantization=None if quantization_config is None else quantization_config.get("quant_method", "unknown"),
        memory_limit_bytes=int(settings.memory * GB) if settings.memory else None,
        revision=None if is_local else model_directory.name,
    )


def choose_default_dtype(stored_dtype: str, device: str) -> str:
    """Use the stored dtype, as the official script does. Where it would be emulated, float32 is faster and exact."""
    if device == "cpu" or (stored_dtype == "bfloat16" and not has_fast_bfloat16(device)):
        return "float32"
    return stored_dtype


def download_judge_weights(spec: JudgeSpec) -> None:
    paths = fnmatch.filter(list_repository_files(spec.name, spec.model_directory), WEIGHT_FILE_PATTERN)
    download_weights(spec.name, spec.model_directory, [path for path in paths if "/" not in path])


def hash_judge_files(model_directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each config and weight file, sorted by name."""
    patterns = [*CONFIG_FILE_PATTERNS, WEIGHT_FILE_PATTERN]
    paths = sorted(path for pattern in patterns for path in model_directory.glob(pattern))
    return {path.name: checksum for path, checksum in zip(paths, hash_each_file(paths), strict=True)}


def add_checksum(spec: JudgeSpec) -> JudgeSpec:
    """Add the checksum of the judge's files. Files with a pinned judge's checksums are that judge, by any name."""
    checksums = hash_judge_files(spec.model_directory)
    spec = replace(spec, sha256=hash_json(list(checksums.values())))
    if pinned := find_pinned_by_checksums(checksums):
        return replace(spec, revision=pinned.revision, official=pinned is QWEN3_VL_8B)
    for pinned in PINNED_JUDGES:
        if pinned.name.rpartition("/")[2].lower() in spec.name.lower():
            differences = pinned.list_differences(checksums)
            remainder = f", and {len(differences) - 3} more" if len(differences) > 3 else ""
            logger.warning(
                f"Judge: the files of {spec.name} don't have the official checksums "
                f"({', '.join(differences[:3])}{remainder}). This run will not be comparable with published scores."
            )
    # `JudgeRecord.has_checksums_of` takes this revision as proof of the checksums.
    return replace(spec, revision=None) if spec.revision == QWEN2_5_VL_7B.revision else spec
