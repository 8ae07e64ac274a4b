import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from aurora.common.records import to_json
from evals import curve, geneval2, sweep
from evals.checks.pairing import rank_runs
from evals.records.reading import read_run, read_sweep
from evals.reports.blocks import to_terminal
from evals.reports.sweep_report import build_sweep_report
from geneval2.benchmarks.geneval2.metrics import GM
from geneval2.judges.backends import PackedBackend
from geneval2.synthetic.grammar import generate_prompts
from tests import processes, tiny


@pytest.mark.slow
@pytest.mark.real_plots("sweep")
def test_points_match_individual_runs_with_one_judge_load(run_cli, tiny_flags, monkeypatch):
    loads = []
    load_judge = PackedBackend.load_judge
    monkeypatch.setattr(PackedBackend, "load_judge", lambda *args: loads.append(1) or load_judge(*args))
    monkeypatch.setattr(PackedBackend, "fits_beside_generator", lambda _: False)  # Load it through `load_judge`.
    flags = [*tiny_flags, "--limit", 4, "--ckpt", "ema0.999"]
    status, out, _ = run_cli(sweep, *flags, "--step", 2, 10, "--cfg", 1, 4, 4, "--out", "out")
    ranking = json.loads(Path("out/sweep.json").read_text())["ranking"]
    values = [row["gm"]["value"] for row in ranking]
    assert (status, len(loads), len(set(values))) == (0, 1, 4) and values == sorted(values, reverse=True)
    assert "Demo" in out and Path("out/plots/sweep.png").exists()

    assert run_cli(geneval2, *flags, "--step", 2, "--cfg", 1, "--out", "alone")[0] == 0
    assert read_run(Path("alone")).scores == read_run(Path("out/ema0.999-step2-steps2-cfg1.0-shift1.5")).scores


@pytest.mark.slow
def test_distributed_sweep_matches_single_process(run_cli, tiny_flags):
    flags = ["--training-run", *tiny_flags[1:], "--ckpt", "ema0.999", "--cfg", 1, 4, "--step", 2, 10, "--batch-size", 1]
    process = processes.run_torchrun(2, "evals.sweep", *flags, "--out", "two")
    status, out, _ = run_cli(sweep, *flags, "--out", "one")
    assert (process.returncode, status) == (0, 0) and process.stdout == out, process.stderr

    points = [path.parent.name for path in Path("two").glob("*/answers.worker1.jsonl")]
    assert len(points) == 4
    for point in points:
        shared, single_process = (
            np.concatenate(read_run(Path(directory, point)).scores[0]) for directory in ("two", "one")
        )
        np.testing.assert_allclose(np.log(shared), np.log(single_process), atol=1e-4, rtol=0)


@pytest.mark.exhaustive
def test_curve_and_gate_shard_across_workers(run_cli, smoke_run, tiny_flags):
    def run_distributed(module, *flags):
        process = subprocess.run(
            processes.build_torchrun_command(2, module, *flags),
            env=os.environ | processes.LOOPBACK_ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    flags = ["--training-run", smoke_run, *tiny_flags[2:], "--limit", 2, "--batch-size", 1]
    assert run_distributed("evals.curve", *flags, "--out", "two") == run_cli(curve, *flags, "--out", "one")[1]
    assert run_cli(geneval2, "--ckpt", "raw", *tiny_flags, "--out", "base")[0] == 0
    assert run_distributed("evals.regression", "--baseline", "base").count("gate: passed") == 1
    assert len(list(Path().glob("runs/regression/*/answers*.jsonl"))) == 2


def test_ranking_marks_significant_differences(make_run):
    prompts = generate_prompts(48)
    points = [(ckpt, steps) for ckpt in ("ema0.99", "ema0.999") for steps in (20, 50)]
    runs = [
        make_run(
            f"{ckpt}-{steps}",
            prompts,
            [tiny.make_scores(prompts, seed, scale=steps / 50)],
            {"ckpt": ckpt, "settings": {"steps": steps}},
        )
        for seed, (ckpt, steps) in enumerate(points)
    ]
    result = to_json(rank_runs(runs, "gm"))
    assert [row["point"]["steps"] for row in result["ranking"]] == [50, 50, 20, 20]
    assert [row["beats"] for row in result["ranking"]] == [[3, 4], [3, 4], [], []]
    assert [row["gap"]["real"] for row in result["ranking"][1:]] == [False, True, True]
    cost = result["effects"]["steps"][1]
    values = [run.prompt_scores[GM].value for run in runs]
    assert cost["level"] == 20 and cost["gap"]["value"] == pytest.approx((sum(values[::2]) - sum(values[1::2])) / 2)
    assert cost["gap"]["real"] and not result["effects"]["ckpt"][1]["gap"]["real"]


@pytest.mark.slow
def test_runs_with_equal_names_stay_distinct(run_cli, tiny_run, tiny_flags, monkeypatch):
    shutil.copytree(tiny_run, "a/model")
    shutil.copytree(tiny_run, "b/model", ignore=shutil.ignore_patterns("step-10"))
    Path("b/model/checkpoints/step-2").rename("b/model/checkpoints/step-10")
    Path("link").symlink_to("a/model")
    flags = [*tiny_flags[2:], "--limit", 2, "--ckpt", "raw"]
    status, out, _ = run_cli(sweep, "--run", "a/model", "b/model", *flags)
    [directory] = Path("runs").iterdir()
    ranking = read_sweep(directory).ranking
    assert status == 0 and "Training run" in out
    assert sorted(entry.point["run"] for entry in ranking) == ["a/model", "b/model"]
    assert len({entry.weights for entry in ranking}) == len({entry.metrics["gm"] for entry in ranking}) == 2
    for entry in ranking:
        assert read_run(directory / entry.directory_name).provenance.source.run == entry.point["run"]

    monkeypatch.setattr("evals.sources.checkpoint.CheckpointSource.load_model", lambda *_: pytest.fail("Not cached."))
    assert run_cli(sweep, "--run", "b/model", "--run", "link", "--run", "a/model", *flags)[0] == 0
    assert list(Path("runs").iterdir()) == [directory]
    assert read_sweep(directory).ranking == ranking


@pytest.mark.parametrize(
    ("points", "expected_factors", "expected_note"),
    [
        ([("a", "raw", 10), ("b", "raw", 20)], ["run"], "Training step."),
        ([("a", "raw", 10), ("a", "ema0.9", 10), ("b", "raw", 10)], [], "Training run, Weights."),
    ],
)
def test_confounded_factors_get_no_effect(points, expected_factors, expected_note, make_run):
    prompts = generate_prompts(8)
    runs = [
        make_run(f"{label}-{ckpt}", prompts, [tiny.make_scores(prompts, seed)], {"ckpt": ckpt, "step": step})
        for seed, (label, ckpt, step) in enumerate(points)
    ]
    result = rank_runs(runs, "gm", [label for label, _, _ in points])
    assert list(result.effects) == expected_factors
    assert f"No effect is estimated for: {expected_note}" in to_terminal(build_sweep_report(result))


@pytest.mark.slow
def test_invalid_point_fails_before_generation(run_cli, tiny_flags):
    assert "two points" in run_cli(sweep, *tiny_flags, "--ckpt", "raw")[2]
    assert "no step 7" in run_cli(sweep, *tiny_flags, "--step", 10, 7)[2]
    assert not Path("runs").exists()
    assert " raw " in run_cli(sweep, *tiny_flags, "--limit", 1)[1]  # The default grid has the raw weights too.
