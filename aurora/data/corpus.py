"""Random access to the shards' latents and tokenized captions. Both are memory-mapped, so memory use is constant."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.logs import create_progress_bar
from aurora.common.records import parse_record
from aurora.data.shards import Shard
from aurora.networks.tokenizer import PAD, count_truncated, encode_prompts

# The index is a set of flat files:
# - Caption c is tokens[token_starts[c] : token_starts[c + 1]].
# - Image i has the captions from caption_starts[i] up to caption_starts[i + 1], longest first.
# - Image i's latent is row rows[i] of all the shards concatenated.
_OFFSET_FILES = ("token_starts", "caption_starts", "rows")
_RECORD_FILE = "index.json"


@dataclass(frozen=True)
class _IndexRecord:
    cut_captions: int  # The number of captions that were truncated to the token limit.
    file_bytes: dict[str, int]


def _read_record(directory: Path) -> _IndexRecord:
    return parse_record(_IndexRecord, read_json(directory / _RECORD_FILE), directory / _RECORD_FILE)


def _get_file_sizes(directory: Path) -> dict[str, int]:
    paths = [directory / name for name in ("tokens", *_OFFSET_FILES)]
    return {path.name: path.stat().st_size for path in paths if path.exists()}


def is_indexed(directory: Path) -> bool:
    """Return whether `directory` holds a complete index. An interrupted copy may have omitted or truncated files."""
    try:
        return _read_record(directory).file_bytes == _get_file_sizes(directory)
    except InputError:
        return False


def index_captions(directory: Path, shards: Sequence[Shard], tokenizer: Tokenizer, max_tokens: int) -> None:
    """Tokenize every caption once, one shard at a time. Images without a caption are omitted."""

    def append_values(name: str, values: Sequence[int] | np.ndarray) -> None:
        with (directory / name).open("ab") as file:
            dtype = np.int64 if name in _OFFSET_FILES else np.min_scalar_type(tokenizer.get_vocab_size() - 1)
            file.write(np.asarray(values, dtype).tobytes())

    directory.mkdir(parents=True)
    append_values("token_starts", [0])
    append_values("caption_starts", [0])
    token_count = caption_count = row_count = truncated_count = 0
    for shard in create_progress_bar(shards, "Tokenizing", unit="shard"):
        captions_by_row = {row: texts for row, texts in enumerate(shard.read_captions(), start=row_count) if texts}
        captions = list(chain(*captions_by_row.values()))
        token_ids = encode_prompts(tokenizer, captions, max_tokens)
        at_limit = [text for text, ids in zip(captions, token_ids, strict=True) if len(ids) == max_tokens]
        truncated_count += count_truncated(tokenizer, at_limit, max_tokens)
        append_values("tokens", list(chain(*token_ids)))
        append_values("token_starts", token_count + np.cumsum([len(ids) for ids in token_ids]))
        append_values("caption_starts", caption_count + np.cumsum([len(texts) for texts in captions_by_row.values()]))
        append_values("rows", list(captions_by_row))
        token_count += sum(map(len, token_ids))
        caption_count += len(captions)
        row_count += len(shard)
    write_json(directory / _RECORD_FILE, asdict(_IndexRecord(truncated_count, _get_file_sizes(directory))))


class Corpus:
    """The captioned images of `shards`, with the index that `index_captions` wrote to `directory`."""

    def __init__(self, directory: Path, shards: Sequence[Shard], max_tokens: int) -> None:
        self.shards = shards
        self.max_tokens = max_tokens
        self._shard_starts = np.cumsum([0, *map(len, shards)])
        self._token_starts, self.caption_starts, self._rows = (
            np.asarray(np.memmap(directory / name, np.int64, "r")) for name in _OFFSET_FILES
        )
        bytes_per_token = (directory / "tokens").stat().st_size // self._token_starts[-1]
        self._tokens = np.asarray(np.memmap(directory / "tokens", f"u{bytes_per_token}", "r"))
        self.image_count = len(self._rows)
        self.caption_count = len(self._token_starts) - 1
        self.truncated_caption_count = _read_record(directory).cut_captions

    def get_token_ids(self, caption_indices: np.ndarray) -> np.ndarray:
        """Return the right-padded token IDs of these captions, (captions, max_tokens)."""
        positions = self._token_starts[caption_indices, None] + np.arange(self.max_tokens)
        is_token = positions < self._token_starts[caption_indices + 1, None]
        token_ids = np.full(positions.shape, PAD, np.int64)
        token_ids[is_token] = self._tokens[positions[is_token]]
        return token_ids

    def read_latents(self, image_indices: np.ndarray) -> np.ndarray:
        """Return the latents of these images, (images, channels, rows, columns)."""
        rows = self._rows[image_indices]
        shard_indices = np.searchsorted(self._shard_starts, rows, side="right") - 1
        latents = np.empty((len(rows), *self.shards[0].shape[1:]), self.shards[0].dtype)
        for index in np.unique(shard_indices):
            in_shard = shard_indices == index
            rows_in_shard = rows[in_shard] - self._shard_starts[index]
            latents[in_shard] = self.shards[index].map_latents()[rows_in_shard]
        return latents
