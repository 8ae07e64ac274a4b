"""Extending a run with --extend."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora import train
from aurora.checkpoints import list_saved_steps
from aurora.common.errors import InputError
from aurora.training.config import build_smoke_config
from aurora.training.optimizers import compute_learning_rate_scale
from aurora.training.run import RuntimeOptions, run_training
from tests import processes
from tests.aurora.test_train import read_files, read_log

LAST_CHECKPOINT = "checkpoints/step-25"


def extend_run(run, *flags, out="longer", steps=25):
    train.main(["--extend", str(run), "--steps", str(steps), "--out", str(out), *map(str, flags)])


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """The smoke recipe, 25 steps long from the start."""
    run = tmp_path_factory.mktemp("training") / "long"
    run_training(replace(build_smoke_config(), steps=25), None, run, RuntimeOptions(checkpoint_every=5, keep=1))
    return run


@given(st.integers(1, 400), st.integers(1, 400), st.floats(0, 1), st.integers(0, 50))
def test_schedule_before_decay_is_independent_of_length(steps, extra_steps, fraction, warmup):
    start = replace(build_smoke_config(), steps=steps, decay_fraction=fraction).decay_start
    for step in range(start):
        assert compute_learning_rate_scale(step, steps, warmup, fraction) == compute_learning_rate_scale(
            step, steps + extra_steps, warmup, fraction
        )
    assert start + 1 >= steps or compute_learning_rate_scale(start + 2, steps, 0, fraction) < 1


@pytest.mark.slow
def test_checkpoint_before_decay_is_never_pruned(long_run):
    assert list_saved_steps(long_run) == [20, 25]


@pytest.mark.slow
def test_extended_run_equals_longer_run(smoke_run, long_run):
    before = read_files(smoke_run)
    extend_run(smoke_run)
    assert read_files(smoke_run) == before and list_saved_steps(Path("longer")) == [16, 20, 25]
    assert read_log("longer") == read_log(long_run) and read_log("longer")[:16] == read_log(smoke_run)[:16]
    assert read_files(Path("longer", LAST_CHECKPOINT)) == read_files(long_run / LAST_CHECKPOINT)


@pytest.mark.slow
def test_extension_from_earlier_checkpoint_resumes_bit_identically(smoke_run, long_run):
    shutil.copytree(smoke_run, "run", ignore=shutil.ignore_patterns("step-16", "training-flags.json"))
    shutil.rmtree("run/checkpoints/step-15/resume")
    extend_run("run", "--checkpoint-every", 11)
    assert list_saved_steps(Path("longer")) == [20, 22, 25] and Path("longer/samples/step-11.png").exists()
    for change in (
        lambda: shutil.copytree(smoke_run / "checkpoints/step-16", "run/checkpoints/step-16"),
        lambda: shutil.rmtree("run"),
    ):
        shutil.rmtree(Path("longer", LAST_CHECKPOINT))
        change()
        extend_run("run")
        assert read_files(Path("longer", LAST_CHECKPOINT)) == read_files(long_run / LAST_CHECKPOINT)
        assert read_log("longer") == read_log(long_run)
    with pytest.raises(InputError, match="steps: was 25, is now 30"):
        extend_run(smoke_run, steps=30)


def test_invalid_extension_is_rejected(smoke_run, tiny_run):
    shutil.copytree(smoke_run, "late", ignore=shutil.ignore_patterns("step-5", "step-1?"))
    shutil.copytree(smoke_run, "no-data", ignore=shutil.ignore_patterns("smoke-data", "training-flags.json"))
    shutil.copytree(smoke_run / "smoke-data", "fewer", ignore=shutil.ignore_patterns("*-00002-*"))
    for message, attempt in {
        "at or before step 16.*--init": lambda: extend_run("late"),
        "Pass its --data": lambda: extend_run("no-data"),
        "has no training.json": lambda: extend_run(tiny_run),
        "new total": lambda: extend_run(smoke_run, steps=20),
        "outside it": lambda: extend_run(smoke_run, out=smoke_run),
        "Remove --preset --seed 1": lambda: extend_run(smoke_run, "--preset", "smoke", "--seed", 1),
        "not the shards": lambda: extend_run(smoke_run, "--data", "fewer"),
        "other settings": lambda: extend_run(smoke_run, out="late"),
        "Pass --preset": lambda: train.main([]),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()
    assert not list_saved_steps(Path("longer")) and list_saved_steps(Path("late")) == [20]


@pytest.mark.slow
def test_two_processes_extend_a_run(smoke_run, long_run):
    process = processes.run_torchrun(2, "aurora.train", "--extend", smoke_run, "--steps", 25, "--out", "longer")
    assert process.returncode == 0, process.stderr
    for actual, expected in zip(read_log("longer"), read_log(long_run), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4, rel=1e-4)
