"""Build each step's batch. All randomness depends only on the seed, the step and the row in the global batch.

So a resumed run needs no RNG state, and any split into processes and micro-batches sees the same samples.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from aurora.data.corpus import Corpus
from aurora.networks.tokenizer import MASK, PAD, SPECIAL_TOKENS
from aurora.training.config import Masking, TrainConfig

PREFETCH_STEP_COUNT = 4
MAX_VALIDATION_BATCHES = 8  # The validation set has at most this many of the stage's batches.
# Words that prompt following depends on, which are masked at a higher rate.
BOOSTED_WORDS = {
    "counts": "one two three four five six seven eight nine ten eleven twelve single pair couple several many few "
    "dozen 1 2 3 4 5 6 7 8 9 10",
    "positions": "left right top bottom above below under beneath underneath over behind front beside between next "
    "inside outside center centre middle upper lower foreground background near",
    "colors": "red orange yellow green blue purple violet pink brown black white gray grey golden beige teal cyan",
    "sizes": "small large big tiny huge giant tall short long wide narrow little massive miniature thick thin",
    "materials": "wood wooden metal metallic glass plastic stone leather fabric paper ceramic marble steel iron gold "
    "silver brick concrete rubber wool silk",
}


class RandomStream(IntEnum):
    """Independent random streams. Each value is part of a seed."""

    IMAGE_ORDER = auto()
    CAPTION_ORDER = auto()
    JOINT = auto()
    TEXT = auto()


class MaskedText(NamedTuple):
    ids: np.ndarray  # (batch, tokens): the encoder's input, after masking
    targets: np.ndarray  # (batch, tokens): the original ids
    selected: np.ndarray  # (batch, tokens): true on the tokens to predict
    global_token_count: int  # The number of selected tokens in the global batch.

    def slice_rows(self, rows: slice) -> "MaskedText":
        return MaskedText(self.ids[rows], self.targets[rows], self.selected[rows], self.global_token_count)


class Batch(NamedTuple):
    latents: np.ndarray  # (batch, channels, grid, grid)
    ids: np.ndarray  # (batch, tokens)
    dropped: np.ndarray  # (batch,): true where the null prompt replaces the caption
    t: np.ndarray  # (batch,)
    teacher_t: np.ndarray  # (batch,): the less noisy times that the alignment teacher sees
    noise_seeds: np.ndarray  # (batch,)
    masked: MaskedText | None  # None on steps without the masked-token loss.
    global_batch_size: int  # The number of samples in the global batch.


@lru_cache(maxsize=4)
def _shuffle_indices(count: int, seed: int, stream: RandomStream, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(count)


def _get_batch_indices(count: int, size: int, seed: int, stream: RandomStream, step: int) -> np.ndarray:
    """Return a step's `size` indices, from shuffled epochs over `count` items. A batch can span epochs."""
    epochs, positions = np.divmod(step * size + np.arange(size), count)
    indices = []
    for epoch in np.unique(epochs):
        order = _shuffle_indices(count, seed, stream, int(epoch))
        indices.append(order[positions[epochs == epoch]])
    return np.concatenate(indices)


def sample_times(rng: np.random.Generator, count: int, config: TrainConfig) -> np.ndarray:
    """Sample times from a mixture of logit-normal and uniform. The uniform part covers low noise levels."""
    logit_normal = 1 / (1 + np.exp(-rng.normal(config.logit_mean, 1, count)))
    return np.where(rng.random(count) < config.uniform_times, rng.random(count), logit_normal).astype(np.float32)


def find_boosted_tokens(tokenizer: Tokenizer) -> np.ndarray:
    """Return, for each token in the vocabulary, whether it is one of BOOSTED_WORDS, in any letter case."""
    words = {f" {word}" for group in BOOSTED_WORDS.values() for word in group.split()}
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    return np.array([text.lower() in words for text in texts])


def select_masked_tokens(
    rng: np.random.Generator, ids: np.ndarray, boosted: np.ndarray, masking: Masking
) -> np.ndarray:
    """Return a mask (batch, tokens) that is true on the tokens to predict.

    Spans come from a two-state Markov chain with the given masking rate and mean span length.
    """
    unmasked_rate = max(1 - masking.rate, 1e-9)
    p_leave_span = 1 / masking.mean_span
    p_enter_span = p_leave_span * masking.rate / unmasked_rate
    uniform = rng.random(ids.T.shape)  # (tokens, batch)
    spans = np.empty(ids.T.shape, bool)
    spans[0] = uniform[0] < masking.rate
    for position in range(1, len(spans)):
        spans[position] = uniform[position] < np.where(spans[position - 1], 1 - p_leave_span, p_enter_span)
    # Boosted words get a second trial, which raises their rate to `boost` times the base rate.
    p_extra = masking.rate * (masking.boost - 1) / unmasked_rate
    extra = boosted[ids] & (rng.random(ids.shape) < p_extra)
    return (spans.T | extra) & (ids >= len(SPECIAL_TOKENS))


def corrupt_tokens(rng: np.random.Generator, ids: np.ndarray, selected: np.ndarray, vocab_size: int) -> np.ndarray:
    """Corrupt the selected tokens as in BERT: 80% become the mask token, 10% a random token, and 10% are unchanged.

    The last two cases make the encoder keep useful features for tokens that aren't masked.
    """
    uniform = rng.random(ids.shape)
    random_ids = rng.integers(len(SPECIAL_TOKENS), vocab_size, ids.shape)
    replacements = np.where(uniform < 0.8, MASK, random_ids)
    return np.where(selected & (uniform < 0.9), replacements, ids)


@dataclass
class BatchLoader:
    """Loads a step's micro-batches: one for each of `slices`, which index the global batch."""

    corpus: Corpus
    boosted: np.ndarray  # The result of `find_boosted_tokens`.
    config: TrainConfig

    def build_validation_loader(self, corpus: Corpus) -> "BatchLoader":
        """Return a loader whose step 0 is the validation set. It is the same for every seed, and drops no caption."""
        config = self.config
        caption_count = min(corpus.caption_count, MAX_VALIDATION_BATCHES * config.pretraining.batch_size)
        image_count = min(corpus.image_count, MAX_VALIDATION_BATCHES * config.batch_size)
        pretraining = replace(config.pretraining, batch_size=caption_count)
        config = replace(config, seed=0, null_prompts=0, batch_size=image_count, pretraining=pretraining)
        return BatchLoader(corpus, self.boosted, config)

    def _mask_text(self, rng: np.random.Generator, ids: np.ndarray, masking: Masking) -> MaskedText:
        selected = select_masked_tokens(rng, ids, self.boosted, masking)
        return MaskedText(corrupt_tokens(rng, ids, selected, len(self.boosted)), ids, selected, int(selected.sum()))

    def load_text_batches(self, step: int, slices: Iterable[slice]) -> list[MaskedText]:
        """Return a step of stage 1, whose epochs iterate over every caption."""
        seed = self.config.seed
        stage = self.config.pretraining
        caption_count = self.corpus.caption_count
        captions = _get_batch_indices(caption_count, stage.batch_size, seed, RandomStream.CAPTION_ORDER, step)
        ids = self.corpus.get_token_ids(captions)
        masked = self._mask_text(np.random.default_rng([seed, RandomStream.TEXT, step]), ids, stage.masking)
        return [masked.slice_rows(rows) for rows in slices]

    def load_joint_batches(self, step: int, slices: Iterable[slice]) -> list[Batch]:
        """Return a step of stage 2, whose epochs iterate over every image."""
        config = self.config
        corpus = self.corpus
        size = self.config.batch_size
        images = _get_batch_indices(corpus.image_count, size, config.seed, RandomStream.IMAGE_ORDER, step)
        rng = np.random.default_rng([config.seed, RandomStream.JOINT, step])

        # An image's captions are stored longest first. Use the longest, or else one of the others at random.
        longest = corpus.caption_starts[images]
        other_count = corpus.caption_starts[images + 1] - longest - 1
        use_other = (rng.random(size) >= config.longest_caption) & (other_count > 0)
        other = longest + 1 + (rng.random(size) * other_count).astype(int)
        ids = corpus.get_token_ids(np.where(use_other, other, longest))

        dropped = rng.random(size) < config.null_prompts
        t = sample_times(rng, size, config)
        teacher_t = np.maximum(0, t - config.alignment.time_gap * rng.random(size, np.float32))
        noise_seeds = rng.integers(2**63, size=size)
        masked = self._mask_text(rng, ids, config.text.masking) if config.text.has_mlm(step) else None
        return [
            Batch(
                latents=corpus.read_latents(images[rows]),
                ids=ids[rows],
                dropped=dropped[rows],
                t=t[rows],
                teacher_t=teacher_t[rows],
                noise_seeds=noise_seeds[rows],
                masked=masked.slice_rows(rows) if masked else None,
                global_batch_size=size,
            )
            for rows in slices
        ]

    def build_worst_case_text(self, size: int, masking: Masking) -> MaskedText:
        """Return `size` masked captions of the maximum length, which repeat the first caption's tokens."""
        [first] = self.corpus.get_token_ids(np.array([0]))
        ids = np.resize(first[first != PAD], (size, self.corpus.max_tokens))
        return self._mask_text(np.random.default_rng(0), ids, masking)


def prefetch_steps[T](load: Callable[[int], T], steps: range) -> Iterator[T]:
    """Load the next steps on threads while the current one computes."""
    with ThreadPoolExecutor(PREFETCH_STEP_COUNT) as pool:
        pending: deque[Future[T]] = deque()
        for step in steps:
            pending.append(pool.submit(load, step))
            if len(pending) > PREFETCH_STEP_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
