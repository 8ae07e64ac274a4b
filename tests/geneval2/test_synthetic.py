import random
from itertools import product

import numpy as np
import pytest

from geneval2.benchmarks.geneval2 import grammar
from geneval2.benchmarks.geneval2.grammar import AND, Group, Scene
from geneval2.synthetic.drawing import BACKGROUND, CELL_SIZE, GRID_SIZE, draw_scene, draw_sprite
from geneval2.synthetic.grammar import generate_prompts


def test_generated_prompts_are_distinct_balanced_and_seeded():
    prompts = generate_prompts(800)
    assert len({prompt.text for prompt in prompts}) == 800
    assert [prompt.atomicity for prompt in prompts] == list(range(3, 11)) * 100
    assert prompts[:32] == generate_prompts(32) != generate_prompts(32, seed=1)


def test_each_object_and_attribute_has_a_distinct_sprite(font):
    attributes = [None, *grammar.COLORS, *grammar.PATTERNS]
    sprites = {
        draw_sprite(name, attribute, CELL_SIZE).tobytes() for name in grammar.OBJECTS for attribute in attributes
    }
    assert len(sprites) == 40 * 14


@pytest.mark.parametrize("links", list(product([AND, *grammar.POSITIONS[:4]], repeat=2)))
def test_scene_shows_its_counts_and_positions(font, links):
    rng = random.Random(str(links))
    for _ in range(6):
        groups = tuple(Group(rng.randint(1, 7), (), name) for name in rng.sample(grammar.OBJECTS, 3))
        cells = (
            np.asarray(draw_scene(Scene(groups, links)))
            .reshape(GRID_SIZE, CELL_SIZE, GRID_SIZE, CELL_SIZE, 3)
            .swapaxes(1, 2)
        )
        positions = [np.argwhere((cells == draw_sprite(g.object, None, CELL_SIZE)).all((2, 3, 4))) for g in groups]
        assert [len(group_cells) for group_cells in positions] == [group.count for group in groups]
        assert (cells != BACKGROUND).any((2, 3, 4)).sum() == sum(group.count for group in groups)
        for link, first, second in zip(links, positions, positions[1:], strict=False):
            above, left = first.max(0) < second.min(0)
            below, right = first.min(0) > second.max(0)
            assert {AND: True, "on top of": above, "under": below, "to the left of": left, "to the right of": right}[
                link
            ]
