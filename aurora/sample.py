"""Generate images from prompts: geneval2 sample "a prompt" --run DIR"""

import logging
import re
import sys
from dataclasses import dataclass
from itertools import batched, count
from pathlib import Path

import tyro
from tqdm import tqdm

from aurora.checkpoints import DEMO_RUN, CheckpointFlags, find_checkpoint
from aurora.common.cli import run_command
from aurora.common.devices import choose_device
from aurora.common.errors import InputError
from aurora.common.image_io.formats import encode_png
from aurora.common.logs import ImageProgress
from aurora.sampling.settings import SamplerFlags, SamplerSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options(CheckpointFlags, SamplerFlags):
    prompts: tyro.conf.Positional[tuple[str, ...]]
    """One or more prompts, each in quotes."""
    seeds: tuple[int, ...] = (0,)
    """One image is generated for each prompt and seed, from the same noise as in an evaluation."""
    batch_size: int | None = None
    """Images per batch. The default depends on the device and the model's speed."""
    device: str | None = None
    """cpu, cuda or cuda:N; by default CUDA if it is available."""
    out: Path = Path("runs/samples")
    """The output directory. Existing files are never overwritten."""


def find_unused_path(output_directory: Path, prompt: str, seed: int) -> Path:
    stem = re.sub(r"[^a-z0-9]+", "-", prompt.lower())[:80].strip("-") + f"-seed{seed}"
    paths = (output_directory / (f"{stem}-{copy}.png" if copy > 1 else f"{stem}.png") for copy in count(1))
    return next(path for path in paths if not path.exists())


def main(options: Options) -> None:
    jobs = [(prompt, seed) for prompt in options.prompts for seed in options.seeds]
    if not jobs or (options.batch_size is not None and options.batch_size < 1):
        raise InputError("Pass at least one prompt and one seed, and a positive --batch-size.")
    settings = SamplerSettings.from_mapping(vars(options))
    checkpoint = find_checkpoint(options.run or DEMO_RUN, options.ckpt, options.step, options.vae)
    if checkpoint.notice:
        logger.warning(checkpoint.notice)
    if options.run:
        logger.info(f"Using {checkpoint.name} of step {checkpoint.step}.")
    options.out.mkdir(parents=True, exist_ok=True)

    from aurora.sampling.pipeline import AuroraPipeline

    device = choose_device(options.device)
    pipeline = AuroraPipeline.from_checkpoint(checkpoint).to(device)
    model = pipeline.prepare_job(len(jobs), settings)
    batch_size = options.batch_size or model.choose_batch_size(device)
    model.log_plan(len(jobs), batch_size, device)
    with ImageProgress("Generating", total=len(jobs), done=0) as progress:
        for batch in batched(jobs, batch_size):
            prompts, seeds = zip(*batch, strict=True)
            images = model.generate(prompts, seeds)
            for prompt, seed, image in zip(prompts, seeds, images, strict=True):
                path = find_unused_path(options.out, prompt, seed)
                path.write_bytes(encode_png(image, checkpoint.notice, checkpoint.marks))
                tqdm.write(str(path))  # Prints to stdout without corrupting the progress bar.
            progress.add_completed(len(images))


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
