"""Counting the objects in an image of a model that was trained on synthetic images, without a judge.

Such a model draws each group of a prompt in a known region, with one object in each cell. So the number of filled
cells is the true count. It does not show that the objects are of the requested kind.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from geneval2.benchmarks.base import BINARY_THRESHOLD
from geneval2.benchmarks.geneval2.grammar import Scene, parse_scene
from geneval2.prompts.schema import NUMBER_WORDS, Prompt
from geneval2.scores.metrics import Estimate
from geneval2.scores.score_lists import ScoreLists
from geneval2.synthetic.drawing import BACKGROUND, CELL_SIZE, GRID_SIZE, choose_layout

# A cell's contrast is the RMS difference of its pixels from the background, in 8-bit levels. In 32 of the demo's
# images, it was at most 1.5 for empty cells, and at least 16 for filled ones.
MAX_EMPTY_CONTRAST = 5
MIN_FILLED_CONTRAST = 10


@dataclass(frozen=True, kw_only=True)
class DrawnCounts:
    """Count questions, by what their images' layouts show."""

    right: int = 0
    wrong: int = 0
    unreadable: int = 0
    false_rejects: int = 0  # The right counts that the judge rejects.

    @property
    def total(self) -> int:
        return self.right + self.wrong + self.unreadable

    @property
    def accuracy(self) -> Estimate:
        """The percentage of right counts. Its bounds take every unreadable count as wrong, or as right."""
        value = 100 * self.right / max(1, self.right + self.wrong)
        return Estimate(value, 100 * self.right / self.total, 100 * (self.total - self.wrong) / self.total)


def sum_drawn_counts(tallies: Sequence[DrawnCounts]) -> DrawnCounts:
    return DrawnCounts(**sum((Counter(vars(tally)) for tally in tallies), Counter[str]()))


def count_objects(image: Image.Image, scene: Scene) -> list[int | None]:
    """Return the number of objects in each group's region, or None where the image doesn't show it clearly."""
    unreadable: list[int | None] = [None] * len(scene.groups)
    if image.size != (GRID_SIZE * CELL_SIZE,) * 2:
        return unreadable
    differences = np.asarray(image.convert("RGB"), dtype=np.float32) - np.array(BACKGROUND, dtype=np.float32)
    contrasts = np.sqrt(np.square(differences).reshape(GRID_SIZE, CELL_SIZE, GRID_SIZE, -1).mean((1, 3)))
    regions = choose_layout(scene.links)
    region_cells = {cell for region in regions for cell in region}
    if any(contrasts[cell] > MAX_EMPTY_CONTRAST for cell in np.ndindex(contrasts.shape) if cell not in region_cells):
        return unreadable  # An object outside the regions could belong to any group.
    return [
        None
        if any(MAX_EMPTY_CONTRAST < contrasts[cell] < MIN_FILLED_CONTRAST for cell in region)
        else sum(bool(contrasts[cell] >= MIN_FILLED_CONTRAST) for cell in region)
        for region in regions
    ]


def tally_drawn_counts(
    prompts: Sequence[Prompt], scores: Sequence[ScoreLists], images: Sequence[Sequence[Path]]
) -> dict[str, DrawnCounts]:
    """Tally the count questions by their requested count. Return nothing if no image has a readable layout.

    `scores` is indexed as [seed][prompt][atom], and `images` as [seed][prompt].
    """
    tallies: dict[int, Counter[str]] = defaultdict(Counter)
    for seed_scores, paths in zip(scores, images, strict=True):
        for prompt, atom_scores, path in zip(prompts, seed_scores, paths, strict=True):
            counts_by_question = _count_by_question(prompt, path)
            for atom, score in zip(prompt.atoms, atom_scores, strict=False):  # An omitted image has no scores.
                if atom.count is not None:
                    count = counts_by_question.get(atom.question)
                    outcome = "unreadable" if count is None else "right" if count == atom.count else "wrong"
                    tallies[atom.count][outcome] += 1
                    tallies[atom.count]["false_rejects"] += outcome == "right" and score <= BINARY_THRESHOLD
    if not any(tally["right"] or tally["wrong"] for tally in tallies.values()):
        return {}
    return {NUMBER_WORDS[count]: DrawnCounts(**tally) for count, tally in sorted(tallies.items())}


def _count_by_question(prompt: Prompt, path: Path) -> dict[str, int | None]:
    scene = parse_scene(prompt.text)
    if scene is None:
        return {}
    with Image.open(path) as image:
        counts = count_objects(image, scene)
    return {group.ask_count().question: count for group, count in zip(scene.groups, counts, strict=True)}
