"""Both vLLM backends on a real engine, against the official script's outputs."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import requests

from geneval2 import evaluation
from tests import processes
from tests.geneval2.predicted_counts import predict_counts

ENVIRONMENT = processes.LOOPBACK_ENVIRONMENT | {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",  # Even in eager mode, vLLM would compile the function that ranks tokens.
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


def build_flags(reference_data, judge, method):
    data = ["--benchmark_data", reference_data / "oracle/benchmark.jsonl", "--judge", judge, "--method", method]
    return [*data, "--image_filepath_data", reference_data / "oracle/image_paths.json", "--output_file", "out.json"]


def read_scores(path):
    return np.concatenate(json.loads(Path(path).read_text()))


def assert_official_scores(reference_data):
    difference = abs(
        np.log(read_scores("out.json")) - np.log(read_scores(reference_data / "oracle/expected/soft_tifa.json"))
    ).max()
    print(f"largest difference in log: {difference:.1e}")
    assert difference < 1e-4


@pytest.mark.slow
def test_engine_matches_official_script(reference_data, oracle_judge, vllm_python):
    command = [vllm_python, "-m", "geneval2.evaluation", *build_flags(reference_data, oracle_judge, "soft_tifa_gm")]
    # The engine must ignore torchrun's variables.
    environment = os.environ | ENVIRONMENT | {"TORCHELASTIC_USE_AGENT_STORE": "True", "RANK": "1"}
    result = subprocess.run([*command, "--backend", "vllm"], env=environment, stdout=subprocess.PIPE, timeout=400)
    assert result.returncode == 0 and result.stdout.startswith(b"Score: ")
    assert_official_scores(reference_data)


@pytest.mark.exhaustive
def test_engine_predicts_same_counts_as_packed(oracle_judge, vllm_python):
    command = [vllm_python, "-m", "tests.geneval2.predicted_counts", oracle_judge]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, timeout=400)
    packed = predict_counts(oracle_judge)
    assert any(packed) and result.stdout.decode().splitlines()[-1:] == [str(packed)]


@pytest.fixture
def server(oracle_judge, vllm_python, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "test-key")
    port = processes.find_free_port()
    options = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 2048 --block-size 32"
    options += ' --mm-processor-kwargs {"max_pixels":1048576} --limit-mm-per-prompt {"image":1,"video":0}'
    command = [vllm_python, "-m", "vllm.entrypoints.openai.api_server", "--model", oracle_judge, *options.split()]
    # The engine then runs the model itself, which saves starting a third process.
    environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        for _ in range(800):
            assert process.poll() is None
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_server_matches_official_script(run_cli, reference_data, oracle_judge, server, monkeypatch):
    backend_flags = ["--backend", "server", "--server", f"{server}/v1/"]
    status, _, err = run_cli(evaluation, *build_flags(reference_data, oracle_judge, "soft_tifa_gm"), *backend_flags)
    assert status == 0, err
    metrics = requests.get(f"{server}/metrics").text
    hits, queries = (
        float(re.search(rf"^vllm:prefix_cache_{n}_total\S* (\S+)", metrics, re.M)[1]) for n in ("hits", "queries")
    )
    assert hits > queries / 2
    assert_official_scores(reference_data)

    assert run_cli(evaluation, *build_flags(reference_data, oracle_judge, "tifa"), *backend_flags)[0] == 0
    assert (read_scores("out.json") == read_scores(reference_data / "oracle/expected/tifa.json")).all()
    assert predict_counts(oracle_judge, backend="server", server=server) == predict_counts(oracle_judge)
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    status, _, err = run_cli(evaluation, *build_flags(reference_data, oracle_judge, "tifa"), *backend_flags)
    assert status == 2 and "Set VLLM_API_KEY" in err
