"""Tokenizing expected answers, and computing an `Answer` from a judge's next-token predictions."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from aurora.common.errors import InputError
from geneval2.judges import Answer
from geneval2.judges.answer_rules import list_count_variants

Tokens = tuple[int, ...]

MIN_COUNT_PROBABILITY = 0.01  # No count is recorded unless one reaches this probability.


class Ending(Enum):
    """What must follow an answer's tokens for the answer to be complete."""

    WORD = "word"  # Anything that doesn't continue the word: "1." and "1 cat" are the answer 1, and "10" is not.
    PHRASE = "phrase"  # The same, and no further word: "A." is the option A, and "A cat" is not.

    def matches_text(self, next_text: str) -> bool:
        text = next_text.lstrip(" ") if self is Ending.PHRASE else next_text
        # A partial character decodes to U+FFFD, and the Unicode category M holds the combining accents.
        continues = re.match(r"[\w\ufffd-]|['\u2019]\w", text) or (text and unicodedata.category(text[0])[0] == "M")
        return not continues


TokenEvent = int | Ending  # The next token has this ID, or is any token that matches this ending.
Step = tuple[Tokens, TokenEvent]  # A reply prefix, and the event that follows it.


class AnswerVariant(NamedTuple):
    """One tokenization of an answer, such as that of "Yes" or " yes"."""

    tokens: Tokens
    ending: Ending | None = None  # None under the first-token rule, which ignores what follows.

    def get_steps(self) -> list[Step]:
        """Return the steps whose probabilities multiply to the variant's probability."""
        events: list[TokenEvent] = [*self.tokens, self.ending] if self.ending else [*self.tokens]
        return [(self.tokens[:index], event) for index, event in enumerate(events)]


class Prediction(NamedTuple):
    """The judge's next-token distribution after a question and a reply prefix."""

    log_probabilities: Mapping[TokenEvent, float]
    argmax_token_id: int


Predictions = Mapping[Tokens, Prediction]  # One question's predictions, by reply prefix.

# The steps of each numeric reply, truncated to the predicted prefixes, and the counts that start with those steps.
CountPrefixes = Mapping[tuple[Step, ...], Sequence[int]]


class LogprobRequest(NamedTuple):
    """The log-probabilities that a backend must compute for one question."""

    variants: list[AnswerVariant]  # The variants of the expected answer.
    count_prefixes: CountPrefixes  # Empty unless the question asks for a count.
    prefixes: list[Tokens]  # A prediction is needed after each of these.
    events: list[TokenEvent]  # Each prediction must include each of these.


def list_prefixes(variants: Iterable[AnswerVariant]) -> list[Tokens]:
    """List the distinct reply prefixes that need a prediction for these variants to be scored."""
    return list(dict.fromkeys(prefix for variant in variants for prefix, _ in variant.get_steps()))


def _multiply_steps(steps: Iterable[Step], predictions: Predictions) -> float:
    probability = 1.0
    for prefix, event in steps:  # This runs for about 100 variants of each count, so it avoids a generator.
        probability *= math.exp(predictions[prefix].log_probabilities[event])
    return probability


def _compute_count_probabilities(count_prefixes: CountPrefixes, predictions: Predictions) -> dict[int, float]:
    """Compute each count's probability, summed over its variants.

    A truncated reply can be ambiguous: "1" may start 1 or 12, and "four" may start fourteen. Its probability is divided
    among those counts in proportion to their unambiguous variants, such as "One" and " twelve".
    """
    unambiguous: dict[int, float] = defaultdict(float)
    for steps, counts in count_prefixes.items():
        if len(counts) == 1:
            unambiguous[counts[0]] += _multiply_steps(steps, predictions)

    probabilities = defaultdict(float, unambiguous)
    for steps, counts in count_prefixes.items():
        if len(counts) > 1 and (total := sum(unambiguous[count] for count in counts)):
            ambiguous_probability = _multiply_steps(steps, predictions)
            for count in counts:
                probabilities[count] += ambiguous_probability * unambiguous[count] / total
    return probabilities


class Vocabulary:
    """Converts between answers and a judge's tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._ending_masks: dict[Ending, np.ndarray] = {}
        self._count_prefixes: dict[frozenset[Tokens], CountPrefixes] = {}

    def encode_whole_answer(self, texts: Sequence[str], ending: Ending) -> list[AnswerVariant]:
        """Tokenize an answer's variants so that no reply matches more than one of them."""
        encodings = self._encode_texts(texts)
        if not encodings:
            raise InputError(f"The judge's tokenizer can't encode the answer {texts[0]!r}.")

        def extends_shorter_variant(tokens: Tokens) -> bool:
            ends = range(1, len(tokens))
            return any(tokens[:end] in encodings and self.is_ending(tokens[end], ending) for end in ends)

        return [AnswerVariant(tokens, ending) for tokens in encodings if not extends_shorter_variant(tokens)]

    def _encode_texts(self, texts: Iterable[str]) -> list[Tokens]:
        """Return the distinct encodings that have no unknown token."""
        encodings = dict.fromkeys(tuple(self.tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        return [tokens for tokens in encodings if tokens and self.tokenizer.unk_token_id not in tokens]

    def build_logprob_request(self, variants: list[AnswerVariant], is_count: bool = False) -> LogprobRequest:
        """List what a backend must compute. Under the first-token rule, a count needs no additional prefix."""
        prefixes = list_prefixes(variants)
        events = [event for variant in variants for _, event in variant.get_steps()]
        count_prefixes: CountPrefixes = {}
        if is_count:
            if variants[0].ending:  # Also predict after " 1" and " 2", which may start 10 to 20.
                digits = [AnswerVariant(tokens, Ending.WORD) for tokens in self._encode_texts([" 1", " 2"])]
                prefixes = [prefix for prefix in list_prefixes(digits) if prefix not in prefixes] + prefixes
            count_prefixes = self._get_count_prefixes(frozenset(prefixes))
            events += [event for steps in count_prefixes for _, event in steps]
        return LogprobRequest(variants, count_prefixes, prefixes, list(dict.fromkeys(events)))

    def _get_count_prefixes(self, prefixes: frozenset[Tokens]) -> CountPrefixes:
        """Truncate each variant of each count to the steps that follow one of `prefixes`."""
        if prefixes not in self._count_prefixes:
            counts: dict[tuple[Step, ...], set[int]] = defaultdict(set)
            for count, texts in list_count_variants().items():
                for tokens in self._encode_texts(texts):
                    all_steps = AnswerVariant(tokens, Ending.WORD).get_steps()
                    steps = tuple(step for step in all_steps if step[0] in prefixes)
                    text = self.tokenizer.decode(list(tokens[: len(steps)])).strip()
                    is_one_letter = len(text) == 1 and text.isalpha()  # "N" starts "Nineteen", but also "N/A".
                    if not is_one_letter:
                        counts[steps] |= {count} if text else set()  # A space alone is evidence for no count.
            self._count_prefixes[prefixes] = {steps: sorted(values) for steps, values in counts.items()}
        return self._count_prefixes[prefixes]

    def is_ending(self, token_id: int, ending: Ending) -> bool:
        mask = self.get_ending_mask(ending)
        return token_id < len(mask) and bool(mask[token_id])  # A model's vocabulary may be padded past the tokenizer's.

    def get_ending_mask(self, ending: Ending) -> np.ndarray:
        """Return, for each token ID, whether the token matches `ending`."""
        if ending not in self._ending_masks:
            self._ending_masks[ending] = np.array([ending.matches_text(text) for text in self._token_texts])
        return self._ending_masks[ending]

    @cached_property
    def _token_texts(self) -> list[str]:
        """The text that each token appends to a word. Decoded alone, a SentencePiece token would lose its space."""
        word = self.tokenizer.encode("a", add_special_tokens=False)
        sequences = [word, *([*word, token_id] for token_id in range(len(self.tokenizer)))]
        word_text, *texts = self.tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        return [text.removeprefix(word_text) for text in texts]

    def compute_answer(self, request: LogprobRequest, predictions: Predictions) -> Answer:
        probability = sum(_multiply_steps(variant.get_steps(), predictions) for variant in request.variants)
        # Whole answers are disjoint, so only rounding takes their sum above 1. The official rule doesn't clamp.
        return Answer(
            min(probability, 1.0) if request.variants[0].ending else probability,
            self._decode_greedy(request, predictions),
            self._predict_count(request.count_prefixes, predictions),
        )

    def _predict_count(self, count_prefixes: CountPrefixes, predictions: Predictions) -> int | None:
        """Return the most likely count, or None if the greedy reply is something else, such as "Many" or 25."""

        def is_greedy_step(prefix: Tokens, event: TokenEvent) -> bool:
            token_id = predictions[prefix].argmax_token_id
            return self.is_ending(token_id, event) if isinstance(event, Ending) else token_id == event

        if not any(all(is_greedy_step(*step) for step in steps) for steps in count_prefixes):
            return None
        probabilities = _compute_count_probabilities(count_prefixes, predictions)
        candidates = [count for count in probabilities if probabilities[count] >= MIN_COUNT_PROBABILITY]
        return max(candidates, key=probabilities.__getitem__, default=None)

    def _decode_greedy(self, request: LogprobRequest, predictions: Predictions) -> str:
        """Decode greedily until the reply is the expected answer or a count, or has no further prediction."""
        last_steps = [steps[-1] for steps in request.count_prefixes]
        endings = {prefix: event for prefix, event in last_steps if isinstance(event, Ending)}
        endings |= {tokens: ending for tokens, ending in request.variants if ending}
        reply: Tokens = ()
        while reply in predictions:
            token_id = predictions[reply].argmax_token_id
            if (ending := endings.get(reply)) and self.is_ending(token_id, ending):
                break
            reply += (token_id,)
        return self.tokenizer.decode(list(reply))
