"""Reruns of the training command: saved flags, and copied or corrupt run directories."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from aurora import train
from aurora.checkpoints import CODEC_FILE, list_saved_steps
from aurora.common.errors import InputError
from aurora.data.shards import write_shard
from aurora.networks.tokenizer import count_truncated
from aurora.training.flags import FLAGS_FILE
from tests import tiny

RUN = Path("run")
LAST_WEIGHTS = "checkpoints/step-20/raw.safetensors"


def train_smoke(*flags):
    train.main(["--preset", "smoke", "--out", str(RUN), *map(str, flags)])


@pytest.fixture
def stopped_run(smoke_run):
    """A run with --keep 0 and --checkpoint-every 5, stopped at step 15."""
    shutil.copytree(smoke_run, RUN)
    for step in (16, 20):
        shutil.rmtree(RUN / f"checkpoints/step-{step}")


@pytest.mark.slow
def test_rerun_reuses_saved_flags(stopped_run, caplog):
    caplog.set_level(logging.INFO)
    with pytest.raises(InputError, match="other settings"):
        train_smoke("--keep", 1, "--batch-size", 6)
    shutil.rmtree(RUN / "checkpoints/step-15")
    train_smoke()
    assert list_saved_steps(RUN) == [5, 10, 15, 16, 20]
    assert "continues with --checkpoint-every 5 --keep 0" in caplog.text


@pytest.mark.slow
def test_explicit_flag_overrides_saved_flag(stopped_run):
    train_smoke("--keep", 2)
    assert list_saved_steps(RUN) == [16, 20]
    assert json.loads((RUN / FLAGS_FILE).read_text()) == {"checkpoint_every": 5, "keep": 2}


@pytest.mark.slow
def test_run_without_saved_flags_keeps_all_checkpoints(stopped_run):
    (RUN / FLAGS_FILE).unlink()
    train_smoke()
    assert list_saved_steps(RUN) == [5, 10, 15, 16, 20]


@pytest.mark.slow
def test_failed_start_saves_flags_except_data():
    Path("no-shards").mkdir()
    with pytest.raises(InputError, match="no .npz shards"):
        train_smoke("--keep", 0, "--checkpoint-every", 1, "--data", "no-shards")
    train_smoke("--steps", 4)
    assert list_saved_steps(RUN) == [1, 2, 3, 4]


@pytest.mark.slow
def test_rerun_reuses_data_and_reports_truncation(caplog):
    caplog.set_level(logging.INFO)
    captions = [["a"], ["a"], ["a"], ["many words " * 30]]
    for shard in range(3):
        write_shard(Path(f"data/{shard}.npz"), np.ones((4, 8, 4, 4)), captions)
    tiny.build_codec().save_weights(Path("data") / CODEC_FILE)
    for flags in (["--data", "data", "--data-fraction", 0.5, "--micro-batch", 5, "--checkpoint-every", 1], []):
        caplog.clear()
        train_smoke("--steps", 2, *flags)
        assert "1 of the 4 captions (25%) are truncated to 16 tokens" in caplog.text
        assert "micro-batch 4 of 12" in caplog.text
        shutil.rmtree(RUN / "checkpoints/step-2")


def test_caption_at_the_limit_is_not_truncated():
    pretrained = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    pretrained.pre_tokenizer = pre_tokenizers.Whitespace()
    assert count_truncated(pretrained, ["a a", "a a a", "a a a a"], 3) == 1
    length = len(tiny.build_tokenizer().encode("a red dog").ids) + 2
    assert [count_truncated(tiny.build_tokenizer(), ["a red dog"], limit) for limit in (length - 1, length)] == [1, 0]


@pytest.mark.slow
def test_run_and_its_shards_resume_without_their_dotfiles(stopped_run, smoke_run):
    shutil.copytree(RUN.rename("original"), RUN, ignore=shutil.ignore_patterns(".*"))
    train_smoke("--data", (RUN / "smoke-data").rename("shards"))
    assert (RUN / LAST_WEIGHTS).read_bytes() == (smoke_run / LAST_WEIGHTS).read_bytes()


@pytest.mark.slow
def test_corrupt_caches_are_rebuilt(stopped_run, smoke_run):
    (RUN / ".checked-shards.json").write_text("12")
    os.truncate(RUN / "tokens/training/tokens", 10)
    train_smoke()
    assert (RUN / LAST_WEIGHTS).read_bytes() == (smoke_run / LAST_WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("training.json", "[]"),
        ("training.json", '{"steps": '),
        ("tokenizer.json", "{}"),
        (FLAGS_FILE, "null"),
        (FLAGS_FILE, '{"keep": "all"}'),
        (FLAGS_FILE, '{"keep": -1}'),
        ("log.jsonl", "12\n"),
        ("log.jsonl", '{"step": 1, "seconds": null}\n'),
        ("validation.jsonl", "{}\n"),
    ],
)
def test_corrupt_file_is_named(stopped_run, name, content):
    (RUN / name).write_text(content)
    with pytest.raises(InputError, match=name):
        train_smoke()
    assert list_saved_steps(RUN) == [5, 10, 15] and (RUN / name).read_text() == content
