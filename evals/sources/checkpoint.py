"""A checkpoint of an Aurora training run, as an image source."""

import operator
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import override

from aurora.checkpoints import DEMO_RUN, TOKENIZER_FILE, Checkpoint
from aurora.common.distributed import DistributedContext
from aurora.common.hashing import CacheKey, get_library_versions, hash_files, hash_json
from aurora.networks.config import serialize_config
from aurora.networks.tokenizer import encode_prompts, load_tokenizer
from aurora.sampling import settings as sampling
from aurora.sampling.cost_model import LoadedModel
from aurora.sampling.settings import SamplerSettings
from evals.records.source import CheckpointRecord
from evals.records.summary import RunQualifiers
from evals.sources.generated import DEVICE_FIELD, MODEL_FIELD, GeneratedSource, find_truncated

SAMPLER_VERSION_FIELD = "the sampler's version"  # Hashed into the cache key.
# Changing these config fields also changes the weights files, so the checksum omits them.
IMPLIED_BY_FILES = ("backbone", "patch", "pretrained")


class CheckpointSource(GeneratedSource):
    def __init__(self, checkpoint: Checkpoint, settings: SamplerSettings, device: str, vae: str | None = None) -> None:
        """`vae` is the --vae that `checkpoint` was resolved with. It is recorded so that the gate can repeat that."""
        self.checkpoint = checkpoint
        self.vae = vae
        self.qualifiers = RunQualifiers(**checkpoint.marks)
        self.settings = settings
        self.device = device
        self._truncated_texts: dict[frozenset[str], set[str]] = {}  # The result for each set of texts searched so far.

    @cached_property
    def record(self) -> CheckpointRecord:
        checkpoint = self.checkpoint
        is_bundled = checkpoint.run_directory == DEMO_RUN
        return CheckpointRecord(
            kind="checkpoint",
            name="demo" if is_bundled else checkpoint.run_directory.resolve().name,
            run=None if is_bundled else str(checkpoint.run_directory),
            ckpt=checkpoint.name,
            step=checkpoint.step,
            sha256=_hash_weights(checkpoint),
            settings=self.settings.to_record(),
            notice=checkpoint.notice,
            origin=checkpoint.origin,
            vae=self.vae,
        )

    @override
    def get_key_fields(self) -> CacheKey:
        libraries = ["torch"]
        if not self.checkpoint.has_cell_codec:
            libraries.append("diffusers")  # It runs the autoencoder.
        if self.checkpoint.config.text_encoder.pretrained:
            libraries.append("transformers")
        return {
            MODEL_FIELD: self.record.sha256,
            **self.record.settings,
            DEVICE_FIELD: self.describe_device(),
            SAMPLER_VERSION_FIELD: sampling.SAMPLER_VERSION,
            **self.settings.get_solver_version(),
            **get_library_versions(*libraries),
        }

    @override
    def start_run(
        self, run_directory: Path, texts: Sequence[str], distributed: DistributedContext, is_official: bool = False
    ) -> None:
        self._find_truncated(texts, is_official)  # Fail before generating if truncation makes two prompts identical.

    @override
    def count_truncated(self, run_directory: Path, texts: Sequence[str]) -> int:
        return sum(map(self._find_truncated(texts, allows_identical=True).__contains__, texts))

    def _find_truncated(self, texts: Sequence[str], allows_identical: bool) -> set[str]:
        text_set = frozenset(texts)
        if text_set not in self._truncated_texts:
            tokenizer = load_tokenizer(self.checkpoint.run_directory / TOKENIZER_FILE)
            max_tokens = self.checkpoint.config.text_encoder.max_tokens
            truncated = find_truncated(
                texts, lambda text: encode_prompts(tokenizer, [text], max_tokens), operator.eq, allows_identical
            )
            self._truncated_texts[text_set] = set(truncated)
        return self._truncated_texts[text_set]

    @override
    def load_model(self, image_count: int) -> LoadedModel:
        from aurora.sampling.pipeline import AuroraPipeline

        return AuroraPipeline.from_checkpoint(self.checkpoint).to(self.device).prepare_job(image_count, self.settings)


def _hash_weights(checkpoint: Checkpoint) -> str:
    """Hash the weights, the tokenizer, the codec, and the config fields that the weights don't determine."""
    sizes = [
        {name: value for name, value in serialize_config(network).items() if name not in IMPLIED_BY_FILES}
        for network in (checkpoint.config.text_encoder, checkpoint.config.denoiser)
    ]
    return hash_json([sizes, hash_files(checkpoint.list_files())])
