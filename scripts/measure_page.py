"""Measure the report.html of 800 prompts: its size, and how long it takes to write and to open in Chromium."""

import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError
from evals.records.output_directory import PREVIEWS_DIRECTORY
from evals.records.run import Run, add_diagnosis
from evals.records.source import SuppliedRecord
from evals.records.summary import Provenance, create_summary
from evals.reports.output import write_run_report
from geneval2.benchmarks import get_benchmark
from geneval2.images.inspection import inspect_images
from geneval2.synthetic.grammar import generate_prompts

PROMPT_COUNT = 800
IMAGE_SIZE = 1024
MAX_MEGABYTES = 15
MAX_SECONDS = 2


@dataclass(frozen=True)
class Options:
    seeds: int = 1
    """The number of images per prompt."""


def write_noise_images(count: int, directory: Path, rng: np.random.Generator) -> list[Path]:
    """Write crops of noise with a 1/frequency amplitude spectrum, which compresses like a detailed photograph."""
    size = 2 * IMAGE_SIZE
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)).clip(1 / size)
    fields = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, size, size))) / frequency)
    channels = fields[0] + 0.3 * fields[1:]  # Most of a photograph's detail is in its brightness.
    pixels = 128 + 55 * (channels - channels.mean()) / channels.std()
    texture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for path, corner in zip(paths, rng.choice(IMAGE_SIZE**2, count, replace=False), strict=True):
        left, top = divmod(int(corner), IMAGE_SIZE)
        texture.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE)).save(path, quality=90)
    return paths


def make_run(seed_count: int, directory: Path) -> Run:
    rng = np.random.default_rng(0)
    prompts = generate_prompts(PROMPT_COUNT)
    scores = [[rng.beta(0.5, 0.3, len(prompt.atoms)).tolist() for prompt in prompts] for _ in range(seed_count)]
    greedy = [[[atom.answer for atom in prompt.atoms] for prompt in prompts]] * seed_count
    preview_directory = directory / PREVIEWS_DIRECTORY
    images = inspect_images(write_noise_images(seed_count * PROMPT_COUNT, directory, rng), preview_directory)
    previews = [
        [preview_directory / image.preview_name for image in images[seed::seed_count]] for seed in range(seed_count)
    ]
    source = SuppliedRecord(kind="images", name="noise", sha256="noise")
    provenance = Provenance(
        source=source, seeds=list(range(seed_count)), judge=None, data_sha256="", device=None, versions={}
    )
    summary = create_summary(get_benchmark(), prompts, scores, provenance)
    return add_diagnosis(Run(directory, summary, prompts, scores, greedy=greedy, previews=previews))


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_open_seconds(report: Path, chromium: str) -> float:
    """Return the time until the first thumbnails are decoded, as the median over five new tabs."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        times = []
        for _ in range(5):
            with browser.new_page() as page:
                page.goto(report.as_uri())
                page.wait_for_selector("article img", state="attached")
                page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
                times.append(page.evaluate("performance.now()") / 1000)  # The page's clock starts at the navigation.
    return median(times)


def main(options: Options) -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        raise InputError("Install Chromium, and put it on the PATH.")
    with TemporaryDirectory() as directory:
        run = make_run(options.seeds, Path(directory))
        write_seconds, rewrite_seconds = (time_call(lambda: write_run_report(run)) for _ in range(2))
        megabytes = (run.folder / "report.html").stat().st_size / 1e6
        open_seconds = measure_open_seconds(run.folder / "report.html", chromium)
    print(f"{megabytes:.1f} MB. Written in {write_seconds:.1f} s, and rewritten in {rewrite_seconds:.1f} s.")
    print(f"Opens in {open_seconds:.1f} s.")
    if megabytes > MAX_MEGABYTES or open_seconds > MAX_SECONDS:
        raise CheckFailed(f"The page must be under {MAX_MEGABYTES} MB, and open in {MAX_SECONDS} s.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
