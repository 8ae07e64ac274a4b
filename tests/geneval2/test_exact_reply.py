"""The exact-reply rule against `generate`, on a judge whose replies are random sequences of a few tokens."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

from aurora.common.errors import CheckFailed, InputError
from geneval2 import Atom, SoftTIFA
from geneval2.benchmarks.oneig import compress_and_resize
from geneval2.judges import JudgeRequest, exact_reply
from geneval2.judges.backends import VllmBackend, load_judge, resolve_judge
from geneval2.judges.offload.loading import load_streamed_model
from geneval2.judges.packed import inputs as packed_inputs
from geneval2.judges.packed.judge import PackedJudge
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny
from tests.emulated_cuda import EmulatedCuda, stub_cuda_streams

MAX_REPLY_TOKENS = 4
END_TOKENS = ["<|im_end|>", "<|endoftext|>"]
# Only some questions contain the answer's token, so a penalty that leaks between questions changes the replies.
QUESTIONS = dict.fromkeys(atom.question for prompt in generate_prompts(12) for atom in prompt.atoms)
ATOMS = [Atom(question + "No" * (index % 2), "No", instruction="") for index, question in enumerate(QUESTIONS)][:16]
REQUESTS = [JudgeRequest(tiny.make_image(seed).resize((56, 56 + 28 * seed)), ATOMS) for seed in range(3)]


@pytest.fixture(scope="module")
def short_reply_judge(qwen2_5_judge, tmp_path_factory):
    """It can spell "No" with one token or two, and has a special token that decoding skips."""
    directory = shutil.copytree(qwen2_5_judge, tmp_path_factory.mktemp("exact") / "judge")
    tokenizer = AutoProcessor.from_pretrained(directory).tokenizer
    model = AutoModelForImageTextToText.from_pretrained(directory)
    token_ids = tokenizer.convert_tokens_to_ids(["No", "N", "o", "<|vision_end|>", *END_TOKENS])
    head = torch.zeros_like(model.lm_head.weight)
    head[token_ids] = torch.randn(len(token_ids), head.shape[1], generator=torch.Generator().manual_seed(0))
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(head)
    model.generation_config = GenerationConfig(repetition_penalty=1.5, eos_token_id=token_ids[-2:])
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def generated_tokens(short_reply_judge):
    encoder = PromptEncoder(resolve_judge(str(short_reply_judge)))
    model = AutoModelForImageTextToText.from_pretrained(short_reply_judge)

    def generate_tokens(image, atom):
        inputs = encoder.build_inputs(image, atom)
        sequence = model.generate(**inputs, max_new_tokens=MAX_REPLY_TOKENS)
        return encoder.tokenizer.convert_ids_to_tokens(sequence[0, inputs["input_ids"].shape[1] :])

    return [generate_tokens(image, atom) for image, atoms in REQUESTS for atom in atoms]


def join_text(tokens):
    return "".join(token for token in tokens if not token.startswith("<|"))


@pytest.mark.slow
def test_replies_cover_teacher_forcing_and_generation(generated_tokens):
    correct = [tokens for tokens in generated_tokens if join_text(tokens) == "No"]
    assert any(tokens[0] == "No" and tokens[1] in END_TOKENS for tokens in correct)
    assert any(tokens[0] != "No" or tokens[1] not in END_TOKENS for tokens in correct)
    assert len(correct) < len(generated_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["packed", "plain", "streamed"])
def test_scores_equal_those_of_generate(short_reply_judge, generated_tokens, monkeypatch, backend):
    monkeypatch.setattr(exact_reply, "MAX_REPLY_TOKENS", MAX_REPLY_TOKENS)
    if backend == "streamed":
        tiny.force_streaming(monkeypatch, 0)
    spec = resolve_judge(str(short_reply_judge), backend.replace("streamed", "packed"), answer_rule="exact-reply")
    answers = [answer for answers in load_judge(spec).score(REQUESTS) for answer in answers]
    replies = list(map(join_text, generated_tokens))
    assert [answer.probability for answer in answers] == [float(reply == "No") for reply in replies]
    assert all(reply.startswith(answer.greedy) for reply, answer in zip(replies, answers, strict=True))


@pytest.mark.slow
def test_penalty_is_applied_on_the_device(short_reply_judge, monkeypatch):
    spec = resolve_judge(str(short_reply_judge), answer_rule="exact-reply")
    monkeypatch.setattr(exact_reply, "MAX_REPLY_TOKENS", 1)  # Every reply is then decided without `generate`.
    expected = list(load_judge(spec).score(REQUESTS))
    encoder = PromptEncoder(spec)
    stub_cuda_streams(monkeypatch)
    with EmulatedCuda():
        model, _ = load_streamed_model(replace(spec, device="cuda"))
        assert list(PackedJudge(model, encoder, 10**4).score(REQUESTS)) == expected


@pytest.mark.slow
def test_self_check_detects_penalty_from_other_questions(short_reply_judge, monkeypatch):
    list_token_ids = packed_inputs.list_preceding_token_ids
    monkeypatch.setattr(
        packed_inputs, "list_preceding_token_ids", lambda prefix, tree, mask: list_token_ids(prefix, tree, mask | True)
    )
    with pytest.raises(CheckFailed, match="self-check"):
        load_judge(resolve_judge(str(short_reply_judge), answer_rule="exact-reply"))


def test_nan_logits_are_not_scored_as_wrong(short_reply_judge):
    judge = SoftTIFA(short_reply_judge, backend="plain", answer_rule="exact-reply", device="cpu")
    with judge.cached_judge.loader.use_judge() as loaded:
        loaded.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(CheckFailed, match="NaN"):
        judge.score([tiny.make_image(0)], generate_prompts(1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eos_token_id": 0, "suppress_tokens": [1]}, "suppress_tokens"),
        ({}, "eos_token_id"),
        ({"eos_token_id": 10**6}, "eos_token_id"),
    ],
)
def test_unsupported_generation_settings_are_rejected(short_reply_judge, settings, message):
    shutil.copytree(short_reply_judge, "judge")
    Path("judge/generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=message):
        PromptEncoder(resolve_judge("judge", answer_rule="exact-reply"))


def test_vllm_rejects_the_rule(tiny_judge):
    spec = replace(resolve_judge(str(tiny_judge), answer_rule="exact-reply"), backend="vllm")
    with pytest.raises(InputError, match="exact-reply. Use --backend packed"):
        VllmBackend(spec).validate_model()


@pytest.mark.parametrize(
    ("family", "benchmark", "expected"),
    [
        ("qwen2_5_judge", "oneig-alignment", "exact-reply"),
        ("qwen2_5_judge", "dpg", "whole-answer"),
        ("qwen2_5_judge", "geneval2", "whole-answer"),
        ("tiny_judge", "oneig-alignment", "whole-answer"),
    ],
)
def test_rule_is_the_default_only_for_its_family(request, family, benchmark, expected):
    assert SoftTIFA(request.getfixturevalue(family), benchmark=benchmark).cached_judge.spec.answer_rule == expected


@pytest.mark.parametrize("size", [(1024, 1024), (20, 33), (1000, 70), (4100, 3700)])
def test_official_processor_keeps_the_preprocessed_size(reference_data, size):
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(reference_data / "benchmarks/qwen2.5-vl-7b")
    width, height = compress_and_resize(tiny.make_image(0).resize(size)).size
    assert processor.get_number_of_image_patches(height, width, {}) * processor.patch_size**2 == width * height
