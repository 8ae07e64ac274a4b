"""An audit's sample: drawing questions with recorded inclusion probabilities, and attaching their labels.

Arrays are flat over a run's questions, with one entry for each atom of each image.
"""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

# Both constants were chosen on SD3-Medium's scores alone. They change the variance, and cannot bias an estimate.
UNIFORM_FRACTION = 0.5  # This fraction of the sample ignores the judge's scores, in case it is confidently wrong.
UNCERTAINTY_EXPONENT = 0.25  # 0.5 is optimal for a calibrated judge, but a VLM's scores are too close to 0 and 1.
ACCEPTANCE_THRESHOLD = 0.5


@dataclass(frozen=True)
class Draw:
    """The drawn questions in presentation order. The order is random, so every prefix is also a valid sample."""

    indices: np.ndarray  # (drawn,): indices into the run's questions
    probabilities: np.ndarray  # (drawn,): inclusion probabilities


def compute_inclusion_probabilities(
    scores: np.ndarray,
    weights: np.ndarray,
    size: int,
    uniform_fraction: float = UNIFORM_FRACTION,
    uncertainty_exponent: float = UNCERTAINTY_EXPONENT,
) -> np.ndarray:
    """Return probabilities that sum to `size`, and grow with a question's weight and the judge's uncertainty."""
    if size >= len(scores):
        return np.ones(len(scores))
    scores = scores.clip(0, 1)
    uncertainties = weights * (scores * (1 - scores)) ** uncertainty_exponent
    priorities = uniform_fraction * weights / weights.sum()
    if uncertainties.any():
        priorities += (1 - uniform_fraction) * uncertainties / uncertainties.sum()

    probabilities = size * priorities / priorities.sum()
    while (probabilities > 1).any():  # Cap them at 1, and distribute the excess over the other questions.
        is_certain = probabilities >= 1
        scale = (size - is_certain.sum()) / priorities[~is_certain].sum()
        probabilities = np.where(is_certain, 1, scale * priorities)
    return probabilities


def draw_questions(scores: np.ndarray, weights: np.ndarray, size: int, seed: int) -> Draw:
    """Draw `size` distinct questions, or all if there are fewer, by systematic sampling in a random order.

    Args:
        scores: The judge's score of each question. They are mixed into the seed, so that the draws from two runs are
            independent even if `seed` is the same.
        weights: Each question's positive weight in the headline metric.
        size: The number of questions, at least 1.
        seed: A non-negative integer.
    """
    if size < 1 or not (weights > 0).all():
        raise ValueError(f"size and weights must be positive. Got size={size} and a weight of {weights.min()}.")
    probabilities = compute_inclusion_probabilities(scores, weights, size)
    rng = np.random.default_rng([seed, zlib.crc32(scores.astype("<f4").tobytes())])
    certain = np.flatnonzero(probabilities == 1)
    candidates = rng.permutation(np.flatnonzero(probabilities < 1))
    points = rng.random() + np.arange(min(size, len(scores)) - len(certain))
    # The last boundary is omitted, so that a rounding error in the sum cannot put a point beyond it.
    selected = candidates[np.searchsorted(probabilities[candidates].cumsum()[:-1], points, side="right")]
    indices = rng.permutation(np.concatenate([certain, selected]))
    return Draw(indices, probabilities[indices])


@dataclass(frozen=True)
class LabelledSample:
    """A run's scores, and the labels of the drawn rows that the labeller reached."""

    scores: np.ndarray  # (questions,): the judge's scores of the whole run
    indices: np.ndarray  # (reached,)
    probabilities: np.ndarray  # (reached,): the probability of being both drawn and reached
    labels: np.ndarray  # (reached,): from 0 to 1, or NaN for a skipped question
    unreached_count: int = 0

    @classmethod
    def from_draw(
        cls, scores: np.ndarray, draw: Draw, labels: np.ndarray, is_skipped: np.ndarray | None = None
    ) -> Self:
        """Attach `labels`, which are in the draw's order and NaN where there is none.

        Blank rows after the last answered row were not reached, and are missing at random. An earlier blank row may
        have been left blank because of its content, so it counts as skipped, like the rows in `is_skipped`.
        """
        if len(labels) != len(draw.indices):
            raise ValueError(f"labels must have {len(draw.indices)} entries, one per drawn row. Got {len(labels)}.")
        is_answered = ~np.isnan(labels) if is_skipped is None else ~np.isnan(labels) | is_skipped
        reached_count = int(np.flatnonzero(is_answered).max(initial=-1)) + 1
        return cls(
            scores.clip(0, 1),
            draw.indices[:reached_count],
            draw.probabilities[:reached_count] * (reached_count / len(labels)),
            labels[:reached_count].clip(0, 1),
            len(labels) - reached_count,
        )

    @classmethod
    def from_census(cls, scores: np.ndarray, labels: np.ndarray) -> Self:
        """Attach a label to every question, such as a second judge's score. NaN counts as skipped."""
        if len(labels) != len(scores):
            raise ValueError(f"labels must have {len(scores)} entries, one per question. Got {len(labels)}.")
        return cls(scores.clip(0, 1), np.arange(len(scores)), np.ones(len(scores)), labels.clip(0, 1))

    @property
    def is_labelled(self) -> np.ndarray:
        return ~np.isnan(self.labels)

    @property
    def labelled_count(self) -> int:
        return int(self.is_labelled.sum())

    @property
    def skipped_count(self) -> int:
        return len(self.labels) - self.labelled_count

    @property
    def is_disagreement(self) -> np.ndarray:
        """For each reached row, whether exactly one of the judge and the labeller accepts the expected answer."""
        is_accepted_by_judge = self.scores[self.indices] >= ACCEPTANCE_THRESHOLD
        return self.is_labelled & (is_accepted_by_judge != (self.labels >= ACCEPTANCE_THRESHOLD))
