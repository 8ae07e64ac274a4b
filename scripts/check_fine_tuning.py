"""Fine-tune a converted release on its own samples, stop it halfway with SIGTERM, and resume it.

Each step's logged loss is compared with the loss of the initial weights on the same batch, times and noise.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import torch

from aurora import AuroraPipeline
from aurora.checkpoints import TOKENIZER_FILE, list_saved_steps, read_settings
from aurora.common.cli import run_command
from aurora.common.devices import choose_device, get_device_name, use_autocast
from aurora.common.errors import CheckFailed
from aurora.common.files import read_log_lines, write_json
from aurora.common.records import parse_record
from aurora.data.corpus import Corpus
from aurora.data.dataset import open_dataset
from aurora.data.shards import format_shard_name, write_shard
from aurora.networks.model import Aurora
from aurora.networks.tokenizer import load_tokenizer
from aurora.sampling.settings import SamplerSettings
from aurora.sampling.solver import generate_seeded_noise
from aurora.training import log, run_directory
from aurora.training.batches import BatchLoader, find_boosted_tokens
from aurora.training.config import TrainConfig
from aurora.training.objective import compute_flow_losses
from geneval2.synthetic.grammar import generate_prompts

STEPS = 20
MAX_LOSS_RATIO = 1.05
SAMPLER_SETTINGS = SamplerSettings(steps=10, solver="multistep")


@dataclass(frozen=True, kw_only=True)
class Options:
    run: Path
    """A training run that aurora.convert wrote."""
    batch_size: int = 4
    sample_count: int = 80
    """With 20 times --batch-size, no sample is seen twice, so memorizing can't lower the loss."""
    device: str | None = None
    out: Path = Path("results/fine-tuning.json")


def write_samples(pipeline: AuroraPipeline, sample_count: int, data_directory: Path) -> None:
    prompts = [prompt.text for prompt in generate_prompts(sample_count)]
    shape = pipeline.model.denoiser.config.latent_shape
    latents = [
        pipeline.sample_latents(batch, generate_seeded_noise(batch, [0] * len(batch), shape), SAMPLER_SETTINGS)
        for batch in batched(prompts, 8)
    ]
    write_shard(
        data_directory / format_shard_name("samples", 0, 1),
        torch.cat(latents).cpu().numpy(),
        [[text] for text in prompts],
    )


def train_with_interruption(command: list[str], output_directory: Path) -> int:
    """Run `command` twice, and return the step at which the first run was stopped."""
    with subprocess.Popen(command) as process:
        while process.poll() is None and len(list(read_log_lines(output_directory / log.TRAINING_LOG))) < STEPS // 2:
            time.sleep(0.02)
        process.terminate()
    stopped_step = max(list_saved_steps(output_directory), default=0)
    if not 0 < stopped_step < STEPS:
        raise CheckFailed(f"The first run ended at step {stopped_step}, with status {process.returncode}.")
    subprocess.run(command, check=True)
    return stopped_step


@torch.no_grad()
def compute_initial_losses(model: Aurora, data_directory: Path, output_directory: Path) -> list[float]:
    """Return the flow loss of `model` on each batch that the run in `output_directory` trained on."""
    config = parse_record(TrainConfig, read_settings(output_directory), output_directory)
    shards = open_dataset(str(data_directory)).training
    corpus = Corpus(
        output_directory / run_directory.TOKENS_DIRECTORY / run_directory.TRAINING_SPLIT,
        shards,
        config.model.text_encoder.max_tokens,
    )
    batches = BatchLoader(corpus, find_boosted_tokens(load_tokenizer(output_directory / TOKENIZER_FILE)), config)
    with use_autocast(model.denoiser.rope.device):
        return [
            compute_flow_losses(model, batches.load_joint_batches(step, [slice(None)])[0])["flow"].item()
            for step in range(STEPS)
        ]


def main(options: Options) -> None:
    device = choose_device(options.device)
    pipeline = AuroraPipeline.from_run(options.run).to(device)
    assert isinstance(pipeline.model, Aurora)
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory, "data")
        output_directory = Path(directory, "run")
        write_samples(pipeline, options.sample_count, data_directory)
        flags = ["--preset", "aurora-100m", "--init", options.run, "--data", data_directory, "--out", output_directory]
        flags += ["--steps", STEPS, "--batch-size", options.batch_size, "--device", device]
        stopped_step = train_with_interruption(
            [sys.executable, "-m", "aurora.train", *map(str, flags)], output_directory
        )
        records = list(read_log_lines(output_directory / log.TRAINING_LOG))
        if [record["step"] for record in records] != list(range(1, STEPS + 1)):
            raise CheckFailed(f"The log of the resumed run doesn't have each of the {STEPS} steps once.")
        initial_losses = compute_initial_losses(pipeline.model, data_directory, output_directory)

    ratios = [round(record["loss"] / initial, 4) for record, initial in zip(records, initial_losses, strict=True)]
    record = {"device": get_device_name(device), "batch_size": options.batch_size, "sample_count": options.sample_count}
    write_json(options.out, record | {"resumed_from_step": stopped_step, "loss_ratios": ratios})
    print(f"Each step's loss, as a multiple of the initial model's: {ratios}")
    if max(ratios) > MAX_LOSS_RATIO:
        raise CheckFailed(f"The loss rose to {max(ratios)} times the initial model's. The limit is {MAX_LOSS_RATIO}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
