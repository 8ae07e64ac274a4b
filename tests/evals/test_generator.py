"""A user's own function: from the command line, after a crash, on several ranks, and behind HTTP."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from aurora.common.image_io.formats import encode_png
from evals import compare, evaluate, geneval2, regression, sweep
from evals.records.reading import read_run
from geneval2 import load_prompts
from tests import processes, tiny

MODEL = """
from tests import tiny

def generate(prompts, seeds, steps=1):
    return [tiny.make_image(seed + steps) for seed in seeds]

def raise_error(prompts):
    raise ValueError("no weights")
"""


@pytest.mark.slow
def test_generator_matches_evaluate_in_run_sweep_and_gate(run_cli, judge_flags, judge, write_module):
    write_module(MODEL)
    assert run_cli(geneval2, "--generator", "my_model:generate", *judge_flags, "--steps", 2, "--out", "base")[0] == 0
    base = read_run(Path("base"))
    run = evaluate(lambda prompts, seeds: [tiny.make_image(seed + 2) for seed in seeds], judge=judge)
    assert run.scores == base.scores and base.provenance.source.settings == {"steps": 2}
    assert run.metrics()["geneval2/skills/count"] == run.summary["skills"]["count"]["value"]

    assert run_cli(sweep, "--generator", "my_model:generate", *judge_flags, "--steps", 1, 2, "--out", "grid")[0] == 0
    ranking = json.loads(Path("grid/sweep.json").read_text())["ranking"]
    assert [row["point"]["steps"] for row in ranking if row["gm"]["value"] == base.record.metrics["gm"].value] == [2]

    status, out, _ = run_cli(regression, "--baseline", "base")
    assert status == 0 and "| +0.00 [+0.00, +0.00] |" in out


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        (["my_model.py"], "takes package.module:function"),
        (["my_model:absent"], "Can't import"),
        (["my_model:generate", "--cfg", 2], "no parameter called cfg"),
        (["my_model:generate", "--lora", "a"], "--lora has no effect"),
        (["my_model:raise_error"], "no weights"),
    ],
)
def test_invalid_generator_is_rejected(run_cli, judge_flags, write_module, extra_flags, message):
    write_module(MODEL)
    status, _, error = run_cli(geneval2, *judge_flags, "--generator", *extra_flags)
    assert status == 2 and message in error


def test_baseline_cannot_name_library_function(run_cli, make_run, prompt_file):
    source = {"kind": "function", "name": "json:dumps", "version": None, "seeded": False, "imported": True}
    make_run("base", load_prompts(prompt_file), source=source | {"settings": {}})
    status, _, error = run_cli(regression, "--baseline", "base")
    assert status == 2 and "Name the one to test with --generator" in error


@pytest.mark.slow
def test_crashed_run_resumes_unless_model_changed(judge):
    generated_prompts = []

    def create_model(weights, crash_at=None):
        def generate_images(prompts, seeds):
            if len(generated_prompts) == crash_at:
                raise RuntimeError("crash")
            generated_prompts.extend(prompts)
            return [encode_png(tiny.make_image(seed + weights)) for seed in seeds]

        generated_prompts.clear()
        return generate_images

    def get_scores(generate_images, out="out"):
        return evaluate(generate_images, judge=judge, batch_size=2, out=out).scores

    expected = [get_scores(create_model(weights), f"clean{weights}") for weights in (0, 1)]
    for weights, images in ((0, 4 + 2), (1, 2 + 8)):  # Two batches test whether the model is the same.
        with pytest.raises(RuntimeError, match="crash"):
            get_scores(create_model(0, crash_at=6))
        assert get_scores(create_model(weights)) == expected[weights] and len(generated_prompts) == images
    assert (
        get_scores(create_model(1)) == expected[1] and len(generated_prompts) == 8
    )  # A finished run is never resumed.


DISTRIBUTED_SCRIPT = """
import json, sys
import torch.distributed as dist
from aurora.common import distributed
from evals import evaluate
from geneval2 import SoftTIFA
from tests import tiny

dist.init_process_group("gloo")
judge = SoftTIFA(*sys.argv[1:])
generated = []

def generate(prompts, seeds):
    generated.extend(prompts)
    return [tiny.make_image(seed) for seed in seeds]

single_rank_scores = None
if dist.get_rank() == 0:
    timeout, distributed.RENDEZVOUS_TIMEOUT_SECONDS = distributed.RENDEZVOUS_TIMEOUT_SECONDS, 0.2
    single_rank_scores = evaluate(generate, judge=judge).scores
    distributed.RENDEZVOUS_TIMEOUT_SECONDS = timeout
    generated.clear()
dist.barrier()
run = evaluate(generate, judge=judge)
json.dump([generated, run.scores, single_rank_scores], open(f"rank{dist.get_rank()}.json", "w"))
dist.barrier()
"""


@pytest.mark.slow
def test_evaluate_shards_across_ranks_or_runs_on_one(tiny_judge, prompt_file):
    Path("training.py").write_text(DISTRIBUTED_SCRIPT)
    process = processes.run_torchrun(2, Path("training.py"), tiny_judge, prompt_file)
    assert process.returncode == 0, process.stderr
    (first, scores, single_rank_scores), (second, same_scores, _) = (
        json.loads(Path(f"rank{n}.json").read_text()) for n in (0, 1)
    )
    assert len(first) == len(second) == 4 and len({*first, *second}) == 8 and scores == same_scores
    np.testing.assert_allclose(np.concatenate(scores[0]), np.concatenate(single_rank_scores[0]), rtol=1e-4)


@pytest.fixture
def service_requests(prompt_file, monkeypatch):
    """Serve a model on loopback that answers 429 once and always refuses the first prompt. Yield its requests."""
    refused = load_prompts(prompt_file)[0].text
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request["prompt"])
            image = base64.b64encode(encode_png(tiny.make_image(request["seed"]))).decode()
            status, reply = 200, {"data": [{"b64_json": image}]}
            if len(requests) == 1:
                status = 429
            elif request["prompt"] == refused:
                status, reply = 400, {"error": {"code": "content_policy_violation"}}
            self.send_response(status if self.headers["Authorization"] == "Bearer secret" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("IMAGES_URL", f"http://127.0.0.1:{server.server_port}/images")
        monkeypatch.setenv("IMAGES_KEY", "secret")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield requests
        server.shutdown()


@pytest.mark.slow
def test_documented_http_wrapper_handles_refusals(run_cli, judge_flags, service_requests, write_module):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    write_module(re.search(r"### A hosted model.*?```python\n(.*?)```", page, re.DOTALL)[1])
    flags = ["--generator", "my_model:generate", "--generator-version", "1", *judge_flags]
    status, _, error = run_cli(geneval2, *flags, "--out", "out")
    assert status == 2 and "--allow-refusals" in error and not Path("out/summary.json").exists()

    request_count = len(service_requests)
    status, out, _ = run_cli(geneval2, *flags, "--allow-refusals", "--out", "out")
    run = read_run(Path("out"))
    assert (status, len(service_requests), run.summary["refused"], run.record.images.blank) == (0, request_count, 1, 0)
    assert not any(run.scores[0][0]) and all(map(all, run.scores[0][1:])) and not run.record.lower_bounds
    tables = [part for part in out.split("\n\n") if "---" in part]
    assert len(tables) == 2 and all("1 refused" in part for part in [out.splitlines()[0], *tables])
    assert run_cli(geneval2, *flags, "--out", "out")[0] == 2 and len(service_requests) == request_count + 1

    assert run_cli(geneval2, *flags, "--allow-refusals", "--seeds", 1, "--out", "other")[0] == 0
    assert "out (1 refused)" in run_cli(compare, "out", "other")[1]
    assert run_cli(geneval2, *judge_flags, "--images", "other/image_paths.json", "--out", "again")[0] == 0
    assert read_run(Path("again")).record.refused == 1 and not any(read_run(Path("again")).scores[0][0])
