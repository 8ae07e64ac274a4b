"""The replacements for the official evaluation and analysis scripts."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import gmean

from geneval2 import evaluation, soft_tifa_analysis
from geneval2.judges.packed.judge import PackedJudge
from tests import tiny


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vqascore", "tifa", "soft_tifa_am", "soft_tifa_gm"])
def test_each_method_matches_official_output(run_cli, reference_data, oracle_judge, method):
    oracle = reference_data / "oracle"
    flags = ["--benchmark_data", oracle / "benchmark.jsonl", "--image_filepath_data", oracle / "image_paths.json"]
    status, out, _ = run_cli(evaluation, *flags, "--method", method, "--output_file", "o.json", "--judge", oracle_judge)
    official = (oracle / "expected" / f"{re.sub('_.m$', '', method)}.json").read_text()
    actual = json.loads(Path("o.json").read_text())
    expected = json.loads(official)
    assert status == 0 and [path.name for path in Path().iterdir()] == ["o.json"]
    assert list(map(len, actual)) == list(map(len, expected))
    if method == "tifa":
        assert Path("o.json").read_text().strip() == official.strip()
    else:
        np.testing.assert_allclose(np.log(np.concatenate(actual)), np.log(np.concatenate(expected)), atol=1e-4, rtol=0)
    score = 100 * np.mean([(gmean if method == "soft_tifa_gm" else np.mean)(scores) for scores in expected])
    assert float(out.removeprefix("Score: ")) == pytest.approx(score, rel=1e-4)


def test_analysis_matches_reported_figures(run_cli, reference_data):
    data = reference_data / "geneval2"
    flags = ["--benchmark_data", data / "geneval2_data.jsonl", "--score_data", data / "sd35_large_score_lists.json"]
    status, out, _ = run_cli(soft_tifa_analysis, *flags)
    reported = json.loads((data / "sd35_large_reported.json").read_text())
    printed = {name.lower(): float(value) for name, value in re.findall(r"(\w+):?\n([\d.]+)\n", out)}
    assert status == 0 and printed == pytest.approx(reported["skills"] | reported["atomicity"], abs=0.011)


def test_evaluation_resumes_and_overwrites_no_input(run_cli, tiny_judge, prompt_file, monkeypatch):
    Path("images").mkdir()
    for index in range(8):
        tiny.make_image(index).save(f"images/{index}.png")
    flags = ["--benchmark_data", prompt_file, "--image_filepath_data", "images", "--judge", tiny_judge]
    flags += ["--method", "soft_tifa_gm", "--batch_size", 1, "--trust-order", "--output_file"]
    assert "an input" in run_cli(evaluation, *flags, prompt_file)[2]
    launch_batch = PackedJudge._launch_batch
    calls = []

    def interrupt_fourth_batch(self, batch):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return launch_batch(self, batch)

    monkeypatch.setattr(PackedJudge, "_launch_batch", interrupt_fourth_batch)
    # The self-check would launch batches too.
    monkeypatch.setattr("geneval2.judges.packed.self_check.run_self_check", lambda *_: None)
    assert run_cli(evaluation, *flags, "new/o.json")[0] == 130 and not Path("new/o.json").exists()
    assert run_cli(evaluation, *flags, "new/o.json")[0] == 0 and len(calls) == 9
    Path("sink").symlink_to(os.devnull)
    replace = Path.replace

    def replace_regular_file(path, target):
        assert not target.is_char_device(), "A device must be written to, and never replaced."
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_regular_file)
    assert run_cli(evaluation, *flags, "sink")[0] == 0
