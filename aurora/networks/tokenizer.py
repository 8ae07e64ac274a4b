"""The byte-level BPE tokenizer: case-sensitive, whitespace collapsed, with a leading space."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from aurora.common.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

SPECIAL_TOKENS = ["<pad>", "<unk>", "<bos>", "<eos>", "<null>", "<mask>"]
PAD, UNK, BOS, EOS, NULL, MASK = range(len(SPECIAL_TOKENS))


def train_tokenizer(captions: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token=SPECIAL_TOKENS[UNK]))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(captions, trainer)
    return tokenizer


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"Cannot load the tokenizer {path}: {error}") from error


def encode_prompts(tokenizer: Tokenizer, prompts: Sequence[str], max_tokens: int) -> list[list[int]]:
    """Return each prompt's ids, between start and end tokens and truncated to `max_tokens`."""
    # Treat "<pad>" in a prompt as ordinary text. The saved tokenizer file doesn't store this setting.
    tokenizer.encode_special_tokens = True
    is_pretrained = tokenizer.token_to_id(SPECIAL_TOKENS[NULL]) != NULL
    if is_pretrained:  # A pretrained encoder's tokenizer adds its own special tokens.
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        return [encoding.ids or [UNK] for encoding in tokenizer.encode_batch_fast(list(prompts))]
    return [[BOS, *encoding.ids[: max_tokens - 2], EOS] for encoding in tokenizer.encode_batch_fast(list(prompts))]


def count_truncated(tokenizer: Tokenizer, prompts: Sequence[str], max_tokens: int) -> int:
    """Count the prompts that lose tokens when they are truncated to `max_tokens`."""
    return sum(len(ids) > max_tokens for ids in encode_prompts(tokenizer, prompts, max_tokens + 1))


def tokenize_prompts(
    tokenizer: Tokenizer, prompts: Sequence[str], max_tokens: int, pad_multiple: int = 1
) -> "tuple[Tensor, Tensor]":
    """Return right-padded ids and the mask of non-padding tokens, both (prompts, length).

    The length is that of the longest prompt, rounded up to a multiple of `pad_multiple`, and at most `max_tokens`.
    """
    import torch  # Imported here, so that a finished run counts its truncated prompts without torch.

    rows = encode_prompts(tokenizer, prompts, max_tokens)
    longest = max(map(len, rows))
    length = min(math.ceil(longest / pad_multiple) * pad_multiple, max_tokens)
    ids = torch.tensor([row + [PAD] * (length - len(row)) for row in rows])
    return ids, ids != PAD
