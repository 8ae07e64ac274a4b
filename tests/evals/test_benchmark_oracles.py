"""The main command against the outputs of OneIG-Bench's and DPG-Bench's official scripts."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from aurora.common.hashing import hash_file
from evals import geneval2
from evals.records.reading import read_run
from tests import tiny

DPG_STUB = """
import hashlib

def answer(image, questions):
    pixel = bytes(image.getpixel((0, 0)))
    return ["yes" if hashlib.sha256(text.encode() + pixel).digest()[0] < 192 else "no" for text in questions]
"""


@pytest.fixture(scope="module")
def data(reference_data):
    return reference_data / "benchmarks"


@pytest.fixture(scope="module")
def oneig_judge(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("oneig-judge")
    with patch.object(sys, "argv", ["make_judge.py", str(directory)]):
        runpy.run_path(str(data / "oneig/make_judge.py"), run_name="__main__")
    expected = json.loads((data / "oneig/expected.json").read_text())
    assert hash_file(directory / "model.safetensors") == expected["judge_weights_sha256"]
    return directory


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("packed", marks=pytest.mark.slow),
        pytest.param("streamed", marks=pytest.mark.exhaustive),
        pytest.param("plain", marks=pytest.mark.exhaustive),
    ],
)
def test_oneig_matches_official_script(run_cli, data, oneig_judge, backend, monkeypatch):
    flags = ["--benchmark", "oneig-alignment", "--benchmark-data", data, "--images", data / "oneig/images"]
    flags += ["--judge", oneig_judge, "--backend", backend.replace("streamed", "packed"), "--allow-missing"]
    if backend == "streamed":
        tiny.force_streaming(monkeypatch)
    status, _, error = run_cli(geneval2, *flags, "--out", "out")
    assert status == 0, error
    run = read_run(Path("out"))
    oracle = json.loads((data / "oneig/expected.json").read_text())
    expected = {key: prompt for key, prompt in oracle["prompts"].items() if prompt["score"] is not None}
    keys = [f"{prompt.category}_{prompt.id}" for prompt in run.prompts]
    assert sorted(keys) == sorted(expected)
    for index, key in enumerate(keys):
        answers = [[float(reply == "Yes") for reply in tile or []] for tile in expected[key]["replies"]]
        assert [lists[index] for lists in run.scores] == answers, key
        assert run.prompt_scores["score"].totals[:, index].mean() == pytest.approx(expected[key]["score"], abs=1e-12)
    assert run.summary["metrics"]["score"]["value"] == pytest.approx(100 * oracle["score"], abs=1e-10)
    assert not run.record.comparable


@pytest.mark.slow
def test_dpg_matches_official_script(run_cli, data, write_module):
    write_module(DPG_STUB)
    flags = ["--benchmark", "dpg", "--benchmark-data", data, "--images", data / "dpg/images", "--allow-missing"]
    status, output, error = run_cli(geneval2, *flags, "--judge-function", "my_model:answer", "--out", "out")
    assert status == 0, error
    run = read_run(Path("out"))
    oracle = json.loads((data / "dpg/expected.json").read_text())
    assert {prompt.id for prompt in run.prompts} == oracle["prompts"].keys() - set(oracle["failed_item_ids"])
    for prompt, tile_scores in zip(run.prompts, run.prompt_scores["score"].totals.T, strict=True):
        assert tile_scores == pytest.approx(oracle["prompts"][prompt.id]["tile_scores"], abs=1e-12)
    assert run.summary["metrics"]["score"]["value"] == pytest.approx(oracle["score"], abs=1e-10)
    assert "Score (my_model:answer)" in output
