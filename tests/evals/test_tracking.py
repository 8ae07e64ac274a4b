"""--log-to, with real trackers on local stores, and with workers that fail."""

import json
import os
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aurora import train
from aurora.common import tracking
from aurora.common.errors import InputError
from aurora.common.tracking import Tracker, TrackerRun, WorkerProcess, sanitize_config
from evals import curve, evaluate, geneval2, sweep
from evals.records.reading import read_run, read_sweep
from geneval2.prompts.files import to_jsonl
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny
from tests.tracker_stores import STORE_READERS, build_offline_environment, read_mlflow_runs, read_tensorboard_runs

JUDGE_SOURCE = """
def judge(image, questions):
    return [(1 + sum(image.tobytes()) % (7 + index)) / 20 for index, _ in enumerate(questions)]
"""
# A worker that replies to each call until the method in its first argument, and then runs its second argument.
FAULTY_WORKER = """
import os, pickle, sys, time
while sys.stdin.buffer.peek():
    reply = eval(sys.argv[2]) if pickle.load(sys.stdin.buffer)[0] == sys.argv[1] else None
    os.write(1, pickle.dumps(reply))
"""


@pytest.fixture(scope="module")
def shared_worker(tmp_path_factory):
    """One real worker for all tests, because it imports torch. It starts with the variables of a torchrun job."""
    store = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "TRACKIO_"))]:
            monkeypatch.delenv(name)
        for name, value in build_offline_environment(store).items():
            monkeypatch.setenv(name, value)
        with pytest.MonkeyPatch.context() as worker_monkeypatch:
            worker_monkeypatch.chdir(store)
            for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "MLFLOW_RUN_ID": "caller"}.items():
                worker_monkeypatch.setenv(name, value)
            worker = WorkerProcess()
        with closing(worker):
            worker.close = lambda: None
            yield worker, store
            del worker.close


@pytest.fixture
def store(shared_worker, monkeypatch):
    worker, store = shared_worker
    monkeypatch.setattr(tracking, "WorkerProcess", lambda: worker)
    return store


@pytest.fixture
def fast_flags(write_module, prompt_file):
    write_module(JUDGE_SOURCE)
    return ["--judge-function", "my_model:judge", "--benchmark-data", prompt_file, "--limit", 3, "--steps", 1]


def select_runs(runs, name_prefix):
    return sorted((run for run in runs if run.name.startswith(name_prefix)), key=lambda run: run.name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensorboard", *STORE_READERS])
def test_run_logs_config_metrics_and_images(name, store, run_cli, tiny_run, fast_flags):
    status, _, err = run_cli(geneval2, "--run", tiny_run, *fast_flags, "--out", "out", "--log-to", name)
    assert status == 0 and "incomplete" not in err
    run = read_run(Path("out"))
    stored_runs = select_runs(STORE_READERS[name](store), "tiny ") if name in STORE_READERS else None
    [stored] = stored_runs or read_tensorboard_runs(Path())
    for metric, estimate in run.record.metrics.items():
        for suffix, value in {"": estimate.value, "_low": estimate.low, "_high": estimate.high}.items():
            assert stored.metrics[f"geneval2/{metric}{suffix}"] == [(10, pytest.approx(value))]
    assert stored.config["source.sha256"] == run.provenance.source.sha256
    assert stored.config["comparable"] == "False"
    assert not stored.has_failed
    assert len(stored.images) == 3
    for index, prompt in enumerate(run.prompts):
        image, caption = stored.images[f"images/{index}", 10]
        assert caption == prompt.text
        np.testing.assert_array_equal(image.convert("RGB"), Image.open(run.previews[0][index]))


@pytest.mark.slow
@pytest.mark.parametrize("name", STORE_READERS)
def test_equal_run_id_continues_failed_run(name, store, caplog):
    run = TrackerRun("resumed", Path(), {"seed": 0})
    with closing(Tracker(name)) as tracker:
        with pytest.raises(ZeroDivisionError), tracker.open_run(run):
            tracker.log_metrics({"training/loss": 3}, step=3)
            raise ZeroDivisionError
        [stored] = select_runs(STORE_READERS[name](store), "resumed")
        assert stored.has_failed is (None if name == "trackio" else True)
        with tracker.open_run(run):
            tracker.log_image("samples", Path("absent.png"), "", step=2)
            tracker.log_metrics({"training/loss": 2}, step=2)  # The checkpoint is older than the last record.
    [stored] = select_runs(STORE_READERS[name](store), "resumed")
    assert sorted(stored.metrics["training/loss"]) == [(2, 2), (3, 3)]
    assert not stored.has_failed
    assert "FileNotFoundError" in caplog.text


@pytest.mark.slow
def test_resumed_training_continues_tracker_run(store, smoke_run):
    shutil.copytree(smoke_run, "trained", ignore=shutil.ignore_patterns("step-20"))
    for _ in range(2):
        train.main(["--preset", "smoke", "--out", "trained", "--log-to", "mlflow"])
        shutil.rmtree("trained/checkpoints/step-20")
    [stored] = select_runs(read_mlflow_runs(store), "trained")
    records = map(json.loads, (smoke_run / "log.jsonl").read_text().splitlines()[16:])
    assert sorted(stored.metrics["training/loss"]) == sorted(2 * [(row["step"], row["loss"]) for row in records])
    assert stored.config["steps"] == "20"
    image, caption = stored.images["samples", 20]
    assert image.tobytes() == Image.open(smoke_run / "samples/step-20.png").tobytes()
    assert caption.splitlines() == json.loads((smoke_run / "samples/prompts.json").read_text())
    for name in ("training.json", "training-flags.json"):
        assert "mlflow" not in Path("trained", name).read_text()


@pytest.mark.slow
def test_curve_logs_each_point_once(store, run_cli, smoke_run, fast_flags):
    shutil.copytree(smoke_run, "curved", ignore=shutil.ignore_patterns("step-15", "step-16"))
    assert run_cli(curve, "--run", "curved", *fast_flags)[0] == 0
    shutil.rmtree("curved/checkpoints/step-5")
    assert run_cli(curve, "--run", "curved", *fast_flags, "--log-to", "mlflow")[0] == 0
    [stored] = select_runs(read_mlflow_runs(store), "curved")
    points = json.loads(Path("curved/geneval2/curve.json").read_text())["points"]
    expected = [(step, point["gm"]["value"]) for step, point in zip([5, 10, 20], points, strict=True)]
    assert sorted(stored.metrics["geneval2/gm"]) == expected
    assert "source.sha256" not in stored.config


@pytest.mark.slow
def test_sweep_logs_run_per_point(store, run_cli, tiny_run, fast_flags):
    assert run_cli(sweep, "--run", tiny_run, *fast_flags, "--out", "grid", "--log-to", "mlflow")[0] == 0
    stored_runs = sorted(select_runs(read_mlflow_runs(store), "grid/"), key=lambda run: run.config["sweep.rank"])
    assert [(run.name, run.metrics["geneval2/gm"]) for run in stored_runs] == [
        (f"grid/{entry.directory_name}", [(10, entry.metrics["gm"].value)])
        for entry in read_sweep(Path("grid")).ranking
    ]


@pytest.mark.slow
def test_evaluate_logs_metric_function_with_any_name(store):
    run = evaluate(
        lambda prompts: [tiny.make_image(seed) for seed in range(len(prompts))],
        "function",
        judge=lambda image, questions: [0.5] * len(questions),
        benchmark_data=generate_prompts(2),
        metric_functions={"red@0": lambda image, prompt: image.getpixel((0, 0))[0]},
        log_to="mlflow",
    )
    [stored] = select_runs(read_mlflow_runs(store), "function")
    assert stored.metrics["geneval2/red_0_high"] == [(0, run.record.function_metrics["red@0"].high)]


@pytest.fixture
def score_flags():
    prompts = generate_prompts(4)
    Path("prompts.jsonl").write_text(to_jsonl(prompts))
    Path("scores.json").write_text(json.dumps(tiny.make_scores(prompts)))
    return ["--scores", "scores.json", "--benchmark-data", "prompts.jsonl", "--out", "out"]


@pytest.mark.parametrize(
    ("method", "fault", "expected_cause"),
    [
        ("start_run", "'No API key.'", "No API key."),
        ("log_metrics", "os._exit(1)", "exited"),
        ("finish_run", "time.sleep(600)", "timeout"),
    ],
)
def test_tracker_fault_changes_no_result(method, fault, expected_cause, run_cli, score_flags, monkeypatch):
    monkeypatch.setattr(tracking, "WORKER_COMMAND", [sys.executable, "-c", FAULTY_WORKER, method, fault])
    monkeypatch.setattr(tracking, "FINISH_TIMEOUT_SECONDS", 1 if expected_cause == "timeout" else 60)
    status, out, err = run_cli(geneval2, *score_flags, "--log-to", "wandb")
    summary = Path("out/summary.json").read_bytes()
    assert (status, out) == (0, run_cli(geneval2, *score_flags)[1])
    assert summary == Path("out/summary.json").read_bytes()
    assert err.count("The log in wandb is incomplete") == 1
    assert expected_cause in err


def test_hung_tracker_never_blocks_logging(monkeypatch, caplog):
    monkeypatch.setattr(tracking, "WORKER_COMMAND", [sys.executable, "-c", "import time; time.sleep(600)"])
    monkeypatch.setattr(tracking, "FINISH_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(tracking, "MAX_PENDING_CALLS", 5)
    start_time = time.monotonic()
    with closing(Tracker("wandb")) as tracker:
        for _ in range(2):
            with tracker.open_run(TrackerRun("hung", Path(), {"exceeds_pipe_buffer": " " * 2**20})):
                for step in range(10):
                    tracker.log_metrics({"loss": 1}, step)
    assert time.monotonic() - start_time < 30
    assert "5 records behind" in caplog.text


def test_no_worker_starts_without_flag(run_cli, score_flags, monkeypatch):
    monkeypatch.setattr(tracking, "WorkerProcess", lambda: pytest.fail("A worker started."))
    assert run_cli(geneval2, *score_flags)[0] == 0


def test_missing_package_fails_before_any_work(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for command in (geneval2, sweep, curve):
        status, _, err = run_cli(command, "--run", "run", "--log-to", "wandb")
        assert (status, err) == (2, "error: --log-to wandb needs the wandb package: pip install wandb\n")
    with pytest.raises(InputError, match="pip install wandb"):
        train.main(["--preset", "smoke", "--log-to", "wandb"])
    with pytest.raises(InputError, match="not 'aim'"):
        evaluate(list, log_to="aim")
    assert not any(Path().iterdir())


def test_config_omits_secrets():
    settings = {"api_key": "a", "HF_TOKEN": "b", "auth": {"user": "c"}, "max_tokens": 77, "seeds": [0], "vae": None}
    settings |= {"api_keys": ["e"], "servers": [{"password": "f"}]}
    settings["url"] = "http://user:password@localhost/images?signature=d"
    assert sanitize_config({"settings": settings}) == {
        "settings.max_tokens": 77,
        "settings.seeds": "[0]",
        "settings.url": "http://localhost/images",
    }
