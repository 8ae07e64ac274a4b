import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evals.checks.pairing import estimate_gap
from geneval2.scores.metrics import PromptScores
from geneval2.scores.significance import (
    compute_detectable_drop,
    compute_p_value,
    compute_replication_limits,
    run_holm_tests,
)


def make_scores(totals):
    totals = np.atleast_2d(totals)
    return PromptScores(totals, np.ones(totals.shape[1]), np.zeros(totals.shape[1]))


@given(st.integers(0, 10**6), st.integers(2, 60))
def test_paired_test_matches_scipy(seed, count):
    before, after = np.random.default_rng(seed).random((2, count))
    assert compute_p_value(make_scores(after).subtract_paired(make_scores(before))) == pytest.approx(
        stats.ttest_rel(after, before).pvalue
    )


def test_constant_difference_is_significant_unless_zero():
    assert [estimate_gap(make_scores([change] * 8)).is_significant for change in (0, 0.25, -0.25)] == [
        False,
        True,
        True,
    ]
    assert compute_p_value(make_scores([-0.5])) == 1


@pytest.mark.slow
def test_detectable_drop_has_90_percent_power():
    noise = np.random.default_rng(0).normal(0, 0.1, (600, 32))
    drop = np.mean([compute_detectable_drop(make_scores(row)) for row in noise[:100]]) / 100
    assert np.mean([estimate_gap(make_scores(row - drop)).is_significant for row in noise]) == pytest.approx(
        0.9, abs=0.04
    )


def test_holm_steps_down_and_stops():
    noise = np.tile([1.0, -1.0], 8)

    def run_tests(*p_values):
        return run_holm_tests([make_scores(noise + stats.t.isf(p / 2, 15) * stats.sem(noise)) for p in p_values])

    assert run_tests(0.04, 0.01, 0.02) == [True, True, True]
    assert run_tests(0.04, 0.01, 0.03) == [False, True, False]


def test_replicates_exclude_variance_across_prompts():
    rng = np.random.default_rng(0)
    totals = rng.random(800) + rng.normal(0, 0.1, (4, 800))
    rare_success_variance = 2 * (100 / 800) ** 2

    def compute_replication_error(scores, replicates=None):
        tolerance, _ = compute_replication_limits(scores, 0.05, replicates)
        return tolerance / 1.96

    quarter = make_scores(totals[:2, :200])
    assert compute_replication_error(make_scores(totals[0]), quarter) == pytest.approx(
        np.sqrt((100 / 800 + rare_success_variance) * 2), rel=0.1
    )
    assert compute_replication_error(make_scores(totals)) == pytest.approx(
        np.sqrt((100 / 800 + rare_success_variance) * 1.25), rel=0.03
    )
    assert compute_replication_error(make_scores(totals[0])) == pytest.approx(
        np.sqrt(2) * 100 * stats.sem(totals[0]), rel=0.03
    )
