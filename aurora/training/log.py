"""A stage's logs, as JSON Lines, for TensorBoard, and in the tracker of --log-to."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from aurora.common.errors import InputError
from aurora.common.files import read_json, read_log_lines, read_text, write_atomically, write_file
from aurora.common.records import parse_record
from aurora.common.tracking import TENSORBOARD_DIRECTORY, Tracker, TrackerName, TrackerRun, create_run_id
from aurora.networks.config import serialize_config
from aurora.training.stages import GRID_PROMPTS_FILE, Stage, TextStage

TRAINING_LOG = "log.jsonl"
VALIDATION_LOG = "validation.jsonl"
TRACKER_RUN_ID_FILE = ".tracker-run-id"


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return this process's peak memory: its tensors on a GPU, or all of its resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


@dataclass(frozen=True)
class _LogRecord:
    """The fields of a log record that resuming needs."""

    step: int
    seconds: float = 0.0


def _read_records(path: Path, last_step: int) -> list[dict[str, Any]]:
    try:
        return [record for record in read_log_lines(path) if parse_record(_LogRecord, record, path).step <= last_step]
    except InputError as error:
        raise InputError(f"{error} Delete that line, or the whole log, and rerun.") from error


class StageLog:
    def __init__(self, directory: Path, step: int, tracker: Tracker) -> None:
        """Open the logs and drop the records after `step`, because those steps will be run again."""
        self.directory = directory
        self._tracker = tracker
        retained = {name: _read_records(directory / name, step) for name in (TRAINING_LOG, VALIDATION_LOG)}
        for name, records in retained.items():
            write_file(directory / name, "".join(json.dumps(record) + "\n" for record in records))
        self.seconds = retained[TRAINING_LOG][-1].get("seconds", 0.0) if retained[TRAINING_LOG] else 0.0
        self.validated_steps = {record["step"] for record in retained[VALIDATION_LOG]}
        self._tensorboard = SummaryWriter(directory / TENSORBOARD_DIRECTORY, purge_step=step + 1, flush_secs=30)

    def write_record(self, name: str, step: int, values: dict[str, float]) -> None:
        with (self.directory / name).open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
        section = "training" if name == TRAINING_LOG else "validation"
        metrics = {f"{section}/{key}": value for key, value in values.items()}
        for key, value in metrics.items():
            self._tensorboard.add_scalar(key, value, step)
        self._tracker.log_metrics(metrics, step)

    def write_sample_grid(self, step: int, image: Image.Image) -> None:
        path = self.directory / "samples" / f"step-{step}.png"
        with write_atomically(path) as partial_path:
            image.save(partial_path, "PNG")
        self._tensorboard.add_image("samples", np.asarray(image), step, dataformats="HWC")
        self._tracker.log_image("samples", path, "\n".join(read_json(self.directory / GRID_PROMPTS_FILE)), step)

    def close(self) -> None:
        self._tensorboard.close()


def _choose_tracker_run_id(stage: Stage, is_tracked: bool) -> str:
    """Return the ID that a resumed stage saved, or else a new one. A stage that starts at step 0 is a new run."""
    path = stage.directory / TRACKER_RUN_ID_FILE
    if stage.trainer.global_step == 0:
        path.unlink(missing_ok=True)
    if path.exists() and is_tracked:
        return read_text(path).strip()
    run_id = create_run_id()
    if is_tracked:
        write_file(path, run_id)
    return run_id


@contextmanager
def open_stage_log(stage: Stage, log_to: TrackerName | None) -> Iterator[StageLog]:
    """Open the logs at the stage's current step. Each stage counts its own steps, so each is a tracker run."""
    tracker_name = None if log_to == "tensorboard" else log_to  # `StageLog` always writes that log.
    name = stage.setup.run_directory.resolve().name + ("-text" if isinstance(stage, TextStage) else "")
    run_id = _choose_tracker_run_id(stage, is_tracked=tracker_name is not None)
    run = TrackerRun(name, stage.directory, serialize_config(stage.setup.training.config), run_id)
    with (
        closing(Tracker(tracker_name)) as tracker,
        tracker.open_run(run),
        closing(StageLog(stage.directory, stage.trainer.global_step, tracker)) as log,
    ):
        yield log
