"""The loop that runs either stage: resume, step, log, save, validate, and stop on a signal."""

import logging
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from aurora.checkpoints import get_step_directory, list_saved_steps
from aurora.common.distributed import DistributedContext
from aurora.common.errors import Stopped
from aurora.common.files import remove_directory, remove_partial_files
from aurora.common.logs import create_progress_bar
from aurora.common.memory import retry_on_out_of_memory
from aurora.common.tracking import TrackerName
from aurora.training.batches import prefetch_steps
from aurora.training.log import TRAINING_LOG, VALIDATION_LOG, StageLog, get_peak_memory_bytes, open_stage_log
from aurora.training.optimizers import compute_learning_rate_scale
from aurora.training.stages import Stage

logger = logging.getLogger(__name__)


@contextmanager
def _capture_stop_signals() -> Iterator[list[int]]:
    """Record SIGTERM and Ctrl-C instead of stopping, so that the step in progress can finish and be saved."""
    received: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            previous_handler = signal.signal(number, lambda number, _: received.append(number))
            stack.callback(signal.signal, number, previous_handler)
        yield received


def _is_any_process_signaled(world: DistributedContext, stop_signals: Sequence[int]) -> bool:
    """A signal to any process stops all of them at the same step. A single process needs no work on the device."""
    if world.size == 1:
        return bool(stop_signals)
    return world.all_reduce_sum(torch.full((), float(len(stop_signals)), device=world.device)).item() > 0


def _save_checkpoint(stage: Stage, keep: int) -> None:
    remove_partial_files(get_step_directory(stage.directory, 0).parent)
    stage.trainer.save_checkpoint(stage.directory)
    if keep:
        steps = list_saved_steps(stage.directory)
        before_decay = max((step for step in steps if step <= stage.decay_start), default=None)
        for step in steps[:-keep]:
            if step != before_decay:
                remove_directory(get_step_directory(stage.directory, step))


def _run_validation(stage: Stage, log: StageLog) -> None:
    step = stage.trainer.global_step
    # Run eagerly, because each new shape would otherwise be compiled.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        values = stage.compute_validation_losses(stage.setup.held_out) if stage.setup.held_out else {}
        image = stage.generate_sample_grid()
    if image:
        log.write_sample_grid(step, image)
    if values:
        log.write_record(VALIDATION_LOG, step, values)
        summary = ", ".join(f"{name} {value:.4f}" for name, value in values.items())
        logger.info(f"{stage.name}, step {step}, held out: {summary}")


def _accumulate_with_backoff(stage: Stage, batches: Sequence[Any]) -> dict[str, float]:
    """Accumulate a step's gradient, halving the micro-batch after each out-of-memory error.

    That can occur despite the memory probe, for example if another process allocates memory.
    """
    trainer = stage.trainer

    def accumulate_gradients() -> dict[str, float]:
        is_stale = len(batches) != len(stage.get_local_slices())  # Loaded before the size was halved.
        return trainer.accumulate_gradients(stage.load_batches(trainer.global_step) if is_stale else batches)

    def halve_micro_batch() -> bool:
        if trainer.world.size > 1:  # The others are blocked on this gradient, so exit, and torchrun ends them.
            return False
        trainer.objective.zero_grad()
        stage.halve_micro_batch()
        return True

    return retry_on_out_of_memory(accumulate_gradients, halve_micro_batch)


def run_stage(stage: Stage, checkpoint_every: int, keep: int, log_to: TrackerName | None = None) -> None:
    """Train `stage` from its last checkpoint to its last step. `keep` is the number of checkpoints to retain."""
    trainer = stage.trainer
    world = trainer.world
    decay_fraction = stage.setup.training.config.decay_fraction

    def is_checkpoint_step(step: int) -> bool:
        return step > 0 and (step % checkpoint_every == 0 or step in (stage.decay_start, stage.steps))

    with _capture_stop_signals() as stop_signals, ExitStack() as stack:
        if steps := list_saved_steps(stage.directory):
            trainer.load_checkpoint(stage.directory, steps[-1])
        start = trainer.global_step
        log = stack.enter_context(open_stage_log(stage, log_to)) if world.is_rank_zero else None
        if log and is_checkpoint_step(start) and start not in log.validated_steps:
            _run_validation(stage, log)
        bar_options = {"total": stage.steps, "initial": start, "unit": "step", "mininterval": 1, "delay": 0}
        progress = stack.enter_context(create_progress_bar(None, stage.name, disable=not log, **bar_options))
        end_time = time.monotonic()
        for batches in prefetch_steps(stage.load_batches, range(start, stage.steps)):
            scale = compute_learning_rate_scale(trainer.global_step, stage.steps, stage.warmup_steps, decay_fraction)
            losses = _accumulate_with_backoff(stage, batches)
            should_stop = _is_any_process_signaled(world, stop_signals)
            trainer.apply_gradients(scale)
            step = trainer.global_step
            start_time, end_time = end_time, time.monotonic()
            if log:
                log.seconds += end_time - start_time
                throughput = stage.batch_size / (end_time - start_time)
                record = losses | {"rate": scale, "samples_per_second": throughput, "seconds": log.seconds}
                log.write_record(TRAINING_LOG, step, record | {"peak_bytes": get_peak_memory_bytes(world.device)})
                progress.set_postfix_str(f"{throughput:.0f} samples/s, loss {losses['loss']:.4f}", refresh=False)
                progress.update()
            if is_checkpoint_step(step) or should_stop:
                world.run_on_rank_zero(lambda: _save_checkpoint(stage, keep))
                if should_stop:
                    message = f"Saved step {step} in {stage.directory}. Rerun the same command to resume."
                    raise Stopped(message, stop_signals[0] if stop_signals else signal.SIGTERM)
                if log:
                    _run_validation(stage, log)
                end_time = time.monotonic()
