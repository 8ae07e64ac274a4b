"""The judges on vLLM. They request the exact log-probabilities of the answer's first tokens, and validate the reply."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple, override

import torch
from PIL import Image

from aurora.common.errors import CheckFailed, InputError
from geneval2.judges import Answer, Judge, JudgeRequest
from geneval2.judges.answer_rules import OFFICIAL_RULE, format_question, select_answer_rule
from geneval2.judges.answers import Prediction, Predictions, TokenEvent
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.judges.remote.connection import RemoteJudge, encode_png_base64
from geneval2.judges.spec import JudgeSpec
from geneval2.prompts.schema import Atom

MISSING_LOGPROB = -9999.0  # What the server sends for a log-probability that it doesn't have.

# vLLM reserves memory for the largest allowed input. These allow an image of 4,096 tokens, and a long question.
MAX_PIXELS = 2048**2
MAX_TOKENS = 4608
DEFAULT_BATCH_SIZE = 64
ENVIRONMENT_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
TORCHRUN_VARIABLE_PREFIXES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class VllmReply(NamedTuple):
    prompt_token_count: int
    argmax_token_id: int
    logprobs: dict[int, float]


def validate_single_token_atoms(encoder: PromptEncoder, atoms: Iterable[Atom]) -> None:
    """Raise InputError for any atom that the judge can't score, or can't score from one token."""
    for atom in atoms:
        encoder.validate_atoms([atom])
        list_requested_token_ids(encoder, atom)


def list_requested_token_ids(encoder: PromptEncoder, atom: Atom) -> list[int]:
    """List the first tokens of the expected answer and, for a count question, of every count. vLLM allows 128."""
    if select_answer_rule(atom, encoder.spec.answer_rule) != OFFICIAL_RULE:
        raise InputError(
            f"--backend {encoder.spec.backend} reads one token, so it scores only Yes, No and counts up to nine, "
            f"not the answer {atom.answer!r} to {atom.question!r}. Use --backend packed or plain."
        )
    return sorted(event for event in encoder.get_logprob_request(atom).events if isinstance(event, int))


def _to_answer(encoder: PromptEncoder, image: Image.Image, atom: Atom, reply: VllmReply) -> Answer:
    expected_token_count = encoder.count_tokens(image, atom)
    if reply.prompt_token_count != expected_token_count:
        raise CheckFailed(
            f"vLLM encoded a {image.width}×{image.height} image and its question as {reply.prompt_token_count} tokens, "
            f"but the official processor gives {expected_token_count}. "
            "Run vLLM without a custom chat template or a limit on the image's pixels."
        )
    token_ids = list_requested_token_ids(encoder, atom)
    # `not x > MISSING_LOGPROB` also catches NaN.
    if missing := [token for token in token_ids if not reply.logprobs.get(token, MISSING_LOGPROB) > MISSING_LOGPROB]:
        raise CheckFailed(
            f"vLLM gave no probability for the tokens {missing}. It needs logprob_token_ids, which older "
            "versions ignore: upgrade it, or use --backend packed."
        )
    if max(reply.logprobs.values()) > 1e-3:
        raise CheckFailed("vLLM gave logits, not log-probabilities. Run it with --logprobs-mode raw_logprobs.")
    logprobs: dict[TokenEvent, float] = {token_id: reply.logprobs[token_id] for token_id in token_ids}
    predictions: Predictions = {(): Prediction(logprobs, reply.argmax_token_id)}
    return encoder.vocabulary.compute_answer(encoder.get_logprob_request(atom), predictions)


class VllmEngineJudge(Judge):
    """Runs an engine in this process. An image's questions are submitted together, and share its cached prefix."""

    def __init__(self, prompt_encoder: PromptEncoder, batch_size: int | None = None) -> None:
        self.prompt_encoder = prompt_encoder
        self.batch_size = batch_size or DEFAULT_BATCH_SIZE
        with _use_engine_environment(torch.device(prompt_encoder.spec.device)):
            try:
                self.engine = _start_engine(prompt_encoder.spec)
            except (ImportError, RuntimeError, ValueError, TypeError) as error:
                raise InputError(f"vLLM can't start: {str(error)[:400]}\n--backend packed needs no engine.") from error

    @override
    def fits_in_batch(self, prepared: Sequence[JudgeRequest]) -> bool:
        return len(prepared) <= self.batch_size

    @override
    def score(self, requests: Iterable[JudgeRequest]) -> Iterator[list[Answer]]:
        from vllm import SamplingParams

        encoder = self.prompt_encoder
        for batch in batched(requests, self.batch_size):
            prompts = [prompt for request in batch for prompt in self._build_prompts(request)]
            sampling_params = [
                SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=list_requested_token_ids(encoder, atom))
                for request in batch
                for atom in request.atoms
            ]
            replies = map(_parse_engine_output, self.engine.generate(prompts, sampling_params, use_tqdm=False))
            for image, atoms in batch:
                yield [_to_answer(encoder, image, atom, next(replies)) for atom in atoms]

    def _build_prompts(self, request: JudgeRequest) -> list[dict[str, Any]]:
        image = request.image
        if image.width * image.height > MAX_PIXELS:
            raise InputError(f"--backend vllm takes up to 2048² pixels, not {image.width}×{image.height}. Use packed.")
        # Without an ID, vLLM would hash the image again for each question.
        image_id = f"{image.width}-{hashlib.sha256(image.tobytes()).hexdigest()}"
        image_fields = {"multi_modal_data": {"image": image}, "multi_modal_uuids": {"image": [image_id]}}
        return [{"prompt": self.prompt_encoder.render_prompt(atom), **image_fields} for atom in request.atoms]


@contextmanager
def _use_engine_environment(device: torch.device) -> Iterator[None]:
    """Give the engine's subprocess one GPU, and hide torchrun's variables so that it doesn't act as a worker."""
    original = dict(os.environ)
    os.environ.update(ENVIRONMENT_DEFAULTS | original)
    for name in original:
        if name.startswith(TORCHRUN_VARIABLE_PREFIXES):
            del os.environ[name]
    if device.index is not None:
        visible = original.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


def _start_engine(spec: JudgeSpec) -> Any:
    from vllm import LLM

    options: dict[str, Any]
    if spec.device == "cpu":
        # The default cache block on a CPU is 128 tokens, so the shorter prefix of a 256² image wouldn't be cached.
        options = {"enforce_eager": True, "block_size": 32}
    else:
        # This excludes the memory that torch has cached in this process, which vLLM's subprocess can't use.
        free_bytes, total_bytes = torch.cuda.mem_get_info(spec.device)
        usable_bytes = min(free_bytes, spec.memory_limit_bytes or free_bytes)
        options = {"gpu_memory_utilization": 0.92 * usable_bytes / total_bytes}
    return LLM(
        str(spec.model_directory),
        dtype=spec.dtype,
        max_model_len=MAX_TOKENS,
        enable_prefix_caching=True,
        generation_config="vllm",
        limit_mm_per_prompt={"image": 1, "video": 0},
        mm_processor_kwargs={"max_pixels": MAX_PIXELS},
        mm_device_do_normalize=False,
        **options,
    )


def _parse_engine_output(output: Any) -> VllmReply:
    [completion] = output.outputs
    entries = completion.logprobs[0] if completion.logprobs else {}
    logprobs = {token_id: entry.logprob for token_id, entry in entries.items()}
    return VllmReply(len(output.prompt_token_ids), completion.token_ids[0], logprobs)


class VllmServerJudge(RemoteJudge):
    """The client of `vllm serve`. An image's questions are sent one after another, to reuse its cached prefix."""

    def __init__(self, prompt_encoder: PromptEncoder, batch_size: int | None = None) -> None:
        super().__init__(prompt_encoder.spec, batch_size)
        self.prompt_encoder = prompt_encoder

    @override
    def build_call(self, request: JudgeRequest) -> Callable[[], list[VllmReply]]:
        questions = [(atom, list_requested_token_ids(self.prompt_encoder, atom)) for atom in request.atoms]

        def send_questions() -> list[VllmReply]:
            image_url = f"data:image/png;base64,{encode_png_base64(request.image)}"
            return [self._send_question(image_url, atom, token_ids) for atom, token_ids in questions]

        return send_questions

    @override
    def parse_response(self, request: JudgeRequest, response: list[VllmReply]) -> list[Answer]:
        replies = zip(request.atoms, response, strict=True)
        return [_to_answer(self.prompt_encoder, request.image, atom, reply) for atom, reply in replies]

    def _send_question(self, image_url: str, atom: Atom, token_ids: list[int]) -> VllmReply:
        content = [
            {"type": "image_url", "image_url": {"url": image_url}},
            {"type": "text", "text": format_question(atom)},
        ]
        body = {
            "model": self.served.name,
            "messages": [{"role": "user", "content": content}],
            "max_completion_tokens": 1,
            "temperature": 0,
            "logprobs": True,
            "logprob_token_ids": token_ids,
            "return_tokens_as_token_ids": True,
        }
        response = self.client.request_json("/v1/chat/completions", body)
        try:
            first = response["choices"][0]["logprobs"]["content"][0]
            logprobs = {_parse_token_id(entry): float(entry["logprob"]) for entry in [first, *first["top_logprobs"]]}
            return VllmReply(response["usage"]["prompt_tokens"], _parse_token_id(first), logprobs)
        except (LookupError, TypeError, ValueError, AttributeError):
            text = self.client.redact_text(response)
            raise InputError(f"The server's response has no token probabilities: {text}") from None


def _parse_token_id(entry: Any) -> int:
    """Parse a token that the server wrote as "token_id:123"."""
    prefix, _, token_id = entry["token"].partition(":")
    if prefix != "token_id":
        raise ValueError("The token is text, not an ID.")
    return int(token_id)
