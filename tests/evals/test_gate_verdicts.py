"""The gate's verdict on finished runs, and its agreement with `compare`."""

import json
from pathlib import Path

import numpy as np
import pytest

from evals import compare, geneval2, regression
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

PROMPTS = generate_prompts(400)


def create_scores(failure_rate, failed_score=1e-4):
    rng = np.random.default_rng(0)
    return [np.where(rng.random(len(prompt.atoms)) < failure_rate, failed_score, 0.99).tolist() for prompt in PROMPTS]


@pytest.fixture
def run_gate(run_cli):
    return lambda *flags: run_cli(regression, "--baseline", "base", "--candidate", "new", *flags)


@pytest.mark.slow
def test_max_drop_tests_gm_unless_metric_is_am(make_run, run_gate):
    make_run("base", PROMPTS, [create_scores(0)])
    make_run("new", PROMPTS, [create_scores(0.015)])
    status, out, _ = run_gate("--max-drop", 3)
    assert status == 1 and "FAILED (GM drop)" in out
    assert run_gate("--max-drop", 3, "--metric", "am")[0] == 0


def test_margin_above_baseline_score_is_rejected(make_run, run_gate):
    for name in ("base", "new"):
        make_run(name, PROMPTS, [create_scores(0.6)])
    status, _, err = run_gate("--max-drop", 20)
    assert status == 2 and "the baseline's GM is" in err
    assert run_gate("--max-drop", 20, "--metric", "am")[0] == 0


@pytest.mark.slow
def test_exact_zeros_do_not_hide_gm_drop(run_cli, run_gate):
    Path("prompts.jsonl").write_text("".join(json.dumps(prompt.to_record()) + "\n" for prompt in PROMPTS))
    for name, scores in {"base": create_scores(0), "new": create_scores(0.015, failed_score=0)}.items():
        Path(f"{name}.json").write_text(json.dumps(scores))
        run_cli(geneval2, "--scores", f"{name}.json", "--benchmark-data", "prompts.jsonl", "--out", name)
    status, out, _ = run_gate("--max-drop", 3)
    assert status == 1 and "gate: undecided" in out
    assert "| GM | 99.00 | at least" in run_gate()[1] and "GM is only a lower bound" in run_gate()[1]
    assert "--metric am" in run_cli(regression, "--baseline", "new", "--candidate", "base", "--max-drop", 3)[2]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_gate_fails_exactly_when_compare_finds_significant_drop(run_cli, make_run, run_gate, seed):
    prompts = PROMPTS[:40]
    make_run("base", prompts, [tiny.make_scores(prompts, seed)])
    make_run("new", prompts, [tiny.make_scores(prompts, seed + 10, scale=0.88)])
    assert run_cli(compare, "base", "new", "--out", "out")[0] == 0
    gaps = json.loads(Path("out/comparison.json").read_text())["differences"]["new"]
    heading = run_gate()[1].splitlines()[0]
    for metric in ("gm", "am"):
        assert gaps[metric]["real"] == (gaps[metric]["high"] < 0) == (f"{metric.upper()} drop" in heading)


@pytest.mark.slow
def test_gate_and_compare_agree_on_reference_seeds(run_cli, run_gate, reference_data):
    directory = reference_data / "geneval2/five_seeds"
    for name, seed in {"base": 4, "new": 1}.items():
        flags = [
            "--scores",
            directory / f"score_lists.seed{seed}.json",
            "--benchmark-data",
            directory / "benchmark.jsonl",
        ]
        assert run_cli(geneval2, *flags, "--out", name)[0] == 0
    assert "-0.63], which is significant" in run_cli(compare, "base", "new")[1]
    assert "FAILED (GM drop" in run_gate()[1]
