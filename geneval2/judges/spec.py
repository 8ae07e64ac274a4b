"""Three descriptions of a judge: what the user requested, what that resolved to, and what is stored with results."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.user_code import UserFunction
from geneval2.judges.adapters import ModelAdapter
from geneval2.judges.answer_rules import OFFICIAL_REVISION, OFFICIAL_RULE, RULE_VERSIONS, AnswerRule
from geneval2.judges.pinned import PINNED_JUDGES, QWEN3_VL_8B, PinnedJudge

ModelBackendName = Literal["packed", "plain", "vllm", "server"]  # The values of --backend.
BackendName = Literal[ModelBackendName, "function"]
Dtype = Literal["float32", "bfloat16", "float16"]

CONFIG_FILE_PATTERNS = ["*.json", "*.txt", "*.jinja", "*.model"]
WEIGHT_FILE_PATTERN = "*.safetensors"
SINGLE_WEIGHT_FILE = "model.safetensors"
WEIGHT_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    """The requested judge. `JudgeFlags` documents the fields, and None selects a default."""

    name: str
    backend: BackendName
    device: str
    answer_rule: AnswerRule | None = None
    benchmark_rule: AnswerRule = OFFICIAL_RULE  # The default of `answer_rule`, if it suits the judge.
    dtype: Dtype | None = None
    server: str | None = None
    served_model: str | None = None
    revision: str | None = None  # The Hub commit.
    memory: float | None = None  # In GB.
    function: str | Callable[..., Any] | None = None
    version: str | None = None

    def __post_init__(self) -> None:
        for flag, value, choices in (
            ("--backend", self.backend, get_args(BackendName if self.function is not None else ModelBackendName)),
            ("--answer-rule", self.answer_rule or OFFICIAL_RULE, get_args(AnswerRule)),
            ("--judge-dtype", self.dtype or "float32", get_args(Dtype)),
        ):
            if value not in choices:
                raise InputError(f"{flag}: {value!r} is not one of {', '.join(choices)}.")
        if self.memory is not None and not (isinstance(self.memory, int | float) and 0.001 <= self.memory < math.inf):
            raise InputError(f"--judge-memory takes a positive number of GB, not {self.memory!r}.")


@dataclass(frozen=True, kw_only=True)
class JudgeRecord:
    """A judge as stored in summaries. These are published, so the record omits a server's URL and paths."""

    name: str
    revision: str | None  # The Hub commit, or a function's version. A directory has one only if it is a pinned judge.
    sha256: str | None  # The checksum of the model's files. A Hub model on a vLLM server has only a revision.
    official: bool = False  # Whether it is GenEval 2's judge. `has_checksums_of` covers the other benchmarks'.
    quantized: Annotated[bool, Field(alias="quantised")]
    answer_rule: AnswerRule
    rule_version: int = 1
    backend: BackendName
    dtype: str
    served: str | None = None  # The name of the model that a vLLM server had loaded.
    server_backend: BackendName | None = None  # The backend of `geneval2.serve`. A vLLM server has none.

    @property
    def is_unverified(self) -> bool:
        """Whether the judge ran on a vLLM server, which reports neither its files nor its dtype."""
        # This tests `backend`, so that a stored record without `served` is not taken as verified.
        return self.backend == "server" and self.server_backend is None

    @property
    def is_function(self) -> bool:
        return "function" in (self.backend, self.server_backend)

    @property
    def version_label(self) -> str | None:
        """A function's --judge-version. Without that flag, `revision` is a checksum of its code."""
        return None if re.fullmatch("[0-9a-f]{12}", str(self.revision)) else self.revision

    def has_checksums_of(self, pinned: PinnedJudge) -> bool:
        if pinned is QWEN3_VL_8B:
            return self.official
        return self.revision == pinned.revision and self.sha256 is not None and not self.is_function

    @property
    def identity(self) -> str:
        """An identifier that is the same for every copy of the same model."""
        return OFFICIAL_REVISION if self.official else str(self.sha256 or self.revision)

    def has_same_weights(self, other: "JudgeRecord") -> bool:
        """Equal checksums mean equal files, even if only one of the records is marked as official."""
        if any(self.has_checksums_of(pinned) and other.has_checksums_of(pinned) for pinned in PINNED_JUDGES):
            return True
        return self.identity == other.identity or (self.sha256 is not None and self.sha256 == other.sha256)


@dataclass(frozen=True)
class ServerInfo:
    """What `geneval2.serve` reports about its judge. A local model is reported by directory name, without its path."""

    judge: JudgeRecord
    fingerprint: str  # The judge's cache key on the server, which covers its device and library versions.

    def format_judge(self) -> str:
        judge = self.judge
        return f"{judge.name} ({judge.identity[:8]}, {judge.dtype}, {judge.answer_rule})"


@dataclass(frozen=True)
class ServedModel:
    """A model on a server. The values are hashed into the cache key in this order."""

    url: str
    name: str  # The name that requests use.
    root: str  # What the server loaded: a Hub name, or a path on the server.


@dataclass(frozen=True)
class JudgeSpec:
    """A resolved judge: its files and effective settings. No model is loaded."""

    name: str
    model_directory: Path
    adapter: ModelAdapter
    answer_rule: AnswerRule
    backend: BackendName
    device: str
    dtype: str
    stored_dtype: str
    quantization: str | None = None  # The method, as transformers names it.
    memory_limit_bytes: int | None = None
    served: ServedModel | None = None
    revision: str | None = None
    sha256: str | None = None
    official: bool = False
    server_info: ServerInfo | None = None  # Set for `geneval2.serve`, whose clients need none of the model's files.
    function: UserFunction | None = None
    has_explicit_version: bool = False  # Whether the user named the function's version, and so vouches for it.

    @property
    def has_peft_adapter(self) -> bool:
        return (self.model_directory / "adapter_config.json").exists()

    def list_weight_files(self) -> list[Path]:
        """Return the files that transformers would load, or raise InputError if any is missing."""
        directory = self.model_directory
        names = [SINGLE_WEIGHT_FILE]
        if (directory / WEIGHT_INDEX_FILE).exists() and not (directory / SINGLE_WEIGHT_FILE).exists():
            names = sorted(set(read_json(directory / WEIGHT_INDEX_FILE)["weight_map"].values()))
        if missing := [name for name in names if not (directory / name).is_file()]:
            raise InputError(f"The judge in {directory} is missing weight files: {', '.join(missing)}.")
        return [directory / name for name in names]

    def get_weight_file_bytes(self) -> int:
        """Return the size of the weight files. With an index file, this works before they are downloaded."""
        index_path = self.model_directory / WEIGHT_INDEX_FILE
        if index_path.exists():
            return int(read_json(index_path).get("metadata", {}).get("total_size", 0))
        return sum(path.stat().st_size for path in self.model_directory.glob(SINGLE_WEIGHT_FILE))

    def to_record(self) -> JudgeRecord:
        if self.server_info:
            return replace(self.server_info.judge, backend=self.backend, server_backend=self.server_info.judge.backend)
        return JudgeRecord(
            name=self.name,
            revision=self.revision,
            sha256=self.sha256,
            official=self.official,
            quantized=bool(self.quantization),
            answer_rule=self.answer_rule,
            rule_version=RULE_VERSIONS[self.answer_rule],
            backend=self.backend,
            dtype=self.dtype,
            served=Path(self.served.root).name if self.served else None,
        )
