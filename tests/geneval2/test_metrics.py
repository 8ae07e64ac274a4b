import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geneval2.benchmarks.geneval2.metrics import AM, GM, compute_metrics
from geneval2.prompts.schema import Atom, Prompt
from geneval2.scores.metrics import PromptScores, estimate_interval
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

PROMPTS = generate_prompts(24)


def test_metrics_match_worked_example():
    count = Atom("How many?", "one", "count")
    presence = Atom("Any?", "Yes", "object")
    prompts = [Prompt("a", 3, (count, presence)), Prompt("b", 4, (count, count, count, presence))]
    values = {
        metric: prompt_scores.value
        for metric, prompt_scores in compute_metrics(prompts, [[[0.25, 1], [0, 1, 1, 1]]]).items()
    }
    assert values == pytest.approx(
        {
            GM: 25,  # One zero atom sets its prompt's GM to 0: there is no floor.
            AM: 68.75,
            "skills/object": 100,
            "skills/count": 56.25,
            "atomicity/3": 50,
            "atomicity/4": 0,
        }
    )


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_seeds_are_averaged_after_the_geometric_mean(seed):
    scores = [tiny.make_scores(PROMPTS, seed + index) for index in range(3)]
    result = compute_metrics(PROMPTS, scores)
    expected = 100 * statistics.mean(math.prod(atoms) ** (1 / len(atoms)) for lists in scores for atoms in lists)
    assert result[GM].value == pytest.approx(expected)
    assert result[GM].value <= result[AM].value
    for metric, prompt_scores in result.items():
        assert prompt_scores.value == pytest.approx(
            statistics.mean(compute_metrics(PROMPTS, [s])[metric].value for s in scores)
        )


def test_intervals_are_seeded_and_cluster_by_prompt():
    once, twice = (compute_metrics(PROMPTS, [tiny.make_scores(PROMPTS, 0)] * copies) for copies in (1, 2))
    for metric, prompt_scores in once.items():
        result = estimate_interval(prompt_scores)
        assert result == estimate_interval(twice[metric])
        assert 0 <= result.low < result.value < result.high <= 100


def test_single_prompt_and_constant_scores_have_degenerate_intervals():
    single = estimate_interval(PromptScores(np.array([[0.4]]), np.ones(1), np.zeros(1)))
    assert (single.low, single.high) == (0, 100)
    flat = estimate_interval(PromptScores(np.full((1, 30), 0.5), np.ones(30), np.zeros(30)))
    assert (flat.low, flat.value, flat.high) == (50, 50, 50)
