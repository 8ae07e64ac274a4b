"""Run the main command at full size as a user types it, kill it while it judges, and resume it.

A stub of the Hub serves the release and the judge with random weights, and every cache starts empty. The time and
peak anonymous memory of each stage go to results/benchmarks/. It needs Linux and an otherwise idle machine.
"""

import json
import logging
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from aurora.common.cli import run_command
from aurora.common.devices import choose_device
from aurora.common.errors import CheckFailed
from aurora.common.files import read_json, write_json
from aurora.common.hashing import get_provenance_versions
from aurora.common.hub import download_snapshot
from benchmarks import page
from benchmarks.hub import serve_hub
from benchmarks.monitor import (
    COMMAND,
    RELEASE_COMMIT,
    SMALL_FLAGS,
    MonitoredProcess,
    make_clean_environment,
    start_command,
)
from evals.sources.diffusers.source import RELEASE
from geneval2.benchmarks.geneval2 import DATA_VARIABLE, download_official_prompts, load_prompts
from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_REVISION
from geneval2.judges.spec import CONFIG_FILE_PATTERNS

logger = logging.getLogger(__name__)

CPU_IMAGE_COUNT = 16  # A GPU runs the whole benchmark.

# The command is killed at the first cached answer, or when its judging progress passes this fraction.
KILL_AT_FRACTION = 0.6


@dataclass(frozen=True)
class Options:
    benchmark_data: Path | None = None
    """The official prompts. By default $GENEVAL2_DATA, else the official download."""
    judge_directory: Path | None = None
    """A judge to serve under the official name. By default one with random weights is written to --work."""
    judge_files: Path | None = None
    """Qwen3-VL-8B's config, tokenizer and processor files, for the random judge. By default they are downloaded."""
    small: bool = False
    """Use tiny models, and write the record to --work instead of results/."""
    work: Path = Path("runs/benchmark")
    """The directory for the random judge (17 GB), and for its download (17 GB more) until the script exits."""


def write_models(options: Options, prompt_file: Path, release: Path) -> Path:
    """Write an export with random weights to `release`, and return the judge's directory."""
    from benchmarks.models import write_random_judge, write_random_release
    from benchmarks.timing import PartConfig

    judge_files = options.judge_directory or options.judge_files
    judge_files = judge_files or download_snapshot(
        OFFICIAL_JUDGE, "the judge's config files", CONFIG_FILE_PATTERNS, OFFICIAL_REVISION
    )
    part_config = PartConfig("cpu", options.small, load_prompts(prompt_file), judge_files, options.work)
    write_random_release(part_config, release)
    return options.judge_directory or write_random_judge(part_config, size="tiny" if options.small else "full")


def get_image_mtimes(working_directory: Path) -> dict[Path, int]:
    """Return the modification time of each generated image under `working_directory`."""
    return {path: path.stat().st_mtime_ns for path in working_directory.glob("runs/*/images/*/[!.]*.png")}


def count_cached_answers(working_directory: Path) -> int:
    """Count the complete lines of the answer caches under `working_directory`. Each line is one judged image."""
    line_count = 0
    for path in working_directory.glob("runs/*/answers.jsonl"):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):
                json.loads(line)
                line_count += 1
    return line_count


def run_until_killed(command: MonitoredProcess, working_directory: Path, image_count: int) -> dict[str, Any]:
    """Kill the command while it judges, and return how much work was cached and how much was lost."""
    command.wait_until(lambda: "Generating" in command.bar_positions)
    command.end_stage("download and checks")
    command.wait_until(lambda: len(get_image_mtimes(working_directory)) == image_count)
    command.end_stage("generating")

    command.wait_until(lambda: "Judging" in command.bar_positions)
    judging_start_time = time.time()
    command.wait_until(
        lambda: (
            count_cached_answers(working_directory) > 0
            or command.bar_positions["Judging"][-1] > KILL_AT_FRACTION * image_count
        )
    )
    command.process.kill()
    kill_time = time.time()
    status = command.wait_for_exit()
    command.end_stage("judging until the kill")

    cached_count = count_cached_answers(working_directory)
    if status != -signal.SIGKILL or cached_count == image_count:
        raise CheckFailed("The command finished judging before it could be killed.")
    cache_mtimes = [path.stat().st_mtime for path in working_directory.glob("runs/*/answers.jsonl")]
    last_save_time = max(cache_mtimes) if cached_count else judging_start_time
    return {
        "images_on_the_bar": command.bar_positions["Judging"][-1],
        "images_saved": cached_count,
        "seconds_lost": round(max(0, kill_time - last_save_time), 2),
    }


def run_to_completion(command: MonitoredProcess, working_directory: Path, image_count: int) -> None:
    """Monitor the rerun, and verify that it does only the remaining work."""
    images = get_image_mtimes(working_directory)
    cached_count = count_cached_answers(working_directory)

    command.wait_until(lambda: "Judging" in command.bar_positions)
    command.end_stage("resumed start")
    command.wait_until(lambda: count_cached_answers(working_directory) >= image_count)
    command.end_stage("judging")
    status = command.wait_for_exit()
    command.end_stage("report")

    if status != 0:
        raise CheckFailed(f"The rerun exited with status {status}.")
    if get_image_mtimes(working_directory) != images:
        raise CheckFailed("The rerun generated images again.")
    if command.bar_positions["Judging"][0] != cached_count or count_cached_answers(working_directory) != image_count:
        raise CheckFailed(f"The rerun didn't judge exactly the {image_count - cached_count} remaining images.")


def read_summary(working_directory: Path) -> dict[str, Any]:
    paths = list(working_directory.glob("runs/*/summary.json"))
    if len(paths) != 1:
        raise CheckFailed(f"The rerun wrote {len(paths)} summaries. Expected 1.")
    summary = read_json(paths[0])
    if summary["comparable"] is not False:
        raise CheckFailed("The summary calls this run comparable, though its weights are random.")
    return summary


def describe_machine() -> dict[str, Any]:
    import torch

    return {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def main(options: Options) -> None:
    prompt_file = Path(options.benchmark_data or os.environ.get(DATA_VARIABLE) or download_official_prompts())
    device = choose_device()
    image_count = len(load_prompts(prompt_file))
    arguments = COMMAND + SMALL_FLAGS if options.small else COMMAND
    if device == "cpu" or options.small:
        image_count = CPU_IMAGE_COUNT
        arguments = [*arguments, "--limit", str(image_count)]
    options.work.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="rehearsal-", dir=options.work.absolute()) as temporary_directory:
        release = Path(temporary_directory) / "release"
        working_directory = Path(temporary_directory) / "work"
        working_directory.mkdir()
        logger.info("Writing and hashing the models for the Hub stub.")
        # Another process writes the models, so that their memory is free again when the command starts.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            judge = writer.submit(write_models, options, prompt_file, release).result()

        with serve_hub({RELEASE: (RELEASE_COMMIT, release), OFFICIAL_JUDGE: (OFFICIAL_REVISION, judge)}) as url:
            environment = make_clean_environment(Path(temporary_directory) / "caches", url, prompt_file)
            with start_command(arguments, working_directory, environment) as first:
                kill = run_until_killed(first, working_directory, image_count)
            logger.info("\nKilled the command with %d of %d images judged.", kill["images_saved"], image_count)
            with start_command(arguments, working_directory, environment) as rerun:
                run_to_completion(rerun, working_directory, image_count)
        summary = read_summary(working_directory)

    stages = first.stages + rerun.stages
    record = {
        "command": " ".join(["python", *arguments]),
        "machine": describe_machine(),
        "versions": get_provenance_versions("torch", "transformers", "diffusers", "huggingface_hub"),
        "printed": {
            "first": [line.replace(temporary_directory, "...") for line in first.plan_lines],
            "rerun": [line.replace(temporary_directory, "...") for line in rerun.plan_lines],
        },
        "stages": [asdict(stage) for stage in stages],
        "kill": kill,
        "comparable": summary["comparable"],
        "reasons": summary["reasons"],
    }
    path = (options.work / "small" if options.small else page.get_records_directory(device)) / "rehearsal.json"
    write_json(path, record)
    for stage in stages:
        print(f"{stage.name:<24}{stage.seconds:>8.1f} s{stage.peak_anonymous_bytes / 1e9:>7.2f} GB")
    logger.info("Wrote %s", path)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
