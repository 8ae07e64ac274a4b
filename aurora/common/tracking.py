"""Logging to an experiment tracker. The tracker runs in a worker process, which `tracking_worker.py` implements.

accelerate's trackers need its process-wide state, which selects a device and initializes a process group. Tracker
libraries also print to stdout, install exit handlers, and can block forever. None of that can affect the job this way.
"""

import json
import logging
import os
import pickle
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from threading import Semaphore
from typing import IO, Any, Literal, cast, get_args

from aurora.common.errors import InputError
from aurora.common.records import flatten_settings, may_be_secret

logger = logging.getLogger(__name__)

TrackerName = Literal["wandb", "mlflow", "tensorboard", "trackio"]  # Each is also the name of its package.

TENSORBOARD_DIRECTORY = "tensorboard"
WORKER_COMMAND = [sys.executable, "-P", "-m", "aurora.common.tracking_worker"]
FINISH_TIMEOUT_SECONDS = 180
MAX_PENDING_CALLS = 10_000
# These variables identify a tracker run of the calling program, which the worker must not write to or finish.
CALLER_RUN_VARIABLES = ("MLFLOW_RUN_ID", "WANDB_RUN_ID", "WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")

_URL_SECRETS = re.compile(r"(\w+://)(?:[^/\s]*@)?([^\s?\"]*)(?:\?[^\s\"]*)?")  # The user info and the query.


def create_run_id() -> str:
    return secrets.token_hex(4)


@dataclass(frozen=True)
class TrackerRun:
    name: str
    directory: Path  # The job's output directory, which holds a TensorBoard log.
    config: Mapping[str, Any]  # JSON data, which may be nested.
    run_id: str = field(default_factory=create_run_id)  # An earlier tracker run with this ID is continued.


def validate_tracker(name: str | None) -> None:
    """Require the package of the tracker `name`, without importing it."""
    if name is None:
        return
    if name not in get_args(TrackerName):
        raise InputError(f"The tracker must be one of {', '.join(get_args(TrackerName))}, not {name!r}.")
    spec = find_spec(name)
    if not (spec and spec.origin):  # A log directory such as ./wandb is a namespace package, which has no origin.
        raise InputError(f"--log-to {name} needs the {name} package: pip install {name}")


def sanitize_config(config: Mapping[str, Any]) -> dict[str, str | float]:
    """Flatten `config` to scalars. Omit None values, entries that are named like secrets, and URLs' credentials."""
    sanitized: dict[str, str | float] = {}
    for name, value in flatten_settings(dict(config)).items():
        if value is None or may_be_secret(name, value):
            continue
        if isinstance(value, list | tuple):
            value = json.dumps(value)
        sanitized[name] = _URL_SECRETS.sub(r"\1\2", value) if isinstance(value, str) else value
    return sanitized


class WorkerProcess:
    """Calls the methods of `tracking_worker.Session` in a subprocess, one at a time."""

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in CALLER_RUN_VARIABLES}
        self._process = subprocess.Popen(
            WORKER_COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C must not interrupt it, because the job logs until it has stopped.
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def call_method(self, method: str, arguments: tuple[Any, ...]) -> str | None:
        """Return the call's error message, or None if it succeeded."""
        try:
            pickle.dump((method, arguments), self._requests)
            self._requests.flush()
            return pickle.load(self._replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return "Its process exited."

    def kill_process(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Let the worker run its exit handlers, and kill it if they time out."""
        with suppress(OSError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(FINISH_TIMEOUT_SECONDS)
        self.kill_process()
        self._replies.close()


class Tracker:
    """A client of the worker. Its methods never raise a tracker's error, and do nothing if `name` is None.

    Under torchrun, pass None on every rank but rank 0.
    """

    def __init__(self, name: TrackerName | None) -> None:
        self.name = name
        self._worker: WorkerProcess | None = None
        self._sender = ThreadPoolExecutor(1)
        self._free_slots = Semaphore(MAX_PENDING_CALLS)
        self._has_warned = False
        try:
            self._worker = WorkerProcess() if name else None
        except OSError as error:
            self._warn_once(f"Its process can't start: {error}")

    @contextmanager
    def open_run(self, run: TrackerRun) -> Iterator[None]:
        """Log to `run` within the block. Afterward, wait up to FINISH_TIMEOUT_SECONDS for the pending calls."""
        run = replace(run, directory=run.directory.absolute(), config=sanitize_config(run.config))
        self._submit_call("start_run", self.name, run)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            self._finish_run(has_failed)

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        self._submit_if_not_full("log_metrics", {name: float(value) for name, value in values.items()}, step)

    def log_image(self, key: str, path: Path, caption: str, step: int) -> None:
        self._submit_if_not_full("log_image", key, path.absolute(), caption, step)

    def close(self) -> None:
        self._sender.shutdown()
        if self._worker:
            self._worker.close()

    def _submit_if_not_full(self, method: str, *arguments: Any) -> None:
        if not self._worker:
            return
        if not self._free_slots.acquire(blocking=False):
            self._warn_once(f"It is {MAX_PENDING_CALLS:,} records behind, so new ones are dropped.")
        elif call := self._submit_call(method, *arguments):
            call.add_done_callback(lambda _: self._free_slots.release())

    def _submit_call(self, method: str, *arguments: Any) -> Future[None] | None:
        def call_method(worker: WorkerProcess) -> None:
            if error := worker.call_method(method, arguments):
                self._warn_once(error)

        return self._sender.submit(call_method, self._worker) if self._worker else None

    def _finish_run(self, has_failed: bool) -> None:
        worker, call = self._worker, self._submit_call("finish_run", has_failed)
        if not (worker and call):
            return
        try:
            wait([call], FINISH_TIMEOUT_SECONDS)
        finally:  # Ctrl-C ends the wait too.
            if not call.done():
                self._warn_once(f"It was stopped before it finished. The timeout is {FINISH_TIMEOUT_SECONDS} seconds.")
                self._worker = None
                worker.kill_process()
                self._sender.shutdown(cancel_futures=True)
                worker.close()

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"The log in {self.name} is incomplete. The job and its files are unaffected. {cause}")
