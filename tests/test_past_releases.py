"""Compatibility with the files that releases 0.1.0 (commit 08f42be) and 0.2.0 (commit bf92d91) wrote.

fixtures/write_v1.py and fixtures/write_v2.py list the commands that wrote them.
"""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook

from aurora import train
from aurora.common.records import parse_record, to_json
from evals import architectures, compare, curve, evaluate, geneval2, model_card, regression, sweep
from evals.records.experiments import StudySummary
from evals.records.reading import read_run, read_sweep
from evals.records.summary import Caveat
from evals.reports.blocks import to_markdown
from evals.reports.sweep_report import build_sweep_report
from geneval2 import SoftTIFA

GENERATED_RUNS = ["runs/ckpt", "runs/pipeline", "runs/function"]
RUNS = [*GENERATED_RUNS, "runs/images", "runs/scores-soft", "runs/scores-binary"]
JUDGE_FLAGS = ["--judge", "judge", "--benchmark-data", "prompts.jsonl"]
CHECKPOINT_FLAGS = ["--ckpt", "ema0.999", "--run", "model", "--steps", 2, *JUDGE_FLAGS]
CURVE_FLAGS = ["--run", "interrupted", "--limit", 3, "--steps", 2, *JUDGE_FLAGS]
TRAINING_FLAGS = ["--preset", "smoke", "--checkpoint-every", "5", "--emas", "0.999"]
TRAINING_FLAGS += ["--model.denoiser.width", "16", "--model.denoiser.mlp-width", "16"]
KEYS_ADDED_IN_0_3 = {"benchmark", "metrics"}

only_version_1 = pytest.mark.parametrize("release", ["version_1"], indirect=True)
only_version_2 = pytest.mark.parametrize("release", ["version_2"], indirect=True)


@pytest.fixture(autouse=True, params=["version_1", "version_2"])
def release(request, isolated_working_directory):
    """Copy one release's files to the working directory."""
    shutil.copytree(request.getfixturevalue(request.param), Path(), dirs_exist_ok=True)
    return request.param


@pytest.fixture
def library_versions(release, monkeypatch):
    """Make cache keys use the library versions that wrote the files, so that an upgrade doesn't invalidate them."""
    versions = read_json("runs/ckpt/summary.json")["provenance"]["versions"]
    monkeypatch.setattr("aurora.common.hashing.version", versions.get)
    return versions


@pytest.fixture
def forward_calls():
    """The class name of every torch module that is called during the test."""
    names = []
    with register_module_forward_pre_hook(lambda module, _: names.append(type(module).__name__)):
        yield names


def read_json(path):
    return json.loads(Path(path).read_text())


def get_log_scores(run):
    return np.log([score for lists in run.scores for atoms in lists for score in atoms])


def get_cache_mtimes():
    paths = [*Path().rglob("*-seed*.png"), *Path().rglob("answers*.jsonl")]
    return {path: path.stat().st_mtime_ns for path in paths}


def remove_added_keys(record):
    return {key: value for key, value in record.items() if key not in KEYS_ADDED_IN_0_3}


@pytest.mark.slow
@pytest.mark.parametrize("directory", [*RUNS, "baseline"])
def test_run_directory_opens_with_every_field_and_image(directory):
    run = read_run(Path(directory))
    has_hard_scores = directory == "runs/scores-binary"
    expected = read_json(f"{directory}/summary.json") | ({"hard_scores": True} if has_hard_scores else {})
    assert remove_added_keys(run.summary) == expected
    assert len(run.record.caveats) == len(run.record.reasons)
    assert (Caveat.HARD_SCORES in run.record.caveats) == has_hard_scores
    if directory in GENERATED_RUNS:
        assert all(path.is_relative_to(directory) and Image.open(path).size for paths in run.images for path in paths)


@only_version_2
@pytest.mark.parametrize("directory", ["runs/twin", "runs/twin/twin", "runs/plain"])
def test_twin_and_plain_backend_runs_open_with_every_field(directory):
    assert remove_added_keys(read_run(Path(directory)).summary) == read_json(f"{directory}/summary.json")


@pytest.mark.slow
def test_run_directories_can_be_compared(run_cli):
    assert run_cli(compare, *GENERATED_RUNS, "runs/images")[0] == 0
    assert "differ in their protocol" in run_cli(compare, "runs/scores-soft", "runs/scores-binary")[2]


def test_run_directories_appear_in_model_card(run_cli):
    assert run_cli(model_card, "--card", "card.md", "--results", "runs")[0] == 0
    for directory in RUNS:
        origin = "as supplied" if "scores" in directory else "measured"
        assert f"{Path(directory).name} ({origin})" in Path("card.md").read_text()


@pytest.mark.slow
@only_version_1
def test_rerun_without_cache_keys_reproduces_scores_and_keeps_images(run_cli):
    before = read_run(Path("runs/ckpt"))
    status, _, err = run_cli(geneval2, *CHECKPOINT_FLAGS, "--seeds", 0, 1, "--out", "runs/ckpt")
    assert status == 0 and "cached images can't be reused, because an earlier version" in err
    np.testing.assert_allclose(get_log_scores(read_run(Path("runs/ckpt"))), get_log_scores(before), atol=0.05)
    assert all(path.exists() for paths in before.images for path in paths)


# runs/pipeline is absent: PIPELINE_VERSION was raised after 0.2.0, because some images depended on their batch.
RERUN_FLAGS = {
    "runs/ckpt": [*CHECKPOINT_FLAGS, "--seeds", 0, 1, "--against", "SDXL"],
    "runs/twin": [*CHECKPOINT_FLAGS, "--twin"],
    "runs/images": ["--images", "inputs/images", *JUDGE_FLAGS],
    "runs/plain": ["--images", "inputs/images", *JUDGE_FLAGS, "--backend", "plain"],
}


@pytest.mark.slow
@only_version_2
@pytest.mark.parametrize("directory", RERUN_FLAGS)
def test_rerun_generates_and_judges_nothing(run_cli, library_versions, forward_calls, directory):
    scores = read_run(Path(directory)).scores
    mtimes = get_cache_mtimes()
    status, _, err = run_cli(geneval2, *RERUN_FLAGS[directory], "--out", directory)
    assert status == 0, err
    assert forward_calls == []
    assert get_cache_mtimes() == mtimes
    assert read_run(Path(directory)).scores == scores


@only_version_2
def test_function_rerun_reuses_images_and_refusal(library_versions, forward_calls):
    def generate_images(prompts, seeds):
        pytest.fail(f"The function was called for {prompts}.")

    scores = read_run(Path("runs/function")).scores
    mtimes = get_cache_mtimes()
    judge = SoftTIFA("judge", "prompts.jsonl")
    run = evaluate(generate_images, "function", version="1", judge=judge, allow_refusals=True, out="runs/function")
    assert forward_calls == []
    assert get_cache_mtimes() == mtimes
    assert run.summary["refused"] == 1
    assert run.scores == scores


@only_version_2
@pytest.mark.parametrize(
    ("module", "flags"),
    [(sweep, ["--run", "model", "--steps", 2, "--cfg", 1, 4, *JUDGE_FLAGS, "--out", "sweep"]), (curve, CURVE_FLAGS)],
    ids=["sweep", "curve"],
)
def test_sweep_and_curve_reruns_generate_and_judge_nothing(run_cli, library_versions, forward_calls, module, flags):
    mtimes = get_cache_mtimes()
    status, _, err = run_cli(module, *flags)
    assert status == 0, err
    assert forward_calls == []
    assert get_cache_mtimes() == mtimes


@pytest.mark.slow
@only_version_2
def test_rerun_under_another_torch_version_misses_the_cache(run_cli, library_versions, forward_calls):
    """The control for the tests above: their instruments detect a cache miss."""
    library_versions["torch"] = "0.0.0"
    mtimes = get_cache_mtimes()
    assert run_cli(geneval2, *RERUN_FLAGS["runs/ckpt"], "--out", "runs/ckpt")[0] == 0
    assert "Denoiser" in forward_calls
    assert any(name.startswith("Qwen3VL") for name in forward_calls)
    assert get_cache_mtimes() != mtimes


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["baseline"], ["runs/pipeline", "--trust-remote-code"]], ids=["baseline", "export"])
def test_gate_passes_without_drift(run_cli, flags):
    status, out, _ = run_cli(regression, "--baseline", *flags)
    assert status == 0 and "must not drift" in out


def test_sweep_opens_with_every_field():
    record = read_sweep(Path("sweep"))
    stored = remove_added_keys(to_json(record))
    stored["ranking"] = [remove_added_keys(point) for point in stored["ranking"]]
    assert stored == read_json("sweep/sweep.json")
    assert "| CFG | 1.0 |" in to_markdown(build_sweep_report(record))
    for point in record.ranking:
        assert read_run(Path("sweep", point.directory_name)).record.metrics["gm"] == point.metrics["gm"]


@pytest.mark.slow
@only_version_1
def test_study_opens_with_every_field_and_is_not_retrained(run_cli, monkeypatch):
    before = read_json("study/summary.json")
    assert to_json(parse_record(StudySummary, before, "summary.json")) == before
    monkeypatch.setattr("evals.study.stages.run_in_subprocess", None)
    flags = ["--preset", "smoke", "--values", "dit-air", "uvit", "--seeds", 0, *JUDGE_FLAGS, "--out", "study"]
    assert run_cli(architectures, *flags)[0] == 0
    for name, variant in read_json("study/summary.json")["backbones"].items():
        expected = before["backbones"][name]
        assert variant["MSE"] == expected["MSE"]
        assert variant["GenEval 2 AM"]["value"] == pytest.approx(expected["GenEval 2 AM"]["value"], rel=0.02)


@pytest.mark.slow
def test_curve_keeps_point_of_deleted_checkpoint(run_cli):
    assert run_cli(curve, *CURVE_FLAGS)[0] == 0
    points = read_json("interrupted/geneval2/curve.json")["points"]
    assert [point["provenance"]["source"]["step"] for point in points] == [5, 7]


@pytest.mark.slow
def test_resumed_training_matches_uninterrupted_weights():
    train.main([*TRAINING_FLAGS, "--out", "interrupted"])
    references = list(Path("unbroken").glob("checkpoints/step-20/*.safetensors"))
    assert references
    for reference in references:
        resumed = load_file("interrupted" / reference.relative_to("unbroken"))
        for name, expected in load_file(reference).items():
            np.testing.assert_allclose(resumed[name], expected, atol=1e-3)  # Another CPU rounds differently.
    assert len(Path("interrupted/log.jsonl").read_text().splitlines()) == 20


@pytest.mark.slow
def test_shards_can_be_trained_on(caplog):
    caplog.set_level(logging.INFO)
    train.main(["--preset", "smoke", "--steps", "2", "--data", "shards", "--init", "interrupted", "--out", "tuned"])
    assert "Training on 23 images" in caplog.text
    assert Path("tuned/checkpoints/step-2").is_dir()
