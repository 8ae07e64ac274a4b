"""The reference judge: one question per call, through the model's own processor and forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, override

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from aurora.common.devices import disable_cudnn_attention
from geneval2.judges import Answer, Judge, JudgeRequest
from geneval2.judges.answers import Ending, LogprobRequest, Prediction, TokenEvent, Tokens, Vocabulary
from geneval2.judges.exact_reply import RepetitionPenalty, stack_token_ids
from geneval2.judges.offload.streaming import find_weight_stream
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.prompts.schema import Atom

SOFTMAX_CHUNK_ROWS = 64  # Bounds the memory that the softmax needs in addition to the logits.


class LogitReducer:
    """Reduces logits to the log-probabilities of a few events, on the judge's device.

    Create it before the forward pass, because a copy to a GPU waits for the work that is queued there.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        events: Sequence[TokenEvent],
        device: torch.device,
        penalty: RepetitionPenalty | None = None,
    ) -> None:
        self._penalty = penalty
        token_ids = [event for event in events if not isinstance(event, Ending)]
        endings = [event for event in events if isinstance(event, Ending)]
        self._columns: list[TokenEvent] = [*token_ids, *endings]
        self._token_ids = torch.tensor(token_ids, device=device)
        self._masks = [torch.from_numpy(vocabulary.get_ending_mask(ending)).to(device) for ending in endings]

    def reduce_logits(self, logits: Tensor, dtype: torch.dtype) -> Callable[[], list[Prediction]]:
        """Queue the reduction of `logits` (positions, vocabulary), and return a thread-safe function that waits."""
        masks = [F.pad(mask, (0, logits.shape[1] - len(mask))) for mask in self._masks]  # (vocabulary,) each
        chunks = []
        argmax_chunks = []
        for start in range(0, len(logits), SOFTMAX_CHUNK_ROWS):
            rows = logits[start : start + SOFTMAX_CHUNK_ROWS]
            if self._penalty:
                rows = self._penalty.apply_to_rows(rows, start)
            argmax_chunks.append(rows.argmax(-1))
            log_probabilities = rows.log_softmax(-1, dtype=dtype)
            endings = [log_probabilities.where(mask, -torch.inf).logsumexp(-1, keepdim=True) for mask in masks]
            chunks.append(torch.cat([log_probabilities[:, self._token_ids], *endings], dim=1))
        # The copies are queued too. Requested later, they would wait for the next batch.
        table = torch.cat(chunks).to("cpu", non_blocking=True)  # (positions, events)
        argmax_token_ids = torch.cat(argmax_chunks).to("cpu", non_blocking=True)  # (positions,)
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

        def get_predictions() -> list[Prediction]:
            if copied:
                copied.synchronize()
            return [
                Prediction(dict(zip(self._columns, row, strict=True)), token_id)
                for row, token_id in zip(table.tolist(), argmax_token_ids.tolist(), strict=True)
            ]

        return get_predictions


class PlainJudge(Judge):
    def __init__(
        self,
        model: Any,
        prompt_encoder: PromptEncoder,
        reserve_activation_memory: Callable[[int], None] = lambda token_count: None,
    ) -> None:
        """`reserve_activation_memory` is called with the token count before each forward pass."""
        self.model = model
        self.prompt_encoder = prompt_encoder
        self.reserve_activation_memory = reserve_activation_memory
        self.stream = find_weight_stream(model)

    @override
    def score(self, requests: Iterable[JudgeRequest]) -> Iterator[list[Answer]]:
        for image, atoms in requests:
            answers = []
            for atom in atoms:
                answers.append(self.score_atom(image, atom))
                self.on_progress(len(answers) / len(atoms))
            yield answers

    @torch.inference_mode()
    def score_atom(self, image: Image.Image, atom: Atom) -> Answer:
        encoder = self.prompt_encoder
        inputs = encoder.build_inputs(image, atom).to(self.model.device, self.model.dtype)
        request = encoder.get_logprob_request(atom)
        predictions: dict[Tokens, Prediction] = {}
        for reply in list_forward_replies(request):
            self.reserve_activation_memory(inputs["input_ids"].shape[1] + len(reply))
            position_count = len(reply) + 1
            penalty = self._create_penalty(inputs["input_ids"], reply)
            reducer = LogitReducer(encoder.vocabulary, request.events, self.model.device, penalty)
            with disable_cudnn_attention():
                output = self.model(**_append_tokens(inputs, reply), use_cache=False, logits_to_keep=position_count)
            get_predictions = reducer.reduce_logits(output.logits[0, -position_count:], torch.float64)
            predictions.update({reply[:length]: prediction for length, prediction in enumerate(get_predictions())})
        return encoder.compute_answer(request, predictions) or self.generate_answer(image, atom)

    def generate_answer(self, image: Image.Image, atom: Atom) -> Answer:
        """Apply the exact-reply rule with the model's `generate`, instead of teacher forcing."""
        encoder = self.prompt_encoder
        assert encoder.reply_decoder
        inputs = encoder.build_inputs(image, atom).to(self.model.device, self.model.dtype)
        self.reserve_activation_memory(inputs["input_ids"].shape[1])
        return encoder.reply_decoder.generate_answer(self.model, inputs, encoder.get_logprob_request(atom))

    def _create_penalty(self, input_ids: Tensor, reply: Tokens) -> RepetitionPenalty | None:
        """Create the penalty for the predictions after the prompt, and after each token of `reply`."""
        if not (decoder := self.prompt_encoder.reply_decoder):
            return None
        prompt = input_ids[0].tolist()
        rows = [np.array([[*prompt, *reply[:length]]]) for length in range(len(reply) + 1)]
        return decoder.create_penalty(stack_token_ids(rows), self.model.device)


def list_forward_replies(request: LogprobRequest) -> list[Tokens]:
    """List the reply prefixes that each need a forward pass. A pass also covers its reply's shorter prefixes."""
    covered = {prefix[:-1] for prefix in request.prefixes if prefix}
    return [prefix for prefix in request.prefixes if prefix not in covered]


def _append_tokens(inputs: Any, tokens: Tokens) -> dict[str, Any]:
    result = dict(inputs)
    input_ids = inputs["input_ids"]
    result["input_ids"] = torch.cat([input_ids, input_ids.new_tensor([tokens])], dim=1)
    for name, value in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if name in result:
            result[name] = F.pad(result[name], (0, len(tokens)), value=value)
    return result
