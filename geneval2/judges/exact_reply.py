"""The exact-reply rule: decode greedily with the checkpoint's settings, and score 1 if the reply equals the answer.

The answer's tokens are teacher-forced, so one forward pass shows whether greedy decoding would emit them and then an
end token. It almost always decides the score. The exception is a reply that leaves those tokens but could still decode
to the answer, through another tokenization or a special token that decoding skips. `generate` decides that one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from aurora.common.devices import disable_cudnn_attention
from aurora.common.errors import InputError
from geneval2.judges import Answer
from geneval2.judges.answers import AnswerVariant, LogprobRequest, Predictions, Tokens
from geneval2.judges.offload.memory_plan import load_model_config
from geneval2.judges.spec import JudgeSpec

MAX_REPLY_TOKENS = 128  # As in OneIG-Bench's script.
# Each of these would change the arg max. The value is the one that has no effect.
UNSUPPORTED_SETTINGS = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}


class RepetitionPenalty(NamedTuple):
    factor: float
    token_ids: Tensor  # (positions, tokens): the tokens that precede each position, padded with duplicates.

    def apply_to_rows(self, logits: Tensor, start: int) -> Tensor:
        """Penalize the positions from `start` on. As in `generate`, the arithmetic is in float32."""
        token_ids = self.token_ids[start : start + len(logits)]
        logits = logits.to(torch.float32, copy=True)
        repeated = logits.gather(1, token_ids)
        return logits.scatter_(1, token_ids, torch.where(repeated < 0, repeated * self.factor, repeated / self.factor))


def stack_token_ids(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate arrays (positions, tokens), after padding each row with its last token, which changes no penalty."""
    width = max(block.shape[1] for block in blocks)
    return np.concatenate([block[:, np.arange(width).clip(max=block.shape[1] - 1)] for block in blocks])


def _load_generation_config(spec: JudgeSpec) -> GenerationConfig:
    if not (spec.model_directory / "generation_config.json").exists():
        return GenerationConfig.from_model_config(load_model_config(spec.model_directory))
    try:
        return GenerationConfig.from_pretrained(spec.model_directory)
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the generation config of {spec.name}: {str(error)[:300]}") from error


class ReplyDecoder:
    """Decodes one judge's replies, as far as is needed to compare them with the expected answers."""

    def __init__(self, spec: JudgeSpec, tokenizer: Any) -> None:
        config = _load_generation_config(spec)
        hint = "Use --answer-rule whole-answer."
        for name, neutral_value in UNSUPPORTED_SETTINGS.items():
            if getattr(config, name, None) not in (None, neutral_value):
                raise InputError(f"The exact-reply rule can't apply {name}, which {spec.name} generates with. {hint}")
        end_token_ids = [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
        self.end_token_ids: list[int] = [token_id for token_id in end_token_ids if 0 <= token_id < len(tokenizer)]
        if not self.end_token_ids:
            raise InputError(
                f"The exact-reply rule needs an eos_token_id in the vocabulary, but that of {spec.name} is "
                f"{config.eos_token_id}. {hint}"
            )
        self.tokenizer = tokenizer
        self.penalty_factor: float = config.repetition_penalty or 1.0

    def build_logprob_request(self, answer: str) -> LogprobRequest:
        """Request a prediction at the start of the reply, and after each token of `answer`."""
        tokens = tuple(self.tokenizer.encode(answer, add_special_tokens=False))
        if not tokens or self._decode_reply(tokens) != answer:
            raise InputError(f"The judge's tokenizer can't encode the answer {answer!r}.")
        variant = AnswerVariant((*tokens, self.end_token_ids[0]))
        return LogprobRequest([variant], {}, [prefix for prefix, _ in variant.get_steps()], list(variant.tokens))

    def create_penalty(self, token_ids: np.ndarray, device: torch.device) -> RepetitionPenalty:
        return RepetitionPenalty(self.penalty_factor, torch.from_numpy(token_ids).to(device))

    def compute_answer(self, request: LogprobRequest, predictions: Predictions) -> Answer | None:
        """Follow the arg max through the penalized `predictions`. Return None if they end before the score is known."""
        if any(math.isnan(value) for each in predictions.values() for value in each.log_probabilities.values()):
            return Answer(math.nan, "")  # The arg max of NaN would pass for a wrong reply.
        reply: Tokens = ()
        while reply in predictions:
            reply += (predictions[reply].argmax_token_id,)
        return self._score_reply(request, reply)

    @torch.inference_mode()
    def generate_answer(self, model: Any, inputs: Any, request: LogprobRequest) -> Answer:
        """Generate the reply to `inputs` until its score is known."""
        prompt_length = inputs["input_ids"].shape[1]

        def score_sequence(input_ids: Tensor) -> Answer | None:
            return self._score_reply(request, tuple(input_ids[0, prompt_length:].tolist()))

        def is_decided(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([score_sequence(input_ids) is not None], device=input_ids.device)

        with disable_cudnn_attention():
            sequence = model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=MAX_REPLY_TOKENS,
                repetition_penalty=self.penalty_factor,
                eos_token_id=self.end_token_ids,
                pad_token_id=self.end_token_ids[0],
                stopping_criteria=StoppingCriteriaList([is_decided]),
            )
        answer = score_sequence(sequence)
        assert answer, "Generation stops only at an end token, at the length limit, or once the score is known."
        return answer

    def _score_reply(self, request: LogprobRequest, reply: Tokens) -> Answer | None:
        """Score the start of a reply, or return None if the score depends on its next token."""
        expected = self._decode_reply(request.prefixes[-1])
        text = self._decode_reply(reply)
        if reply[-1] in self.end_token_ids or len(reply) >= MAX_REPLY_TOKENS:
            return Answer(float(text == expected), text)
        return None if expected.startswith(text.rstrip("\ufffd")) else Answer(0.0, text)  # U+FFFD: a partial character.

    def _decode_reply(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
