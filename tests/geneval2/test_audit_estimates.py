import numpy as np
import pytest

from geneval2.scores.audit_estimates import GapVerdict, estimate_agreement, estimate_gap, estimate_score
from geneval2.scores.audit_sampling import LabelledSample, compute_inclusion_probabilities, draw_questions
from geneval2.scores.metrics import PromptScores, estimate_interval

ATOM_COUNTS = np.tile([2, 8], 200)
PROMPT_IDS = np.repeat(np.arange(len(ATOM_COUNTS)), ATOM_COUNTS)
WEIGHTS = 1 / (len(ATOM_COUNTS) * ATOM_COUNTS[PROMPT_IDS])
QUESTION_COUNT = len(WEIGHTS)


def generate_run(true_rate=0.6, false_accept_rate=0.1, seed=0):
    """Return the scores and labels of a run whose judge is unsure of half of its false accepts."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(QUESTION_COUNT) < true_rate).astype(float)
    is_false_accept = (labels == 0) & (rng.random(QUESTION_COUNT) < false_accept_rate)
    return np.where(is_false_accept, rng.choice([0.7, 1], QUESTION_COUNT), labels.clip(1e-6, 1 - 1e-6)), labels


def label_sample(scores, labels, size=200, seed=0):
    draw = draw_questions(scores, WEIGHTS, size, seed)
    return LabelledSample.from_draw(scores, draw, labels[draw.indices])


@pytest.mark.parametrize("size", [1, 200, QUESTION_COUNT - 1, QUESTION_COUNT, QUESTION_COUNT + 1])
def test_draw_has_exact_size(size):
    draw = draw_questions(generate_run()[0], WEIGHTS, size, seed=0)
    assert len(set(draw.indices)) == len(draw.indices) == min(size, QUESTION_COUNT)


def test_draw_frequencies_match_probabilities_at_every_position():
    scores, weights = np.array([0.5, 0.99, 1, 0, 1, 0]), np.array([3.0, 1, 1, 1, 2, 1])
    probabilities = compute_inclusion_probabilities(scores, weights, 3)
    indices = np.array([draw_questions(scores, weights, 3, seed).indices for seed in range(1000)])
    assert probabilities[0] == 1 > probabilities[1] > probabilities[2] > 0
    for column in indices.T:
        assert np.bincount(column) / 1000 == pytest.approx(probabilities / 3, abs=0.04)


def test_draw_depends_on_seed_and_scores():
    scores = generate_run()[0]
    indices = draw_questions(scores, WEIGHTS, 200, seed=0).indices
    assert draw_questions(scores, WEIGHTS, 200, seed=0).indices.tolist() == indices.tolist()
    assert np.isin(draw_questions(scores, WEIGHTS, 200, seed=1).indices, indices).mean() < 0.3
    assert np.isin(draw_questions(1 - scores, WEIGHTS, 200, seed=0).indices, indices).mean() < 0.3


@pytest.mark.parametrize("filled_count", [200, 60])
def test_estimate_is_unbiased_and_covers(filled_count):
    scores, labels = generate_run(false_accept_rate=0.4)
    truth = 100 * WEIGHTS @ labels
    estimates = []
    for seed in range(200):
        draw = draw_questions(scores, WEIGHTS, 200, seed)
        filled = np.where(np.arange(200) < filled_count, labels[draw.indices], np.nan)
        estimates.append(estimate_score(LabelledSample.from_draw(scores, draw, filled), WEIGHTS))
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(truth, abs=0.7)
    assert 0.91 <= np.mean([estimate.contains_value(truth) for estimate in estimates]) <= 0.99


def test_no_disagreement_gives_jeffreys_interval():
    scores = np.ones(QUESTION_COUNT)
    estimate = estimate_score(label_sample(scores, scores, size=100), WEIGHTS)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((100, 97.5, 100), abs=0.2)


def test_interval_covers_rare_confident_errors():
    rng = np.random.default_rng(0)
    scores = rng.choice([0, 0.5, 1], QUESTION_COUNT, p=[0.3, 0.01, 0.69])
    labels = (rng.random(QUESTION_COUNT) < 0.985 * scores).astype(float)
    estimates = [estimate_score(label_sample(scores, labels, seed=seed), WEIGHTS) for seed in range(200)]
    assert np.mean([estimate.contains_value(100 * WEIGHTS @ labels) for estimate in estimates]) >= 0.93


def test_subset_needs_a_label():
    sample = label_sample(*generate_run())
    is_undrawn = ~np.isin(np.arange(QUESTION_COUNT), sample.indices)
    assert estimate_score(sample, is_undrawn) is None
    assert estimate_agreement(sample, is_undrawn) is None
    is_undrawn[sample.indices[0]] = True
    estimate = estimate_score(sample, is_undrawn)
    assert estimate.high - estimate.low > 90


def test_interval_covers_selectively_skipped_errors():
    scores, labels = generate_run(false_accept_rate=0.6)
    sample = label_sample(scores, np.where(abs(scores - labels) > 0.5, np.nan, labels))
    estimate = estimate_score(sample, WEIGHTS)
    assert estimate.value > 100 * WEIGHTS @ labels + 15
    assert estimate.contains_value(100 * WEIGHTS @ labels)


def test_only_trailing_blanks_are_unreached():
    scores = generate_run()[0]
    labels = np.array([1, np.nan, 0, np.nan, np.nan, np.nan])
    sample = LabelledSample.from_draw(scores, draw_questions(scores, WEIGHTS, 6, 0), labels, np.arange(6) == 3)
    assert (sample.labelled_count, sample.skipped_count, sample.unreached_count) == (2, 2, 2)


def test_agreement_is_design_weighted():
    scores, labels = np.array([0.9, 0.9, 0.1, 0.1, 0.9]), np.array([1, 0, 0, 1, np.nan])
    sample = LabelledSample(scores, np.arange(5), np.array([0.1, 1, 0.25, 0.2, 0.5]), labels)
    agreement = estimate_agreement(sample, np.ones(5))
    assert agreement.agreement == pytest.approx(100 * 14 / 20)
    assert agreement.false_accept_rate == pytest.approx(100 * 1 / 5)
    assert agreement.false_reject_rate == pytest.approx(100 * 5 / 15)
    assert (agreement.label_count, agreement.false_accept_count, agreement.false_reject_count) == (4, 1, 1)


def test_census_gives_labellers_score_and_paired_interval():
    runs = [generate_run(0.7), generate_run(0.6, seed=1)]
    samples = [LabelledSample.from_census(*run) for run in runs]
    estimate = estimate_score(samples[0], WEIGHTS)
    assert estimate.low == estimate.high == pytest.approx(100 * WEIGHTS @ runs[0][1])
    differences = np.bincount(PROMPT_IDS, runs[0][1] - runs[1][1]) / ATOM_COUNTS
    expected = estimate_interval(PromptScores.from_image_scores([differences.tolist()]), lower_limit=-100)
    corrected = estimate_gap(samples[0], samples[1], WEIGHTS, WEIGHTS, PROMPT_IDS, PROMPT_IDS).corrected
    assert vars(corrected) == pytest.approx(vars(expected), abs=0.05)


@pytest.mark.parametrize(
    ("true_rate", "false_accept_rate", "size", "expected"),
    [
        (0.8, 0, 200, GapVerdict.SURVIVES),
        (0.5, 0.6, 200, GapVerdict.SHRINKS),
        (0.2, 0.8, 200, GapVerdict.REVERSED),
        (0.6, 0, 10, GapVerdict.UNDECIDED),
        (0.25, 0.35, 200, GapVerdict.REVEALED),
        (0.5, 0, 200, GapVerdict.NO_GAP),
    ],
)
def test_gap_verdict(true_rate, false_accept_rate, size, expected):
    first = label_sample(*generate_run(true_rate, false_accept_rate), size)
    second = label_sample(*generate_run(0.5, 0, seed=1), size)
    assert estimate_gap(first, second, WEIGHTS, WEIGHTS, PROMPT_IDS, PROMPT_IDS).verdict == expected
