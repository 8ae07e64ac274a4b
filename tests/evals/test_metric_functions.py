"""--metric-function: values on any scale, their cache, and their place in runs, comparisons and tables."""

import csv
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy
import torch

from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from evals import compare, evaluate, geneval2, report, table
from evals.records.function_metrics import summarize_values
from evals.records.reading import read_run
from tests import tiny

USER_CODE = """
from pathlib import Path
from tests import tiny

calls = []

def generate(prompts, seeds, steps=1):
    return [tiny.make_image(seed, (64 + steps, 64)) for seed in seeds]

def judge(image, questions):
    return ["Yes"] * len(questions)

def score(image, prompt):
    calls.append(prompt)
    return -float(Path("weights.txt").read_text()) * image.width + len(prompt)
"""
NAME = "my_model:score"


@pytest.fixture
def run_metric(run_cli, write_module, prompt_file):
    """A function that evaluates with the given flags, and returns stdout and stderr."""
    write_module(USER_CODE)
    Path("weights.txt").write_text("10")
    flags = ["--generator", "my_model:generate", "--generator-version", 1, "--judge-function", "my_model:judge"]

    def run_evaluation(*extra_flags):
        status, out, err = run_cli(geneval2, *flags, "--benchmark-data", prompt_file, "--out", "out", *extra_flags)
        assert status == 0, err
        return out + err

    return run_evaluation


def get_value():
    return read_json(Path("out/summary.json"))["metrics"][NAME]["value"]


@pytest.mark.parametrize("scale", [1e-6, 1, -1e6])
def test_interval_follows_any_scale(scale):
    values = [3.0, 5.0, 4.0, 8.0, None]
    metric = summarize_values([[value and scale * value for value in values]], "checksum")
    margin = abs(scale) * scipy.stats.t.ppf(0.975, 3) * scipy.stats.sem(values[:4])
    assert (metric.low, metric.value, metric.high) == pytest.approx([5 * scale + k * margin for k in (-1, 0, 1)])
    assert summarize_values([[scale]], "checksum").interval is None


@pytest.mark.slow
def test_values_are_reported_compared_and_verified(run_metric, run_cli):
    out = run_metric("--metric-function", NAME)
    run = read_run(Path("out"))
    expected = [len(prompt.text) - 650 for prompt in run.prompts]
    assert run.function_values == {NAME: [expected]}
    assert get_value() == run.metrics()[f"geneval2/{NAME}"] == np.mean(expected)
    assert f"{get_value():.2f} [" in out and f"{get_value():.2f} [" in run_cli(report, "out")[1]

    run_metric("--metric-function", NAME, "--steps", 3, "--out", "wider")
    assert "-20.00 [-20.00, -20.00]" in run_cli(compare, "out", "wider", "--out", "comparison")[1]
    assert read_json(Path("comparison/comparison.json"))["differences"]["wider"][NAME]["value"] == pytest.approx(-20)
    rows = csv.DictReader(run_cli(table, "out", "wider", "--format", "csv")[1].splitlines())
    assert [float(row[NAME]) for row in rows] == pytest.approx([get_value(), get_value() - 20])
    assert f"$-${-get_value():.2f}" in run_cli(table, "out", "--format", "latex")[1]

    write_json(Path("out/metric_values.json"), {NAME: [[0.0, *expected[1:]]]})
    assert "doesn't give the figure" in run_cli(table, "out")[2]


@pytest.mark.slow
def test_cache_serves_only_the_same_function(run_metric, run_cli):
    run_metric("--metric-function", NAME)
    value = get_value()
    run_metric("--metric-function", NAME)
    assert len(sys.modules["my_model"].calls) == 8 + 4
    Path("weights.txt").write_text("20")
    assert "doesn't reproduce" in run_metric("--metric-function", NAME)
    assert get_value() == pytest.approx(value - 650)

    run_metric("--metric-function", NAME, "--metric-version", "v2", "--out", "labeled")
    assert "different versions" in run_cli(compare, "out", "labeled", "--out", "comparison")[2]


@pytest.mark.slow
def test_rerun_without_the_flag_keeps_the_metric_or_warns(run_metric):
    run_metric("--metric-function", NAME)
    expected = read_run(Path("out")).function_values
    run_metric("--judge-version", "another")
    assert read_run(Path("out")).function_values == expected
    assert f"have the metric {NAME}" in run_metric("--steps", 2)
    assert not read_run(Path("out")).function_values
    assert all(read_run(directory).function_values == expected for directory in Path("out/earlier").iterdir())


@pytest.mark.slow
def test_python_api_omits_refusals_and_rejects_invalid_values(prompt_file):
    def run_evaluation(metric):
        return evaluate(
            lambda prompts: [None, *(tiny.make_image(index) for index in range(len(prompts) - 1))],
            judge=lambda image, questions: ["Yes"] * len(questions),
            benchmark_data=prompt_file,
            limit=3,
            allow_refusals=True,
            metric_functions={"preference": metric},
        )

    run = run_evaluation(lambda image, prompt: torch.tensor([250.0]))
    assert run.function_values["preference"][0].count(None) == 1
    assert run.summary["metrics"]["preference"]["value"] == 250
    for value in (float("nan"), "1", None, np.ones(2)):
        with pytest.raises(InputError, match="one finite number"):
            run_evaluation(lambda image, prompt, value=value: value)
    with pytest.raises(InputError, match=r"must take \(image, prompt\)"):
        run_evaluation(lambda image: 1)
