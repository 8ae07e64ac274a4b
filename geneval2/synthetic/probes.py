"""Synthetic images with true and false questions, for checking a judge."""

import random
from dataclasses import dataclass, replace

from PIL import Image, ImageChops, ImageOps

from geneval2.benchmarks.geneval2.grammar import COLORS, MAX_COUNT, OBJECTS, Group, Scene
from geneval2.prompts.schema import Atom
from geneval2.synthetic.drawing import BACKGROUND, DIRECTIONS, draw_scene

IMAGE_SIZE = 256
UNTESTED_SKILLS = {"verb": "every verb", "attribute": "materials and patterns", "position": "in front of and behind"}
# 2D sprites show vertical order, but not physical support or cover, so these two relations are reported separately.
VERTICAL_SKILL = "on top of, under"
# Objects in one set look alike, so a false question never asks about a lookalike of something that is drawn.
LOOKALIKES = (
    {"bagel", "cookie", "donut"},
    {"bear", "koala", "toy"},
    {"bicycle", "motorcycle"},
    {"bird", "flamingo", "penguin"},
    {"car", "truck"},
    {"guitar", "violin"},
    {"backpack", "suitcase"},
    {"horse", "zebra"},
)


@dataclass(frozen=True)
class Probe:
    image: Image.Image
    true_atoms: list[Atom]
    false_atoms: list[Atom]


def _choose_dissimilar_object(rng: random.Random, names: list[str]) -> str:
    """Choose an object that is not one of `names`, and doesn't look like any of them."""
    excluded = set(names)
    for lookalikes in LOOKALIKES:
        if lookalikes & set(names):
            excluded |= lookalikes
    return rng.choice([name for name in OBJECTS if name not in excluded])


def _draw_close_up(scene: Scene) -> Image.Image:
    image = draw_scene(scene, cell_size=128)
    box = ImageChops.difference(image, Image.new("RGB", image.size, BACKGROUND)).getbbox()
    with_margin = ImageOps.expand(image.crop(box), 24, BACKGROUND)
    return ImageOps.pad(with_margin, (IMAGE_SIZE, IMAGE_SIZE), color=BACKGROUND)


def _make_count_probe(rng: random.Random, index: int) -> Probe:
    color, other_color = rng.sample(COLORS, 2)
    group = Group(index % MAX_COUNT + 1, (color,), rng.choice(OBJECTS))
    false_atoms = [replace(group, count=count).ask_count() for count in range(1, MAX_COUNT + 1) if count != group.count]
    absent = Group(1, (), _choose_dissimilar_object(rng, [group.object]))
    false_atoms += [group.ask_predicate(other_color, "attribute"), absent.ask_object()]
    scene = Scene((group,))
    return Probe(_draw_close_up(scene), list(scene.to_prompt().atoms), false_atoms)


def _relabel_vertical(atoms: list[Atom]) -> list[Atom]:
    """Assign VERTICAL_SKILL to the relation atoms, which follow the one object atom."""
    object_atom, *relation_atoms = atoms
    return [object_atom, *(replace(atom, skill=VERTICAL_SKILL) for atom in relation_atoms)]


def _make_position_probe(rng: random.Random, index: int) -> Probe:
    names = [rng.choice(OBJECTS)]
    for _ in range(2):
        names.append(_choose_dissimilar_object(rng, names))
    first, second, absent = (Group(1, (), name) for name in names)
    relations = list(DIRECTIONS)
    choice = index % len(relations)
    relation = relations[choice]
    opposite = relations[choice ^ 1]  # DIRECTIONS lists opposites in pairs: 0 with 1, and 2 with 3.
    true_atoms = [first.ask_object(), first.ask_relation(relation, second), second.ask_relation(opposite, first)]
    false_atoms = [absent.ask_object(), first.ask_relation(opposite, second), second.ask_relation(relation, first)]
    axis, _ = DIRECTIONS[relation]
    if axis == 0:
        true_atoms = _relabel_vertical(true_atoms)
        false_atoms = _relabel_vertical(false_atoms)
    return Probe(_draw_close_up(Scene((first, second), (relation,))), true_atoms, false_atoms)


def make_probes(count: int, seed: int = 0) -> list[Probe]:
    """Alternate probes of counts and colors with probes of positions. No answer can be guessed without the image."""
    rng = random.Random(seed)
    factories = (_make_count_probe, _make_position_probe)
    return [factories[index % 2](rng, index // 2) for index in range(count)]
