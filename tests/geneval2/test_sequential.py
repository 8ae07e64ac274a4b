"""The error rates of the betting tests, exactly on small populations and by seeded simulation on large ones."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geneval2.benchmarks.geneval2.metrics import AM, GM
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.score_lists import read_score_lists
from geneval2.scores.sequential import (
    MarginTest,
    SequentialTestResult,
    find_trailing_points,
    has_positive_mean,
    list_gate_sizes,
)
from simulations.regressions import Scenario


def run_test(test, drops):
    outcomes = (test.run_interim_analysis(drops[:size]) for size in list_gate_sizes(len(drops)))
    return next(
        (outcome for outcome in outcomes if outcome != SequentialTestResult.UNDECIDED), SequentialTestResult.UNDECIDED
    )


def enumerate_orders(size, rare_count, rare_value, common_value):
    for indices in combinations(range(size), rare_count):
        values = np.full(size, common_value)
        values[list(indices)] = rare_value
        yield values


@pytest.mark.parametrize("failure_count", [1, 2, 3])
def test_false_pass_rate_is_bounded_over_all_orders(failure_count):
    size = 20
    test = MarginTest(np.ones(size), margin=failure_count / size)
    orders = list(enumerate_orders(size, failure_count, 1.0, 0.0))
    pass_rate = np.mean([test.is_below_margin(drops[:-1]) or test.is_below_margin(drops) for drops in orders])
    assert pass_rate <= 0.1


@pytest.mark.parametrize("loss_count", [2, 4])
def test_false_positive_rate_is_bounded_over_all_orders(loss_count):
    size = 16
    orders = enumerate_orders(size, loss_count, -1.0, loss_count / (size - loss_count))
    assert 0 < np.mean([has_positive_mean(values, size, alpha=0.5) for values in orders]) <= 0.5


def test_seed_noise_rarely_fails_small_baseline():
    rng = np.random.default_rng(0)
    pairs = rng.integers(2, size=(300, 2, 48)).astype(float)
    assert np.mean([run_test(MarginTest(a, 0.03), a - b) == SequentialTestResult.FAILED for a, b in pairs]) <= 0.05


@pytest.mark.parametrize(
    ("size", "expected"),
    [(16, SequentialTestResult.UNDECIDED), (64, SequentialTestResult.UNDECIDED), (200, SequentialTestResult.PASSED)],
)
def test_identical_scores_pass_only_on_large_baseline(size, expected):
    assert run_test(MarginTest(np.full(size, 0.8), 0.03), np.zeros(size)) == expected


def test_much_better_candidate_passes_on_small_baseline():
    assert run_test(MarginTest(np.full(16, 0.2), 0.03), np.full(16, -0.6)) == SequentialTestResult.PASSED


@given(st.integers(0, 10**6), st.integers(1, 60), st.floats(0.001, 0.9))
def test_extreme_scores_keep_capital_finite(seed, size, margin):
    baseline, candidate = np.random.default_rng(seed).integers(2, size=(2, size)).astype(float)
    with np.errstate(all="raise"):
        outcome = run_test(MarginTest(baseline, margin), baseline - candidate)
    assert outcome in list(SequentialTestResult)


def test_sweep_stops_only_trailing_point():
    scores = np.random.default_rng(0).random(64) * np.array([[1.0], [0.99], [0.2]])
    assert find_trailing_points(scores, 800, 3).tolist() == [False, False, True]


@pytest.fixture(scope="module")
def scenario(reference_data, official_prompts):
    scores = read_score_lists(reference_data / "geneval2/sd35_large_score_lists.json", PromptSubset(official_prompts))
    return Scenario(official_prompts, [scores], 60, np.random.default_rng(0))


@pytest.mark.parametrize(("pattern", "metric"), [("one word", AM), ("whole images", AM), ("scattered atoms", GM)])
def test_concentrated_drop_rarely_passes(scenario, pattern, metric):
    outcomes = [scenario.simulate_drop(pattern, False, metric, 0.03).outcome for _ in range(100)]
    assert outcomes.count(SequentialTestResult.PASSED) <= 14  # The limit of 10, and the sampling error of 100 trials.


def test_best_point_with_concentrated_gain_is_rarely_stopped(scenario):
    assert sum(scenario.is_best_point_stopped("whole images", False) for _ in range(100)) <= 5
