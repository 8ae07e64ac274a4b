"""Encoding a question as a chat turn, and its expected answer as tokens, with the judge's own processor."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

from PIL import Image
from transformers import AutoProcessor

from aurora.common.errors import InputError
from geneval2.judges import Answer
from geneval2.judges.answer_rules import (
    EXACT_RULE,
    OFFICIAL_RULE,
    format_question,
    is_count_question,
    select_answer_rule,
)
from geneval2.judges.answers import AnswerVariant, Ending, LogprobRequest, Predictions, Vocabulary
from geneval2.judges.exact_reply import ReplyDecoder
from geneval2.judges.spec import JudgeSpec
from geneval2.prompts.schema import Atom, list_answer_variants

# Large enough for all of GenEval 2's questions. The bound keeps a server's memory flat as new questions arrive.
QUESTION_CACHE_SIZE = 4096


class PromptEncoder:
    def __init__(self, spec: JudgeSpec) -> None:
        try:
            self.processor = AutoProcessor.from_pretrained(
                spec.model_directory, trust_remote_code=False, **spec.adapter.processor_options
            )
            self.tokenizer = self.processor.tokenizer
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{spec.name} has no usable vision-language processor: {str(error)[:300]}") from error
        self.spec = spec
        self.vocabulary = Vocabulary(self.tokenizer)
        self.reply_decoder = ReplyDecoder(spec, self.tokenizer) if spec.answer_rule == EXACT_RULE else None
        self.get_logprob_request = lru_cache(QUESTION_CACHE_SIZE)(self._build_logprob_request)
        self.encode = lru_cache(2 * QUESTION_CACHE_SIZE)(partial(self.tokenizer.encode, add_special_tokens=False))
        self.render_prompt = lru_cache(QUESTION_CACHE_SIZE)(self._render_prompt)
        self._control_token_ids = set(self.tokenizer.get_added_vocab().values())
        self._prefix_lengths: dict[tuple[int, int], int] = {}  # By image size.

    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        """Raise InputError for any question or answer that this judge can't score."""
        for atom in atoms:
            self.get_logprob_request(atom)
            parts = {"question": atom.question, "answer": atom.bare_answer, "instruction": atom.instruction or ""}
            for part, text in parts.items():
                if token_ids := self._control_token_ids.intersection(self.encode(text)):
                    token = self.tokenizer.decode([min(token_ids)])
                    raise InputError(f"The {part} {text!r} contains {token!r}, a control token of the judge.")

    def _build_logprob_request(self, atom: Atom) -> LogprobRequest:
        if self.reply_decoder:
            return self.reply_decoder.build_logprob_request(str(atom.answer))
        return self.vocabulary.build_logprob_request(self._encode_answer(atom), is_count_question(atom))

    def compute_answer(self, request: LogprobRequest, predictions: Predictions) -> Answer | None:
        """Apply the answer rule. None means that the reply must be generated, which only exact-reply can need."""
        return (self.reply_decoder or self.vocabulary).compute_answer(request, predictions)

    def _encode_answer(self, atom: Atom) -> list[AnswerVariant]:
        """Return the variants whose probabilities are summed."""
        texts = list_answer_variants(atom)
        if select_answer_rule(atom, self.spec.answer_rule) == OFFICIAL_RULE:
            # Duplicates count twice, as in the official script.
            return [AnswerVariant(tuple(self.encode(text)[:1])) for text in texts]
        return self.vocabulary.encode_whole_answer(texts, Ending.PHRASE if atom.is_letter else Ending.WORD)

    def build_inputs(self, image: Image.Image, atom: Atom) -> Any:
        """Build the model's inputs for one question, as the official script does."""
        messages = _build_messages(image, atom)
        try:
            return self.processor.apply_chat_template(
                messages, tokenize=True, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        except ValueError as error:
            raise InputError(f"The judge can't take an image of {image.width}×{image.height}: {error}") from error

    def _render_prompt(self, atom: Atom) -> str:
        """Render the chat turn as text, with a placeholder for its image."""
        messages = _build_messages(None, atom)
        return self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def encode_after_image(self, atom: Atom) -> list[int]:
        """Return the tokens of the chat turn that follow its image."""
        return self.encode(self.render_prompt(atom).partition(str(self.processor.image_token))[2])

    def count_prefix_tokens(self, size: tuple[int, int], atom: Atom) -> int:
        """Count the tokens up to the end of an image of this size. They are the same for every `atom`."""
        if size not in self._prefix_lengths:
            input_ids = self.build_inputs(Image.new("RGB", size), atom)["input_ids"]
            self._prefix_lengths[size] = input_ids.shape[1] - len(self.encode_after_image(atom))
        return self._prefix_lengths[size]

    def count_tokens(self, image: Image.Image, atom: Atom) -> int:
        """Count the tokens that `build_inputs` would return."""
        return self.count_prefix_tokens(image.size, atom) + len(self.encode_after_image(atom))


def _build_messages(image: Image.Image | None, atom: Atom) -> list[dict[str, Any]]:
    content = [{"type": "image", "image": image}, {"type": "text", "text": format_question(atom)}]
    return [{"role": "user", "content": content}]
