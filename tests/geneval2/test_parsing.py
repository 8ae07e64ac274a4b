import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geneval2.benchmarks.geneval2.grammar import ATOMICITIES, create_twin_prompts, parse_scene
from geneval2.synthetic.grammar import sample_scene


def test_official_prompts_parse_to_official_questions(official_prompts):
    assert [parse_scene(prompt.text).to_prompt() for prompt in official_prompts] == official_prompts


@given(st.integers(0), st.sampled_from(ATOMICITIES))
def test_scene_and_twin_round_trip_through_text(seed, atomicity):
    scene = sample_scene(random.Random(seed), atomicity)
    [twin] = create_twin_prompts([scene.to_prompt()])
    assert parse_scene(scene.to_prompt().text) == scene
    assert parse_scene(twin.text).to_prompt() == twin


def test_each_attribute_gets_a_question():
    prompt = parse_scene("two glass pink cows under a car").to_prompt()
    assert [atom.question for atom in prompt.atoms[1:3]] == ["Are the cows glass?", "Are the cows pink?"]
    assert prompt.atomicity == 6
    [twin] = create_twin_prompts([prompt])
    assert [len(group.attributes) for group in parse_scene(twin.text).groups] == [2, 0]


@pytest.mark.parametrize(
    "text",
    [
        *("", "a", "cat", "a cats", "two cat", "one cat", "eight cats", "2 cats", "an elephant", "two sheep"),
        *("A cat", "a cat.", "a  cat", " a cat", "a cat\n", "a unicorn", "a fluffy cat", "a red red cat"),
        *("a cat and", "a cat, and a dog", "a cat near a dog", "a cat and a dog under a car", "a cat, under a dog"),
        "a cat and a dog and a cow and a pig",
        "a red cat and a blue cat",  # Which cat would "Is the cat red?" mean?
        "a car chasing a dog",
        "a red panda",  # It mixes the two vocabularies.
    ],
)
def test_text_outside_grammar_has_no_scene(text):
    assert parse_scene(text) is None
