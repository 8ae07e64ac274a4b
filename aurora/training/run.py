"""A whole training run, from shards to checkpoints. Calling it again resumes."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from aurora.checkpoints import SETTINGS_FILE, TOKENIZER_FILE, Checkpoint, choose_decoder, find_codec, list_saved_steps
from aurora.common.distributed import DistributedContext, init_distributed
from aurora.common.errors import InputError
from aurora.common.files import lock_directory
from aurora.common.memory import count_parameters, release_memory
from aurora.common.tracking import TrackerName
from aurora.data.corpus import Corpus
from aurora.data.dataset import ShardDataset, open_dataset
from aurora.data.smoke import write_smoke_data
from aurora.networks.codecs import load_decoder
from aurora.networks.model import Aurora, load_model
from aurora.networks.tokenizer import load_tokenizer
from aurora.sampling.cost_model import is_worth_compiling
from aurora.training.batches import BatchLoader, find_boosted_tokens
from aurora.training.config import TrainConfig, validate_config
from aurora.training.extension import Extension
from aurora.training.flags import SavedFlags, save_flags
from aurora.training.loop import run_stage
from aurora.training.memory_probe import probe_stage
from aurora.training.run_directory import (
    HELD_OUT_SPLIT,
    TOKENS_DIRECTORY,
    TRAINING_SPLIT,
    fit_to_data,
    fit_to_encoder,
    populate_run_directory,
)
from aurora.training.stages import JointStage, Stage, TextStage, TrainingSetup

logger = logging.getLogger(__name__)

SMOKE_DATA = "smoke-data"


@dataclass(frozen=True)
class RuntimeOptions:
    """Settings that change a run's weights by rounding at most, so a resumed run may change them."""

    checkpoint_every: int = 5000
    keep: int = 3  # 0 keeps every checkpoint.
    micro_batch: int | None = None
    compile: bool | None = None  # None compiles a run that is long enough to amortize compilation.
    device: str | None = None
    vae: str | None = None  # The decoder of the sample grids.
    log_to: TrackerName | None = None


def _log_data_summary(dataset: ShardDataset, corpus: Corpus) -> None:
    caption_count = corpus.caption_count
    logger.info(
        f"Training on {corpus.image_count:,} images with {caption_count:,} captions, in {len(dataset.training)} shards."
    )
    if uncaptioned_count := sum(map(len, dataset.training)) - corpus.image_count:
        logger.warning(f"{uncaptioned_count:,} images without a caption are skipped.")
    if truncated_count := corpus.truncated_caption_count:
        logger.warning(
            f"{truncated_count:,} of the {caption_count:,} captions ({100 * truncated_count / caption_count:.3g}%) are "
            f"truncated to {corpus.max_tokens} tokens. For a new model, raise --model.text-encoder.max-tokens."
        )
    if dataset.held_out:
        logger.info(f"Shards held out: {len(dataset.held_out)}.")
    else:
        logger.warning("No validation: it needs at least two shards.")
    logger.info(f"The first image's captions: {[text[:60] for text in dataset.training[0].read_captions()[0]]}")


def _should_compile(model: Aurora, config: TrainConfig, world: DistributedContext) -> bool:
    """Decide from the total steps, not the remaining ones, so that resuming doesn't change a run's rounding."""
    sample_flops = 6 * count_parameters(model.denoiser.blocks) * config.model.denoiser.tokens  # Forward and backward.
    return is_worth_compiling(sample_flops * config.batch_size * config.steps / world.size, world.device)


def set_up_training(
    config: TrainConfig,
    dataset: ShardDataset,
    run_directory: Path,
    runtime: RuntimeOptions,
    init: Checkpoint | None,
    world: DistributedContext,
    extension: Extension | None = None,
) -> TrainingSetup:
    """Populate `run_directory` on rank 0, and build the model and the batch loaders in every process."""
    if extension and dataset.get_checksums() != extension.checksums:
        raise InputError(
            f"These are not the shards that {extension.run_directory} was trained on. "
            "Pass its --data and --data-fraction, or train on other data with --init."
        )
    config = fit_to_encoder(fit_to_data(config, dataset, init))
    decoder = None
    if runtime.vae:  # It is loaded now, so that an invalid one fails before any training.
        decoder_config = choose_decoder(run_directory, config.model, runtime.vae)
        decoder = load_decoder(decoder_config, find_codec(run_directory, decoder_config.decoder_name))
    torch.manual_seed(config.seed)
    model = load_model(config.model, init.weights) if init else Aurora(config.model)
    world.run_on_rank_zero(lambda: populate_run_directory(run_directory, config, dataset, init, extension))
    tokens_directory = run_directory / TOKENS_DIRECTORY
    if not tokens_directory.exists():
        raise InputError(f"Rank {world.rank} cannot see rank 0's files in {run_directory}. Use a shared file system.")
    tokenizer = load_tokenizer(run_directory / TOKENIZER_FILE)
    max_tokens = config.model.text_encoder.max_tokens
    corpus = Corpus(tokens_directory / TRAINING_SPLIT, dataset.training, max_tokens)
    training = BatchLoader(corpus, find_boosted_tokens(tokenizer), config)
    held_out = None
    if dataset.held_out:
        held_out_corpus = Corpus(tokens_directory / HELD_OUT_SPLIT, dataset.held_out, max_tokens)
        held_out = training.build_validation_loader(held_out_corpus)
    world.run_on_rank_zero(lambda: _log_data_summary(dataset, corpus))
    compile = _should_compile(model, config, world) if runtime.compile is None else runtime.compile
    model.to(world.device)
    return TrainingSetup(
        run_directory, model, tokenizer, training, held_out, world, runtime.micro_batch, compile, decoder
    )


def _probe_and_run(stage: Stage, runtime: RuntimeOptions, keep: int, *later_plans: str) -> None:
    plan = probe_stage(stage)
    if stage.setup.world.is_rank_zero:
        logger.info("\n".join([plan, *later_plans]))
    run_stage(stage, runtime.checkpoint_every, keep, runtime.log_to)


def run_training(
    config: TrainConfig,
    data: str | Path | None,
    run_directory: Path,
    runtime: RuntimeOptions = RuntimeOptions(),
    data_fraction: float = 1.0,
    init: Checkpoint | None = None,
    flags: SavedFlags | None = None,
    extension: Extension | None = None,
) -> None:
    """Run both stages. `data` is a directory, a Hub name, or None for the smoke data.

    With `init`, `config.model` must have that checkpoint's sizes. With `extension`, `config` must be its recipe.
    `flags` are saved for the next rerun.
    """
    validate_config(config)
    with (
        init_distributed(runtime.device, shares_tensors=True) as world,
        world.enter_on_rank_zero(lock_directory(run_directory)),
    ):
        # A new run saves its flags first, in case the download is interrupted. A rerun saves them once validated.
        if flags and world.run_on_rank_zero(lambda: not (run_directory / SETTINGS_FILE).exists()):
            world.run_on_rank_zero(lambda: save_flags(flags, run_directory))
        if data is None:
            world.run_on_rank_zero(lambda: write_smoke_data(run_directory / SMOKE_DATA))
        dataset = world.run_on_rank_zero(lambda: open_dataset(str(data or run_directory / SMOKE_DATA), data_fraction))
        setup = set_up_training(config, dataset, run_directory, runtime, init, world, extension)
        if flags:
            world.run_on_rank_zero(lambda: save_flags(flags, run_directory))
        if setup.training.config.pretraining.steps and not list_saved_steps(run_directory):
            # Probe stage 2 first, so that a run that cannot finish fails now, and both time estimates are logged.
            joint_plan = probe_stage(JointStage(setup))
            release_memory()
            _probe_and_run(TextStage(setup), runtime, 1, joint_plan)
            release_memory()
        _probe_and_run(JointStage(setup), runtime, runtime.keep)
