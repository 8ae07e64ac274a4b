import hashlib
import json
import random
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora.common.errors import InputError
from geneval2.benchmarks.geneval2 import OFFICIAL_SHA256, download_official_prompts, load_prompts
from geneval2.prompts.files import hash_prompts, to_jsonl
from geneval2.prompts.schema import SKILLS, Atom, Prompt, list_answer_variants
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.score_lists import read_score_lists
from geneval2.synthetic.grammar import generate_prompts

PROMPTS = generate_prompts(160)


def test_official_file_matches_checksum(official_prompts):
    assert len(official_prompts) == 800
    assert hash_prompts(official_prompts) == OFFICIAL_SHA256


def test_download_is_verified_and_cached(tmp_path, prompt_file):
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/prompts.jsonl"
    sha256 = hashlib.sha256(prompt_file.read_bytes())
    try:
        with pytest.raises(InputError, match="checksum is wrong"):
            download_official_prompts(url, "0" * 64, tmp_path / "cache")
        path = download_official_prompts(url, sha256.hexdigest(), tmp_path / "cache")
    finally:
        server.shutdown()
        server.server_close()
    assert download_official_prompts(url, sha256.hexdigest(), tmp_path / "cache") == path
    assert load_prompts(path) == PROMPTS[:8]
    with pytest.raises(InputError, match="--benchmark-data"):
        download_official_prompts(url, sha256.hexdigest(), tmp_path / "empty")


def test_environment_variable_sets_default_file(prompt_file, monkeypatch):
    monkeypatch.setenv("GENEVAL2_DATA", str(prompt_file))
    assert load_prompts() == PROMPTS[:8]


@given(st.text(min_size=1).filter(str.strip), st.booleans(), st.sampled_from(["\n", "\r\n", "\n \n"]))
def test_bom_and_line_endings_are_accepted(tmp_path_factory, text, bom, newline):
    prompts = [Prompt(text + "é\u2028", 3, PROMPTS[0].atoms), PROMPTS[1]]
    lines = [json.dumps(p.to_record(), ensure_ascii=False).replace('"count"', '"Count"') + newline for p in prompts]
    path = tmp_path_factory.mktemp("saved") / "prompts.jsonl"
    path.write_bytes("".join(lines).encode("utf-8-sig" if bom else "utf-8"))
    assert load_prompts(path) == prompts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": PROMPTS[0].text}, "repeats"),
        ({"prompt": None}, "prompt is None"),
        ({"atom_count": "3"}, "atom_count"),
        ({"skills": []}, "one skill for each"),
        ({"vqa_list": [], "skills": []}, "at least 1"),
        ({"vqa_list": [["How many?", " "]], "skills": ["count"]}, "has no answer"),
        ({"vqa_list": [["How many?", "Yes"]], "skills": ["count"]}, "zero to twenty"),
    ],
)
def test_invalid_line_reports_its_location(prompt_file, change, message):
    prompt_file.write_text(to_jsonl(PROMPTS[:1]) + json.dumps(PROMPTS[1].to_record() | change))
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        load_prompts(prompt_file)


def test_answer_variants_match_official_script():
    four = ("four", "Four", " four", " Four", "4", " 4")
    assert (
        list_answer_variants(Atom("How many?", "four", "count"))
        == list_answer_variants(Atom("how many?", "4", "count"))
        == four
    )
    assert list_answer_variants(Atom("Is it?", "yes", "object")) == ("Yes", "yes", " yes", " Yes")
    assert list_answer_variants(Atom("Is it?", "NO", "object")) == ("No", "no", " no", " No")


@given(st.integers(1, 170), st.integers())
def test_subsets_are_stratified_nested_and_independent_of_file_order(limit, seed):
    subset = PromptSubset(PROMPTS, limit).prompts
    assert len(subset) == min(limit, 160)
    counts = Counter(prompt.atomicity for prompt in subset)
    assert max(counts.values()) - min(counts[atomicity] for atomicity in range(3, 11)) <= 1
    assert {atom.skill for prompt in subset for atom in prompt.atoms} == set(SKILLS)
    assert set(subset) <= set(PromptSubset(PROMPTS, limit + 1).prompts)
    assert set(subset) == set(PromptSubset(random.Random(seed).sample(PROMPTS, 160), limit).prompts)


def test_official_subset_is_stable(official_prompts):
    assert PromptSubset(official_prompts, 8).indices == [50, 132, 283, 309, 464, 520, 633, 737]
    assert Counter(p.atomicity for p in PromptSubset(official_prompts, 64).prompts) == dict.fromkeys(range(3, 11), 8)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[0.5] * 3] * 2, "scores 2 prompts"),
        ([[0.5]], "1 scores for 3 questions"),
        ({"a": 1}, "JSON list"),
        *(([[0.5, 0.5, bad]], "probabilities") for bad in (float("nan"), -0.1, 55.0, None, "0.5", True)),
    ],
)
def test_invalid_score_lists_are_rejected(tmp_path, lists, message):
    (tmp_path / "scores.json").write_text(json.dumps(lists))
    with pytest.raises(InputError, match=message):
        read_score_lists(tmp_path / "scores.json", PromptSubset(PROMPTS[:1]))


def test_score_lists_follow_subset_and_keep_extreme_values(tmp_path):
    lists = [[1.00000009, 1e-13] + [index / 200] * (len(p.atoms) - 2) for index, p in enumerate(PROMPTS)]
    (tmp_path / "scores.json").write_text(json.dumps(lists), encoding="utf-8-sig")
    subset = PromptSubset(PROMPTS, 8)
    assert read_score_lists(tmp_path / "scores.json", subset) == [lists[index] for index in subset.indices]
