"""Populate a run directory: the settings that a resumed run must match, and the tokenizer and token cache."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from aurora.checkpoints import (
    CODEC_FILE,
    CONFIG_FILE,
    SETTINGS_FILE,
    TOKENIZER_FILE,
    Checkpoint,
    list_saved_steps,
    read_model_record,
    read_settings,
    resolve_codec_name,
    resolve_codecs,
    write_config,
)
from aurora.common.errors import InputError, format_list
from aurora.common.files import copy_file, read_json, remove_directory, write_atomically, write_file, write_json
from aurora.common.hashing import hash_file
from aurora.common.logs import create_progress_bar
from aurora.common.records import flatten_settings, parse_record
from aurora.data.contamination import has_benchmark_prompts
from aurora.data.corpus import index_captions, is_indexed
from aurora.data.dataset import ShardDataset
from aurora.networks.config import CELL_CODEC, FLUX2_DECODER, DenoiserConfig, ModelConfig, serialize_config
from aurora.networks.pretrained import find_text_encoder, pin_text_encoder
from aurora.networks.text_encoder import load_pretrained_tokenizer, read_feature_width
from aurora.networks.tokenizer import load_tokenizer, train_tokenizer
from aurora.training.config import TrainConfig
from aurora.training.extension import Extension, copy_progress
from aurora.training.log import TRAINING_LOG, VALIDATION_LOG
from aurora.training.stages import TEXT_STAGE_DIRECTORY

logger = logging.getLogger(__name__)

VERIFIED_SHARDS_FILE = ".checked-shards.json"
TOKENS_DIRECTORY = "tokens"
TRAINING_SPLIT = "training"
HELD_OUT_SPLIT = "held-out"
_MODEL_OUTPUTS = (CONFIG_FILE, TOKENIZER_FILE, CODEC_FILE, "checkpoints")
_RUN_OUTPUTS = (*_MODEL_OUTPUTS, TOKENS_DIRECTORY, TEXT_STAGE_DIRECTORY, "samples", "*.jsonl")


def fit_to_data(config: TrainConfig, dataset: ShardDataset, init: Checkpoint | None) -> TrainConfig:
    """Set a new model's latent shape and codec from the data. With `init`, validate that they already match."""
    shape = dataset.latent_shape
    codec = dataset.codec or config.model.codec
    if init:
        model_shape = config.model.denoiser.latent_shape
        if shape != model_shape:
            raise InputError(f"The data's latents are {shape}, and {init.run_directory} has {model_shape}.")
        is_same_codec = codec == config.model.codec
        if is_same_codec and codec == CELL_CODEC:
            data_codec, model_codec = dataset.directory / CODEC_FILE, init.run_directory / CODEC_FILE
            is_same_codec = dataset.codec == codec and hash_file(data_codec) == hash_file(model_codec)
        if not is_same_codec:
            raise InputError(f"The data has another codec. Encode it with aurora.prepare --run {init.run_directory}.")
        return config
    if resolve_codec_name(config.model.codec, Path()) not in (FLUX2_DECODER, resolve_codec_name(codec, Path())):
        raise InputError(f"{dataset.directory} was encoded with {codec}. Remove --model.codec.")
    channels, rows, columns = shape
    if rows != columns or (codec == FLUX2_DECODER and channels != DenoiserConfig.channels):
        raise InputError(
            f"{dataset.training[0].path} has latents of shape {shape}. They must be square, and FLUX.2's have "
            f"{DenoiserConfig.channels} channels. Select another autoencoder with --model.codec."
        )
    if rows % config.model.denoiser.patch:
        raise InputError(f"--model.denoiser.patch {config.model.denoiser.patch} must divide the latent size, {rows}.")
    denoiser = replace(config.model.denoiser, channels=channels, grid=rows)
    return replace(config, model=resolve_codecs(replace(config.model, denoiser=denoiser, codec=codec), Path()))


def fit_to_encoder(config: TrainConfig) -> TrainConfig:
    """With a pretrained text encoder, set the text width from it, and disable stage 1 and the masked-token loss."""
    text = config.model.text_encoder
    if not text.pretrained:
        return config
    name = pin_text_encoder(text.pretrained)
    text = replace(text, pretrained=name, width=read_feature_width(find_text_encoder(name)))
    return replace(
        config,
        model=replace(config.model, text_encoder=text, denoiser=replace(config.model.denoiser, text_width=text.width)),
        pretraining=replace(config.pretraining, steps=0),
        text=replace(config.text, frozen_steps=0, mlm_weight=0),
    )


def _record_settings(run_directory: Path, settings: dict[str, Any]) -> None:
    """Save the run's settings, or validate that a resumed run has the same. They may change until a checkpoint."""
    requested = json.loads(json.dumps(settings))  # This converts tuples to lists, as in the stored file.
    if not (run_directory / SETTINGS_FILE).exists():
        if conflicts := [path for pattern in _RUN_OUTPUTS for path in run_directory.glob(pattern)]:
            raise InputError(f"{conflicts[0]} exists, but is not part of a training run. Choose another --out.")
        write_json(run_directory / SETTINGS_FILE, requested)
        return
    old, new = flatten_settings(read_settings(run_directory)), flatten_settings(requested)
    names = [name for name in old | new if old.get(name) != new.get(name)]
    differences = [f"{name}: was {old.get(name, 'absent')}, is now {new.get(name, 'absent')}" for name in names]
    if not differences:
        return
    if list_saved_steps(run_directory) or list_saved_steps(run_directory / TEXT_STAGE_DIRECTORY):
        raise InputError(
            f"{run_directory} was trained with other settings:{format_list(differences)}\n"
            "Resume with the same ones, or choose another --out. --init starts a new run from these weights."
        )
    logger.warning(f"{run_directory} has no checkpoint, so it restarts with new settings:{format_list(differences)}")
    if any(line.startswith(("data.", "init", "extends", "model.")) for line in differences):
        remove_directory(run_directory / TOKENS_DIRECTORY)
        (run_directory / TOKENIZER_FILE).unlink(missing_ok=True)
    write_json(run_directory / SETTINGS_FILE, requested)


def _iterate_captions(dataset: ShardDataset, progress_label: str) -> Iterator[str]:
    for shard in create_progress_bar(dataset.training, progress_label, unit="shard"):
        yield from chain(*shard.read_captions())


def _write_model_files(run_directory: Path, model: ModelConfig, dataset: ShardDataset, parent: Path | None) -> None:
    """Write model.json, the cell codec and the tokenizer. `parent` is the run that provides the initial weights."""
    record = read_model_record(parent) if parent else None
    captions = _iterate_captions(dataset, "Looking for benchmark prompts")
    is_contaminated = bool(record and record.trained_on_benchmark) or has_benchmark_prompts(captions)
    if is_contaminated:
        logger.warning("This model is trained on GenEval 2's prompts, so its scores will be marked.")
    is_synthetic = dataset.is_synthetic or bool(record and record.drawn_scenes)
    write_config(run_directory, model, is_synthetic, trained_on_benchmark=is_contaminated)
    if model.codec == CELL_CODEC:
        copy_file(dataset.directory / CODEC_FILE, run_directory / CODEC_FILE)
    text = model.text_encoder
    tokenizer_path = run_directory / TOKENIZER_FILE
    if list_saved_steps(run_directory) and tokenizer_path.exists():  # The saved weights depend on this tokenizer.
        return
    if parent:
        copy_file(parent / TOKENIZER_FILE, tokenizer_path)
    elif text.pretrained:
        write_file(tokenizer_path, load_pretrained_tokenizer(find_text_encoder(text.pretrained)).to_str())
    elif not tokenizer_path.exists():
        captions = _iterate_captions(dataset, "Training the tokenizer")
        write_file(tokenizer_path, train_tokenizer(captions, text.vocab_size).to_str(pretty=True))


def populate_run_directory(
    run_directory: Path,
    config: TrainConfig,
    dataset: ShardDataset,
    init: Checkpoint | None,
    extension: Extension | None,
) -> None:
    """Record the settings, verify the shards, and write whichever inputs of training are missing."""
    origin = {"ckpt": init.name, "step": init.step, "sha256": hash_file(init.weights)} if init else None
    lineage = extension.lineage if extension else {"init": origin}
    # The data is identified by its checksums, so it may be moved.
    _record_settings(run_directory, {**serialize_config(config), **lineage, "data": dataset.get_checksums()})
    cache_path = run_directory / VERIFIED_SHARDS_FILE
    try:
        parse_record(list[str], read_json(cache_path), cache_path)
    except InputError:  # A corrupt cache is rebuilt.
        cache_path.unlink(missing_ok=True)
    dataset.verify_shards(cache_path)
    splits = {TRAINING_SPLIT: dataset.training, HELD_OUT_SPLIT: dataset.held_out}
    if not all(is_indexed(run_directory / TOKENS_DIRECTORY / name) for name in splits):
        remove_directory(run_directory / TOKENS_DIRECTORY)
        parent = init or extension
        _write_model_files(run_directory, config.model, dataset, parent.run_directory if parent else None)
        tokenizer = load_tokenizer(run_directory / TOKENIZER_FILE)
        with write_atomically(run_directory / TOKENS_DIRECTORY) as partial_directory:
            for name, shards in splits.items():
                index_captions(partial_directory / name, shards, tokenizer, config.model.text_encoder.max_tokens)
    if extension and not list_saved_steps(run_directory):
        copy_progress(extension, run_directory, [TRAINING_LOG, VALIDATION_LOG])
