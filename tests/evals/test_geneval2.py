import json
import re
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from aurora import AuroraPipeline
from evals import geneval2
from evals.records.output_directory import lock_output_directory
from evals.records.reading import read_run
from evals.records.source import SuppliedRecord
from evals.records.summary import Caveat, create_summary
from geneval2.benchmarks import get_benchmark
from geneval2.judges.answer_rules import OFFICIAL_JUDGE
from geneval2.judges.backends import PackedBackend
from geneval2.judges.packed.judge import PackedJudge
from tests import stubs, tiny

extract_metrics = get_benchmark().extract_metrics


def load_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def run_and_count(run_cli, tiny_flags, monkeypatch):
    """Return a function that runs the command, and returns how many images it generated and judged."""
    counts = [0, 0]
    generate = AuroraPipeline.generate
    score = PackedJudge._launch_batch

    def wrap_with_counter(index, method):
        def call_counted(self, batch, *args, **kwargs):
            counts[index] += len(batch)
            return method(self, batch, *args, **kwargs)

        return call_counted

    monkeypatch.setattr(AuroraPipeline, "generate", wrap_with_counter(0, generate))
    monkeypatch.setattr(PackedJudge, "_launch_batch", wrap_with_counter(1, score))
    monkeypatch.setattr(
        "geneval2.judges.packed.self_check.run_self_check", lambda *_: None
    )  # It judges its own images.

    def run_command(*flags):
        counts[:] = 0, 0
        status, _, err = run_cli(geneval2, "--ckpt", "ema0.999", *tiny_flags, "--out", "out", *flags)
        assert status == 0, err
        return tuple(counts)

    return run_command


@pytest.mark.slow
def test_reference_scores_match_reported_metrics(run_cli, reference_data):
    data = reference_data / "geneval2"
    flags = ["--scores", data / "sd35_large_score_lists.json", "--benchmark-data", data / "geneval2_data.jsonl"]
    status, out, _ = run_cli(geneval2, *flags, "--out", "out")
    measured = {figure: value["value"] for figure, value in extract_metrics(load_json("out/summary.json")).items()}
    assert status == 0 and len(measured) == 15
    assert measured == pytest.approx(extract_metrics(load_json(data / "sd35_large_reported.json")), abs=0.01)
    assert "22.61" in out and "10.80" in out and "as supplied" in out


@pytest.mark.slow
def test_oracle_images_match_official_scores(run_cli, reference_data, oracle_judge):
    oracle = reference_data / "oracle"
    flags = ["--images", oracle / "image_paths.json", "--benchmark-data", oracle / "benchmark.jsonl"]
    assert run_cli(geneval2, *flags, "--judge", oracle_judge, "--out", "out")[0] == 0
    actual, official = (
        sum(load_json(path), []) for path in ("out/score_lists.json", oracle / "expected/soft_tifa.json")
    )
    np.testing.assert_allclose(np.log(actual), np.log(official), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_supplied_outputs_reproduce_metrics_and_notice(run_and_count, run_cli, tiny_judge):
    with stubs.stub_plots("skills", "atomicity"):
        run_and_count("--seeds", 5, 1)
    summary = load_json("out/summary.json")
    prompts = ["--benchmark-data", "out/benchmark.jsonl"]
    assert (summary["prompts"], summary["comparable"], summary["provenance"]["seeds"]) == (8, False, [1, 5])
    images, scores = ([f"out/{stem}.seed{seed}.json" for seed in (1, 5)] for stem in ("image_paths", "score_lists"))
    flags = ["--images", *images, "--judge", tiny_judge, *prompts]
    assert run_cli(geneval2, *flags, "--trust-order", "--out", "a")[0] == 0
    assert run_cli(geneval2, *flags, "--out", "checked")[0] == 0  # The shift check's questions change the rounding.
    assert load_json("checked/summary.json")["gm"] == pytest.approx(summary["gm"], rel=1e-6)
    assert run_cli(geneval2, "--scores", *scores, *prompts, "--out", "b")[0] == 0
    assert (
        extract_metrics(load_json("a/summary.json"))
        == extract_metrics(load_json("b/summary.json"))
        == extract_metrics(summary)
    )

    assert pd.read_csv("out/atoms.csv").query("seed == 5").score.tolist() == pytest.approx(
        sum(load_json(scores[1]), [])
    )
    for name in ("summary.json", "report.md", "atoms.csv", "plots/skills.svg", "plots/atomicity.svg"):
        assert "Demo: a small model" in Path("out", name).read_text(), name
    assert load_json("a/summary.json")["notice"] == summary["notice"]
    moved = read_run(Path("out").rename("moved"))
    assert "Demo" in Image.open(moved.images[1][7]).info["Comment"]


@pytest.mark.slow
def test_rerun_recomputes_only_changes(run_and_count, tmp_path, tiny_run):
    assert run_and_count("--limit", 3) == (3, 3)
    assert run_and_count() == (5, 5)
    first = load_json("out/summary.json")
    assert run_and_count("--batch-size", 2) == (0, 0)
    assert run_and_count("--seeds", 0, 1) == (8, 8)
    subset_flags = ["--limit", 2]
    for change in (["--cfg", 2], ["--shift", 3], ["--steps", 3], ["--step", 2], ["--ckpt", "raw"]):
        assert run_and_count(*subset_flags, *change) == (2, 2), change
    assert run_and_count(*subset_flags, "--answer-rule", "whole-answer") == (0, 2)
    for seed in (1, 2):  # Different weights at the same path.
        assert run_and_count(*subset_flags, "--judge", tiny.write_judge(tmp_path / "judge", seed)) == (0, 2)
    run = shutil.copytree(tiny_run, tmp_path / "copy")
    assert run_and_count(*subset_flags, "--run", run) == (0, 0)
    shutil.copy(run / "checkpoints/step-2/raw.safetensors", run / "checkpoints/step-10/ema0.999.safetensors")
    assert run_and_count(*subset_flags, "--run", run) == (2, 2)
    assert run_and_count() == (0, 0) and load_json("out/summary.json") == first
    assert [path.name for path in Path("out").glob("score_lists*")] == ["score_lists.json"]
    assert {len(read_run(directory).prompts) for directory in Path("out/earlier").iterdir()} == {2, 3, 8}


@pytest.mark.slow
def test_cache_miss_logs_reason(run_and_count, run_cli, tiny_flags, monkeypatch):
    def list_cache_miss_reasons(*flags):
        _, _, err = run_cli(geneval2, "--ckpt", "ema0.999", *tiny_flags, "--out", "out", "--limit", 1, *flags)
        return re.findall(r"The cached (\w+) can't be reused, because (.*)\. They", err)

    assert list_cache_miss_reasons() == []
    assert list_cache_miss_reasons("--cfg", 2) == [("images", "cfg changed from 4.0 to 2.0")]
    assert list_cache_miss_reasons() == [] and list_cache_miss_reasons("--limit", 2) == []
    monkeypatch.setattr("geneval2.judges.answer_rules.JUDGE_VERSION", 0)
    [(cache_name, reason)] = list_cache_miss_reasons()
    assert cache_name == "answers" and "version changed" in reason


@pytest.mark.slow
def test_cache_keys_include_only_relevant_versions(run_and_count, monkeypatch):
    assert run_and_count("--limit", 1) == (1, 1)
    for library, expected_counts in {
        "aurora-geneval2": (0, 0),
        "diffusers": (0, 0),
        "transformers": (0, 1),
        "torch": (1, 1),
    }.items():
        upgraded = {library: "99"}
        monkeypatch.setattr("aurora.common.hashing.version", lambda name, new=upgraded: new.get(name) or version(name))
        assert run_and_count("--limit", 1) == expected_counts, library


@pytest.mark.slow
def test_truncated_cache_files_are_regenerated(run_and_count):
    run_and_count("--batch-size", 1)
    expected = load_json("out/score_lists.json")
    for path in (next(Path("out/images").rglob("*.png")), Path("out/answers.jsonl")):
        path.write_bytes(path.read_bytes()[:-60])
    assert run_and_count("--batch-size", 1) == (1, 1)
    assert run_and_count() == (0, 0) and load_json("out/score_lists.json") == expected


def test_checkpoint_searches_for_truncation_once(run_and_count, monkeypatch):
    searches = []
    monkeypatch.setattr("evals.sources.checkpoint.find_truncated", lambda texts, *_: searches.append(texts) or [])
    run_and_count("--limit", 1)
    assert len(searches) == 1


def test_generator_is_freed_before_judge_loads(run_and_count, monkeypatch):
    models = []
    live_models = []
    make = AuroraPipeline.__init__
    load_judge = PackedBackend.load_judge
    monkeypatch.setattr(AuroraPipeline, "__init__", lambda s, m, *a: models.append(weakref.ref(m)) or make(s, m, *a))
    monkeypatch.setattr(
        PackedBackend, "load_judge", lambda *a: live_models.extend(m() for m in models) or load_judge(*a)
    )
    monkeypatch.setattr(PackedBackend, "fits_beside_generator", lambda _: False)
    run_and_count("--limit", 1)
    assert live_models == [None]


def test_unreachable_judge_fails_before_generation(run_cli, tiny_flags, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    status, _, err = run_cli(geneval2, "--ckpt", "ema0.999", *tiny_flags, "--judge", OFFICIAL_JUDGE)
    assert status == 2 and OFFICIAL_JUDGE in err and "--preset demo" in err
    assert not list(Path().rglob("*.png"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exactly one"),
        (["--ckpt", "raw"], "Only ema0.999 was released"),
        (["--ckpt", "ema0.999"], "--trust-remote-code"),
        (["--ckpt", "ema0.999", "--step", 5], "--step has no effect"),
        (["--ckpt", "ema0.999", "--run", "nowhere"], "not a training run"),
        (["--ckpt", "ema0.999", "--seeds", 1, 1], "different"),
        (["--ckpt", "ema0.999", "--limit", 0], "at least 1"),
        (["--ckpt", "ema0.999", "--device", "cuda:99"], "No device"),
        (["--ckpt", "ema0.999", "--against", "DALL-E"], "Qwen-Image"),
        (["--ckpt", "ema0.999", "--benchmark", "absent"], "geneval2"),
        (["--images", "x", "--seeds", 1], "--seeds has no effect"),
        (["--images", "x", "--cfg", 2], "--cfg has no effect"),
        (["--scores", "missing.json"], "Can't read missing.json"),
    ],
)
def test_invalid_input_exits_with_status_2(run_cli, prompt_file, flags, message):
    status, out, err = run_cli(geneval2, *flags, "--benchmark-data", prompt_file)
    assert (status, out) == (2, "") and message in err


@pytest.mark.slow
def test_user_files_and_locked_directory_are_preserved(run_and_count, run_cli, prompt_file):
    run_and_count()
    flags = ["--benchmark-data", prompt_file, "--scores"]
    summary = load_json("out/summary.json")
    shutil.copy("out/score_lists.json", ".")
    assert "is an input" in run_cli(geneval2, *flags, "out/score_lists.json", "--out", "out")[2]
    assert "would be overwritten" in run_cli(geneval2, *flags, "out/score_lists.json", "--out", ".")[2]
    assert "same contents" in run_cli(geneval2, *flags, "out/score_lists.json", "score_lists.json")[2]
    with lock_output_directory(Path("out")):
        assert "Another run" in run_cli(geneval2, *flags, "score_lists.json", "--out", "out")[2]
    assert load_json("out/summary.json") == summary


@pytest.mark.slow
def test_only_official_protocol_is_comparable(official_prompts):
    images = SuppliedRecord(kind="images", name="a", sha256="0")

    def list_caveats(prompts=official_prompts, score=0.5, source=images, judge=tiny.OFFICIAL_RECORD):
        summary = create_summary(
            get_benchmark(),
            prompts,
            [[[score] * len(prompt.atoms) for prompt in prompts]],
            tiny.make_provenance(prompts, source, judge),
        )
        assert summary.comparable == (not summary.caveats) and summary.reasons == list(summary.caveats.values())
        return list(summary.caveats)

    assert list_caveats() == []
    assert list_caveats(prompts=official_prompts[:799]) == [Caveat.OTHER_PROMPTS]
    assert list_caveats(source=replace(images, notice="")) == [Caveat.DEMO_MODEL]
    assert list_caveats(judge=None) == [Caveat.SUPPLIED_SCORES]
    assert list_caveats(judge=None, score=1) == [Caveat.HARD_SCORES, Caveat.SUPPLIED_SCORES]
    for change, caveat in [
        ({"official": False}, Caveat.OTHER_JUDGE),
        ({"quantized": True}, Caveat.QUANTIZED_JUDGE),
        ({"backend": "server"}, Caveat.SERVED_JUDGE),
        ({"answer_rule": "whole-answer"}, Caveat.OTHER_ANSWER_RULE),
    ]:
        assert list_caveats(judge=replace(tiny.OFFICIAL_RECORD, **change)) == [caveat]


@pytest.mark.slow
def test_help_and_aggregation_never_import_torch(run_and_count, prompt_file):
    run_and_count()
    code = f"""
import contextlib, runpy, sys
scores = ["--scores", "out/score_lists.json", "--benchmark-data", {str(prompt_file)!r}]
for module, args in [("evals.geneval2", scores), ("evals.geneval2", ["--help"]), ("aurora.sample", ["--help"])]:
    sys.argv[1:] = args
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
assert "torch" not in sys.modules
"""
    assert (
        "Soft-TIFA GM" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout.decode()
    )
