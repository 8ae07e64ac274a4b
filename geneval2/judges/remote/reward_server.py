"""The native protocol of `geneval2.serve`, and its client, which needs none of the judge's files.

Unlike the trainers' protocols, it returns each atom's `Answer`. Every request includes the `ServerInfo.fingerprint`
that the client expects, and a server with a different judge rejects it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, override

from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from aurora.common.records import parse_record, to_json
from geneval2.judges import Answer, JudgeRequest
from geneval2.judges.adapters import DEFAULT_ADAPTER
from geneval2.judges.answer_rules import EXACT_RULE, AnswerRule
from geneval2.judges.model_files import hash_judge_files
from geneval2.judges.pinned import QWEN2_5_VL_7B, find_pinned_by_checksums, find_pinned_by_name
from geneval2.judges.remote.connection import RemoteJudge, encode_png_base64
from geneval2.judges.spec import WEIGHT_FILE_PATTERN, JudgeRecord, JudgeSettings, JudgeSpec, ServedModel, ServerInfo
from geneval2.prompts.schema import Atom

SERVER_INFO_KEY = "geneval2"  # The key of the ServerInfo in the server's model list.
CHECK_PATH = "/v1/check"
ANSWERS_PATH = "/v1/answers"
MAX_QUESTIONS_TO_CHECK = 1024
# A streamed judge takes minutes per batch, and other clients' images may be ahead in the queue.
ANSWERS_TIMEOUT_SECONDS = 3600.0


@dataclass(frozen=True)
class CheckRequest:
    fingerprint: str
    atoms: list[Atom]


@dataclass(frozen=True)
class AnswersRequest(CheckRequest):
    image: str  # In base64.


@dataclass(frozen=True)
class AnswersResponse:
    answers: list[Answer]


def read_served_spec(settings: JudgeSettings, url: str, server_info_json: Any) -> JudgeSpec:
    """Describe the server's judge, after checking it against `settings`. The server chooses any that are None."""
    server_info = parse_record(ServerInfo, server_info_json, f"The response of {url}")
    judge = server_info.judge
    if settings.served_model:
        raise InputError("--served-model is for `vllm serve`. This server reports its judge, so omit the flag.")
    if not _matches_name(judge, settings.name):
        raise InputError(
            f"The server holds {server_info.format_judge()}, which is not {settings.name}. "
            "Start it with that judge, or set --judge to the name that the server reports."
        )
    for setting, expected, actual in (
        ("answer rule", settings.answer_rule or _get_expected_rule(judge, settings.benchmark_rule), judge.answer_rule),
        ("dtype", settings.dtype, judge.dtype),
        ("revision", settings.revision, judge.revision),
    ):
        if expected not in (None, actual):
            raise InputError(
                f"The server's judge has the {setting} {actual}, not {expected}. Restart it with that one."
            )
    return JudgeSpec(
        name=judge.name,
        model_directory=Path(),  # Neither this nor the adapter is used.
        adapter=DEFAULT_ADAPTER,
        answer_rule=judge.answer_rule,
        backend=settings.backend,
        device=settings.device,
        dtype=judge.dtype,
        stored_dtype=judge.dtype,
        served=ServedModel(url, judge.name, judge.name),
        revision=judge.revision,
        sha256=judge.sha256,
        official=judge.official,
        server_info=server_info,
    )


def _get_expected_rule(judge: JudgeRecord, benchmark_rule: AnswerRule) -> AnswerRule:
    """The judge's family is unknown here, so accept the benchmark's rule, or whole-answer from a substitute judge."""
    is_native = judge.has_checksums_of(QWEN2_5_VL_7B) and benchmark_rule == EXACT_RULE
    return benchmark_rule if is_native or judge.answer_rule == benchmark_rule else "whole-answer"


def _matches_name(judge: JudgeRecord, name: str) -> bool:
    """Match a directory with weights, and an official judge, by checksum. Match any other judge by name."""
    if any(Path(name).glob(WEIGHT_FILE_PATTERN)):
        checksums = hash_judge_files(Path(name))
        pinned = find_pinned_by_checksums(checksums)
        return bool(pinned and judge.has_checksums_of(pinned)) or judge.sha256 == hash_json(list(checksums.values()))
    if pinned := find_pinned_by_name(name):
        return judge.has_checksums_of(pinned)
    return name.lower() == judge.name.lower()


def _normalize_atoms(atoms: Iterable[Atom]) -> list[Atom]:
    """Convert numeric answers from Python callers to text, and drop the skill, which changes no answer."""
    return [Atom(atom.question, str(atom.answer), instruction=atom.instruction) for atom in atoms]


class RewardServerJudge(RemoteJudge):
    def __init__(self, spec: JudgeSpec, batch_size: int | None = None) -> None:
        super().__init__(spec, batch_size)
        assert spec.server_info
        self.fingerprint = spec.server_info.fingerprint

    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        """Raise InputError for any atom that the server's judge can't score."""
        for batch in batched(_normalize_atoms(atoms), MAX_QUESTIONS_TO_CHECK):
            self.client.request_json(CHECK_PATH, to_json(CheckRequest(self.fingerprint, list(batch))))

    @override
    def build_call(self, request: JudgeRequest) -> Callable[[], Any]:
        def send_request() -> Any:
            body = AnswersRequest(self.fingerprint, _normalize_atoms(request.atoms), encode_png_base64(request.image))
            return self.client.request_json(ANSWERS_PATH, to_json(body), ANSWERS_TIMEOUT_SECONDS)

        return send_request

    @override
    def parse_response(self, request: JudgeRequest, response: Any) -> list[Answer]:
        location = f"The response of {self.client.url}"
        answers = parse_record(AnswersResponse, response, location).answers
        if len(answers) != len(request.atoms):
            raise InputError(f"{location} has {len(answers)} answers to {len(request.atoms)} questions.")
        return answers
