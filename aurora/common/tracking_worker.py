"""The worker process of `tracking.py`. It reads pickled calls from stdin, and makes them on accelerate's trackers."""

import os
import pickle
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

import numpy as np
from accelerate import PartialState
from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, TrackioTracker, WandBTracker
from accelerate.utils import clear_environment
from PIL import Image

from aurora.common.files import remove_directory
from aurora.common.tracking import TENSORBOARD_DIRECTORY, TrackerName, TrackerRun

DEFAULT_PROJECT = "geneval2"


class Backend(ABC):
    """One run in one tracker. Subclasses add what accelerate lacks: resuming, captions and a failed status."""

    def __init__(self, run: TrackerRun) -> None:
        self.tracker: Any = self.create_tracker(run)
        self.tracker.start()

    @abstractmethod
    def create_tracker(self, run: TrackerRun) -> GeneralTracker: ...

    @abstractmethod
    def log_image(self, key: str, image: Image.Image, caption: str, step: int) -> None: ...

    def configure_run(self, config: Mapping[str, Any]) -> None:
        self.tracker.store_init_configuration(config)

    def log_metrics(self, values: Mapping[str, Any], step: int) -> None:
        self.tracker.log(values, step=step)

    def finish_run(self, has_failed: bool) -> None:
        self.tracker.finish()


class WandbBackend(Backend):
    # W&B drops a record whose built-in step is not the latest, as after resuming from a checkpoint.
    STEP_METRIC = "step"

    @override
    def create_tracker(self, run: TrackerRun) -> GeneralTracker:
        project = os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT
        return WandBTracker(project, name=run.name, id=run.run_id, resume="allow", reinit="finish_previous")

    @override
    def configure_run(self, config: Mapping[str, Any]) -> None:
        self.tracker.tracker.define_metric("*", step_metric=self.STEP_METRIC)
        super().configure_run(config)

    @override
    def log_metrics(self, values: Mapping[str, Any], step: int) -> None:
        self.tracker.log({**values, self.STEP_METRIC: step})

    @override
    def log_image(self, key: str, image: Image.Image, caption: str, step: int) -> None:
        import wandb

        self.log_metrics({key: wandb.Image(image, caption=caption)}, step)

    @override
    def finish_run(self, has_failed: bool) -> None:
        self.tracker.tracker.finish(exit_code=int(has_failed))


class MlflowBackend(Backend):
    RUN_ID_TAG = "geneval2_run_id"  # MLflow assigns its own IDs.
    _has_queued_metrics = False

    @override
    def create_tracker(self, run: TrackerRun) -> GeneralTracker:
        import mlflow

        self.tags = {self.RUN_ID_TAG: run.run_id}
        tracker: Any = MLflowTracker(DEFAULT_PROJECT, run_name=run.name)
        if experiment := mlflow.get_experiment_by_name(tracker.experiment_name):
            query = f"tags.{self.RUN_ID_TAG} = '{run.run_id}'"
            for earlier_run in mlflow.MlflowClient().search_runs([experiment.experiment_id], query, max_results=1):
                tracker.run_id = earlier_run.info.run_id
        return tracker

    @override
    def configure_run(self, config: Mapping[str, Any]) -> None:
        import mlflow

        mlflow.set_tags(self.tags)
        super().configure_run(self._escape_names(config))

    @override
    def log_metrics(self, values: Mapping[str, Any], step: int) -> None:
        # This batches the records. A request for each would be slower than training.
        self.tracker.log(self._escape_names(values), step=step, synchronous=False)
        self._has_queued_metrics = True

    @override
    def log_image(self, key: str, image: Image.Image, caption: str, step: int) -> None:
        import mlflow

        if self._has_queued_metrics:  # Logging an image reads the run, which fails on a partly written metric file.
            mlflow.flush_async_logging()
            self._has_queued_metrics = False
        mlflow.log_image(image, key=key, step=step, synchronous=True)
        mlflow.log_text(caption, f"prompts/{key}/step-{step}.txt")

    @override
    def finish_run(self, has_failed: bool) -> None:
        import mlflow

        mlflow.end_run("FAILED" if has_failed else "FINISHED")

    @staticmethod
    def _escape_names(values: Mapping[str, Any]) -> dict[str, Any]:
        """MLflow rejects a whole batch if one name has another character."""
        return {re.sub(r"[^\w./ -]", "_", name): value for name, value in values.items()}


class TensorBoardBackend(Backend):
    SUBDIRECTORY = "scores"  # This keeps the log apart from a trainer's.

    @override
    def create_tracker(self, run: TrackerRun) -> GeneralTracker:
        remove_directory(run.directory / TENSORBOARD_DIRECTORY / self.SUBDIRECTORY)  # It may show earlier results.
        return TensorBoardTracker(self.SUBDIRECTORY, run.directory / TENSORBOARD_DIRECTORY, purge_step=0)

    @override
    def log_image(self, key: str, image: Image.Image, caption: str, step: int) -> None:
        self.tracker.log_images({key: np.asarray(image)}, step=step, dataformats="HWC")
        code_block = "\n".join(f"    {line}" for line in caption.splitlines())  # TensorBoard renders Markdown.
        self.tracker.log({f"{key}/prompt": code_block}, step=step)


class TrackioBackend(Backend):
    @override
    def create_tracker(self, run: TrackerRun) -> GeneralTracker:
        project = os.environ.get("TRACKIO_PROJECT") or DEFAULT_PROJECT
        name = f"{run.name.replace('/', '_')}-{run.run_id}"  # It resumes by name, and uses that as a directory name.
        return TrackioTracker(project, name=name, resume="allow")

    @override
    def configure_run(self, config: Mapping[str, Any]) -> None:
        # `store_init_configuration` would add its keyword `allow_val_change` to the config, which is a plain dict.
        self.tracker.tracker.config.update(config)

    @override
    def log_image(self, key: str, image: Image.Image, caption: str, step: int) -> None:
        import trackio

        self.log_metrics({key: trackio.Image(image, caption=caption)}, step)


BACKENDS: dict[TrackerName, type[Backend]] = {
    "wandb": WandbBackend,
    "mlflow": MlflowBackend,
    "tensorboard": TensorBoardBackend,
    "trackio": TrackioBackend,
}


class Session:
    """The methods that the client calls. If a run fails to start, its other calls do nothing."""

    def __init__(self) -> None:
        self._backend: Backend | None = None

    def start_run(self, name: TrackerName, run: TrackerRun) -> None:
        self._backend = BACKENDS[name](run)
        self._backend.configure_run(run.config)

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        if self._backend:
            self._backend.log_metrics(values, step)

    def log_image(self, key: str, path: Path, caption: str, step: int) -> None:
        if self._backend:
            with Image.open(path) as image:
                self._backend.log_image(key, image.convert("RGB"), caption, step)

    def finish_run(self, has_failed: bool) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.finish_run(has_failed)


def main() -> None:
    # A scheduler signals every process of a job. This one exits when the client closes the pipe.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Trackers and their subprocesses must not use the pipes, so they get an empty stdin, and stderr as stdout.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with clear_environment():  # With the variables of torchrun or MPI, it would join the job's process group.
        PartialState(cpu=True)
    session = Session()
    while requests.peek():
        method, arguments = pickle.load(requests)
        try:
            getattr(session, method)(*arguments)
        except Exception as error:
            pickle.dump(f"{type(error).__name__}: {error}", replies)
        else:
            pickle.dump(None, replies)


if __name__ == "__main__":
    main()
