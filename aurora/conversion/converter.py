"""Write a release as a training run. The output directory is created only if the conversion is verified."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from aurora.checkpoints import (
    DECODER_KEY,
    NOTICE_KEY,
    RELEASED_WEIGHTS,
    TOKENIZER_FILE,
    TRAINED_ON_BENCHMARK_KEY,
    Origin,
    choose_decoder,
    find_codec,
    get_step_directory,
    write_config,
)
from aurora.common.errors import InputError, format_list
from aurora.common.files import copy_file, write_atomically, write_file
from aurora.common.hub import require_consent
from aurora.conversion.matching import TensorMatch, match_tensors
from aurora.conversion.release import PUBLISHED_MODELS, TEXT_ENCODER, TRANSFORMER, VAE, Release
from aurora.conversion.verification import load_release_pipeline, verify_conversion
from aurora.networks.codecs import load_decoder
from aurora.networks.config import FLUX2_DECODER, DenoiserConfig, ModelConfig, TextEncoderConfig, list_optional_parts
from aurora.networks.denoiser import Denoiser
from aurora.networks.model import save_states
from aurora.networks.pretrained import list_codec_files
from aurora.networks.text_encoder import TextEncoder
from aurora.sampling.pipeline import AuroraPipeline

logger = logging.getLogger(__name__)

DECODER_DIRECTORY = "decoder"
Matches = tuple[TensorMatch[TextEncoderConfig], TensorMatch[DenoiserConfig]]


def _match_components(
    release: Release, text_tensors: dict[str, Tensor], denoiser_tensors: dict[str, Tensor]
) -> Matches:
    text_config = release.read_sizes(TEXT_ENCODER, TextEncoderConfig())
    denoiser_config = release.read_sizes(TRANSFORMER, DenoiserConfig())
    projection = denoiser_tensors.get("blocks.0.cross.kv.weight")
    if projection is not None:  # The 50M's config has no key for the number of key/value heads.
        head_count = len(projection) * denoiser_config.heads // (2 * denoiser_config.width)
        denoiser_config = replace(denoiser_config, cross_kv_heads=head_count)
    return (
        match_tensors(TEXT_ENCODER, TextEncoder, text_config, text_tensors),
        match_tensors(TRANSFORMER, Denoiser, denoiser_config, denoiser_tensors),
    )


def _match_preview_architecture(release: Release) -> Matches | None:
    """Match the tensors if the release has the 50M's config keys and tensor names. Otherwise return None."""
    if not release.has_only_preview_keys():
        return None
    tensors = release.load_tensors(TEXT_ENCODER), release.load_tensors(TRANSFORMER)
    try:
        matches = _match_components(release, *tensors)
    except InputError:
        if release.has_pipeline_code:  # Its code gives the order of definition, which can resolve the match.
            return None
        raise
    has_optional_parts = any(
        getattr(each.config, part) for each in matches for part in list_optional_parts(each.config)
    )
    return None if has_optional_parts or any(match.renamed for match in matches) else matches


def _bundle_codecs(release: Release, run_directory: Path, config: ModelConfig, vae: str | None) -> ModelConfig:
    """Copy the release's vae/ and any substitute decoder into the run, and return the config that refers to them.

    A release without vae/ uses FLUX.2's small decoder from the Hub.
    """

    def copy_codec(config: ModelConfig, source: Path, directory_name: str) -> None:
        load_decoder(config, source)  # This validates it.
        for path in list_codec_files(source):
            copy_file(path, run_directory / directory_name / path.name)

    config = replace(config, codec=VAE if (release.directory / VAE).is_dir() else FLUX2_DECODER)
    if config.codec == VAE:
        copy_codec(config, release.directory / VAE, VAE)
    if vae:
        config = choose_decoder(run_directory, config, vae)
    if not config.decoder:
        return config
    copy_codec(config, find_codec(run_directory, config.decoder), DECODER_DIRECTORY)
    return replace(config, decoder=DECODER_DIRECTORY)


def convert_release(release: Release, output_directory: Path, vae: str | None, trust_remote_code: bool) -> Origin:
    """Write `release` as a training run with one checkpoint, at step 0. Return the origin that the run records."""
    index = release.read_index()  # The run inherits the marks that aurora.export stores here.
    if DECODER_KEY in index or "aurora_vae" in index.get(VAE, ()):
        raise InputError(
            f"{release.name} is an export without its model's own autoencoder, so it cannot be converted. "
            "Use the training run that it came from, or score it with --pipeline."
        )
    pipeline = None
    matches = _match_preview_architecture(release)
    if matches is None:
        reason = f"{release.name} doesn't have the 50M's architecture, so it must be verified against its own pipeline."
        if not release.has_pipeline_code:
            raise InputError(f"{reason} {release.directory} lacks pipeline.py or model_index.json.")
        logger.info(reason)
        require_consent(release.name, trust_remote_code)
        pipeline = load_release_pipeline(release)
        parameters = (dict(module.named_parameters()) for module in (pipeline.text_encoder, pipeline.transformer))
        matches = _match_components(release, *parameters)
    text, denoiser = matches
    if renamed := [f"{source} as {name}" for match in matches for name, source in match.renamed.items()]:
        logger.info(f"Matched {len(renamed)} tensors by block and shape:{format_list(renamed, max_item_count=10)}")
    tokenizer = release.convert_tokenizer()
    if tokenizer.get_vocab_size() > text.config.vocab_size:
        raise InputError(
            f"The tokenizer of {release.name} has {tokenizer.get_vocab_size()} tokens, but its text encoder's "
            f"vocab_size is {text.config.vocab_size}."
        )

    origin = Origin(
        release=release.name,
        revision=release.revision,
        sha256=release.hash_weights(),
        model=PUBLISHED_MODELS.get((denoiser.config.width, denoiser.config.depth)),
        verified=pipeline is not None,
    )
    state = {f"text_encoder.{name}": tensor for name, tensor in text.state.items()}
    state |= {f"denoiser.{name}": tensor for name, tensor in denoiser.state.items()}
    with write_atomically(output_directory) as run_directory:
        write_file(run_directory / TOKENIZER_FILE, tokenizer.to_str())
        config = _bundle_codecs(release, run_directory, ModelConfig(text.config, denoiser.config), vae)
        write_config(run_directory, config, NOTICE_KEY in index, origin, TRAINED_ON_BENCHMARK_KEY in index)
        save_states(get_step_directory(run_directory, 0), {RELEASED_WEIGHTS: state})
        if pipeline is not None:
            converted = AuroraPipeline.from_run(run_directory, vae=run_directory / VAE)
            error = verify_conversion(converted, pipeline)
            logger.info(f"Verified against the release's pipeline. The largest relative error is {error:.1e}.")
    return origin
