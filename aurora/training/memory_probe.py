"""Before a stage starts, run its worst-case step, to find a micro-batch size that fits and to estimate the time.

Otherwise memory could run out after thousands of steps, when the text encoder is unfrozen.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from aurora.checkpoints import list_saved_steps
from aurora.common.compilation import is_compiled
from aurora.common.devices import get_compute_dtype, get_device_name
from aurora.common.logs import format_duration
from aurora.common.memory import release_memory, suppress_out_of_memory
from aurora.training.stages import Stage

GPU_HEADROOM_BYTES = 2**29  # Reserved for fragmentation and for the sample grid's autoencoder.


def _measure_seconds(function: Callable[[], None], device: torch.device) -> float:
    start = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _time_worst_case_step(stage: Stage) -> float:
    """Return the seconds that a whole step takes in this process, without synchronizing with the others."""
    trainer = stage.trainer
    device = trainer.world.device
    slices = stage.get_local_slices()
    batch = stage.build_worst_case_batch(max(rows.stop - rows.start for rows in slices))
    reserved_bytes = GPU_HEADROOM_BYTES if device.type == "cuda" else 0
    if trainer.world.size > 1:  # A real step also allocates DDP's buckets.
        reserved_bytes += sum(parameter.nbytes for parameter in trainer.objective.parameters())
    _reservation = torch.empty(reserved_bytes, dtype=torch.uint8, device=device)
    # The first iteration allocates the optimizer state, compiles, and selects kernels. Only the second is timed.
    for _ in range(2):
        update_seconds = _measure_seconds(trainer.probe_update, device)
        pass_seconds = _measure_seconds(partial(trainer.probe_backward, batch), device)
    return len(slices) * pass_seconds + update_seconds


def _fit_micro_batch(stage: Stage) -> float:
    """Reduce the micro-batch until the worst-case step fits in every process, and return that step's seconds."""
    world = stage.trainer.world

    def probe_step() -> float | None:
        seconds = None
        with suppress_out_of_memory():
            seconds = _time_worst_case_step(stage)
        stage.trainer.reset_after_probe()
        if seconds is None or world.device.type == "cuda":
            release_memory()
        return seconds

    while True:
        timings = world.all_gather(probe_step)
        estimate = stage.choose_micro_batch_limit()  # A failed compilation lowers it.
        if estimate < stage.micro_batch_size:
            stage.micro_batch_limit = estimate
        elif None in timings:
            stage.halve_micro_batch()
        else:
            return max(filter(None, timings))


def probe_stage(stage: Stage) -> str:
    """Fit the micro-batch, and return the stage's plan as a log line. Call this before loading a checkpoint."""
    world = stage.trainer.world
    remaining_steps = stage.steps - max(list_saved_steps(stage.directory), default=0)
    if remaining_steps <= 0:
        return f"{stage.name} is already finished."
    step_seconds = _fit_micro_batch(stage)

    device = get_device_name(world.device_name) + (f" in {world.size} processes" if world.size > 1 else "")
    dtype = str(get_compute_dtype(world.device)).removeprefix("torch.")
    mode = "compiled" if all(world.all_gather(lambda: is_compiled(stage.main_network))) else "uncompiled"
    return (
        f"{stage.name} on {device}: {dtype}, {mode}, micro-batch {stage.micro_batch_size} of {stage.batch_size}. "
        f"{remaining_steps:,} steps take {format_duration(remaining_steps * step_seconds)} at the worst-case step time."
    )
