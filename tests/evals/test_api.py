import json
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from aurora.common.distributed import DistributedContext
from evals import evaluate, load_run
from evals.records.reading import read_run
from evals.run.flags import BenchmarkOptions
from geneval2 import InputError, SoftTIFA, load_prompts
from geneval2.benchmarks import get_benchmark
from geneval2.judges.backends import PackedBackend
from tests import tiny


@pytest.mark.slow
def test_in_memory_images_match_official_scores(reference_data, oracle_judge):
    paths = json.loads((reference_data / "oracle/image_paths.json").read_text())
    texts = [prompt.text for prompt in load_prompts(reference_data / "oracle/benchmark.jsonl")]
    images = [Image.open(reference_data / "oracle" / paths[text]) for text in texts]
    scores = SoftTIFA(oracle_judge, reference_data / "oracle/benchmark.jsonl").score(images, texts)
    expected = np.concatenate(json.loads((reference_data / "oracle/expected/soft_tifa.json").read_text()))
    np.testing.assert_allclose(np.log(np.concatenate([s.atoms for s in scores])), np.log(expected), atol=1e-4, rtol=0)


def test_score_accepts_all_image_types_without_side_effects(judge, prompt_file, monkeypatch):
    prompts = load_prompts(prompt_file)[:2]
    images = [tiny.make_image(0), tiny.make_image(1)]
    state = torch.get_rng_state()
    loads = []
    load = PackedBackend.load_judge
    monkeypatch.setattr(PackedBackend, "load_judge", lambda *args: loads.append(None) or load(*args))
    expected = judge.score(images, prompts)
    array = np.stack(images)
    tensor = (torch.from_numpy(array).permute(0, 3, 1, 2) / 255).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert judge.score(tensor, prompts) == judge.score(array, [p.text for p in prompts]) == expected
    assert len(loads) == 1 and torch.get_rng_state().equal(state) and list(Path().iterdir()) == [Path(prompt_file.name)]
    assert expected[0].gm == pytest.approx(np.prod(expected[0].atoms) ** (1 / len(prompts[0].atoms)))
    for invalid_images, texts, message in [
        (tensor * 2 - 1, prompts, "floats from 0 to 1"),
        (tensor * torch.nan, prompts, "nan"),
        (tensor[:, :2], prompts, "shape"),
        (images, prompts[:1], "a prompt for each"),
        (images, ["a prompt of my own"] * 2, "no questions"),
    ]:
        with pytest.raises(InputError, match=message):
            judge.score(invalid_images, texts)


@pytest.mark.slow
def test_evaluate_reuses_images_only_for_the_same_version(judge):
    calls = []
    offset = 0

    def generate_images(prompts, seeds):
        calls.extend(seeds)
        return [tiny.make_image(seed + offset) for seed in seeds]

    def run_evaluate(**options):
        return evaluate(generate_images, "mine", judge=judge, limit=3, seeds=[0, 1], out="out", **options)

    first = run_evaluate()
    assert len(set(calls)) == 6 and read_run(Path("out")).summary == first.summary and Path("out/report.html").exists()
    direct = [score.gm for paths in first.images for score in judge.score(paths, first.prompts)]
    assert first.summary["gm"]["value"] == pytest.approx(100 * np.mean(direct), rel=1e-4)
    offset = 1
    assert run_evaluate().scores != first.scores and len(calls) == 12
    assert run_evaluate(version="a").scores == run_evaluate(version="a").scores and len(calls) == 18
    with torch.autocast("cpu", torch.bfloat16):
        inside = evaluate(generate_images, judge=judge, limit=3, seeds=[0, 1], out="other")
    assert inside.scores == read_run(Path("out")).scores
    with pytest.raises(InputError, match="3 images for 3 prompts"):
        evaluate(lambda prompts: [tiny.make_image(0)], judge=judge, limit=3)


@pytest.mark.slow
def test_single_seed_function_may_reuse_its_output_file(judge):
    def generate_in_memory(prompts, seed):
        return [tiny.make_image(seed)]

    def generate_to_file(prompts, seed):
        tiny.make_image(seed).save("latest.png")
        return ["latest.png"]

    assert (
        evaluate(generate_to_file, judge=judge, limit=3).scores
        == evaluate(generate_in_memory, judge=judge, limit=3).scores
    )


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["first-token", "whole-answer"])
def test_answer_rule_defaults_to_the_benchmark_rule(tiny_judge, prompt_file, monkeypatch, rule):
    monkeypatch.setattr(get_benchmark(), "answer_rule", rule)
    run = evaluate(lambda prompts: [tiny.make_image(0)], judge=tiny_judge, benchmark_data=prompt_file, limit=1)
    assert run.provenance.judge.answer_rule == rule
    options = BenchmarkOptions(judge=str(tiny_judge))
    assert options.create_judge(DistributedContext()).spec.answer_rule == rule
    assert replace(options, answer_rule="first-token").resolve_judge().answer_rule == "first-token"


def test_import_and_load_run_do_not_load_torch(version_1):
    code = (
        "import sys; from geneval2 import SoftTIFA; from evals import evaluate, load_run; load_run(sys.argv[1]).atoms()"
    )
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", version_1 / "runs/ckpt"], check=True
    )


def test_load_run_returns_what_evaluate_returned(prompt_file, monkeypatch):
    def run_evaluate(seeds):
        def generate_images(prompts, seeds):
            return [tiny.make_image(seed) for seed in seeds]

        def judge_image(image, questions):
            return [0.5] * len(questions)

        options = {"benchmark_data": prompt_file, "limit": 2, "out": "out", "version": "1"}
        return evaluate(generate_images, judge=judge_image, seeds=seeds, **options)

    monkeypatch.setattr("evals.run.pipeline.write_run_report", None)
    run = run_evaluate([0, 1])
    loaded = load_run("out")
    assert loaded == run
    assert loaded.summary == run.summary
    assert abs(datetime.now(UTC) - datetime.fromisoformat(run.summary["date"])) < timedelta(minutes=5)

    monkeypatch.setattr("evals.records.writing.format_current_time", lambda: "2100-01-01T00:00:00Z")
    assert run_evaluate([0, 1]).summary["date"] == run.summary["date"]
    assert run_evaluate([0]).summary["date"] == "2100-01-01T00:00:00Z"
    with pytest.raises(InputError, match="not a finished run"):
        load_run("absent")


@pytest.mark.parametrize("release", ["version_1", "version_2"])
def test_load_run_reads_earlier_releases(request, release):
    directory = request.getfixturevalue(release) / "runs/ckpt"
    run = load_run(directory)
    assert run.metrics()["geneval2/gm"] == json.loads((directory / "summary.json").read_text())["gm"]["value"]
    assert len(run.atoms()) == sum(len(atoms) for lists in run.scores for atoms in lists)
    assert "date" not in run.summary
