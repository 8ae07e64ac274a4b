"""Weight streaming: the memory plan, the weight cache, and the logged run plan."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from aurora.common import memory
from aurora.common.errors import InputError
from aurora.common.logs import MAX_BATCH_SECONDS, ImageProgress
from benchmarks.memory import PeakMemory
from evals import evaluate
from evals import geneval2 as run_command
from geneval2 import SoftTIFA
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.judges import JudgeRequest
from geneval2.judges.adapters import ADAPTERS
from geneval2.judges.answer_rules import DEMO_JUDGE
from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.judges.cache import CachedJudge
from geneval2.judges.offload import memory_plan
from geneval2.judges.offload.streaming import WeightStream
from geneval2.prompts.files import to_jsonl
from tests import tiny
from tests.geneval2.test_judges import REQUESTS, compute_log_scores


@pytest.fixture
def fetched_chunks(monkeypatch):
    """Record the chunks that are read from disk."""
    chunks = []
    fetch = WeightStream._fetch_chunk
    monkeypatch.setattr(
        WeightStream, "_fetch_chunk", lambda stream, chunk: chunks.append(chunk) or fetch(stream, chunk)
    )
    return chunks


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_judge", "qwen2_5_judge"])
@pytest.mark.parametrize("backend", ["packed", "plain"])
@pytest.mark.parametrize("cache_bytes", [0, 100_000])
def test_streamed_scores_match_resident_scores(request, monkeypatch, fetched_chunks, family, backend, cache_bytes):
    spec = resolve_judge(str(request.getfixturevalue(family)), backend)
    requests = [JudgeRequest(image, atoms[:2]) for image, atoms in REQUESTS[:2]]
    expected = compute_log_scores(load_judge(spec), requests)
    tiny.force_streaming(monkeypatch, cache_bytes)
    np.testing.assert_allclose(
        compute_log_scores(load_judge(spec, batch_size=1), requests), expected, atol=1e-5, rtol=0
    )
    assert fetched_chunks


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bfloat16_files_stream_in_either_dtype(tiny_judge, tmp_path, monkeypatch, dtype):
    path = shutil.copytree(tiny_judge, tmp_path / "judge") / "model.safetensors"
    save_file({name: value.bfloat16() for name, value in load_file(tiny_judge / path.name).items()}, path)
    spec = resolve_judge("judge", dtype=dtype)
    expected = compute_log_scores(load_judge(spec), REQUESTS)
    tiny.force_streaming(monkeypatch)
    tolerance = 1e-5 if dtype == "float32" else 0.1
    np.testing.assert_allclose(compute_log_scores(load_judge(spec), REQUESTS), expected, atol=tolerance, rtol=0)


def test_published_qwen2_5_vl_keys_map_to_parameter_names():
    to_parameter_name = ADAPTERS["qwen2_5_vl"].to_parameter_name
    assert to_parameter_name("visual.blocks.0.norm1.weight") == "model.visual.blocks.0.norm1.weight"
    assert to_parameter_name("model.layers.0.mlp.up_proj.weight") == "model.language_model.layers.0.mlp.up_proj.weight"
    assert to_parameter_name("lm_head.weight") == "lm_head.weight"


@pytest.mark.slow
def test_smolvlm_streams_under_memory_limit(monkeypatch):
    monkeypatch.setattr(memory_plan, "get_resident_bytes", lambda _: 0)
    requests = [JudgeRequest(tiny.make_image(0), REQUESTS[0].atoms[:1])]
    streamed = load_judge(resolve_judge(DEMO_JUDGE, memory=2.3))
    assert streamed.stream
    np.testing.assert_allclose(
        compute_log_scores(streamed, requests),
        compute_log_scores(load_judge(resolve_judge(DEMO_JUDGE)), requests),
        atol=1e-4,
        rtol=0,
    )


def test_weight_cache_reads_once_and_respects_limit(tiny_judge, monkeypatch, fetched_chunks):
    tiny.force_streaming(monkeypatch, 200_000)
    judge = load_judge(resolve_judge(str(tiny_judge)))

    def count_bytes_read():
        fetched_chunks.clear()
        compute_log_scores(judge, REQUESTS[:1])
        return sum(chunk.stored_bytes for chunk in set(fetched_chunks))

    total_bytes = count_bytes_read()
    assert 190_000 < total_bytes - count_bytes_read() <= 200_000
    judge.model.lm_head.stream.limit_cache(50_000)
    count_bytes_read()
    assert 40_000 < total_bytes - count_bytes_read() <= 50_000


def test_weight_cache_evicts_on_out_of_memory(tiny_judge, monkeypatch):
    tiny.force_streaming(monkeypatch, 200_000)
    judge = load_judge(resolve_judge(str(tiny_judge)))
    expected = compute_log_scores(judge, REQUESTS[:1])
    launch_batch = judge._launch_batch

    def fail_while_cached(batch):
        if judge.stream._cache:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return launch_batch(batch)

    judge._launch_batch = fail_while_cached
    assert judge.stream._cache and (compute_log_scores(judge, REQUESTS[:1]) == expected).all()


@pytest.mark.slow
def test_evaluate_unloads_streamed_judge_during_generation(tiny_judge, prompt_file, monkeypatch):
    tiny.force_streaming(monkeypatch)
    judge = SoftTIFA(tiny_judge, prompt_file)
    was_loaded = []

    def generate_images(prompts):
        was_loaded.append(judge.cached_judge.loader.judge is not None)
        return [tiny.make_image(0)]

    for _ in range(2):
        evaluate(generate_images, judge=judge, limit=1)
    assert was_loaded == [False, False]


@pytest.mark.parametrize(("damage", "message"), [("missing", "lacks 1 of its weights"), ("truncated", "has the shape")])
def test_streaming_rejects_invalid_tensor(tiny_judge, tmp_path, monkeypatch, damage, message):
    weights = load_file(tiny_judge / "model.safetensors")
    head = weights.pop("lm_head.weight")
    if damage == "truncated":
        weights["lm_head.weight"] = head[:-1]
    save_file(weights, shutil.copytree(tiny_judge, tmp_path / "judge") / "model.safetensors")
    tiny.force_streaming(monkeypatch)
    with pytest.raises(InputError, match=message):
        load_judge(resolve_judge("judge"))


@pytest.fixture
def plan_8b(reference_data, tiny_judge, monkeypatch):
    """Return a function that plans the official 8B judge for a given free memory and matmul throughput."""
    official = replace(
        resolve_judge(str(tiny_judge)), model_directory=reference_data / "qwen3-vl-8b", stored_dtype="bfloat16"
    )

    def build_plan(free_gb, flops=1e14, **changes):
        monkeypatch.setattr(memory_plan, "get_free_bytes", lambda _: int(free_gb * 1e9))
        monkeypatch.setattr(memory_plan, "get_resident_bytes", lambda _: int(0.7e9))
        monkeypatch.setattr(memory_plan, "measure_matmul_throughput", lambda *_: flops)
        return memory_plan.plan_memory(replace(official, **changes))

    return build_plan


@pytest.mark.parametrize(
    ("device", "dtype", "free_gb", "streamed"),
    [
        ("cpu", "float32", 3, True),
        ("cpu", "float32", 24, True),
        ("cpu", "float32", 64, False),
        ("cuda", "bfloat16", 5, True),
        ("cuda", "float32", 15, True),
        ("cuda", "bfloat16", 15, True),
        ("cuda", "bfloat16", 23, False),
    ],
)
def test_8b_streams_only_if_it_does_not_fit(plan_8b, device, dtype, free_gb, streamed):
    plan = plan_8b(free_gb, device=device, dtype=dtype)
    assert plan.streamed == streamed
    assert plan.get_batch_tokens() >= 1536  # One 1024² image with its questions.
    if streamed:
        cached_gb = plan.get_weight_cache_bytes(plan.get_batch_tokens()) / 1e9
        assert cached_gb <= free_gb / 2 if device == "cpu" else cached_gb > free_gb - 5


@pytest.mark.parametrize("flops", [5e10, 2e11, 4e11])
def test_batch_respects_time_limit(plan_8b, flops):
    tokens = plan_8b(24, flops).get_batch_tokens()
    assert MAX_BATCH_SECONDS / 3 < tokens * 2 * 7.6e9 / flops < MAX_BATCH_SECONDS


def test_low_memory_limit_suggests_working_value(plan_8b):
    with pytest.raises(InputError, match="--judge-memory") as error:
        plan_8b(24, memory_limit_bytes=int(1e9))
    suggested_gb = float(re.search(r"--judge-memory (\d+\.\d)", str(error.value))[1])
    assert suggested_gb <= 2 and plan_8b(24, memory_limit_bytes=int(suggested_gb * 1e9)).streamed
    with pytest.raises(InputError, match="16,500 tokens needs --judge-memory"):
        plan_8b(24, memory_limit_bytes=int(4e9)).get_weight_cache_bytes(16_500)


@pytest.mark.parametrize(
    ("method", "capability", "fits"),
    [("compressed-tensors", (9, 0), False), ("fp8", (8, 6), False), ("fp8", (8, 9), True), ("awq", (8, 6), True)],
)
def test_dequantized_model_counts_at_full_size(plan_8b, monkeypatch, method, capability, fits):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr("geneval2.judges.spec.JudgeSpec.get_weight_file_bytes", lambda _: int(9e9))
    judge = {"device": "cuda", "dtype": "bfloat16", "quantization": method}
    if fits:
        assert not plan_8b(15, **judge).streamed
    else:
        with pytest.raises(InputError, match=r"(?s)needs about 17.9 GB.*quantized judge can't be streamed"):
            plan_8b(15, **judge)


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "4"])
def test_memory_limit_must_be_positive(tiny_judge, value):
    with pytest.raises(InputError, match="positive number"):
        resolve_judge(str(tiny_judge), memory=value)


@pytest.mark.parametrize(
    ("membership", "directory", "limit_file", "usage_key"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_cgroup_limit_bounds_free_memory(tmp_path, monkeypatch, membership, directory, limit_file, usage_key):
    (tmp_path / "cgroup").write_text(f"7:cpu,cpuacct:/\n{membership}\n")
    (tmp_path / directory).mkdir()
    (tmp_path / directory / limit_file).write_text("5000\n")
    (tmp_path / directory / "memory.stat").write_text(f"{usage_key} 1000\nfile 3900\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_free_bytes("cpu") == 4000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.get_free_bytes("cpu") == 1000
    (tmp_path / directory / limit_file).write_text("max\n")
    assert 4000 < memory.get_free_bytes("cpu") < psutil.virtual_memory().total


@pytest.mark.slow
def test_run_logs_plan_and_progress_within_batch(run_cli, tiny_flags, tmp_path, monkeypatch):
    progress_values = []
    set_batch_progress = ImageProgress.set_batch_progress
    monkeypatch.setattr(
        ImageProgress,
        "set_batch_progress",
        lambda bar, images: progress_values.append(images) or set_batch_progress(bar, images),
    )
    status, _, err = run_cli(run_command, "--ckpt", "raw", *tiny_flags, "--out", "run")
    assert status == 0
    line = re.search(r"Judge: .* on cpu in float32, packed, held in memory\. 8 images will take .*minute", err)
    assert line and line.start() < err.index("Generating")

    progress_values.clear()
    assert run_cli(run_command, "--images", "run/image_paths.json", *tiny_flags[2:6], "--out", "again")[0] == 0
    first_batch = progress_values[: progress_values.index(0)]
    assert len(first_batch) == 2 and first_batch == sorted(set(first_batch))  # One for each decoder layer.
    agreement = json.loads((tmp_path / "run/summary.json").read_text())["packed_against_plain"]
    assert agreement["atoms"] == 8 and 0 < agreement["largest_log_difference"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["packed", "plain"])
def test_unload_model_releases_streamed_judge(tiny_judge, monkeypatch, backend):
    tiny.force_streaming(monkeypatch)
    cached_judge = CachedJudge(resolve_judge(str(tiny_judge), backend))
    with cached_judge.loader.use_judge() as first:
        cached_judge.loader.prepare_for_generator()
    with cached_judge.loader.use_judge() as second:
        assert second is not first


@pytest.mark.skipif("AURORA_FULL_JUDGE" not in os.environ, reason="needs the 17 GB judge in AURORA_FULL_JUDGE")
@pytest.mark.slow
def test_full_8b_matches_official_script_in_4_gb(reference_data, tmp_path):
    expected = json.loads((reference_data / "oracle/expected/full_soft_tifa.json").read_text())
    paths = json.loads((reference_data / "oracle/image_paths.json").read_text())
    [large] = (text for text, path in paths.items() if path.endswith("_1024.png"))
    by_text = {prompt.text: prompt for prompt in load_prompts(reference_data / "oracle/benchmark.jsonl")}
    (tmp_path / "prompts.jsonl").write_text(to_jsonl([by_text[text] for text in [*expected, large]]))
    arguments = ["--benchmark-data", "prompts.jsonl", "--out", "run"]
    arguments += ["--images", reference_data / "oracle/image_paths.json"]
    arguments += ["--judge", os.environ["AURORA_FULL_JUDGE"], "--judge-memory", "4", "--device", "cpu"]
    process = subprocess.Popen([sys.executable, "-m", "evals.geneval2", *arguments])
    with PeakMemory(process.pid) as peak:
        assert process.wait() == 0
    scores = json.loads((tmp_path / "run/score_lists.json").read_text())
    difference = abs(np.log(sum(scores[:-1], [])) - np.log(sum(expected.values(), []))).max()
    print(f"Largest log difference {difference:.1e}; peak anonymous memory {peak.peak_bytes / 1e9:.2f} GB")
    assert difference < 1e-4 and peak.peak_bytes < 4e9
