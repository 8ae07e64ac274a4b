"""Running the main command in a new process with its own caches, and timing its stages by its log lines."""

import codecs
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from aurora.checkpoints import RELEASED_WEIGHTS
from aurora.common.errors import CheckFailed
from benchmarks.memory import PeakMemory
from geneval2.benchmarks.geneval2 import DATA_VARIABLE

COMMAND = ["-m", "evals.geneval2", "--ckpt", RELEASED_WEIGHTS, "--trust-remote-code"]
# A tiny judge would otherwise have a single batch.
SMALL_FLAGS = ["--batch-size", "2", "--steps", "2"]
RELEASE_COMMIT = "1" * 40
POLL_SECONDS = 0.02
PROGRESS_BAR_PATTERN = re.compile(r"(?P<label>Generating|Judging): +\d+%\|.*\| *(?P<done>[\d.]+)/\d+")


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    peak_anonymous_bytes: int


def make_clean_environment(caches: Path, hub_url: str, prompt_file: Path) -> dict[str, str]:
    """Return os.environ with empty caches, and without the variables that change downloads or progress bars."""
    excluded_prefixes = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "TQDM_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return inherited | {
        "HF_ENDPOINT": hub_url,
        "HF_HOME": str(caches / "huggingface"),
        "XDG_CACHE_HOME": str(caches / "xdg"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "no_proxy": "127.0.0.1",
        DATA_VARIABLE: str(prompt_file.absolute()),
    }


class MonitoredProcess:
    """One invocation of the command, whose progress is parsed from its stderr."""

    def __init__(self, process: "subprocess.Popen[bytes]", memory: PeakMemory) -> None:
        self.process = process
        self.stages: list[Stage] = []
        self.bar_positions: dict[str, list[float]] = {}  # The positions that each progress bar has shown.
        self.plan_lines: list[str] = []
        self._memory = memory
        self._stage_start = time.monotonic()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished_line = ""

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            status = self.process.poll()
            self._read_stderr()
            if condition():
                return
            if status is not None:
                raise CheckFailed(f"The command exited early, with status {status}.")
            time.sleep(POLL_SECONDS)

    def wait_for_exit(self) -> int:
        self.wait_until(lambda: self.process.returncode is not None)
        return self.process.returncode

    def get_progress(self, label: str) -> float:
        """Return the image count that the progress bar `label` showed last, or 0 before it appears."""
        return self.bar_positions.get(label, [0])[-1]

    def end_stage(self, name: str) -> None:
        now = time.monotonic()
        self.stages.append(Stage(name, round(now - self._stage_start, 2), self._memory.reset_peak()))
        self._stage_start = now

    def _read_stderr(self) -> None:
        """Echo and parse the available output without blocking."""
        assert self.process.stderr
        pipe = self.process.stderr.fileno()
        while select.select([pipe], [], [], 0)[0] and (chunk := os.read(pipe, 65536)):
            text = self._decoder.decode(chunk)
            sys.stderr.write(text)
            sys.stderr.flush()
            *lines, self._unfinished_line = re.split(r"[\r\n]", self._unfinished_line + text)
            self.plan_lines += [
                line for line in lines if line.startswith(("Judge", "Generat")) and not PROGRESS_BAR_PATTERN.match(line)
            ]
            # A bar's line stays unfinished until the bar is drawn again.
            for bar in filter(None, map(PROGRESS_BAR_PATTERN.match, [*lines, self._unfinished_line])):
                self.bar_positions.setdefault(bar["label"], []).append(float(bar["done"]))


@contextmanager
def start_command(
    arguments: list[str], working_directory: Path, environment: dict[str, str]
) -> Iterator[MonitoredProcess]:
    """Start the command in a new process group, so that none of its workers outlives the block."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=working_directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        process_group=0,
    ) as process:
        try:
            with PeakMemory(process.pid) as memory:
                yield MonitoredProcess(process, memory)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
