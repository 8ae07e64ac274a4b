"""The reward server as a process on loopback, used by trainers and by the native client."""

import json
import shutil
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import soak_server
from aurora.common.errors import InputError
from benchmarks.servers import Server, get_json, make_flow_factory_body, make_unirl_item, post_json, start_reward_server
from evals import geneval2
from evals.records.reading import read_run
from evals.records.summary import Caveat, find_caveats
from geneval2 import Atom, Prompt, SoftTIFA, load_prompts, serve
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.geneval2 import OFFICIAL_SHA256
from geneval2.judges import JudgeRequest
from geneval2.judges.remote.connection import API_KEY_VARIABLE, encode_png_base64
from geneval2.prompts.files import to_jsonl
from geneval2.synthetic.grammar import generate_prompts
from tests import processes, tiny

CUSTOM_PROMPT = Prompt("a kite, custom", None, (Atom("Is the kite red?", "Yes"), Atom("What color is it?", "red")))


@contextmanager
def fork_reward_server(judge, *flags):
    """Like `start_reward_server`, without the time that a new interpreter takes to import the libraries."""
    with NamedTemporaryFile("r") as stdout:
        redirect = partial(processes.redirect_output, 1, stdout.name)
        arguments = ["--judge", judge, "--port", 0, *flags]
        process = processes.start_process(
            "geneval2.serve", *arguments, environment={API_KEY_VARIABLE: ""}, prepare=redirect
        )
        try:
            while not (ready_line := Path(stdout.name).read_text()).endswith("\n"):
                assert process.is_alive()
                time.sleep(0.05)
            yield Server(ready_line.split()[-1], process)
        finally:
            process.kill()
            process.join()


@pytest.fixture(scope="module")
def server(tiny_judge, tmp_path_factory):
    prompt_file = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    prompt_file.write_text(to_jsonl([CUSTOM_PROMPT]))
    with fork_reward_server(tiny_judge, "--benchmark-data", prompt_file) as server:
        yield server


@pytest.fixture(scope="module")
def oracle_server(oracle_judge):
    with fork_reward_server(oracle_judge) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("client_count", [1, 8])
@pytest.mark.parametrize("path", ["/score", "/compute"])
def test_trainer_protocols_match_official_script(reference_data, oracle_server, path, client_count):
    oracle = reference_data / "oracle"
    files = json.loads((oracle / "image_paths.json").read_text())

    def request_reward(prompt):
        image = b64encode((oracle / files[prompt.text]).read_bytes()).decode()
        url = oracle_server.url + path
        if path == "/compute":  # The server has no prompt file, so it parses the prompt.
            return post_json(url, make_flow_factory_body([prompt.text], [image])).json()["rewards"][0]
        reply = post_json(url, {"requests": [make_unirl_item("reworded", image, prompt.atoms)]}).json()
        assert reply["errors"] == [{}]
        return reply["results"][0]["geneval2"]["vqascore"]

    with ThreadPoolExecutor(client_count) as pool:
        rewards = list(pool.map(request_reward, load_prompts(oracle / "benchmark.jsonl")))
    expected = [np.log(atoms).mean() for atoms in json.loads((oracle / "expected/soft_tifa.json").read_text())]
    np.testing.assert_allclose(np.log(rewards), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_short_soak_test_passes(server, tiny_judge):
    cases = soak_server.make_cases(tiny_judge, 6)
    record = soak_server.run_soak_test(server.url, psutil.Process(server.process.pid), cases, 150)
    assert set(record["kinds"]) == set(soak_server.KINDS) and record["scores_checked"] > 100


@pytest.mark.slow
def test_request_questions_override_prompt_file(server, tiny_judge):
    image = tiny.make_image(0, (64, 64))
    other = replace(CUSTOM_PROMPT, atoms=CUSTOM_PROMPT.atoms[:1])
    as_text = make_unirl_item(CUSTOM_PROMPT.text, encode_png_base64(image))
    as_text["metadata"] = {"vqa_list": json.dumps(other.to_record()["vqa_list"])}
    items = [
        make_unirl_item(CUSTOM_PROMPT.text, encode_png_base64(image)),
        as_text,
        make_unirl_item("a kite, unknown", encode_png_base64(image)),
    ]
    reply = post_json(f"{server.url}/score", {"requests": items}).json()
    expected = [score.gm for score in SoftTIFA(tiny_judge).score([image] * 2, [CUSTOM_PROMPT, other])]
    assert [result["geneval2"]["vqascore"] for result in reply["results"][:2]] == pytest.approx(expected, 1e-4, 0)
    assert reply["results"][2] == {} and "has no questions" in reply["errors"][2]["geneval2"]
    assert get_json(f"{server.url}/rewards") == {"rewards": ["geneval2"]}


def assert_same_answers(served, local):
    for actual, expected in zip(served, local, strict=True):
        np.testing.assert_allclose(np.log(actual.atoms), np.log(expected.atoms), atol=1e-4, rtol=0)
        assert actual.seen == expected.seen


@pytest.mark.slow
def test_native_client_needs_no_model_files(oracle_server, oracle_judge):
    prompts = [*generate_prompts(4), CUSTOM_PROMPT]
    images = [tiny.make_image(seed, (256, 256)) for seed in range(5)]
    remote = SoftTIFA(oracle_judge.name, backend="server", server=oracle_server.url)
    scores = remote.score(images, prompts)
    assert_same_answers(scores, SoftTIFA(oracle_judge).score(images, prompts))
    assert any(count is not None for score in scores for count in score.seen)
    with pytest.raises(InputError, match="control token"):
        remote.score(images[:1], [Prompt("a", None, (Atom("Is it?", "Yes", None, "<|image_pad|>"),))])


def test_served_run_is_comparable_and_omits_paths(run_cli, server, tiny_judge, prompt_file):
    Path("images").mkdir()
    for index in range(8):
        tiny.make_image(index, (64, 64)).save(f"images/{index}.png")
    flags = ["--images", "images", "--trust-order", "--benchmark-data", prompt_file]
    server_options = ["--backend", "server", "--server", server.url]
    assert run_cli(geneval2, *flags, "--judge", tiny_judge.name, *server_options, "--out", "served")[0] == 0
    assert run_cli(geneval2, *flags, "--judge", tiny_judge, "--out", "local")[0] == 0

    served, local = (read_run(Path(name)) for name in ("served", "local"))
    judge = served.provenance.judge
    assert (judge.sha256, judge.dtype) == (local.provenance.judge.sha256, "float32")
    assert served.record.caveats.keys() == local.record.caveats.keys()
    greedy = [
        sorted(
            answer[1]
            for line in Path(name, "answers.jsonl").read_text().split("\n")[1:]
            for answer in json.loads(line)[1]
        )
        for name in ("served", "local")
    ]
    assert greedy[0] == greedy[1]
    for secret in (str(tiny_judge.parent), server.url):
        assert secret not in Path("served/summary.json").read_text()

    official = replace(served.provenance, data_sha256=OFFICIAL_SHA256, judge=replace(judge, official=True))
    assert not find_caveats(get_benchmark(), official, 800, False, False)
    on_vllm = replace(official, judge=replace(official.judge, served="judge", server_backend=None))
    assert list(find_caveats(get_benchmark(), on_vllm, 800, False, False)) == [Caveat.SERVED_JUDGE]


def test_mismatched_judge_is_rejected(server, tiny_judge):
    server_options = {"backend": "server", "server": server.url}
    copy = shutil.copytree(tiny_judge, Path(tiny_judge.name))
    SoftTIFA(copy, **server_options)
    (copy / "config.json").write_text((copy / "config.json").read_text() + "\n")
    for judge in (None, "someone/else", copy):
        with pytest.raises(InputError, match="The server holds"):
            SoftTIFA(judge, **server_options)
    for flags in ({"answer_rule": "whole-answer"}, {"judge_dtype": "bfloat16"}):
        with pytest.raises(InputError, match="The server's judge has"):
            SoftTIFA(tiny_judge, **server_options, **flags)


@pytest.mark.slow
def test_sigterm_drains_queue_and_changed_restart_is_rejected(tiny_judge):
    images = [tiny.make_image(0, (64, 64))]
    prompts = generate_prompts(1)
    body = make_flow_factory_body([prompts[0].text] * 200, [encode_png_base64(images[0])] * 200)
    with start_reward_server(tiny_judge, "--reward", "am") as first, ThreadPoolExecutor(1) as client:
        before = SoftTIFA(tiny_judge, backend="server", server=first.url)
        [score] = before.score(images, prompts)
        reply = client.submit(post_json, f"{first.url}/compute", body)
        while not (get_json(f"{first.url}/health")["queued"] or reply.done()):
            pass
        first.process.terminate()
        assert reply.result().json()["rewards"] == pytest.approx([score.am] * 200, 1e-4, 0)
        assert first.process.wait(60) == 0

    rule = {"answer_rule": "whole-answer"}
    with fork_reward_server(tiny_judge, "--answer-rule", "whole-answer", "--port", urlsplit(first.url).port):
        with pytest.raises(InputError, match="restarted with another judge"):
            before.score(images, prompts)
        loader = before.cached_judge.loader
        with pytest.raises(InputError, match="restarted with another judge"), loader.use_judge() as judge:
            list(judge.score([JudgeRequest(images[0], prompts[0].atoms)]))
        after = SoftTIFA(tiny_judge, backend="server", server=first.url)
        assert_same_answers(after.score(images, prompts), SoftTIFA(tiny_judge, **rule).score(images, prompts))


def test_invalid_options_fail_before_binding(run_cli, monkeypatch):
    monkeypatch.setattr(serve, "bind_socket", lambda *_: pytest.fail("bind_socket was called."))
    monkeypatch.delenv("GENEVAL2_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", "", "trainer.invalid"):
        status, _, err = run_cli(serve, "--host", host)
        assert status == 2 and "GENEVAL2_API_KEY" in err and "--allow-no-key" in err
    assert "loads its own judge" in run_cli(serve, "--backend", "server")[2]
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert "needs FastAPI and uvicorn" in run_cli(serve)[2]
