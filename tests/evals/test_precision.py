"""Rounded, hard and duplicated scores, which carry less information than they appear to."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evals import compare, evaluate, geneval2
from evals.checks.published import check_against_published, find_published
from evals.records.reading import read_summary
from geneval2 import InputError, SoftTIFA
from geneval2.benchmarks import get_benchmark
from geneval2.scores.score_lists import has_duplicate_seeds, is_duplicate
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

SDXL = find_published(get_benchmark(), "SDXL")


def map_scores(convert, lists):
    return [[float(convert(score)) for score in scores] for scores in lists]


@pytest.fixture
def sd35_scores(reference_data):
    return json.loads((reference_data / "geneval2/sd35_large_score_lists.json").read_text())


@pytest.fixture
def aggregate_scores(run_cli, reference_data):
    def run_command(out, *seeds):
        files = [Path(f"{out}-{number}.json") for number in range(len(seeds))]
        for file, lists in zip(files, seeds, strict=True):
            file.write_text(json.dumps(lists))
        flags = ["--benchmark-data", reference_data / "geneval2/geneval2_data.jsonl", "--against", "SDXL"]
        return run_cli(geneval2, "--scores", *files, *flags, "--out", out)

    return run_command


@pytest.mark.slow
def test_zero_scores_message_lists_every_possible_cause(aggregate_scores, sd35_scores):
    with_zero = [[0.0, *sd35_scores[0][1:]], *sd35_scores[1:]]
    status, out, _ = aggregate_scores("hosted", with_zero)
    assert status == 0
    assert all(text in out for text in ("lower bounds", "rounding", "top-k", "failed requests"))


@pytest.mark.slow
def test_rounded_scores_make_only_gm_a_lower_bound(aggregate_scores, run_cli, sd35_scores, monkeypatch):
    published = replace(SDXL, metrics={"gm": 22.6, "am": 70.2})
    monkeypatch.setattr(get_benchmark(), "load_published_results", lambda: [published])
    assert aggregate_scores("exact", sd35_scores)[0] == 0 and not read_summary(Path("exact")).lower_bounds
    status, out, _ = aggregate_scores("rounded", map_scores(lambda score: round(score, 4), sd35_scores))
    against = read_summary(Path("rounded")).against
    assert status == 0 and "at least 19.80" in out and "70.18 [" in out
    assert against.verdict == against.metrics["gm"].verdict == "not comparable"
    assert against.metrics["am"].verdict == "consistent"

    stored = json.loads(Path("rounded/summary.json").read_text())
    for key in ("gm_is_lower_bound", "lower_bounds", "benchmark", "metrics"):  # Release 0.1.0 wrote none of these.
        assert stored.pop(key)
    Path("rounded/summary.json").write_text(json.dumps(stored))
    assert run_cli(compare, "exact", "rounded", "--out", "both")[0] == 0
    gaps = json.loads(Path("both/comparison.json").read_text())["differences"]["rounded"]
    assert gaps["gm"]["value"] < -2 and not any(gap["real"] for gap in [gaps["gm"], *gaps["atomicity"].values()])


def test_duplicate_or_hard_scores_are_rejected_as_seeds(aggregate_scores, sd35_scores):
    status, _, error = aggregate_scores("copy", sd35_scores, map_scores(lambda score: round(score, 8), sd35_scores))
    assert status == 2 and "same contents" in error
    status, _, error = aggregate_scores("mixed", sd35_scores, map_scores(lambda score: score > 0.5, sd35_scores))
    assert status == 2 and "different methods" in error


LOSSY_CONVERSIONS = [
    *(lambda score, decimals=decimals: round(score, decimals) for decimals in (2, 4, 8)),
    lambda score: f"{score:.3g}",
    np.float32,
    lambda score: torch.tensor(score).bfloat16(),
]


@given(st.integers(0, 1000), st.sampled_from(LOSSY_CONVERSIONS))
def test_duplicates_are_detected_at_any_precision(seed, convert):
    prompts = generate_prompts(16)
    first, second = tiny.make_scores(prompts, seed), tiny.make_scores(prompts, seed + 1)
    assert is_duplicate(first, map_scores(convert, first)) and is_duplicate(map_scores(convert, first), first)
    assert not is_duplicate(map_scores(convert, first), map_scores(convert, second))


@pytest.mark.slow
def test_near_duplicate_seeds_do_not_narrow_tolerance(reference_data, sd35_scores, make_run, official_prompts):
    files = sorted(reference_data.glob("geneval2/five_seeds/score_lists.*"))
    assert not has_duplicate_seeds([json.loads(file.read_text()) for file in files])

    def get_detectable_effect(name, *seeds):
        return check_against_published(make_run(name, official_prompts, seeds), SDXL).metrics["gm"].detectable

    judged_again = map_scores(lambda score: score**1.05, sd35_scores)
    assert get_detectable_effect("twice", sd35_scores, judged_again) == pytest.approx(
        get_detectable_effect("once", sd35_scores), rel=0.05
    )


@pytest.mark.slow
def test_function_ignoring_seeds_counts_as_one_seed(tiny_judge, prompt_file):
    def generate_images(prompts, seeds):
        return [tiny.make_image(sum(prompt.encode())) for prompt in prompts]

    run = evaluate(generate_images, judge=SoftTIFA(tiny_judge, prompt_file), seeds=[0, 1], limit=4)
    assert run.record.seeds_repeat and run.record.images.identical == 8
    assert "count as one seed" in (run.folder / "report.md").read_text()


@pytest.mark.slow
def test_every_function_signature_gets_same_seeds(tiny_judge, prompt_file):
    def make_images(seeds):
        return [tiny.make_image(seed) for seed in seeds]

    class Module(torch.nn.Module):
        def forward(self, prompts, seeds=None):
            return make_images(seeds or [0] * len(prompts))

    judge = SoftTIFA(tiny_judge, prompt_file)
    expected = evaluate(lambda prompts, seeds: make_images(seeds), judge=judge, limit=2).scores
    for generate_images in (
        Module(),
        lambda prompts, seed=0: make_images([seed]),
        lambda prompts, **kwargs: make_images(kwargs["seeds"]),
    ):
        assert evaluate(generate_images, judge=judge, limit=2).scores == expected
    with pytest.raises(InputError, match="never get the run's seeds"):
        evaluate(lambda prompts, generator=None, **kwargs: [], judge=judge)
    for seeds in (3, "01", [0.5], [1, 1]):
        with pytest.raises(InputError, match="different integers"):
            evaluate(Module(), judge=judge, seeds=seeds)
