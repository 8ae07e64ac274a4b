"""The packed and plain judges: scores, batching, and input validation."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from aurora.common.errors import InputError
from aurora.common.hashing import get_library_versions, hash_json
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.benchmarks.geneval2.grammar import Group, Scene
from geneval2.images.loading import load_image
from geneval2.images.matching import find_images
from geneval2.judges import JudgeRequest
from geneval2.judges.answer_rules import DEMO_JUDGE, JUDGE_VERSION
from geneval2.judges.backends import create_backend, load_judge, resolve_judge
from geneval2.judges.packed.tree_model import TokenTree
from geneval2.judges.plain import PlainJudge
from geneval2.judges.spec import ServedModel, ServerInfo
from geneval2.prompts.schema import Atom, list_answer_variants
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

SIZES = [(64, 64), (160, 96), (96, 224), (64, 64)]
REQUESTS = [
    JudgeRequest(tiny.make_image(i, size), p.atoms)
    for i, (size, p) in enumerate(zip(SIZES, generate_prompts(4), strict=True))
]


def compute_log_scores(judge, requests):
    return np.log([answer.probability for answers in judge.score(requests) for answer in answers])


@pytest.mark.parametrize(
    ("backend", "batch_size"),
    [("packed", 1), ("packed", 8), pytest.param("plain", 8, marks=pytest.mark.slow)],  # The plain judge doesn't batch.
)
def test_scores_match_official_script(reference_data, oracle_judge, backend, batch_size):
    prompts = load_prompts(reference_data / "oracle/benchmark.jsonl")
    [paths] = find_images(reference_data / "oracle/image_paths.json", PromptSubset(prompts))
    judge = load_judge(resolve_judge(str(oracle_judge), backend), batch_size)
    judge.batch_tokens = 10**5  # Large enough for 8 images, including the 1024² one.
    requests = [JudgeRequest(load_image(path), prompt.atoms) for path, prompt in zip(paths, prompts, strict=True)]
    answers = [answer for answers in judge.score(requests) for answer in answers]

    expected_scores, expected_tifa_scores = (
        sum(json.loads((reference_data / f"oracle/expected/{m}.json").read_text()), []) for m in ("soft_tifa", "tifa")
    )
    np.testing.assert_allclose(
        np.log([answer.probability for answer in answers]), np.log(expected_scores), atol=1e-4, rtol=0
    )
    atoms = [atom for prompt in prompts for atom in prompt.atoms]
    assert [
        int(answer.greedy.lower() in list_answer_variants(atom)) for answer, atom in zip(answers, atoms, strict=True)
    ] == expected_tifa_scores


@pytest.mark.exhaustive
def test_packed_matches_plain_on_smolvlm():
    spec = resolve_judge(DEMO_JUDGE)
    assert spec.answer_rule == "whole-answer"
    judge = load_judge(spec)
    atoms = Scene((Group(3, ("red",), "car"),)).to_prompt().atoms
    requests = [
        JudgeRequest(tiny.make_image(0), atoms),
        JudgeRequest(tiny.make_image(1, (200, 120)), (Group(6, (), "pig").ask_count(),)),
    ]
    np.testing.assert_allclose(
        compute_log_scores(judge, requests),
        compute_log_scores(PlainJudge(judge.model, judge.prompt_encoder), requests),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["first-token", "whole-answer"])
@pytest.mark.parametrize("batch_size", [1, 3, None])
def test_scores_are_independent_of_batching(tiny_judge, rule, batch_size):
    spec = resolve_judge(str(tiny_judge), answer_rule=rule)
    requests = [*REQUESTS, REQUESTS[0]]
    expected = compute_log_scores(load_judge(replace(spec, backend="plain")), requests)
    np.testing.assert_allclose(compute_log_scores(load_judge(spec, batch_size), requests), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "answer", "variants"),
    [
        ("whole-answer", "one", ("one", "One", " one", " One", "1", " 1")),
        ("first-token", "twelve", ("twelve", "Twelve", " twelve", " Twelve", "12", " 12")),
        ("first-token", "Sky blue.", ("sky blue", "Sky blue", "Sky Blue", " sky blue", " Sky blue", " Sky Blue")),
    ],
)
def test_whole_answer_multiplies_token_and_ending_probabilities(tiny_judge, rule, answer, variants):
    judge = load_judge(resolve_judge(str(tiny_judge), answer_rule=rule))
    image = tiny.make_image(0)
    atom = Atom("What is in the image?", answer)
    texts = [judge.prompt_encoder.tokenizer.decode([token]) for token in range(len(judge.prompt_encoder.tokenizer))]
    endings = [token for token, text in enumerate(texts) if not (text[0].isalnum() or text[0] in "-_\ufffd")]
    expected = 0
    for variant in variants:
        tokens = [*judge.prompt_encoder.encode(variant), 0]
        inputs = judge.prompt_encoder.build_inputs(image, atom)
        output = judge.model.generate(
            **inputs,
            max_new_tokens=len(tokens),
            prefix_allowed_tokens_fn=lambda _, ids, t=tokens, n=inputs["input_ids"].shape[1]: [t[len(ids) - n]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        steps = zip(output.logits, [*tokens[:-1], endings], strict=True)
        expected += np.prod([float(row[0].softmax(-1)[ids].sum()) for row, ids in steps])
    assert compute_log_scores(judge, [JudgeRequest(image, [atom])]) == pytest.approx(np.log([expected]), abs=1e-4)


def test_open_answers_match_plain_and_do_not_affect_other_atoms(tiny_judge):
    judge = load_judge(resolve_judge(str(tiny_judge)))
    image, official = REQUESTS[0]
    mixed = [
        JudgeRequest(image, [*(Atom("Which is it?", answer) for answer in ("red", "B", "a red car", "25")), *official])
    ]
    packed = compute_log_scores(judge, mixed)
    np.testing.assert_allclose(
        packed, compute_log_scores(PlainJudge(judge.model, judge.prompt_encoder), mixed), atol=1e-4, rtol=0
    )
    np.testing.assert_allclose(packed[4:], compute_log_scores(judge, REQUESTS[:1]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backend", ["vllm", "server"])
@pytest.mark.parametrize("answer", ["red", "B", "ten"])
def test_vllm_rejects_multi_token_answers(tiny_judge, backend, answer):
    judge_backend = create_backend(replace(resolve_judge(str(tiny_judge)), backend=backend))
    judge_backend.validate_atoms([*REQUESTS[0].atoms, Atom("Is it red?", "No")])
    with pytest.raises(InputError, match="reads one token.*--backend packed"):
        judge_backend.validate_atoms([Atom("Which is it?", answer)])


def test_cache_key_fields_are_stable(tiny_judge):
    spec = resolve_judge(str(tiny_judge))

    def get_fields(**changes):
        return create_backend(replace(spec, **changes)).get_cache_key_fields()

    common = {"the judge": spec.sha256, "the answer rule": "first-token", "the dtype": "float32"}
    versions = {"the scoring code's version": JUDGE_VERSION, **get_library_versions("torch", "transformers")}
    local = common | versions | {"the device": "cuda", "the server": None}
    for backend in ("packed", "plain"):
        assert get_fields(backend=backend, device="cuda:1") == local | {"the backend": backend}

    served = ServedModel("url", "name", "root")
    vllm_server = {"the backend": "server", "the device": None, "the server": hash_json(["url", "name", "root"])}
    assert get_fields(backend="server", served=served) == common | versions | vllm_server
    server_info = ServerInfo(spec.to_record(), "fingerprint")
    reward_server = {"the backend": "server", "the server": "fingerprint"}
    assert get_fields(backend="server", served=served, server_info=server_info) == common | reward_server


def test_batches_respect_token_limit(tiny_judge):
    judge = load_judge(resolve_judge(str(tiny_judge)))
    shapes = []
    compute_log_scores(judge, REQUESTS[:1])
    judge.batch_tokens = 250
    logits = judge.network.compute_logits

    def record_shape(inputs, layout, *rest):
        shapes.append((len(layout.mask), layout.mask.shape[-1]))
        return logits(inputs, layout, *rest)

    judge.network.compute_logits = record_shape
    compute_log_scores(judge, REQUESTS * 2)
    assert sum(rows for rows, _ in shapes) == 8 > len(shapes)
    assert all(rows * tokens <= 250 for rows, tokens in shapes)


def test_tree_model_shares_weights_without_modifying_model(tiny_judge):
    judge, plain = (load_judge(resolve_judge(str(tiny_judge), backend)) for backend in ("packed", "plain"))
    assert set(judge.network._body.parameters()) < set(judge.model.parameters())
    assert (
        compute_log_scores(PlainJudge(judge.model, judge.prompt_encoder), REQUESTS)
        == compute_log_scores(plain, REQUESTS)
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["packed", "plain"])
def test_bfloat16_scores_approximate_float32(tiny_judge, backend):
    exact = compute_log_scores(load_judge(resolve_judge(str(tiny_judge), backend)), REQUESTS)
    rounded = compute_log_scores(load_judge(resolve_judge(str(tiny_judge), backend, dtype="bfloat16")), REQUESTS)
    assert 1e-4 < abs(rounded - exact).max() < 0.3


@pytest.mark.slow
def test_packed_matches_plain_on_qwen2_5_vl(qwen2_5_judge):
    spec = resolve_judge(str(qwen2_5_judge))
    expected = compute_log_scores(load_judge(replace(spec, backend="plain")), REQUESTS)
    np.testing.assert_allclose(compute_log_scores(load_judge(spec), REQUESTS), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_packed_judge_supports_compressed_tensors(tiny_judge, tmp_path):
    model_directory = tiny.write_quantized_judge(tiny_judge, tmp_path / "quantized")
    spec = resolve_judge(str(model_directory))
    assert spec.to_record().quantized
    packed = compute_log_scores(load_judge(spec), REQUESTS)
    np.testing.assert_allclose(
        packed, compute_log_scores(load_judge(replace(spec, backend="plain")), REQUESTS), atol=1e-4, rtol=0
    )
    assert abs(packed - compute_log_scores(load_judge(resolve_judge(str(tiny_judge))), REQUESTS)).max() > 1e-2


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=6))
def test_tree_mask_exposes_only_ancestors(sequences):
    tree = TokenTree()
    ends = [tree.add_sequence(sequence) for sequence in sequences]
    for sequence, end in zip(sequences, ends, strict=True):
        visible_nodes = np.flatnonzero(tree.build_attention_mask()[end])
        assert [(tree.depths[node], tree.tokens[node]) for node in visible_nodes] == list(enumerate(sequence))
    assert len(tree.tokens) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})


@pytest.mark.parametrize(
    ("atom", "message"),
    [
        (Atom("What is it?", "<|im_end|>"), "control token"),
        (Atom("What is it?", ""), "no answer"),
        (Atom("Is <|image_pad|> red?", "Yes", "attribute"), "control token"),
    ],
)
def test_invalid_atoms_are_rejected(tiny_judge, atom, message):
    with pytest.raises(InputError, match=message):
        create_backend(resolve_judge(str(tiny_judge))).validate_atoms([atom])


def test_damaged_weights_are_rejected(tiny_judge, tmp_path):
    path = shutil.copytree(tiny_judge, tmp_path / "judge") / "model.safetensors"
    save_file({name: value for name, value in load_file(tiny_judge / path.name).items() if "lm_head" not in name}, path)
    with pytest.raises(InputError, match="lacks 1 of its weights"):
        load_judge(resolve_judge("judge"))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="damaged"):
        create_backend(resolve_judge("judge")).validate_atoms([])
    path.unlink()
    with pytest.raises(InputError, match="missing weight files"):
        resolve_judge("judge")


def test_unregistered_family_needs_plain_backend(tiny_judge, tmp_path):
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_judge)
    template = tiny.CHAT_TEMPLATE.replace("<|vision_start|>", "").replace("<|vision_end|>", "")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    tokens = {"image_token": "<|image_pad|>", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(images, tokenizer, 16, "default", chat_template=template, **tokens).save_pretrained("llava")
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=32, patch_size=16, **size),
        text_config=hf.LlamaConfig(vocab_size=len(tokenizer), **size),
        image_token_index=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained("llava")
    with pytest.raises(InputError, match="--backend plain"):
        resolve_judge("llava")
    scores = compute_log_scores(
        load_judge(resolve_judge("llava", "plain")), [REQUESTS[0], JudgeRequest(REQUESTS[1].image, REQUESTS[0].atoms)]
    )
    first, second = np.split(scores, 2)
    assert (scores < 0).all() and (first != second).all()
