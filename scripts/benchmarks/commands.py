"""Time the commands in new processes, including startup. The judge is tiny, so that their overhead dominates."""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from aurora.checkpoints import DEMO_RUN
from aurora.common.errors import CheckFailed
from aurora.common.files import write_file
from aurora.common.image_io.formats import encode_png
from benchmarks.judge import make_block_image
from benchmarks.models import write_random_judge, write_random_release
from benchmarks.timing import PartConfig, PartResult, Timing
from geneval2.__main__ import MODULES
from geneval2.prompts.files import to_jsonl

JUDGE_FLAGS = "--benchmark-data prompts.jsonl --judge judge"
RUN_COMMAND = f"evals.geneval2 --ckpt ema0.999 --run demo --steps 1 {JUDGE_FLAGS} --out first"


def _measure_command(directory: Path, command: str) -> tuple[float, float]:
    """Run `python -m command` in `directory`, and return its seconds and peak resident megabytes."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *command.split()], cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise CheckFailed(f"{command} failed:\n{log.read()[-2000:]}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def _write_inputs(directory: Path, config: PartConfig, count: int, samples: int = 0) -> None:
    """Write `count` prompts, a judge, the demo model and `samples` image directories."""
    write_file(directory / "prompts.jsonl", to_jsonl(prompts := config.select_prompts(count)))
    (directory / "judge").symlink_to(write_random_judge(config, "tiny").absolute())
    (directory / "demo").symlink_to(DEMO_RUN)
    for sample in range(samples):
        for index in range(len(prompts)):
            write_file(
                directory / f"images{sample}/{index}.png", encode_png(make_block_image(sample * count + index, 256))
            )


def benchmark_commands(config: PartConfig) -> PartResult:
    """Time the commands that load no model: --help, a cached rerun, and a report from scores."""
    count = config.select_size(4, 800, 800)
    scores_command = (
        "evals.geneval2 --scores first/score_lists.json --benchmark-data prompts.jsonl "
        "--against AuroraIMG2-100M --out second"
    )
    help_commands = [f"{module} --help" for module in MODULES.values()][: 1 if config.small else None]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        _write_inputs(directory, config, count)
        _measure_command(directory, RUN_COMMAND)  # This fills the caches for the rerun.
        figures = {
            "rerun": _measure_command(directory, RUN_COMMAND)[0],
            "scores": _measure_command(directory, scores_command)[0],
            "help": max(_measure_command(directory, command)[0] for command in help_commands),
        }
    return PartResult(figures, [])


def _fill_labels(path: Path) -> None:
    """Label every row of an audit's labels.csv as correct."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"label": "correct"} for row in csv.DictReader(file)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _time_tools(directory: Path, config: PartConfig, prompt_count: int, run_count: int) -> dict[str, float]:
    def time_command(command: str) -> float:
        return _measure_command(directory, command)[0]

    _write_inputs(directory, config, prompt_count)
    time_command(RUN_COMMAND)
    for index in range(run_count):
        unread_files = shutil.ignore_patterns("images", "previews", "report.*")
        shutil.copytree(directory / "first", directory / f"lab/{index}", ignore=unread_files)
    write_file(directory / "load.py", "import evals; evals.load_run('first').metrics()")
    write_random_release(config, directory / "release")
    seconds = {
        "verify --sample 0": time_command("evals.verify first --sample 0"),
        "verify --run": time_command("evals.verify first --judge judge --run demo"),
        "table DIR": time_command("evals.table lab"),
        "load_run": time_command("load"),
        "run --log-to": time_command(f"{RUN_COMMAND} --log-to tensorboard"),
        "audit --sample": time_command(f"evals.audit first --sample {min(prompt_count, 200)} --out audit"),
    }
    _fill_labels(directory / "audit/labels.csv")
    seconds["audit --labels"] = time_command("evals.audit first --labels audit/labels.csv --out audit")
    seconds["convert"] = time_command("aurora.convert release --trust-remote-code --out converted")
    return seconds


def benchmark_tools(config: PartConfig) -> PartResult:
    """Time the commands that read runs and releases, on a small and a large input."""
    inputs = {"small": (replace(config, small=True), 16, 2), "large": (config, 800, 200)}
    seconds = {}
    for size in ["small"] if config.small else inputs:
        with tempfile.TemporaryDirectory() as temporary_directory:
            seconds[size] = _time_tools(Path(temporary_directory), *inputs[size])
    slowest = {size: max(seconds_by_command.values()) for size, seconds_by_command in seconds.items()}
    return PartResult(slowest, [], {"seconds": seconds})


def benchmark_scaling(config: PartConfig) -> PartResult:
    """Measure how time and memory grow from 1 to 10 images per prompt."""
    count = config.select_size(4, 800, 800)
    timings = []
    peaks = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        _write_inputs(Path(temporary_directory), config, count, samples=10)
        for samples in (1, 10):
            images = " ".join(f"images{sample}" for sample in range(samples))
            seconds, peak = _measure_command(
                Path(temporary_directory), f"evals.geneval2 --images {images} {JUDGE_FLAGS} --out run{samples}"
            )
            timings.append(Timing(f"{samples * count:,} images, in {peak:,.0f} MB", "evals.geneval2 --images", seconds))
            peaks.append(peak)
    return PartResult({"time": timings[1].seconds / timings[0].seconds, "memory": peaks[1] / peaks[0]}, timings)
