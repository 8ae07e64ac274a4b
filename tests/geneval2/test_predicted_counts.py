"""The judge's predicted count, `Answer.seen`."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from geneval2.judges import Answer, JudgeRequest
from geneval2.judges.answer_rules import DEMO_JUDGE, is_count_question
from geneval2.judges.answers import list_prefixes
from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.judges.cache import ANSWER_CACHE_FILE, CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.plain import LogitReducer
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.judges.vllm.judge import list_requested_token_ids
from geneval2.prompts.schema import NUMBER_WORDS, Atom
from geneval2.synthetic.grammar import generate_prompts
from geneval2.synthetic.probes import make_probes
from tests import tiny
from tests.fake_server import MAX_LOGPROB_TOKEN_IDS, FakeServer
from tests.geneval2.predicted_counts import predict_counts

COUNT_ATOM = Atom("How many dogs are in the image?", "four", "count")


@pytest.fixture(scope="module")
def encoders(oracle_judge):
    """Qwen3-VL's real tokenizer, under each rule."""
    return {
        rule: PromptEncoder(resolve_judge(str(oracle_judge), answer_rule=rule))
        for rule in ("first-token", "whole-answer")
    }


def score_replies(encoder, replies, atom=COUNT_ATOM):
    """Score a judge whose reply distribution is `replies`."""
    request = encoder.get_logprob_request(atom)
    table = torch.full((len(request.prefixes), len(encoder.tokenizer)), 1e-15)
    for row, prefix in enumerate(request.prefixes):
        for reply, probability in replies.items():
            tokens = (*encoder.encode(reply), encoder.tokenizer.eos_token_id)
            if tokens[: len(prefix)] == prefix:
                table[row, tokens[len(prefix)]] += probability
    predictions = LogitReducer(encoder.vocabulary, request.events, "cpu").reduce_logits(table.log(), torch.float64)()
    return encoder.vocabulary.compute_answer(request, dict(zip(request.prefixes, predictions, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["first-token", "whole-answer"])
@pytest.mark.parametrize(
    ("replies", "seen"),
    [
        ({"Three": 0.9, "four": 0.1}, 3),
        ({"Four": 0.4, "5": 0.3, "five": 0.3}, 5),
        ({" 2": 0.6, "Two": 0.3, "four": 0.1}, 2),
        ({"None": 0.4, "0": 0.2, "Four": 0.39}, 0),
        ({"No.": 1}, 0),
        ({"1": 0.99, "One": 0.009, "Ten": 0.001}, 1),
        ({"10": 0.99, "One": 0.001, "Ten": 0.009}, 10),
        ({"Twelve": 1}, 12),
        ({"Many": 0.8, "Seven": 0.2}, None),
        ({"Several": 1}, None),
        ({"N/A": 1}, None),
    ],
)
def test_count_is_most_likely_number(encoders, rule, replies, seen):
    assert score_replies(encoders[rule], replies).seen == seen


@pytest.mark.slow
@pytest.mark.parametrize("expected", ["one", "four", "twelve"])
def test_space_and_digits_are_decoded_for_any_expected_count(encoders, expected):
    atom = replace(COUNT_ATOM, answer=expected)
    for count in range(21):
        assert score_replies(encoders["whole-answer"], {f" {count}": 1}, atom).seen == count
    for count in (1, 2, 10, 20):
        assert score_replies(encoders["whole-answer"], {f" {count}": 1}, atom).greedy == f" {count}"
    assert score_replies(encoders["whole-answer"], {" 25": 1}, atom).seen is None


def test_space_alone_scores_but_gives_no_count(encoders):
    assert score_replies(encoders["first-token"], {" 7": 1}) == (pytest.approx(1), " ", None)


@pytest.mark.slow
@pytest.mark.parametrize("atom", [Atom("Which digit is shown?", "4"), Atom("How many dogs?", "lots")])
def test_other_questions_have_no_count(encoders, atom):
    assert score_replies(encoders["first-token"], {"4": 1}, atom).seen is None


def test_counts_add_prefixes_only_under_whole_answer_rule(encoders):
    assert encoders["first-token"].get_logprob_request(COUNT_ATOM).prefixes == [()]
    assert len(list_requested_token_ids(encoders["first-token"], COUNT_ATOM)) <= MAX_LOGPROB_TOKEN_IDS
    request = encoders["whole-answer"].get_logprob_request(COUNT_ATOM)
    assert len(request.prefixes) == len(list_prefixes(request.variants)) + 2


@pytest.mark.slow
def test_backends_predict_same_counts(oracle_judge):
    packed = predict_counts(oracle_judge)
    assert [count is not None for count in packed] == [a.skill == "count" for p in generate_prompts(4) for a in p.atoms]
    assert predict_counts(oracle_judge, backend="plain") == packed
    with FakeServer(oracle_judge) as server:
        try:
            assert predict_counts(oracle_judge, backend="server", server=server.url) == packed
        finally:
            server.shutdown()


def test_cached_answers_load_with_or_without_counts(oracle_judge):
    tiny.make_image(0).save("0.png")
    items = [ImageQuestions(Path("0.png"), [COUNT_ATOM, Atom("Is it red?", "Yes")])]
    judge = CachedJudge(resolve_judge(str(oracle_judge), "plain"))
    [computed] = judge.score(Path(), items)
    assert [type(answer.seen) for answer in computed] == [int, type(None)]
    assert not judge.has_unscored_items(Path(), items) and judge.score(Path(), items) == [computed]

    key, answers = json.loads(Path(ANSWER_CACHE_FILE).read_text())
    Path(ANSWER_CACHE_FILE).write_text("\n" + json.dumps([key, [answer[:2] for answer in answers]]))
    assert judge.score(Path(), items) == [[Answer(*answer[:2]) for answer in computed]]


@torch.inference_mode()
def sample_replies(judge, image, atom, sample_count=100):
    """Sample replies with transformers' `generate`. They share one pass over the image and the question."""
    inputs = judge.prompt_encoder.build_inputs(image, atom)
    ids = inputs["input_ids"]
    all_but_last = dict(inputs) | {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    cache = judge.model(**all_but_last, use_cache=True, logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(sample_count)
    ids = ids.repeat(sample_count, 1)
    torch.manual_seed(0)
    output = judge.model.generate(
        ids, attention_mask=torch.ones_like(ids), past_key_values=cache, do_sample=True, top_k=0, max_new_tokens=3
    )
    return judge.prompt_encoder.tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)


def parse_count(reply):
    word = reply.strip(" .").lower()
    return NUMBER_WORDS.index(word) if word in NUMBER_WORDS else int(word) if word.isdigit() else None


@pytest.mark.exhaustive
def test_smolvlm_count_matches_most_common_sample(font):
    judge = load_judge(resolve_judge(DEMO_JUDGE))
    for probe in make_probes(10)[::2]:  # These have one group, of one to five objects.
        counts = [atom for atom in probe.true_atoms if is_count_question(atom)]
        [[answer]] = judge.score([JudgeRequest(probe.image, counts)])
        replies = Counter(map(parse_count, sample_replies(judge, probe.image, counts[0])))
        print(counts[0].answer, answer, replies.most_common(3), flush=True)
        assert answer.seen == replies.most_common(1)[0][0] == parse_count(answer.greedy)
