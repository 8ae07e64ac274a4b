"""Dependencies between the questions of a custom prompt file."""

import json
from pathlib import Path

import pytest

from aurora.common.errors import InputError
from geneval2 import ImageScore, load_prompts
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.schema import parse_prompt

RECORD = {
    "prompt": "a bright red kite",
    "vqa_list": [["Is there a kite?", "Yes"], ["Is it red?", "Yes"], ["Is the red bright?", "Yes"]],
}
CHAIN = parse_prompt(RECORD | {"dependency": [[0], [1], [2]]}, "the test")


@pytest.mark.parametrize(
    "keys",
    [
        {"dependency": [[], [1], [2]]},
        {"dependency": [None, 1, 2.0]},
        {"dependency": ["0", "1", " 2"]},
        {"dependency": {"3": [2], "2": [1]}},
        {"Dependencies": "[[0], [1], [2]]"},
        CHAIN.to_record(),
    ],
)
def test_dependency_formats_give_the_same_parents(keys):
    assert [atom.parents for atom in parse_prompt(RECORD | keys, "line 1").atoms] == [(), (0,), (1,)]


@pytest.mark.parametrize(
    ("dependency", "message"),
    [
        ([[0], [1]], "has 3 questions"),
        ({"0": [], "1": [0]}, "has 3 questions"),
        ([[], [0], [1]], "from 0"),
        ([[0], [0], [0, 1]], "from 0"),
        ([[0], [4], [1]], "question 2 depends on question 4"),
        ([[0], [-1], [1]], "Expected question numbers"),
        ([[0], [True], [1]], "Expected question numbers"),
    ],
)
def test_invalid_dependency_is_rejected(dependency, message):
    with pytest.raises(InputError, match=message):
        parse_prompt(RECORD | {"dependency": dependency}, "line 1")


@pytest.mark.parametrize(
    ("name", "metric", "expected"), [("geneval2", "am", 40), ("oneig-alignment", "score", 100 / 3), ("dpg", "score", 0)]
)
def test_failed_parent_limits_its_children(name, metric, expected):
    metrics = get_benchmark(name).compute_metrics([CHAIN], [[[0.2, 0.9, 0.8]]])
    assert metrics[metric].value == pytest.approx(expected)


def test_image_score_applies_dependencies():
    assert ImageScore(CHAIN, (0.2, 0.9, 0.8)).am == pytest.approx(0.4)


def test_category_ignores_case():
    prompt = parse_prompt(RECORD | {"ID": 7, "Category": " Toys"}, "line 1")
    assert (prompt.id, prompt.category) == ("7", "toys")


def test_geneval2_ignores_id_and_category():
    Path("prompts.jsonl").write_text(json.dumps(RECORD | {"id": {"any": 1}, "category": "toys", "dependency": None}))
    assert [prompt.to_record() for prompt in load_prompts("prompts.jsonl")] == [RECORD]
