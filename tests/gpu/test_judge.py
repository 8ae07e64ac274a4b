"""The judge on a real GPU, against the official script's scores and the CPU's."""

import json
import os
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aurora.common.memory import release_memory
from benchmarks.servers import make_flow_factory_body, post_json, start_reward_server
from geneval2 import SoftTIFA, load_prompts
from geneval2.judges import JudgeRequest
from geneval2.judges.backends import create_backend, load_judge, resolve_judge
from tests import tiny
from tests.geneval2.test_judges import REQUESTS, compute_log_scores


@pytest.fixture(scope="module")
def oracle(reference_data):
    """The path of the image for each of the oracle's prompts."""
    files = json.loads((reference_data / "oracle/image_paths.json").read_text())
    prompts = load_prompts(reference_data / "oracle/benchmark.jsonl")
    return {prompt: reference_data / "oracle" / files[prompt.text] for prompt in prompts}


@pytest.fixture(scope="module")
def official_scores(reference_data):
    return json.loads((reference_data / "oracle/expected/soft_tifa.json").read_text())


def compute_max_log_difference(judge, files, expected):
    scores = judge.score(list(files.values()), list(files))
    difference = abs(np.log([atom for score in scores for atom in score.atoms]) - np.log(sum(expected, []))).max()
    print(f"The largest log difference is {difference:.1e}.")
    return difference


@pytest.mark.parametrize("backend", ["packed", "plain"])
@pytest.mark.parametrize("streamed", [False, True])
def test_float32_matches_official_script(oracle_judge, oracle, official_scores, monkeypatch, backend, streamed):
    if streamed:
        tiny.force_streaming(monkeypatch, keep_bytes=10**6)
        monkeypatch.setattr("geneval2.judges.offload.streaming.MAX_CHUNK_ELEMENTS", 10**6)
    judge = SoftTIFA(oracle_judge, backend=backend)
    assert judge.cached_judge.spec.device == "cuda"
    assert compute_max_log_difference(judge, oracle, official_scores) < 1e-4


def test_caller_precision_does_not_change_scores(oracle_judge, oracle, official_scores):
    random_state = torch.cuda.get_rng_state()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda", torch.float16):
            assert compute_max_log_difference(SoftTIFA(oracle_judge), oracle, official_scores) < 1e-4
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.parametrize("family", ["tiny_judge", "qwen2_5_judge"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
@pytest.mark.parametrize("streamed", [False, True])
def test_gpu_scores_match_cpu(request, monkeypatch, family, dtype, tolerance, streamed):
    judge_directory = str(request.getfixturevalue(family))
    cpu = compute_log_scores(load_judge(resolve_judge(judge_directory, device="cpu")), REQUESTS)
    if streamed:
        tiny.force_streaming(monkeypatch)
    gpu = compute_log_scores(
        load_judge(resolve_judge(judge_directory, dtype=dtype, device="cuda"), batch_size=2), REQUESTS
    )
    np.testing.assert_allclose(gpu, cpu, atol=tolerance, rtol=0)


def test_judge_loaded_on_another_thread_matches_cpu(tiny_judge):
    cpu = compute_log_scores(load_judge(resolve_judge(str(tiny_judge), device="cpu")), REQUESTS)
    load = create_backend(resolve_judge(str(tiny_judge), device="cuda")).prepare_background_load(batch_size=2)
    with ThreadPoolExecutor(1) as pool:
        judge = pool.submit(load).result()()
    np.testing.assert_allclose(compute_log_scores(judge, REQUESTS), cpu, atol=1e-4, rtol=0)


def test_out_of_memory_backoff_preserves_scores(oracle_judge, official_prompts, caplog):
    judge = load_judge(resolve_judge(str(oracle_judge)))
    requests = [
        JudgeRequest(tiny.make_image(seed, (256, 256)), prompt.atoms)
        for seed, prompt in enumerate(official_prompts[::20])
    ]
    torch.cuda.reset_peak_memory_stats()
    expected = compute_log_scores(judge, requests)
    release_memory()
    memory_limit = (torch.cuda.memory_reserved() + torch.cuda.max_memory_allocated()) / 2
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(compute_log_scores(judge, requests), expected, atol=1e-4, rtol=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory at" in caplog.text


def test_reward_server_matches_official_script(oracle_judge, oracle, official_scores):
    pytest.importorskip("fastapi")

    def request_reward(prompt):
        body = make_flow_factory_body([prompt.text], [b64encode(oracle[prompt].read_bytes()).decode()])
        return post_json(f"{server.url}/compute", body).json()["rewards"][0]

    with start_reward_server(oracle_judge, "--device", "cuda") as server, ThreadPoolExecutor(8) as clients:
        rewards = list(clients.map(request_reward, oracle))
    expected = [np.log(atoms).mean() for atoms in official_scores]
    np.testing.assert_allclose(np.log(rewards), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif("AURORA_FULL_JUDGE" not in os.environ, reason="needs the 17 GB judge in AURORA_FULL_JUDGE")
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [({"judge_dtype": "float32", "judge_memory": 4}, 1e-4), ({}, 0.5)],
    ids=["float32 in 4 GB", "the defaults"],
)
def test_full_8b_judge_matches_official_script(reference_data, oracle, flags, tolerance):
    expected = json.loads((reference_data / "oracle/expected/full_soft_tifa.json").read_text())
    files = {prompt: file for prompt, file in oracle.items() if prompt.text in expected}
    judge = SoftTIFA(os.environ["AURORA_FULL_JUDGE"], **flags)
    assert compute_max_log_difference(judge, files, [expected[prompt.text] for prompt in files]) < tolerance
