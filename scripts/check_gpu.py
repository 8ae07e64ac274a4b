"""Run the GPU tests and benchmarks in order of importance, until the time budget is spent.

Start it with scripts/check_gpu.sh. It needs the prompts and Qwen3-VL-8B's config files on disk, but no weights.
The exit status is 1 if a step fails, misses a target or exceeds its timeout. Steps that don't fit the budget are
listed, with the command that runs them.
"""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import psutil

from aurora.common.cli import run_command
from aurora.common.devices import resolve_device
from aurora.common.errors import CheckFailed, InputError, RetryableError
from aurora.common.files import read_json, write_file, write_json
from aurora.common.hub import download_snapshot
from benchmarks import page
from evals.reports.blocks import Block, Table, to_markdown, to_terminal
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.geneval2 import DATA_VARIABLE, OFFICIAL_FILE, OFFICIAL_URL, download_official_prompts
from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_REVISION
from geneval2.judges.spec import CONFIG_FILE_PATTERNS

logger = logging.getLogger(__name__)

# In order of importance. All but `tests` are parts of scripts/benchmark.py.
Step = Literal["job", "tests", "judge", "sampling", "judge-1024", "full", "training", "full-1024", "serve", "vllm"]
# The timeouts of the first two steps sum to less than the budget, so both always run.
TIMEOUT_FRACTIONS: dict[Step, float] = {"job": 0.6, "tests": 0.33}
DEFAULT_TIMEOUT_FRACTION = 0.6
EXIT_SECONDS = 5  # Reserved for this script's imports and its summary.
REQUIRED_MODULES: dict[Step, str] = {"serve": "fastapi", "vllm": "vllm"}


@dataclass(frozen=True)
class Options:
    steps: tuple[Step, ...] = get_args(Step)
    """The steps to run, in order."""
    minutes: float = 9
    """The time budget. The timeout of `tests` is 33% of it, and that of each other step is 60%."""
    judge_files: Path | None = None
    """Qwen3-VL-8B's files, without weights. By default $AURORA_SHARED/qwen3-vl-8b, else the Hub cache."""
    benchmark_data: Path | None = None
    """The official prompts. By default $GENEVAL2_DATA, else those in $AURORA_SHARED, else the cached download."""
    out: Path = Path("runs/gpu-check")
    """The directory for summary.md, each step's log, and a copy of each new record."""
    work: Path = Path("runs/benchmark")
    """The directory for the random judge (17 GB)."""
    small: bool = False
    """Do a dry run with tiny models, which also works on a CPU. It doesn't change results/ or docs/."""


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    MISSED = "missed a target"
    TIMED_OUT = "timed out"
    OVER_BUDGET = "not completed within the budget"
    UNAVAILABLE = "skipped"


class StepResult(NamedTuple):
    status: Status
    seconds: float = 0
    note: str = ""
    record: page.Record | None = None


def find_shared_path(relative_path: str) -> Path | None:
    shared_directory = os.environ.get("AURORA_SHARED")
    return path if shared_directory and (path := Path(shared_directory, relative_path)).exists() else None


def find_prompt_file(options: Options) -> Path:
    path = options.benchmark_data or os.environ.get(DATA_VARIABLE) or find_shared_path(f"geneval2/{OFFICIAL_FILE}")
    if not path and get_benchmark().has_local_prompts():
        path = download_official_prompts()  # This only verifies the cached file.
    if not (path and Path(path).is_file()):
        raise InputError(
            f"No prompt file{f' at {path}' if path else ''}. Download {OFFICIAL_URL}, and pass it as --benchmark-data."
        )
    return Path(path)


def find_judge_files(options: Options) -> Path:
    directory = options.judge_files or find_shared_path("qwen3-vl-8b")
    if not directory:
        with suppress(InputError, RetryableError):
            directory = download_snapshot(OFFICIAL_JUDGE, "the judge", CONFIG_FILE_PATTERNS, OFFICIAL_REVISION)
    if not (directory and (directory / "config.json").is_file()):
        raise InputError(
            f"No config files of {OFFICIAL_JUDGE} in {directory or 'the Hub cache'}. Fetch them with\n"
            f"  hf download {OFFICIAL_JUDGE} --revision {OFFICIAL_REVISION} --exclude '*.safetensors' --local-dir DIR\n"
            "and pass --judge-files DIR."
        )
    return directory


def run_with_timeout(command: Sequence[str], log_path: Path, timeout_seconds: float) -> int | None:
    """Run `command` with its output in `log_path`, and return its exit status, or None if it timed out."""
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            return process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:  # Some descendants have their own process group, and would keep the GPU.
                parent = psutil.Process(process.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def build_command(step: Step, options: Options, input_flags: Sequence[str]) -> list[str]:
    if step == "tests":
        return [sys.executable, "-m", "pytest", "tests/gpu", "--gpu", "--all", "--verbose", "--numprocesses", "4"]
    command = [sys.executable, "scripts/benchmark.py", "--parts", step, "--work", str(options.work), *input_flags]
    return [*command, "--small"] if options.small else command


def run_step(step: Step, command: Sequence[str], options: Options, device: str, remaining_seconds: float) -> StepResult:
    if step == "tests" and device == "cpu":
        return StepResult(Status.UNAVAILABLE, note="It needs a GPU.")
    if step in REQUIRED_MODULES and not find_spec(REQUIRED_MODULES[step]):
        return StepResult(Status.UNAVAILABLE, note=f"It needs {REQUIRED_MODULES[step]}.")
    if remaining_seconds <= 0:
        return StepResult(Status.OVER_BUDGET)

    logger.info("Running %s, with %.0f s left.", step, remaining_seconds)
    timeout_seconds = 60 * options.minutes * TIMEOUT_FRACTIONS.get(step, DEFAULT_TIMEOUT_FRACTION)
    log_path = options.out / f"{step}.log"
    start_time = time.time()
    exit_status = run_with_timeout(command, log_path, min(timeout_seconds, remaining_seconds))
    seconds = time.time() - start_time

    record_path = (options.work / "small" if options.small else page.get_records_directory(device)) / f"{step}.json"
    record = read_json(record_path) if record_path.exists() and record_path.stat().st_mtime >= start_time else None
    if exit_status is None:
        status = Status.TIMED_OUT if timeout_seconds <= remaining_seconds else Status.OVER_BUDGET
    elif exit_status == 0:
        status = Status.PASSED
    elif record and any(target.is_missed(record) for target in page.list_targets(device) if target.part == step):
        status = Status.MISSED
    else:
        status = Status.FAILED
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
    return StepResult(status, seconds, last_line[:120] if step == "tests" or status == Status.FAILED else "", record)


def build_summary(results: dict[Step, StepResult]) -> list[Block]:
    rows = [[step, result.status.value, f"{result.seconds:.0f}", result.note] for step, result in results.items()]
    blocks = page.build_results({step: result.record for step, result in results.items() if result.record})
    blocks.append(Table(["Step", "Result", "Seconds", "Note"], rows))
    if remaining_steps := [step for step, result in results.items() if result.status == Status.OVER_BUDGET]:
        blocks.append(f"To run the remaining steps, rerun with --steps {' '.join(remaining_steps)}")
    return blocks


def main(options: Options) -> None:
    deadline = time.monotonic() + 60 * options.minutes - EXIT_SECONDS
    input_flags = ["--benchmark-data", str(find_prompt_file(options)), "--judge-files", str(find_judge_files(options))]
    device = resolve_device(None)
    if device == "cpu" and not options.small:
        raise InputError("torch sees no GPU. For a dry run on the CPU, pass --small.")
    options.out.mkdir(parents=True, exist_ok=True)

    results: dict[Step, StepResult] = {}
    for step in options.steps:
        command = build_command(step, options, input_flags)
        result = results[step] = run_step(step, command, options, device, deadline - time.monotonic())
        logger.info("%s: %s.", step, result.status)
        if result.record:
            write_json(options.out / f"{step}.json", result.record)
        write_file(options.out / "summary.md", to_markdown(build_summary(results)))
    print(to_terminal(build_summary(results)))

    failure_statuses = (Status.FAILED, Status.MISSED, Status.TIMED_OUT)
    if failures := [f"{step} {result.status}" for step, result in results.items() if result.status in failure_statuses]:
        raise CheckFailed(f"{'; '.join(failures)}. The logs are in {options.out}.")
    if not any(result.status == Status.PASSED for result in results.values()):
        raise CheckFailed("No step was completed.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
