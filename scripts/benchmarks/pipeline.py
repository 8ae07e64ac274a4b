"""The host's share of an evaluation, with the forward passes stubbed by a simulated device."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed
from aurora.common.files import write_file, write_json
from aurora.common.threads import create_worker_pool
from benchmarks.models import write_random_judge
from benchmarks.simulated_device import SimulatedCheckpoint, SimulatedDevice, simulate_device
from benchmarks.timing import PartConfig, PartResult, Timing, time_call
from evals import geneval2
from evals.checks.published import find_published
from evals.run.job import Job
from evals.run.pipeline import evaluate_jobs
from geneval2.benchmarks import get_benchmark
from geneval2.judges.backends import resolve_judge
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.files import to_jsonl
from geneval2.prompts.schema import Prompt

LABEL = "Ours, forward passes stubbed"
SHIFT_IMAGE_COUNT = 16
WARMUP_IMAGE_COUNT = 5


def load_image(config: PartConfig, index: int, side: int) -> Image.Image:
    """Return one of --images, or else smooth noise with a grain that makes its PNG as large as a photograph's."""
    if config.images:
        return Image.open(config.images / f"{index}.png").convert("RGB").resize((side, side), reducing_gap=1)
    rng = np.random.default_rng(index)
    smooth = Image.fromarray(rng.integers(0, 250, (8, 8, 3), np.uint8)).resize((side, side), Image.Resampling.BILINEAR)
    return Image.fromarray(np.asarray(smooth) + rng.integers(0, 4, (side, side, 3), np.uint8))


def write_images(config: PartConfig, indices: Sequence[int], side: int, directory: Path) -> Path:
    """Make `directory` hold each index's PNG. A file of --images is linked if it is needed at its own size."""
    directory.mkdir()

    def write_image(index: int) -> None:
        if config.images and side == 1024:
            (directory / f"{index}.png").symlink_to(config.images.resolve() / f"{index}.png")
        else:
            load_image(config, index, side).save(directory / f"{index}.png")

    with create_worker_pool() as pool:
        list(pool.map(write_image, indices))
    return directory


def score_images(config: PartConfig, prompts: Sequence[Prompt], images: Path, *flags: str) -> SimulatedDevice:
    """Run `evals.geneval2 --images` in this process, with a new --out."""
    judge = write_random_judge(config, "tiny")
    with tempfile.TemporaryDirectory() as name, simulate_device(config.judge_files) as device:
        write_file(prompt_file := Path(name, "prompts.jsonl"), to_jsonl(prompts))
        paths = {"--images": images, "--judge": judge, "--benchmark-data": prompt_file, "--out": Path(name, "out")}
        arguments = [str(part) for pair in paths.items() for part in pair]
        if status := run_command(geneval2.main, geneval2.Options, [*arguments, "--device", "cpu", *flags]):
            raise CheckFailed(f"evals.geneval2 exited with status {status}.")
    return device


def benchmark_host(config: PartConfig) -> PartResult:
    """Compare the CPU time of scoring 1024² PNGs, from the flags to the report, with that of decoding each once."""
    prompts = config.all_prompts[: config.select_size(8, 800, 800)]
    with tempfile.TemporaryDirectory() as name:
        warmup_images = write_images(config, range(WARMUP_IMAGE_COUNT), 1024, Path(name, "warmup"))
        score_images(config, prompts[:WARMUP_IMAGE_COUNT], warmup_images)  # This imports everything.
        images = write_images(config, range(len(prompts)), 1024, Path(name, "images"))
        start = time.thread_time()
        for path in images.iterdir():
            Image.open(path).load()
        decode_seconds = time.thread_time() - start

        main_start, all_start = time.thread_time(), time.process_time()
        seconds, device = time_call(score_images, config, prompts, images)
        main_seconds, all_seconds = time.thread_time() - main_start, time.process_time() - all_start
    figures = {
        "main_thread_ratio": main_seconds / decode_seconds,
        "all_threads_ratio": all_seconds / decode_seconds,
        "busy_1024": device.busy_fraction,
    }
    cpu_seconds = {"decoding": decode_seconds, "main_thread": main_seconds, "all_threads": all_seconds}
    timing = Timing(f"Score {len(prompts)} PNGs at 1024²", LABEL, seconds)
    return PartResult(figures, [timing], {"cpu_seconds": cpu_seconds, "has_real_images": bool(config.images)})


def benchmark_utilization(config: PartConfig) -> PartResult:
    """Run the main job at 256², and measure how busy the simulated device is."""
    prompts = config.all_prompts[: config.select_size(8, 800, 800)]
    with create_worker_pool() as pool:
        pixels = list(pool.map(lambda index: np.asarray(load_image(config, index, 256)), range(len(prompts))))
    judge = CachedJudge(resolve_judge(str(write_random_judge(config, "tiny"))))
    published = find_published(get_benchmark(), "AuroraIMG2-100M")
    with tempfile.TemporaryDirectory() as name, simulate_device(config.judge_files) as device:
        job = Job(SimulatedCheckpoint(device, pixels), prompts, Path(name), against=published)
        seconds, _ = time_call(evaluate_jobs, [job], judge)
    timing = Timing(f"Generate and score {len(prompts)} images at 256²", LABEL, seconds)
    details = {"device_flops": device.flops, "has_real_images": bool(config.images)}
    return PartResult({"busy_256": device.busy_fraction}, [timing], details)


def benchmark_shift_check(config: PartConfig) -> PartResult:
    """Count the FLOPs that the check adds to 16 images at 256², as a --limit and as a prompt file of their own."""
    subset = config.select_prompts(SHIFT_IMAGE_COUNT)
    runs = {
        "--limit": (config.all_prompts, list(map(config.all_prompts.index, subset)), ["--limit", str(len(subset))]),
        "own prompt file": (subset, list(range(len(subset))), []),
    }
    overheads = {}
    timings = []
    for label, (prompts, indices, flags) in runs.items():
        with tempfile.TemporaryDirectory() as name:
            directory = write_images(config, indices, 256, Path(name, "images"))
            paths = {prompts[index].text: str(directory / f"{index}.png") for index in indices}
            write_json(images := Path(name, "map.json"), paths)
            unchecked = score_images(config, prompts, images, *flags, "--trust-order")
            seconds, checked = time_call(score_images, config, prompts, images, *flags)
        overheads[label] = checked.flops / unchecked.flops - 1
        timings.append(Timing(f"Check and score {len(subset)} images, {label}", LABEL, seconds))
    return PartResult({"overhead": max(overheads.values())}, timings, {"overheads": overheads})
