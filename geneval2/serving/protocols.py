"""The server's request formats: UniRL's POST /score, Flow-Factory's POST /compute, and that of `--backend server`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from aurora.common.errors import InputError
from aurora.common.records import parse_record, to_json
from aurora.common.tables import normalize_column_name
from geneval2.benchmarks.geneval2.grammar import parse_scene
from geneval2.judges import Answer
from geneval2.judges.remote.reward_server import MAX_QUESTIONS_TO_CHECK, AnswersRequest, AnswersResponse, CheckRequest
from geneval2.judges.spec import ServerInfo
from geneval2.prompts.files import normalize_prompt_text
from geneval2.prompts.schema import Atom, Prompt, apply_dependencies, parse_prompt
from geneval2.scores.metrics import geometric_mean
from geneval2.serving import validation
from geneval2.serving.validation import HttpError, Item, parse_item, validate_atom_limits, validate_limit

REWARD_NAME = "geneval2"
SCORE_NAME = "vqascore"  # UniRL's name for the reward, even when it is Soft-TIFA.
PROTOCOL_VERSION = "1"
# UniRL compares these fields of each entry of `identities` with those of its request.
IDENTITY_KEYS = ("request_id", "sample_id", "group_id", "source_rank", "policy_version", "idempotency_key")
EMPTY_VQA_LISTS: tuple[object, ...] = (None, "", [], "[]")
NO_VIDEO_MESSAGE = "This server judges images, not videos."

Mean = Literal["gm", "am"]
ItemResult = list[Answer] | BaseException


class ParsedRequest(NamedTuple):
    items: Sequence[Item]
    build_response: Callable[[Sequence[ItemResult]], Any]  # Converts the items' results, in order, to JSON.


@dataclass(frozen=True)
class NativeProtocol:
    """The server side of `geneval2.judges.remote.reward_server`."""

    server_info: ServerInfo
    validate_atoms: Callable[[Iterable[Atom]], None]

    def parse_check_request(self, body: Any) -> ParsedRequest:
        request = parse_record(CheckRequest, body, "The request")
        self._validate_fingerprint(request.fingerprint)
        validate_limit(MAX_QUESTIONS_TO_CHECK, len(request.atoms), "questions to check")
        for atom in request.atoms:
            validate_atom_limits([atom])
        self.validate_atoms(request.atoms)
        return ParsedRequest([], lambda _: {})

    def parse_answers_request(self, body: Any) -> ParsedRequest:
        request = parse_record(AnswersRequest, body, "The request")
        self._validate_fingerprint(request.fingerprint)
        return ParsedRequest([parse_item(request.image, request.atoms)], _build_answers_response)

    def _validate_fingerprint(self, fingerprint: str) -> None:
        if fingerprint != self.server_info.fingerprint:
            raise HttpError(
                HTTPStatus.CONFLICT,
                f"The server was restarted with another judge or other settings: {self.server_info.format_judge()}. "
                "Start it as before, or rerun to score everything with this judge.",
            )


def _build_answers_response(results: Sequence[ItemResult]) -> Any:
    [result] = results
    if isinstance(result, BaseException):
        raise type(result)(*result.args)  # Raising the original would form a reference cycle that holds the request.
    return to_json(AnswersResponse(result))


@dataclass(frozen=True)
class _Turn:
    text: str
    image_b64: str | None = None
    video_b64: Any = None
    video_path: Any = None


@dataclass(frozen=True)
class _ScoreRequest:
    history: Annotated[list[_Turn], Field(min_length=1)]
    required_rewards: list[str]
    metadata: dict[str, Any] | None = None
    scorer_version: str | None = None


class TrainerProtocols:
    """The protocols of two reinforcement-learning trainers, which receive one reward per image."""

    def __init__(self, prompts: Iterable[Prompt], mean: Mean, judge_fingerprint: str) -> None:
        self._prompts_by_text = {normalize_prompt_text(prompt.text): prompt for prompt in prompts}
        self.mean = mean
        self.scorer_version = f"{mean}-{judge_fingerprint[:12]}"  # For UniRL's `expected_scorer_version`.

    def _resolve_atoms(self, text: str, vqa_list: object) -> tuple[Atom, ...]:
        """Take a prompt's questions from `vqa_list` (a list or JSON text), the prompt file or the grammar, in order."""
        validate_limit(validation.MAX_PROMPT_CHARACTERS, len(text), "characters in a prompt")
        if vqa_list not in EMPTY_VQA_LISTS:
            return parse_prompt({"prompt": text, "vqa_list": vqa_list}, "The request").atoms
        if prompt := self._prompts_by_text.get(normalize_prompt_text(text)):
            return prompt.atoms
        if scene := parse_scene(normalize_prompt_text(text)):
            return scene.to_prompt().atoms
        raise InputError(
            f"The prompt {text!r:.200} has no questions, and isn't in the benchmark's grammar. "
            "Send its vqa_list, or start the server with a --benchmark-data file that has it."
        )

    def compute_reward(self, item: Item, answers: Sequence[Answer]) -> float:
        probabilities = apply_dependencies(item.atoms, [answer.probability for answer in answers])
        return float(geometric_mean(probabilities)) if self.mean == "gm" else fmean(probabilities)

    def parse_score_request(self, body: Any) -> ParsedRequest:
        """Parse UniRL's body. An entry that fails gets its own error, and the others are still scored."""
        requests = _get_list_field(body, "requests")
        rewards: list[dict[str, Any]] = [{} for _ in requests]
        errors: list[dict[str, str]] = [{} for _ in requests]
        items: dict[int, Item] = {}
        shared_fields = {key: value for key, value in body.items() if key != "requests"}
        identities = [self._create_identity(value) for value in requests]
        http_error = None  # Only copies are raised, because the original would form a cycle that holds the body.
        for index, value in enumerate(requests):
            try:
                request = parse_record(_ScoreRequest, value, f"requests[{index}]")
                unknown_rewards = [name for name in request.required_rewards if name != REWARD_NAME]
                errors[index] = dict.fromkeys(unknown_rewards, f"This server has only the reward {REWARD_NAME}.")
                if REWARD_NAME in request.required_rewards:
                    items[index] = self._parse_last_turn(request, [value, shared_fields])
            except InputError as error:
                errors[index][REWARD_NAME] = str(error)
                if isinstance(error, HttpError):
                    http_error = HttpError(error.status, str(error))
        if http_error and not items:
            raise HttpError(http_error.status, str(http_error))

        def build_response(results: Sequence[ItemResult]) -> Any:
            for index, result in zip(items, results, strict=True):
                if isinstance(result, BaseException):
                    errors[index][REWARD_NAME] = str(result)
                else:
                    rewards[index][REWARD_NAME] = {SCORE_NAME: self.compute_reward(items[index], result)}
            return {
                "results": rewards,
                "errors": errors,
                "identities": identities,
                "protocol_version": PROTOCOL_VERSION,
            }

        return ParsedRequest(list(items.values()), build_response)

    def _create_identity(self, request: Any) -> dict[str, str | int]:
        """Echo the request's identifiers, and add this server's scorer_version."""
        fields = request if isinstance(request, dict) else {}
        identifiers = {key: fields[key] for key in IDENTITY_KEYS if isinstance(fields.get(key), str | int)}
        return identifiers | {"scorer_version": self.scorer_version}

    def _parse_last_turn(self, request: _ScoreRequest, raw_fields: Any) -> Item:
        if request.scorer_version not in (None, self.scorer_version):
            raise InputError(
                f"scorer_version is {request.scorer_version!r:.80}, but this server's is {self.scorer_version!r}."
            )
        turn = request.history[-1]
        if turn.video_b64 or turn.video_path:
            raise InputError(NO_VIDEO_MESSAGE)
        if turn.image_b64 is None:
            raise InputError("The last turn of the history has no image_b64.")
        vqa_list = (request.metadata or {}).get("vqa_list")
        if vqa_list in EMPTY_VQA_LISTS:
            _validate_no_stray_questions(raw_fields, "metadata.vqa_list of its item")
        return parse_item(turn.image_b64, self._resolve_atoms(turn.text, vqa_list))

    def parse_compute_request(self, body: Any) -> ParsedRequest:
        """Parse Flow-Factory's body. Its response has no per-image errors, so one bad image fails the request."""
        try:
            items = self._parse_compute_items(body)
        except HttpError:
            raise
        except InputError as error:
            message = str(error)
            return ParsedRequest([], lambda _: {"error": message})

        def build_response(results: Sequence[ItemResult]) -> Any:
            rewards = []
            for index, result in enumerate(results):
                if isinstance(result, BaseException):
                    return {"error": f"Item {index}: {result}"}
                rewards.append(self.compute_reward(items[index], result))
            return {"rewards": rewards}

        return ParsedRequest(items, build_response)

    def _parse_compute_items(self, body: Any) -> list[Item]:
        prompts = _get_list_field(body, "prompt")
        if body.get("video"):
            raise InputError(NO_VIDEO_MESSAGE)
        images = _get_list_field(body, "image")
        if body.get("vqa_list") is None:
            _validate_no_stray_questions(body, "a list under vqa_list, with an entry for each prompt")
            vqa_lists: list[Any] = [None] * len(prompts)
        else:
            vqa_lists = _get_list_field(body, "vqa_list")
        if not len(prompts) == len(images) == len(vqa_lists):
            raise InputError("The lists under prompt and image, and vqa_list if there is one, differ in length.")
        items = []
        for index, (prompt, image, vqa_list) in enumerate(zip(prompts, images, vqa_lists, strict=True)):
            if not (isinstance(prompt, str) and isinstance(image, str)):
                raise InputError(f"Item {index}: the prompt must be text, and the image must be text in base64.")
            try:
                items.append(parse_item(image, self._resolve_atoms(prompt, vqa_list)))
            except InputError as error:
                error.args = (f"Item {index}: {error}",)
                raise
        return items


def _get_list_field(body: Any, key: str) -> list[Any]:
    if not (isinstance(body, dict) and isinstance(body.get(key), list)):
        raise InputError(f"The request must be a JSON object with a list under {key!r}.")
    validate_limit(validation.MAX_REQUEST_IMAGES, len(body[key]), "images in a request")
    return body[key]


def _validate_no_stray_questions(value: Any, expected_location: str) -> None:
    """Reject a vqa_list at any depth of `value`. Ignoring it would score other questions than the client's."""
    stack = [value]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            for key, child in node.items():
                if normalize_column_name(key) == "vqa_list" and child not in EMPTY_VQA_LISTS:
                    raise InputError(f"The request's vqa_list would be ignored. Send it as {expected_location}.")
            stack += node.values()
        elif isinstance(node, list):
            stack += node
