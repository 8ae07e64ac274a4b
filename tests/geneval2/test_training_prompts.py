import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geneval2 import InputError, load_prompts, training_prompts
from geneval2.benchmarks.geneval2.grammar import ATTRIBUTES, BENCHMARK_WORDS, OBJECTS, VERBS, parse_scene
from geneval2.synthetic.grammar import WORDS, _shuffle_range, generate_training_scenes


def parse_scenes(*texts):
    return list(map(parse_scene, texts))


def list_words_except(*excluded):
    return [word for word in (*OBJECTS, *ATTRIBUTES) if word not in excluded]


def count_structures(prompts):
    return Counter((prompt.atomicity, tuple(atom.skill for atom in prompt.atoms)) for prompt in prompts)


@pytest.fixture(scope="module")
def official_scenes(official_prompts):
    return parse_scenes(*(prompt.text for prompt in official_prompts))


@pytest.fixture
def write_prompts(run_cli, reference_data):
    official = reference_data / "geneval2/geneval2_data.jsonl"
    return lambda *flags: run_cli(training_prompts, "--benchmark-data", official, *flags)


def test_training_prompts_are_new_and_match_official_distribution(official_scenes, official_prompts, caplog):
    scenes = list(generate_training_scenes(official_scenes, 20_000))
    assert len(set(scenes)) == 20_000 and all(map(BENCHMARK_WORDS.covers_scene, scenes))
    assert {frozenset(scene.groups) for scene in scenes}.isdisjoint(
        frozenset(scene.groups) for scene in official_scenes
    )
    assert count_structures(scene.to_prompt() for scene in scenes) == count_structures(official_prompts * 25)
    assert caplog.text == ""
    use_counts = Counter(attribute for scene in scenes for group in scene.groups for attribute in group.attributes)
    assert max(use_counts[word] for word in ATTRIBUTES) < 1.2 * min(use_counts[word] for word in ATTRIBUTES)


def test_command_is_seeded_and_never_overwrites(write_prompts):
    assert (
        write_prompts("--count", 64, "--out", "long.jsonl")[0]
        == write_prompts("--count", 16, "--out", "short.jsonl")[0]
        == 0
    )
    prompts = load_prompts("long.jsonl")
    assert [prompt.atomicity for prompt in prompts] == list(range(3, 11)) * 8
    assert prompts == [parse_scene(prompt.text).to_prompt() for prompt in prompts]
    assert write_prompts("--count", 16, "--out", "short.jsonl")[0] == 0
    status, _, err = write_prompts("--count", 16, "--out", "short.jsonl", "--seed", 1)
    assert status == 2 and "has different contents" in err and load_prompts("short.jsonl") == prompts[:16]


def test_held_out_words_never_occur(write_prompts):
    held_out = ["Zebras", "glass", "on top of", "seven", "chasing"]
    assert write_prompts("--count", 800, "--out", "out.jsonl", "--hold-out", *held_out)[0] == 0
    text = Path("out.jsonl").read_text()
    assert {word for word in WORDS if word not in text} == {"zebra", "glass", "on top of", "seven", "chasing"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--count", 8, "--hold-out", "zebr"], "Can't hold out 'zebr'"),
        (["--count", 0], "at least 1"),
        (["--count", 8, "--hold-out", *OBJECTS], "fewer than 8 new prompts"),
    ],
)
def test_invalid_flags_are_rejected_without_output(write_prompts, flags, message):
    status, _, err = write_prompts("--out", "out.jsonl", *flags)
    assert status == 2 and message in err and not list(Path().iterdir())


def test_unofficial_prompt_file_is_rejected(run_cli, prompt_file):
    status, _, err = run_cli(training_prompts, "--count", 8, "--out", "out.jsonl", "--benchmark-data", prompt_file)
    assert status == 2 and "not the official 800" in err


def test_generator_exhausts_all_prompts_and_warns(caplog):
    official_scenes = parse_scenes("a red cat and a dog", "a cat and a dog and a cow", "a red cat under a red dog")
    hold_out = list_words_except("cat", "dog", "cow", "red")
    # The shapes have 6, 6 and 36 prompts, of which 1, 6 and 12 have the groups of one above.
    texts = [scene.to_prompt().text for scene in generate_training_scenes(official_scenes, 29, hold_out=hold_out)]
    assert len(set(texts)) == 29 and "a red dog and a cat" in texts and "a red dog behind a red cat" not in texts
    assert "atomicity 3 has no new prompt left" in caplog.text
    with pytest.raises(InputError, match="fewer than 30"):
        list(generate_training_scenes(official_scenes, 30, hold_out=hold_out))


def test_holding_out_verbs_preserves_atomicity_distribution(official_scenes, caplog):
    scenes = list(generate_training_scenes(official_scenes, 800, hold_out=VERBS))
    assert [scene.atomicity for scene in scenes] == list(range(3, 11)) * 100
    assert "the mix departs from the benchmark's" in caplog.text


@given(st.integers(0, 50), st.integers(0))
def test_lazy_shuffle_is_a_permutation(size, seed):
    assert sorted(_shuffle_range(size, random.Random(seed))) == list(range(size))
