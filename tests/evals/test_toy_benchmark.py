"""A benchmark that is defined in this file alone works with every command."""

import csv
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import override

import pytest
from huggingface_hub import ModelCard

from evals import compare, evaluate, geneval2, model_card, regression, report, sweep, table
from evals.records.reading import read_run, read_sweep
from geneval2 import Atom, Prompt, SoftTIFA
from geneval2.benchmarks import BENCHMARKS
from geneval2.benchmarks.base import Benchmark, PublishedResult
from geneval2.judges.image_queue import ImageTransform
from geneval2.prompts.files import hash_prompts, to_jsonl
from geneval2.scores.metrics import PromptScores
from tests import tiny

PROMPTS = [
    Prompt(f"kite number {index}", None, (Atom("Is there a kite?", "Yes"), Atom("Is it raining?", "No")))
    for index in range(40)
]
GENERATOR_CODE = """
from tests import tiny

calls = []

def generate(prompts, seeds, steps=1):
    calls.extend(prompts)
    return [tiny.make_image(sum(prompt.encode()) + seed + 1000 * steps) for prompt, seed in zip(prompts, seeds)]
"""


class ToyBenchmark(Benchmark):
    """Scores an image by its worst answer."""

    name = "toy"
    title = "Toy"
    headline_metrics = {"score": "Worst answer"}  # noqa: RUF012
    prompts_sha256 = hash_prompts(PROMPTS)

    @override
    def load_official_prompts(self):
        return PROMPTS

    @override
    def compute_metrics(self, prompts, scores):
        return {"score": PromptScores.from_image_scores([list(map(min, lists)) for lists in scores])}

    @override
    def load_published_results(self):
        return [PublishedResult(name="Reference", source="a paper", metrics={"score": 80.0}, featured=True)]


@pytest.fixture(autouse=True)
def toy_benchmark(monkeypatch):
    monkeypatch.setitem(BENCHMARKS, "toy", ToyBenchmark())


@pytest.fixture
def run_command(run_cli):
    """Run a command, check its exit status and that it never mentions GenEval 2, and return its stdout."""

    def run_checked(module, *flags, expected_status=0):
        status, out, err = run_cli(module, *flags)
        assert status == expected_status, err
        reports = [path.read_text() for path in Path().rglob("*.md")]
        assert not re.findall(r"\b(?:GM|AM|TIFA|GenEval)\b", "\n".join([out, err, *reports]))
        return out

    return run_checked


@pytest.fixture
def generator_flags(write_module, tiny_judge):
    write_module(GENERATOR_CODE)
    flags = ["--benchmark", "toy", "--judge", tiny_judge, "--limit", 8]
    return [*flags, "--generator", "my_model:generate", "--generator-version", "v1"]


@pytest.fixture
def supplied_runs(run_command):
    """Write the runs good/ and bad/, which score 80 and 40."""
    for name, score in {"good": 0.8, "bad": 0.4}.items():
        Path(f"{name}.json").write_text(json.dumps([[0.9, score + 0.01 * (-1) ** index] for index in range(40)]))
        run_command(geneval2, "--benchmark", "toy", "--scores", f"{name}.json", "--against", "Reference", "--out", name)


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.slow
def test_run_stores_only_its_metric(run_command, generator_flags):
    assert "Worst answer" in run_command(geneval2, *generator_flags, "--out", "out")
    summary = read_json("out/summary.json")
    expected = 100 * fmean(map(min, read_json("out/score_lists.json")))
    assert summary["benchmark"] == "toy"
    assert list(summary["metrics"]) == ["score"]
    assert summary["metrics"]["score"]["value"] == pytest.approx(expected)
    assert "gm" not in summary
    assert read_run(Path("out")).metrics() == {"toy/score": pytest.approx(expected)}


@pytest.mark.slow
def test_run_resumes(run_command, generator_flags):
    run_command(geneval2, *generator_flags, "--limit", 4, "--out", "out")
    run_command(geneval2, *generator_flags, "--out", "out")
    stored = {name: Path("out", name).read_text() for name in ("summary.json", "answers.jsonl")}
    run_command(geneval2, *generator_flags, "--out", "out")
    assert len(sys.modules["my_model"].calls) == len(stored["answers.jsonl"].strip().splitlines()) == 8
    assert stored == {name: Path("out", name).read_text() for name in stored}


@pytest.mark.slow
def test_gate_reruns_baseline(run_command, generator_flags):
    run_command(geneval2, *generator_flags, "--out", "baseline")
    assert "Toy gate: passed" in run_command(regression, "--baseline", "baseline")


@pytest.mark.slow
def test_sweep_ranks_by_its_metric(run_command, generator_flags):
    assert "Worst answer" in run_command(sweep, *generator_flags, "--steps", 1, 2, "--out", "out")
    first, second = read_sweep(Path("out")).ranking
    assert first.metrics["score"].value > second.metrics["score"].value


def test_published_check_gives_verdict(run_command, supplied_runs):
    assert "Against Reference: consistent" in run_command(report, "good")
    assert read_json("bad/summary.json")["against"]["score"]["verdict"] == "inconsistent"


def test_compare_finds_drop(run_command, supplied_runs):
    assert "Worst answer" in run_command(compare, "good", "bad", "--out", "out")
    gap = read_json("out/comparison.json")["differences"]["bad"]["score"]
    assert (gap["value"], gap["real"]) == (pytest.approx(-40), True)


@pytest.mark.parametrize("flags", [[], ["--max-drop", 20, "--metric", "score"]])
def test_gate_fails_only_on_drop(run_command, supplied_runs, flags):
    out = run_command(regression, "--baseline", "good", "--candidate", "bad", *flags, expected_status=1)
    assert "FAILED (Worst answer drop)" in out
    run_command(regression, "--baseline", "bad", "--candidate", "good", *flags)


def test_table_ranks_runs_with_published_rows(run_command, supplied_runs):
    rows = list(csv.DictReader(run_command(table, "bad", "good", "--format", "csv").splitlines()))
    assert {row["model"]: float(row["score"]) for row in rows} == {"good": 80, "Reference": 80, "bad": 40}
    assert rows[-1]["model"] == "bad"
    for table_format in ("markdown", "latex"):
        assert "Worst answer" in run_command(table, "good", "--format", table_format)


def test_model_card_has_table_and_metadata(run_command, supplied_runs):
    run_command(model_card, "--card", "card.md", "--results", "good", "bad", "--model", "good")
    card = ModelCard(Path("card.md").read_text())
    [result] = card.data.eval_results
    assert (result.dataset_type, result.metric_type, result.metric_value) == ("toy", "score", 80)
    assert "Worst answer" in card.text and "bad (as supplied)" in card.text


def test_runs_of_different_benchmarks_are_not_mixed(run_cli, supplied_runs):
    Path("prompts.jsonl").write_text(to_jsonl(PROMPTS))
    assert run_cli(geneval2, "--scores", "bad.json", "--benchmark-data", "prompts.jsonl", "--out", "other")[0] == 0
    assert "different benchmarks" in run_cli(compare, "good", "other")[2]
    assert run_cli(regression, "--baseline", "good", "--candidate", "other")[0] == 2
    rows = csv.DictReader(run_cli(table, "good", "other", "--published", "none", "--format", "csv")[1].splitlines())
    cells = [(row["Toy"], bool(row["GenEval 2 GM (40 custom prompts)"])) for row in rows]
    assert cells == [("80.0", False), ("", True)]


def test_judge_gets_preprocessed_images_and_questions(monkeypatch, tiny_judge):
    class PreprocessingBenchmark(ToyBenchmark):
        @override
        def build_questions(self, prompt):
            return tuple(replace(atom, instruction="Reply briefly.") for atom in prompt.atoms)

        image_transform = ImageTransform("rotated", lambda image: image.rotate(90))

    benchmark = PreprocessingBenchmark()
    monkeypatch.setitem(BENCHMARKS, "toy", benchmark)
    judge = SoftTIFA(tiny_judge)
    image = tiny.make_image(0)
    run = evaluate(lambda prompts: [image] * len(prompts), benchmark="toy", judge=judge, limit=1)
    [prompt] = run.prompts
    [expected] = judge.score([image.rotate(90)], [replace(prompt, atoms=benchmark.build_questions(prompt))])
    assert run.scores[0][0] == pytest.approx(expected.atoms, rel=1e-4)
