"""Retrain the demo model: render synthetic images into shards, train, and bundle the EMA 0.999 weights."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from aurora import train
from aurora.checkpoints import CODEC_FILE, CONFIG_FILE, DEMO_RUN, find_checkpoint
from aurora.common.cli import run_command
from aurora.common.files import write_atomically
from aurora.common.logs import create_progress_bar
from aurora.data.dataset import mark_synthetic
from aurora.data.shards import format_shard_name, write_shard
from aurora.training.config import build_demo_config
from evals.study.workers import fit_codec, generate_synthetic_images, to_pixels

SHARD_COUNT = 101  # The first shard is held out.
SHARD_SIZE = 500


@dataclass(frozen=True)
class Options:
    out: Path = Path("runs/demo-training")
    """The directory of the training run. The shards are written to its data/ subdirectory."""
    steps: int = build_demo_config().steps
    keep_bundled: bool = False
    """Leave the weights in aurora/demo/ as they are."""


def write_synthetic_shards(directory: Path, shard_count: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    codec = fit_codec(build_demo_config().model.denoiser.channels)
    codec.save_weights(directory / CODEC_FILE)
    mark_synthetic(directory)
    for shard in create_progress_bar(range(shard_count), "Rendering", unit="shard"):
        scenes = list(generate_synthetic_images(f"training {shard}", SHARD_SIZE))
        latents = torch.cat([codec.encode(to_pixels([np.asarray(scene.image)])) for scene in scenes])
        captions = [scene.captions for scene in scenes]
        write_shard(directory / format_shard_name("scenes", shard, shard_count), latents.numpy(), captions)


def bundle_weights(run: Path) -> None:
    files = [run / CONFIG_FILE, *find_checkpoint(run, "ema0.999").list_files()]
    shutil.rmtree(DEMO_RUN, ignore_errors=True)
    for file in files:
        target = DEMO_RUN / file.relative_to(run)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def main(options: Options) -> None:
    data = options.out / "data"
    if not data.exists():
        with write_atomically(data) as temporary_directory:
            write_synthetic_shards(temporary_directory, SHARD_COUNT)
    train.main(["--preset=demo", "--keep=0", f"--data={data}", f"--out={options.out}", f"--steps={options.steps}"])
    if not options.keep_bundled:
        bundle_weights(options.out)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
