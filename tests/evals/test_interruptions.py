"""Killed workers, a full disk and out-of-memory errors lose no cached work, and change no score."""

import json
import random
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from aurora import AuroraPipeline
from aurora.common.distributed import DistributedContext
from aurora.common.errors import CheckFailed
from evals import geneval2
from evals.checks.gate import decide_gate
from evals.records.output_directory import lock_output_directory
from evals.records.reading import read_run
from evals.run.job import Job
from evals.run.stages import merge_shards
from evals.sources.function import FunctionSource
from geneval2.judges.packed.judge import PackedJudge
from geneval2.synthetic.grammar import generate_prompts
from tests import processes


@pytest.fixture
def flags(tiny_flags):
    return ["--ckpt", "ema0.999", *tiny_flags, "--seeds", *range(7), "--batch-size", 2, "--out", "out"]


def read_cache_contents():
    """Return the cached images with their modification times, and the keys of complete answer lines."""
    images = {(path, path.stat().st_mtime_ns) for path in Path("out").glob("images/*/[!.]*.png")}
    lines = [line for path in Path("out").glob("answers*") for line in path.read_text().splitlines()]
    return images, [json.loads(line)[0] for line in lines if line.endswith("]]]")]


def assert_matches_uninterrupted_run(run_cli, flags):
    """Check that the same images give the same scores to 1e-4, and that regenerated ones pass the drift gate."""
    assert run_cli(geneval2, *flags, "--out", "uninterrupted")[0] == 0
    run = read_run(Path("out"))
    uninterrupted = read_run(Path("uninterrupted"))
    assert not decide_gate(uninterrupted, run, "drift").failures
    maps = sorted(Path("out").glob("image_paths.*"))
    judge_arguments = flags[flags.index("--judge") :][:4]
    assert run_cli(geneval2, "--images", *maps, *judge_arguments, "--out", "supplied")[0] == 0
    assert decide_gate(read_run(Path("supplied")), run, "drift").largest_drift < 1e-4


@pytest.mark.slow
def test_killed_worker_resumes_with_fewer_workers(run_cli, flags):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.find_free_port()), "WORLD_SIZE": "3"}
    # The self-check is the first batch, so three batches of two images are saved.
    kill = partial(
        processes.send_signal_after_calls, "geneval2.judges.packed.judge.PackedJudge._launch_batch", 5, signal.SIGKILL
    )
    workers = [
        processes.start_process(
            "evals.geneval2",
            *flags,
            environment=processes.LOOPBACK_ENVIRONMENT | rendezvous | {"RANK": str(rank)},
            prepare=kill if rank == 1 else None,
        )
        for rank in range(3)
    ]
    assert list(map(processes.wait_for_exit, workers)) == [2, -signal.SIGKILL, 2]
    images, answers = read_cache_contents()
    assert (len(images), len(answers)) == (56, 19 + 6 + 18) and not Path("out/summary.json").exists()

    process = processes.run_torchrun(2, "evals.geneval2", *(f if f != "--run" else "--training-run" for f in flags))
    assert process.returncode == 0 and process.stdout.count("8 prompts, 7 images each") == 1, process.stderr
    assert read_cache_contents()[0] == images and len(read_cache_contents()[1]) == 56
    assert_matches_uninterrupted_run(run_cli, flags)


@pytest.mark.slow
def test_all_workers_stop_at_locked_directory(flags):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.find_free_port()), "WORLD_SIZE": "2"}
    with lock_output_directory(Path("out")):
        workers = [
            processes.start_process(
                "evals.geneval2", *flags, environment=processes.LOOPBACK_ENVIRONMENT | rendezvous | {"RANK": rank}
            )
            for rank in "01"
        ]
        assert list(map(processes.wait_for_exit, workers)) == [2, 2] and not Path("out/images").exists()


@pytest.mark.parametrize("size", [3, 7])
def test_merge_shards_requires_each_image_once(size):
    job = Job(FunctionSource(lambda prompts: [], "model", "1", "cpu"), generate_prompts(800), Path())
    shards = [
        [(index, [index]) for index in DistributedContext("cpu", rank, size).get_shard(range(800))]
        for rank in range(size)
    ]
    assert merge_shards(shards, job) == [[index] for index in range(800)]
    with pytest.raises(CheckFailed, match=f"{job.images[0].path.name}: 0 times"):
        merge_shards([shards[0][1:], *shards[1:]], job)
    with pytest.raises(CheckFailed, match=f"{job.images[1].path.name}: 2 times"):
        merge_shards([*shards, shards[1][:1]], job)


@pytest.mark.slow
def test_random_kills_lose_no_cached_work(run_cli, flags):
    """Each kill follows new cached work by a few random milliseconds. The last ones interrupt the report."""
    rng = random.Random(0)
    images = set()
    answers = []
    stages = set()
    for kill in range(20):
        for path in Path("out").glob("atoms.csv"):
            path.unlink()
        process = processes.start_process("evals.geneval2", *flags, prepare=processes.block_exit)
        target_count = min(112, 6 * kill + rng.randint(1, 6))
        while process.is_alive() and (
            sum(map(len, read_cache_contents())) < target_count
            or target_count == 112
            and not Path("out/atoms.csv").exists()
        ):
            time.sleep(0.015)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        assert processes.wait_for_exit(process) == -signal.SIGKILL
        assert images <= read_cache_contents()[0] and set(answers) <= set(read_cache_contents()[1])
        images, answers = read_cache_contents()
        stages.add("generating" if len(images) < 56 else "judging" if len(answers) < 56 else "writing")
    assert stages == {"generating", "judging", "writing"}
    assert run_cli(geneval2, *flags)[0] == 0 and len(read_cache_contents()[1]) == 56
    assert_matches_uninterrupted_run(run_cli, flags)


@pytest.mark.slow
def test_run_resumes_after_full_disk(run_cli, flags):
    cache_sizes = []
    for size in (500, 8000, 30_000):
        process = processes.start_process("evals.geneval2", *flags, prepare=partial(processes.limit_file_size, size))
        assert processes.wait_for_exit(process) == 2
        cache_sizes.append(tuple(map(len, read_cache_contents())))
    assert cache_sizes[0] == (0, 0) and 0 < cache_sizes[1][1] < 56 and cache_sizes[2] == (56, 56)
    assert run_cli(geneval2, *flags)[0] == 0 and len(read_cache_contents()[1]) == 56
    assert_matches_uninterrupted_run(run_cli, flags)


@pytest.mark.slow
def test_out_of_memory_reduces_batch_size(run_cli, flags, monkeypatch):
    def limit_batch_size(method):
        def call_with_limit(self, batch, *args, **kwargs):
            if len(batch) > max_batch_size:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return method(self, batch, *args, **kwargs)

        return call_with_limit

    with monkeypatch.context() as patch:
        patch.setattr(AuroraPipeline, "generate", limit_batch_size(AuroraPipeline.generate))
        patch.setattr(PackedJudge, "_launch_batch", limit_batch_size(PackedJudge._launch_batch))
        patch.setattr("geneval2.judges.packed.self_check.run_self_check", lambda *_: None)
        max_batch_size = 0
        status, _, err = run_cli(geneval2, *flags)
        assert status == 2 and "error: out of memory" in err and "--preset demo" in err
        max_batch_size = 3
        status, _, err = run_cli(geneval2, *flags, "--batch-size", 8)
    assert status == 0 and 4 <= err.count("Out of memory") <= 6
    assert_matches_uninterrupted_run(run_cli, flags)


@pytest.mark.slow
def test_metrics_ignore_seed_order(run_cli, flags):
    assert run_cli(geneval2, *flags, "--seeds", 0, 1, 2)[0] == 0
    run = read_run(Path("out"))
    rng = np.random.default_rng(0)
    lists = {
        p.text: rng.permutation([str(seed[row]) for seed in run.images]).tolist() for row, p in enumerate(run.prompts)
    }
    Path("map.json").write_text(json.dumps(lists))
    assert run_cli(geneval2, "--images", "map.json", *flags[flags.index("--judge") :][:4], "--out", "mixed")[0] == 0
    mixed = read_run(Path("mixed")).summary
    assert [mixed[key] for key in ("gm", "am")] == [pytest.approx(run.summary[key], rel=1e-4) for key in ("gm", "am")]
