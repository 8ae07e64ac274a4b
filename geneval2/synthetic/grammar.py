"""Random prompts in GenEval 2's grammar: for the demo, and for training without the benchmark's own prompts."""

import logging
import math
import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import pairwise, product
from typing import Any, NamedTuple

from aurora.common.errors import InputError
from geneval2.benchmarks.geneval2.grammar import (
    AND,
    ANIMALS,
    ATOMICITIES,
    ATTRIBUTES,
    MAX_COUNT,
    OBJECTS,
    POSITIONS,
    VERBS,
    Group,
    Scene,
)
from geneval2.prompts.schema import NUMBER_WORDS, Prompt

logger = logging.getLogger(__name__)

PLURALS = NUMBER_WORDS[2 : MAX_COUNT + 1]
WORDS = (*OBJECTS, *ATTRIBUTES, *POSITIONS, *VERBS, *PLURALS)
Words = tuple[str, ...]
_EXHAUSTED_WARNING = (
    "After %d prompts, %s has no new prompt left. Others replace it, so the mix departs from the benchmark's."
)


def _sample_group(rng: random.Random, name: str) -> Group:
    count = rng.choice([1, rng.randint(2, MAX_COUNT)])
    attributes = rng.choice([(), (rng.choice(ATTRIBUTES),)])
    return Group(count, attributes, name)


def _sample_link(rng: random.Random, first: Group, second: Group) -> str:
    """Sample "and" half of the time. Only animals can take a verb, which is twice as likely as each position."""
    both_animals = first.object in ANIMALS and second.object in ANIMALS
    relations = POSITIONS + VERBS * 2 if both_animals else POSITIONS
    return rng.choice([AND, rng.choice(relations)])


def sample_scene(rng: random.Random, atomicity: int) -> Scene:
    if atomicity not in ATOMICITIES:
        raise ValueError(f"The grammar has atomicities 3 to 10, not {atomicity}.")
    while True:
        group_count = rng.randint(1, 3)
        groups = tuple(_sample_group(rng, name) for name in rng.sample(OBJECTS, group_count))
        links = tuple(_sample_link(rng, first, second) for first, second in pairwise(groups))
        scene = Scene(groups, links)
        if scene.atomicity == atomicity:
            return scene


def generate_prompts(count: int, seed: int = 0) -> list[Prompt]:
    """Generate distinct random prompts, cycling through the atomicities.

    Args:
        count: The number of prompts.
        seed: The random seed. For one seed, a shorter list is a prefix of a longer one.

    Returns:
        The prompts, with their atoms.
    """
    rng = random.Random(seed)
    prompts: dict[str, Prompt] = {}
    while len(prompts) < count:
        atomicity = ATOMICITIES[len(prompts) % len(ATOMICITIES)]
        prompt = sample_scene(rng, atomicity).to_prompt()
        prompts.setdefault(prompt.text, prompt)
    return list(prompts.values())


class Template(NamedTuple):
    """The words that each slot of a prompt can take. They determine its atomicity and each question's skill."""

    numbers: tuple[Words, ...]
    attributes: tuple[Words, ...]
    objects: tuple[Words, ...]
    links: tuple[Words, ...]


def generate_training_scenes(
    benchmark: Sequence[Scene], count: int, seed: int = 0, hold_out: Collection[str] = ()
) -> Iterator[Scene]:
    """Yield distinct scenes. None has the groups of a scene in `benchmark`, in any order or with any links.

    Each scene fills a benchmark scene's template with random words, except those in `hold_out`. Templates are used
    round-robin, which preserves the mix of skills and atomicities. A shorter sequence is a prefix of a longer one.
    """
    if count < 1:
        raise InputError(f"--count must be at least 1, not {count}.")
    rng = random.Random(str(seed))  # As numbers, -1 and 1 would be the same seed.
    held_out = set(map(_parse_word, hold_out))
    excluded = {frozenset(scene.groups) for scene in benchmark}
    templates = [_create_template(scene, held_out) for scene in benchmark]
    generators = {template: _enumerate_scenes(template, excluded, rng) for template in templates}
    too_many_error = InputError(f"These words make fewer than {count:,} new prompts. Ask for fewer, or hold out less.")
    if count > sum(math.prod(map(len, _list_choices(template))) for template in generators):
        raise too_many_error

    by_atomicity: dict[int, deque[Template]] = defaultdict(deque)
    for index in rng.sample(range(len(benchmark)), len(benchmark)):
        by_atomicity[benchmark[index].atomicity].append(templates[index])
    atomicities = deque(sorted(by_atomicity))

    scene_count = 0
    reported_atomicities = set()
    while scene_count < count:
        if not atomicities:
            raise too_many_error
        queue = by_atomicity[atomicities[0]]
        if scene := next(generators[queue[0]], None):
            yield scene
            scene_count += 1
            queue.rotate(-1)
            atomicities.rotate(-1)
            continue
        # This template is exhausted. The others of its atomicity replace it, and then the other atomicities.
        queue.popleft()
        if atomicities[0] not in reported_atomicities:
            reported_atomicities.add(atomicities[0])
            logger.warning(_EXHAUSTED_WARNING, scene_count, f"a template of atomicity {atomicities[0]}")
        if not queue:
            logger.warning(_EXHAUSTED_WARNING, scene_count, f"atomicity {atomicities.popleft()}")


def _parse_word(text: str) -> str:
    word = " ".join(text.lower().split())
    if word.removesuffix("s") in OBJECTS:
        return word.removesuffix("s")
    if word not in WORDS:
        raise InputError(
            f"Can't hold out {text!r}, which is not one of the benchmark's words. "
            f"Put quotes around a relation of several words. The words are: {', '.join(WORDS)}."
        )
    return word


def _create_template(scene: Scene, held_out: set[str]) -> Template:
    def drop_held_out(words: Words) -> Words:
        return tuple(word for word in words if word not in held_out)

    def list_link_options(link: str) -> Words:
        return drop_held_out(next(kind for kind in ((AND,), POSITIONS, VERBS) if link in kind))

    verb_operands = {index + side for index, link in enumerate(scene.links) if link in VERBS for side in (0, 1)}
    return Template(
        numbers=tuple(drop_held_out(PLURALS) if group.count > 1 else ("one",) for group in scene.groups),
        attributes=tuple(drop_held_out(ATTRIBUTES) if group.attributes else ("",) for group in scene.groups),
        objects=tuple(
            drop_held_out(ANIMALS if index in verb_operands else OBJECTS) for index in range(len(scene.groups))
        ),
        links=tuple(map(list_link_options, scene.links)),
    )


@cache
def _list_distinct_objects(slots: tuple[Words, ...]) -> list[Words]:
    return [names for names in product(*slots) if len(set(names)) == len(names)]


def _list_choices(template: Template) -> list[Sequence[Any]]:
    """List the independent choices that fill `template`. Its objects are one choice, because they must differ."""
    return [_list_distinct_objects(template.objects), *template.numbers, *template.attributes, *template.links]


def _enumerate_scenes(template: Template, excluded: set[frozenset[Group]], rng: random.Random) -> Iterator[Scene]:
    """Yield each scene of `template` that isn't excluded once, in random order."""
    choices = _list_choices(template)
    size = len(template.objects)
    for number in _shuffle_range(math.prod(map(len, choices)), rng):
        selection = []
        for options in choices:  # Each choice is one digit of a mixed-radix number.
            number, digit = divmod(number, len(options))
            selection.append(options[digit])
        names, *words = selection
        numbers, attributes, links = words[:size], words[size : 2 * size], words[2 * size :]
        groups = tuple(
            Group(NUMBER_WORDS.index(word), (attribute,) if attribute else (), name)
            for word, attribute, name in zip(numbers, attributes, names, strict=True)
        )
        if frozenset(groups) not in excluded:
            yield Scene(groups, tuple(links))


def _shuffle_range(size: int, rng: random.Random) -> Iterator[int]:
    """Shuffle `range(size)` by Fisher-Yates, storing only the swaps, because `size` can be in the trillions."""
    swapped: dict[int, int] = {}
    for last in reversed(range(size)):
        index = rng.randint(0, last)
        yield swapped.get(index, index)
        swapped[index] = swapped.pop(last, last)
