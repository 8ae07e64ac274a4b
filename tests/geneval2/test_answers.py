"""The whole-answer rule, on judges whose replies are known."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from aurora.common.errors import InputError
from geneval2.judges.answer_rules import format_question, is_correct_reply
from geneval2.judges.answers import Ending, Vocabulary
from geneval2.judges.plain import LogitReducer
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.prompts.schema import Atom

WORDS = ["Yes", "No", "A", "B", "cat", "seven", "twenty", "red", "light", "blue"]
TOKENS = ["<unk>", "</s>", "▁", *(f"▁{word}" for word in WORDS), "teen", "lue", *"0123456789.,-)taeo"]


@pytest.fixture(scope="module")
def vocabulary():
    """As in SentencePiece, "Yes" and " Yes" encode alike, and a token that is decoded alone loses its space."""
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in TOKENS], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>"))


def encode_answer(vocabulary, atom):
    encoder = SimpleNamespace(vocabulary=vocabulary, spec=SimpleNamespace(answer_rule="whole-answer"))
    return PromptEncoder._encode_answer(encoder, atom)


def score_reply(vocabulary, variants, reply):
    """Score a judge that always gives `reply`. Its vocabulary is padded past the tokenizer's."""
    tokens = [TOKENS.index(token) for token in reply.split()]
    request = vocabulary.build_logprob_request(variants)
    prefixes = request.prefixes
    logits = torch.zeros(len(prefixes), len(TOKENS) + 3)
    for row, prefix in enumerate(prefixes):
        follows_reply = list(prefix) == tokens[: len(prefix)] and len(prefix) < len(tokens)
        logits[row, tokens[len(prefix)] if follows_reply else TOKENS.index("</s>")] = 40
    predictions = LogitReducer(vocabulary, request.events, "cpu").reduce_logits(logits, torch.float32)()
    return vocabulary.compute_answer(request, dict(zip(prefixes, predictions, strict=True)))


@pytest.mark.parametrize(
    ("answer", "correct_replies", "incorrect_replies"),
    [
        ("Yes", ["▁Yes", "▁Yes .", "▁Yes , ▁A"], ["▁No"]),
        ("No", ["▁No"], ["▁No t"]),
        ("one", ["▁ 1", "▁ 1 .", "▁ 1 ▁cat"], ["▁ 1 0", "▁ 2"]),
        ("ten", ["▁ 1 0"], ["▁ 1", "▁ 1 0 0"]),
        ("7", ["▁seven", "▁ 7"], ["▁seven teen"]),
        ("twenty", ["▁twenty ."], ["▁twenty - o"]),
        ("B", ["▁B", "▁B )"], ["▁B lue", "▁A"]),
        ("(a)", ["▁A ."], ["▁A ▁cat"]),
        ("RED", ["▁red"], ["▁blue"]),
        ("light blue", ["▁light ▁blue ."], ["▁light", "▁light ▁red"]),
    ],
)
def test_only_whole_answer_earns_credit(vocabulary, answer, correct_replies, incorrect_replies):
    atom = Atom("Which?", answer)
    variants = encode_answer(vocabulary, atom)
    assert len(set(variants)) == len(variants)
    for reply in correct_replies + incorrect_replies:
        result = score_reply(vocabulary, variants, reply)
        assert result.probability == pytest.approx(float(reply in correct_replies), abs=1e-6), reply
        assert is_correct_reply(result.greedy, atom) == (reply in correct_replies), reply


@given(
    st.lists(st.text("01.) ", min_size=1, max_size=3).map("1{}".format), max_size=5),
    st.text("01.) ", max_size=4),
    st.sampled_from(Ending),
)
def test_no_reply_matches_two_variants(vocabulary, texts, suffix, ending):
    variants = vocabulary.encode_whole_answer(["1", " 1", *texts], ending)
    reply = " ".join(vocabulary.tokenizer.tokenize(f"1{suffix}"))
    total = sum(score_reply(vocabulary, [variant], reply).probability for variant in variants)
    assert math.isclose(total, 0, abs_tol=1e-6) or math.isclose(total, 1, abs_tol=1e-6)


def test_unencodable_answer_is_rejected(vocabulary):
    with pytest.raises(InputError, match="can't encode"):
        encode_answer(vocabulary, Atom("Which?", "红色"))


@pytest.mark.parametrize(
    ("answer", "instruction"),
    [("Yes", "in one word"), ("red", "in one word"), ("B", "with the letter"), ("light blue", "in a few words")],
)
def test_instruction_depends_on_answer_type(answer, instruction):
    assert format_question(Atom("Which?", answer)) == f"Which? Answer {instruction}."
    assert format_question(Atom("Which?", answer, instruction="Say.")) == "Which? Say."
