"""The vLLM client against a stub server that fails. test_vllm.py tests the real server."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

from evals import geneval2
from evals.records.reading import read_run
from geneval2 import InputError, RetryableError, SoftTIFA
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.judges.remote import connection
from geneval2.synthetic.grammar import generate_prompts
from tests import processes, tiny
from tests.fake_server import FakeServer


@pytest.fixture
def server(tiny_judge, monkeypatch):
    monkeypatch.setattr(connection, "RETRY", connection.RETRY.new(total=3, backoff_factor=0.001, backoff_jitter=0))
    with FakeServer(tiny_judge) as server:
        yield server
        server.shutdown()


@pytest.fixture
def run_evaluation(run_cli, server, tiny_judge, prompt_file):
    Path("images").mkdir()
    for number in range(8):
        tiny.make_image(number, (64 + 32 * (number % 2), 64)).save(f"images/{number}.png")

    def run_command(*flags, backend_flags=("--backend", "server", "--server", server.url)):
        source = ["--images", "images", "--benchmark-data", prompt_file, "--judge", tiny_judge, "--batch-size", 3]
        return run_cli(geneval2, *source, "--trust-order", "--out", "out", *backend_flags, *flags)

    return run_command


def read_log_scores(run_directory):
    return np.log(np.concatenate(read_run(Path(run_directory)).scores[0]))


@pytest.mark.slow
def test_retries_do_not_change_scores(run_evaluation, server, monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", (5, 1))
    monkeypatch.setattr(connection, "RETRY", connection.RETRY.new(total=8))
    faults = {
        2: (429, {}, {"Retry-After": "0"}),
        5: (500, {}),
        9: (503, {}),
        13: None,
        17: (200, {}, {"Content-Length": 9}),
    }

    def inject_fault(number, reply):
        time.sleep(1.2 * (number == 21))
        return faults.get(number, (200, reply))

    server.inject_fault = inject_fault
    assert run_evaluation()[0] == 0 and run_evaluation("--out", "packed", backend_flags=())[0] == 0
    assert len(server.authorizations) >= len(read_log_scores("out")) + 6
    np.testing.assert_allclose(read_log_scores("out"), read_log_scores("packed"), atol=1e-4, rtol=0)
    assert "ran on a server" in read_run(Path("out")).summary["reasons"][-1]


@pytest.mark.slow
def test_server_failure_keeps_completed_answers(run_evaluation, server, prompt_file):
    server.inject_fault = lambda number, reply: (200, reply) if number <= 36 else None
    status, out, err = run_evaluation()
    assert (status, out) == (2, "") and "Finished work is saved" in err and not Path("out/summary.json").exists()
    assert 1 < server.max_in_flight_count <= 3 and len(server.authorizations) <= 36 + 3 * 4
    cached_count = sum(len(json.loads(line)[1]) for line in Path("out/answers.jsonl").read_text().split("\n")[1:])
    assert (
        cached_count >= 36 - 3 * (max(len(prompt.atoms) for prompt in load_prompts(prompt_file)) - 1)
        and cached_count > 0
    )

    del server.inject_fault
    server.authorizations.clear()
    assert run_evaluation()[0] == 0 and len(server.authorizations) == len(read_log_scores("out")) - cached_count
    assert (
        run_evaluation("--out", "uninterrupted")[0] == 0
        and (read_log_scores("out") == read_log_scores("uninterrupted")).all()
    )


@pytest.mark.parametrize(("status", "error_type"), [(429, RetryableError), (503, RetryableError), (400, InputError)])
def test_error_type_tells_whether_to_retry(server, tiny_judge, status, error_type):
    server.inject_fault = lambda *_: (status, {})
    judge = SoftTIFA(tiny_judge, backend="server", server=server.url)
    with pytest.raises(error_type, match=f"status {status}"):
        judge.score([tiny.make_image(0)], generate_prompts(1))


def get_first_token(reply):
    return reply["choices"][0]["logprobs"]["content"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda reply: get_first_token(reply).update(top_logprobs=[]), "older versions ignore"),
        (lambda reply: get_first_token(reply)["top_logprobs"][0].update(logprob=-9999.0), "no probability"),
        (lambda reply: get_first_token(reply).update(logprob=21.5), "logits"),
        (lambda reply: get_first_token(reply).update(token="4"), "no token probabilities"),
        (lambda reply: reply["choices"][0].update(logprobs=None), "no token probabilities"),
        (lambda reply: reply["usage"].update(prompt_tokens=7), "official processor"),
    ],
)
def test_inexact_reply_gives_no_score(run_evaluation, server, change, message):
    server.inject_fault = lambda _, reply: change(reply) or (200, reply)
    status, out, err = run_evaluation("--limit", 1)
    assert status != 0 and out == "" and message in err and not Path("out/answers.jsonl").read_text()


def test_api_key_is_sent_only_to_server(run_evaluation, server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\r\n")
    outputs = [run_evaluation("--limit", 1)]
    for status in (401, 500, 200, 307):
        server.inject_fault = lambda _, __, status=status: (status, server.authorizations[-1], {"Location": server.url})
        outputs.append(run_evaluation("--limit", 2))
    outputs.append(run_evaluation("--server", server.url.replace("//", "//me:s3cret@")))
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\nmore")
    outputs.append(run_evaluation())
    assert [status for status, _, _ in outputs] == [0, 2, 2, 2, 2, 2, 2] and set(server.authorizations) == {
        "Bearer s3cret"
    }
    assert "s3cret" not in str(outputs)
    assert not [path for path in Path().rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.slow
def test_other_served_model_is_rejected(run_evaluation, server):
    server.root = "Qwen/Qwen3-VL-2B-Instruct"
    status, _, err = run_evaluation()
    assert status == 2 and "Qwen3-VL-2B" in err and not server.authorizations
    assert run_evaluation("--served-model", "served")[0] == 2
    for copy in ("first", "second"):  # One copy's cached answers must not be reused for another.
        server.root = f"/models/{copy}"
        server.authorizations = []
        assert run_evaluation("--served-model", "served", "--limit", 1)[0] == 0 and server.authorizations
    assert read_run(Path("out")).summary["provenance"]["judge"]["served"] == "second"


def test_unsupported_settings_are_rejected(run_evaluation):
    assert "reads one token" in run_evaluation("--answer-rule", "whole-answer")[2]
    assert (
        "no effect" in run_evaluation("--backend", "packed")[2]
        and "no effect" in run_evaluation("--judge-dtype", "float32")[2]
    )
    assert "keeps failing" in run_evaluation("--server", f"127.0.0.1:{processes.find_free_port()}")[2]
