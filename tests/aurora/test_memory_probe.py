"""The probe of the worst-case training step, and its handling of out-of-memory errors."""

from functools import partial

import pytest
import torch

from aurora.common.errors import InputError
from aurora.networks.tokenizer import PAD
from aurora.training import run as training_run
from aurora.training.objective import JointObjective
from tests import processes
from tests.aurora.test_train import SMOKE, assert_close, assert_identical, train_smoke


def limit_memory(max_samples):
    """Make stage 2 raise an out-of-memory error above `max_samples`."""
    original = JointObjective._compute_losses

    def compute_with_limit(self, batch, *args):
        if len(batch.ids) > max_samples:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return original(self, batch, *args)

    JointObjective._compute_losses = compute_with_limit


@pytest.mark.slow
def test_probe_does_not_change_results(smoke_run, monkeypatch):
    monkeypatch.setattr(training_run, "probe_stage", lambda stage: "No probe.")
    assert train_smoke() == 0
    assert_identical("run", smoke_run)


@pytest.mark.slow
def test_probe_enables_every_loss_before_stage_1(monkeypatch, tmp_path):
    original = JointObjective.compute_worst_case_losses

    def check_batch(self, batch):
        losses = original(self, batch)
        assert {"flow", "alignment", "mlm"} <= set(losses)
        assert (batch.ids != PAD).all() and not batch.dropped.any()
        embedding = self.model.text_encoder.token_embedding.weight
        assert torch.autograd.grad(losses["flow"], embedding, allow_unused=True)[0] is not None
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(JointObjective, "compute_worst_case_losses", check_batch)
    with pytest.raises(InputError, match="Stage 2 runs out of memory on cpu even with one sample"):
        train_smoke()
    assert not (tmp_path / "run/text").exists()


@pytest.mark.slow
def test_out_of_memory_in_one_process_halves_all(smoke_run):
    environment = processes.LOOPBACK_ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    environment["MASTER_PORT"] = str(processes.find_free_port())
    start = partial(processes.start_process, "aurora.train", *SMOKE, "--out", "run")
    rank_zero = start(environment=environment | {"RANK": "0"})
    rank_one = start(environment=environment | {"RANK": "1"}, prepare=partial(limit_memory, 4))
    assert [processes.wait_for_exit(process) for process in (rank_zero, rank_one)] == [0, 0]
    assert_close("run", smoke_run)
