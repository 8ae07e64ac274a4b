"""The training command: convergence, and bit-identical results after interruptions."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aurora import AuroraPipeline, train
from aurora.checkpoints import CODEC_FILE, find_checkpoint, list_saved_steps, list_saved_weights, read_config
from aurora.common.cli import run_with_exit_status
from aurora.common.errors import InputError
from aurora.data.shards import write_shard
from aurora.networks.model import Aurora
from aurora.training import objective
from aurora.training.config import TrainConfig
from tests import processes, tiny

SMOKE = ["--preset", "smoke", "--checkpoint-every", "5"]
TRAINER = "aurora.training.trainer.Trainer"


def train_smoke(*flags, out="run"):
    """Train the smoke preset, and return 0. Errors are raised."""
    train.main([*SMOKE, "--out", out, *map(str, flags)])
    return 0


def read_log(directory, name="log.jsonl"):
    records = [json.loads(line) for line in (Path(directory) / name).read_text().splitlines()]
    return [{key: value for key, value in record.items() if not re.search("second|peak", key)} for record in records]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_identical(directory, reference):
    """Compare the weights, EMAs, optimizer state, logs and sample grids."""
    assert read_files(Path(directory) / "checkpoints/step-20") == read_files(reference / "checkpoints/step-20")
    for name in ("log.jsonl", "validation.jsonl", "text/log.jsonl", "text/validation.jsonl"):
        assert read_log(directory, name) == read_log(reference, name)
    assert read_files(Path(directory) / "samples") == read_files(reference / "samples")


def assert_close(directory, reference, tolerance=1e-4):
    for name in ("log.jsonl", "text/log.jsonl"):
        for actual, expected in zip(read_log(directory, name), read_log(reference, name), strict=True):
            assert actual == pytest.approx(expected, abs=tolerance, rel=tolerance)


def test_run_writes_documented_files(smoke_run):
    assert list_saved_steps(smoke_run) == [5, 10, 15, 16, 20]
    assert list_saved_weights(smoke_run) == ["ema0.999", "ema0.9995", "ema0.9998", "raw"]
    records = read_log(smoke_run)
    assert [record["step"] for record in records if "alignment" in record] == list(range(3, 15))
    assert [record["step"] for record in records if "mlm" in record] == [5, 9, 13, 17]
    assert [record["step"] for record in read_log(smoke_run, "validation.jsonl")] == [5, 10, 15, 16, 20]
    assert "mlm_accuracy" in read_log(smoke_run, "text/validation.jsonl")[-1]
    events = EventAccumulator(str(smoke_run / "tensorboard"), {"images": 0}).Reload()  # 0 reads them all.
    assert [event.value for event in events.Scalars("training/loss")] == [record["loss"] for record in records]
    assert len(events.Images("samples")) == 5 and Image.open(smoke_run / "samples/step-20.png").size == (264, 264)


def limit_samples(monkeypatch, max_samples, when=lambda frozen, aligner: True):
    """Raise an out-of-memory error above `max_samples`, and return the list of attempted sizes."""
    attempted_sizes = []
    flow_losses = objective.compute_flow_losses

    def compute_with_limit(model, batch, frozen=False, aligner=None):
        attempted_sizes.append(len(batch.ids))
        if len(batch.ids) > max_samples and when(frozen, aligner):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return flow_losses(model, batch, frozen, aligner)

    monkeypatch.setattr(objective, "compute_flow_losses", compute_with_limit)
    return attempted_sizes


@pytest.mark.slow
def test_memory_probe_halves_micro_batch_before_stage_1(smoke_run, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    attempted_sizes = limit_samples(monkeypatch, 4, when=lambda frozen, aligner: aligner and not frozen)
    assert train_smoke() == 0
    messages = caplog.text
    assert attempted_sizes[:3] == [12, 6, 3]
    assert messages.index("ran out of memory at a micro-batch of 6") < messages.index("Stage 1 on")
    assert re.search(r"Stage 2 on cpu: float32, uncompiled, micro-batch 3 of 12\. 20 steps take .*minute", messages)
    assert_close("run", smoke_run)


@pytest.mark.slow
def test_later_out_of_memory_repeats_step(smoke_run, monkeypatch):
    attempted_sizes = limit_samples(monkeypatch, 6, when=lambda *_: len(attempted_sizes) > 10)
    assert train_smoke() == 0 and attempted_sizes[9:13] == [12, 12, 6, 6]
    assert_close("run", smoke_run)


@pytest.mark.slow
def test_oversized_model_fails_before_stage_1(monkeypatch):
    limit_samples(monkeypatch, 0)
    with pytest.raises(InputError, match="even with one sample"):
        train_smoke()
    assert not Path("run/text").exists()


@pytest.mark.slow
def test_failed_compilation_is_reported_once_and_changes_no_result(smoke_run, monkeypatch, caplog):
    caplog.set_level(logging.INFO)

    def fail_compilation(*_, **__):
        raise RuntimeError("No working C++ compiler")

    torch._dynamo.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail_compilation)
    assert train_smoke("--compile", "True") == 0
    messages = caplog.text
    assert messages.count("compilation failed") == 1
    assert "No working C++ compiler" in messages
    assert ", compiled" not in messages
    assert not torch._dynamo.config.suppress_errors
    assert_identical("run", smoke_run)


@pytest.mark.slow
def test_bfloat16_training_is_close_to_float32(smoke_run, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("aurora.common.devices.has_fast_bfloat16", lambda _: True)
    assert train_smoke() == 0 and "bfloat16" in caplog.text
    rounded, exact = ([record["loss"] for record in read_log(directory)] for directory in ("run", smoke_run))
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.03)


@pytest.mark.slow
def test_only_unfrozen_parameters_are_updated():
    assert train_smoke("--weight-decay", 0, "--checkpoint-every", 3, "--keep", 0, "--null-prompts", 0.3) == 0
    torch.manual_seed(0)
    start = Aurora(read_config(Path("run"))).state_dict()
    pretrained = load_file("run/text/checkpoints/step-6/raw.safetensors")
    assert [name for name in pretrained if pretrained[name].equal(start[f"text_encoder.{name}"])] == ["null_prompt"]
    start |= {f"text_encoder.{name}": value for name, value in pretrained.items()}
    frozen, later = (load_file(f"run/checkpoints/step-{step}/raw.safetensors") for step in (3, 6))
    assert {name for name in start if start[name].equal(frozen[name])} == {n for n in start if "text_encoder" in n}
    assert not [name for name in start if frozen[name].equal(later[name])]
    frozen, later = (load_file(f"run/checkpoints/step-{step}/resume/state.safetensors") for step in (3, 6))
    assert not any(frozen[f"projector.{name}"].equal(later[f"projector.{name}"]) for name in ("0.weight", "2.bias"))


@pytest.mark.slow
def test_training_learns_the_captions(tmp_path):
    targets = np.stack([np.ones((8, 4, 4)), -np.ones((8, 4, 4))])
    for shard in range(2):
        write_shard(tmp_path / f"data/{shard}.npz", np.tile(targets, (16, 1, 1, 1)), [["go up"], ["sit down"]] * 16)
    tiny.build_codec().save_weights(tmp_path / "data" / CODEC_FILE)
    rates = ["--muon-lr", 0.01, "--adam-lr", 0.01, "--embedding-lr", 0.02, "--pretraining.steps", 150]
    assert train_smoke("--data", "data", "--steps", 120, "--checkpoint-every", 120, *rates) == 0
    latents = AuroraPipeline.from_run("run", "raw")(["go up", "sit down"], 10, 1, output_type="latent").images
    assert abs(latents.numpy() - targets).mean() < 0.3
    assert read_log("run", "text/validation.jsonl")[-1]["mlm_accuracy"] > 0.6
    assert read_log("run", "validation.jsonl")[-1]["flow_raw"] < read_log("run")[0]["flow"] / 4


@pytest.mark.slow
def test_validation_uses_fixed_noise():
    assert train_smoke("--muon-lr", 0, "--adam-lr", 0, "--embedding-lr", 0) == 0
    assert len({record["flow_raw"] for record in read_log("run", "validation.jsonl")}) == 1


@pytest.mark.slow
def test_killed_run_resumes_bit_identically(smoke_run):
    kill_points = [
        ("aurora.training.run_directory.index_captions", 1),  # between the two splits of the token cache
        (f"{TRAINER}.apply_gradients", 6),  # in stage 1, after its first checkpoint
        (f"{TRAINER}.apply_gradients", 4),  # in stage 2, before its first
        ("aurora.networks.model.save_file", 7),  # halfway through the second save
        (f"{TRAINER}.save_checkpoint", 1),  # before that checkpoint's validation
        ("aurora.training.optimizers.orthogonalize_matrices", 60),  # inside an optimizer step, after the memory probe
        ("aurora.common.files.shutil.rmtree", 1),  # pruning
    ]
    listings = []
    for target, call in kill_points:
        kill = partial(processes.send_signal_after_calls, target, call, signal.SIGKILL)
        process = processes.start_process("aurora.train", *SMOKE, "--out", "run", "--keep", 2, prepare=kill)
        assert processes.wait_for_exit(process) == -signal.SIGKILL
        listings.append(sorted(path.name for path in Path("run").glob("checkpoints/*")))
    assert listings[3] == [".step-10.partial", "step-5"]
    assert train_smoke("--keep", 2) == 0
    assert_identical("run", smoke_run)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-16", "step-20"]


@pytest.mark.slow
def test_sigterm_saves_and_exits(smoke_run):
    for call, directory, steps in [(2, "run/text", [2]), (4 + 7, "run", [5, 7])]:
        stop = partial(processes.send_signal_after_calls, f"{TRAINER}.accumulate_gradients", call, signal.SIGTERM)
        process = processes.start_process("aurora.train", *SMOKE, "--out", "run", prepare=stop)
        assert processes.wait_for_exit(process) == 143
        assert list_saved_steps(Path(directory)) == steps
    assert train_smoke() == 0
    assert_identical("run", smoke_run)


@pytest.fixture
def interrupted_run(smoke_run):
    shutil.copytree(smoke_run, "run")
    for step in (15, 16, 20):
        shutil.rmtree(f"run/checkpoints/step-{step}")
    return read_files("run/checkpoints")


@pytest.mark.slow
def test_full_disk_preserves_last_checkpoint(smoke_run, interrupted_run, capfd):
    limit_disk = partial(processes.limit_file_size, 100_000)
    process = processes.start_process("aurora.train", *SMOKE, "--out", "run", "--keep", 1, prepare=limit_disk)
    assert processes.wait_for_exit(process) == 2
    assert read_files("run/checkpoints") == interrupted_run
    assert train_smoke() == 0
    assert_identical("run", smoke_run)


def test_non_finite_loss_stops_the_run(interrupted_run, monkeypatch, capsys):
    monkeypatch.setattr(objective, "sample_noise", lambda _, like: torch.full_like(like, torch.inf))
    assert run_with_exit_status(lambda: train_smoke("--keep", 1, "--checkpoint-every", 1)) == 1
    assert "not finite at step 11" in capsys.readouterr().err and read_files("run/checkpoints") == interrupted_run


@pytest.mark.slow
def test_resuming_with_other_settings_or_data_names_the_difference(interrupted_run):
    with pytest.raises(InputError, match=r"batch_size: was 12, is now 6\n  alignment.weight: was 0.2, is now 0.5"):
        train_smoke("--batch-size", 6, "--alignment.weight", 0.5)
    shutil.copytree("run/smoke-data", "moved")
    write_shard(Path("moved/squares-00002-of-00003.npz"), np.ones((2, 3, 4, 4)), [["a"], ["b"]])
    with pytest.raises(InputError, match="data.squares-00002-of-00003.npz: was"):
        train_smoke("--data", "moved")
    corrupt = shutil.copytree("run/smoke-data", Path("corrupt")) / "squares-00001-of-00003.npz"
    corrupt.write_bytes(corrupt.read_bytes()[:400] + b"\1" * 100 + corrupt.read_bytes()[500:])
    with pytest.raises(InputError, match="00001-of-00003.npz is unusable"):
        train_smoke("--data", "corrupt")
    assert read_files("run/checkpoints") == interrupted_run
    assert train_smoke("--data", shutil.copytree("run/smoke-data", "same"), "--micro-batch", 5) == 0


def test_corrupt_locked_or_unrelated_directory_is_rejected(interrupted_run, tiny_run):
    with FileLock("run/.lock"), pytest.raises(InputError, match="Another run"):
        train_smoke()
    os.truncate("run/checkpoints/step-10/ema0.9995.safetensors", 1000)
    with pytest.raises(InputError, match="Cannot resume from run/checkpoints/step-10"):
        train_smoke()
    with pytest.raises(InputError, match="not part of a training run"):
        train_smoke(out=str(shutil.copytree(tiny_run, "other")))


@pytest.mark.slow
def test_gradient_accumulation_matches_full_batch(smoke_run):
    assert train_smoke("--micro-batch", 5) == 0
    assert_close("run", smoke_run)


@pytest.mark.slow
def test_two_processes_match_one(smoke_run):
    """The workers are new interpreters, unlike those of `run_torchrun`, so this also covers their shutdown."""
    command = processes.build_torchrun_command(2, "aurora.train", *SMOKE, "--out", "run", "--micro-batch", 4)
    subprocess.run(command, check=True, timeout=240, env=os.environ | processes.LOOPBACK_ENVIRONMENT)
    assert len(read_log("run")) == 20
    assert_close("run", smoke_run)
    actual, expected = ([record["loss"] for record in read_log(directory)] for directory in ("run", smoke_run))
    assert np.allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fine_tuning_starts_from_the_checkpoint(smoke_run, tiny_run):
    source = ["--init", smoke_run, "--init-ckpt", "ema0.9995", "--init-step", 10]
    assert train_smoke(*source, "--steps", 2, "--muon-lr", 0, "--adam-lr", 0, "--embedding-lr", 0) == 0
    tuned = find_checkpoint(Path("run"), "raw")
    origin = find_checkpoint(smoke_run, "ema0.9995", 10)
    assert [path.read_bytes() for path in tuned.list_files()] == [path.read_bytes() for path in origin.list_files()]
    assert not Path("run/text").exists()
    with pytest.raises(InputError, match="The data's latents are"):
        train_smoke("--init", tiny_run, out="other")
    shutil.copytree(smoke_run / "smoke-data", "data")
    tiny.build_codec().save_weights(Path("data") / CODEC_FILE)
    with pytest.raises(InputError, match="another codec"):
        train_smoke(*source, "--data", "data", out="other")


@pytest.mark.exhaustive
def test_full_size_preset_trains_with_every_loss(tmp_path):
    data = tiny.write_real_shards(tmp_path / "data", images=1)
    vae = tiny.write_vae(tmp_path / "vae")
    flags = "--preset aurora-100m --out run --steps 1 --batch-size 2 --pretraining.batch-size 2 --compile False"
    flags += " --text.frozen-steps 0 --alignment.start 0"
    train.main([*flags.split(), "--data", str(data), "--model.codec", str(vae)])
    [record] = read_log("run")
    assert record["flow"] == pytest.approx(2, abs=0.05) and record["alignment"] > 0.5 and record["mlm"] > 5
    assert record["loss"] == pytest.approx(record["flow"] + 0.2 * record["alignment"] + 0.05 * record["mlm"])
    assert read_config(Path("run")) == replace(TrainConfig().model, codec=str(vae))
    assert np.isfinite(read_log("run", "validation.jsonl")[0]["flow_raw"]) and Path("run/samples/step-1.png").exists()
    shutil.rmtree("run")
