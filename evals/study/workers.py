"""A study's data preparation, training and timing. Each runs in a new process, to isolate its peak memory."""

import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from aurora import AuroraPipeline
from aurora.checkpoints import CODEC_FILE, find_codec, resolve_codec_name
from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError, RetryableError
from aurora.common.files import read_log_lines, write_atomically
from aurora.common.image_io.entries import Columns, ImageEntry
from aurora.common.logs import log_to_stderr
from aurora.common.memory import count_parameters
from aurora.data import smoke
from aurora.data.dataset import mark_synthetic, open_dataset
from aurora.data.encoding import encode_images
from aurora.data.images import find_training_images
from aurora.networks.codecs import CellCodec, load_codec
from aurora.networks.config import CELL_CODEC
from aurora.training.batches import prefetch_steps
from aurora.training.config import TrainConfig
from aurora.training.log import VALIDATION_LOG, get_peak_memory_bytes
from aurora.training.run import RuntimeOptions, run_training, set_up_training
from aurora.training.stages import JointStage
from evals.study.presets import Preset
from geneval2.benchmarks.geneval2.grammar import ATOMICITIES, ATTRIBUTES, OBJECTS
from geneval2.images.loading import to_image
from geneval2.synthetic.drawing import BACKGROUND, CELL_SIZE, draw_scene, draw_sprite
from geneval2.synthetic.grammar import sample_scene

SYNTHETIC_IMAGE_COUNT = 10_000
WARMUP_STEPS = 4
TIMED_STEPS = 32


@dataclass(frozen=True)
class TrainingRun:
    """One variant with one seed."""

    variant: str
    config: TrainConfig
    data_directory: Path
    run_directory: Path
    token_width: int  # The number of values in each of the denoiser's input tokens.


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    has_forkserver = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if has_forkserver else "spawn")
    context.set_forkserver_preload([__name__])
    try:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_call_with_logging, function, *arguments).result()
    except BrokenProcessPool:
        raise RetryableError("A study worker was killed, perhaps for memory. Rerun the command to resume.") from None


def _call_with_logging(function: Callable[..., Any], *arguments: Any) -> Any:
    with log_to_stderr():
        return function(*arguments)


def prepare_data(preset: Preset, source: str, codec: str, directory: Path, device: str) -> None:
    """Encode the training images into `directory`. `source` is "squares", "scenes", or an input of aurora.prepare."""
    entries: Iterable[ImageEntry]
    if source == "squares":
        cell_codec = smoke.build_square_codec()
        latents, captions = smoke.draw_squares(120)
        images = (cell_codec.decode(torch.from_numpy(latents).float()) + 1) / 2
        entries = [ImageEntry("squares", to_image(i, "squares"), c) for i, c in zip(images, captions, strict=True)]
    elif source == "scenes":
        cell_codec = fit_codec(preset.recipe.model.denoiser.channels)
        entries = generate_synthetic_images("study", SYNTHETIC_IMAGE_COUNT)
        mark_synthetic(directory)
    elif codec == CELL_CODEC:
        raise InputError("The cell codec encodes only synthetic images. With --data, also pass --autoencoder.")
    else:
        entries = find_training_images(source, Columns(), None, "train")
    size = preset.image_size
    if codec == CELL_CODEC:
        with write_atomically(directory / CODEC_FILE) as temporary_path:
            cell_codec.save_weights(temporary_path)
        size = cell_codec.stride * preset.recipe.model.denoiser.grid
    name = resolve_codec_name(codec, Path())
    path = find_codec(directory, name)
    encode_images(entries, directory, name, path, load_codec(name, path).to(device), size, device, 8, skip_bad=False)


def train_variant(preset: Preset, run: TrainingRun, device: str) -> None:
    runtime = RuntimeOptions(preset.checkpoint_every, 1, None, preset.compile, device)
    run_training(run.config, run.data_directory, run.run_directory, runtime)


def _measure_training_costs(preset: Preset, run: TrainingRun, device: str) -> dict[str, float]:
    """Time some steps and discard their updates. The run's log is unsuitable, as it may span restarts and machines."""
    runtime = RuntimeOptions(micro_batch=preset.timed_micro_batch, compile=preset.compile)
    context = DistributedContext(device)
    dataset = open_dataset(str(run.data_directory))
    stage = JointStage(set_up_training(run.config, dataset, run.run_directory, runtime, None, context))
    stage.trainer.global_step = first_step = run.config.text.frozen_steps
    steps = range(first_step, first_step + WARMUP_STEPS + min(TIMED_STEPS, run.config.steps))
    timestamps = []
    for batches in prefetch_steps(stage.load_batches, steps):
        stage.trainer.accumulate_gradients(batches)  # This synchronizes with the GPU.
        timestamps.append(time.perf_counter())
        stage.trainer.apply_gradients(0.0)
    return {
        "samples_per_second": stage.batch_size / fmean(np.diff(timestamps[WARMUP_STEPS - 1 :])),
        "peak_gigabytes": get_peak_memory_bytes(context.device) / 1e9,
    }


def measure_variant(preset: Preset, run: TrainingRun, device: str) -> dict[str, float]:
    """Return a trained run's parameter count, held-out loss, training costs and sampling latency."""
    costs = _measure_training_costs(preset, run, device)
    weights = f"ema{run.config.emas[0]}"
    pipeline = AuroraPipeline.from_run(run.run_directory, weights).to(device)
    latencies = []
    for _ in range(4):  # The first call is a warm-up.
        start = time.perf_counter()
        output: Any = pipeline("two red cars to the left of a cat", preset.sampler_steps, output_type="latent")
        output.images.cpu()  # This synchronizes with the GPU.
        latencies.append(time.perf_counter() - start)
    return {
        "parameters": count_parameters(pipeline.model.denoiser),
        "MSE": list(read_log_lines(run.run_directory / VALIDATION_LOG))[-1][f"flow_{weights}"],
        **costs,
        "latency_seconds": median(latencies[1:]),
    }


def to_pixels(images: list[np.ndarray]) -> torch.Tensor:
    """Stack (height, width, 3) images from 0 to 255 into a batch (images, 3, height, width) from -1 to 1."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def fit_codec(channels: int) -> CellCodec:
    """Fit a cell codec to the sprites of the synthetic images."""
    attributes = [*[None] * 6, *ATTRIBUTES]  # Sprites with no attribute are the most common, so they get six copies.
    cells = to_pixels([draw_sprite(name, attribute, CELL_SIZE) for name in OBJECTS for attribute in attributes])
    empty = to_pixels([np.full((CELL_SIZE, CELL_SIZE, 3), BACKGROUND)])[0]
    return CellCodec.fit_to_cells(cells, empty, channels)


def generate_synthetic_images(seed: str, count: int) -> Iterator[ImageEntry]:
    rng = random.Random(seed)
    for index in range(count):
        scene = sample_scene(rng, rng.choice(ATOMICITIES))
        yield ImageEntry(f"scene {index}", draw_scene(scene), [scene.to_prompt().text])
