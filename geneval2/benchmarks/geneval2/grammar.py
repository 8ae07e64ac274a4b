"""GenEval 2's prompt grammar: building prompts from scenes, parsing them back, and creating their twins.

A scene is one to three groups of (count, attributes, object), joined by "and" or a relation. A prompt's twin has the
same structure, counts and relations, with other objects and attributes.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from aurora.common.errors import InputError, format_list
from geneval2.prompts.schema import NUMBER_WORDS, Atom, Prompt

ANIMALS = (
    *("bear", "bird", "cat", "cow", "dog", "elephant", "flamingo", "giraffe", "horse", "kangaroo"),
    *("koala", "lion", "monkey", "penguin", "pig", "rabbit", "raccoon", "sheep", "turtle", "zebra"),
)
OBJECTS = (
    *ANIMALS,
    *("backpack", "bagel", "bicycle", "candle", "car", "chair", "clock", "cookie", "croissant", "donut"),
    *("flower", "guitar", "motorcycle", "mushroom", "suitcase", "toy", "truck", "trumpet", "umbrella", "violin"),
)
COLORS = ("black", "blue", "brown", "green", "pink", "purple", "red", "white", "yellow")
PATTERNS = ("checkered", "sparkling", "spotted", "striped")
MATERIALS = ("glass", "metal", "plastic", "stone", "wooden")
ATTRIBUTES = COLORS + PATTERNS + MATERIALS
POSITIONS = ("to the left of", "to the right of", "on top of", "under", "in front of", "behind")
VERBS = ("chasing", "jumping over", "playing with")
AND = "and"
MAX_COUNT = 7
ATOMICITIES = range(3, 11)


@dataclass(frozen=True)
class Group:
    """Objects of one kind. "a elephant" and "sheeps" are the forms that the official prompts use."""

    count: int
    attributes: tuple[str, ...]  # The 800 prompts have at most one. Flow-Factory's training prompts have up to two.
    object: str

    @property
    def noun(self) -> str:
        return self.object if self.count == 1 else f"{self.object}s"

    def to_phrase(self) -> str:
        number = "a" if self.count == 1 else NUMBER_WORDS[self.count]
        return " ".join((number, *self.attributes, self.noun))

    def ask_predicate(self, predicate: str, skill: str) -> Atom:
        return Atom(f"{'Is' if self.count == 1 else 'Are'} the {self.noun} {predicate}?", "Yes", skill)

    def ask_count(self) -> Atom:
        return Atom(f"How many {self.object}s are in the image?", NUMBER_WORDS[self.count], "count")

    def ask_object(self) -> Atom:
        return Atom(f"Are there any {self.object}s in the image?", "Yes", "object")

    def ask_relation(self, relation: str, other: "Group") -> Atom:
        return self.ask_predicate(f"{relation} the {other.noun}", "verb" if relation in VERBS else "position")


@dataclass(frozen=True)
class Scene:
    groups: tuple[Group, ...]
    links: tuple[str, ...] = ()  # Between each group and the next: AND, a position or a verb.

    @property
    def atomicity(self) -> int:
        """Each object, count above one, attribute and relation is one atom."""
        objects = len(self.groups)
        counts = sum(group.count > 1 for group in self.groups)
        attributes = sum(len(group.attributes) for group in self.groups)
        relations = sum(link != AND for link in self.links)
        return objects + counts + attributes + relations

    def to_prompt(self) -> Prompt:
        text = ""
        atoms = []
        has_relation = any(link != AND for link in self.links)
        conjunction = ", and " if has_relation else " and "
        for index, group in enumerate(self.groups):
            if index > 0:
                link = self.links[index - 1]
                if link == AND:
                    text += conjunction
                else:
                    text += f" {link} "
                    atoms.append(self.groups[index - 1].ask_relation(link, group))
            text += group.to_phrase()
            atoms.append(group.ask_count())
            atoms += [group.ask_predicate(attribute, "attribute") for attribute in group.attributes]
            atoms.append(group.ask_object())
        return Prompt(text, self.atomicity, tuple(atoms))


# The twin vocabulary maps each object and attribute to another of its kind. A language model chose the words before
# any score was measured. Each is a common word that is correct after "a", and each object has an emoji and forms its
# plural with an s. Changing a word defines a different benchmark.
# fmt: off
TWIN_ANIMALS = {
    "bear": "panda", "bird": "duck", "cat": "squirrel", "cow": "goat", "dog": "chicken",
    "elephant": "hippo", "flamingo": "peacock", "giraffe": "rhino", "horse": "camel", "kangaroo": "crocodile",
    "koala": "sloth", "lion": "tiger", "monkey": "gorilla", "penguin": "parrot", "pig": "hedgehog",
    "rabbit": "hamster", "raccoon": "skunk", "sheep": "llama", "turtle": "frog", "zebra": "leopard",
}
TWIN_OBJECTS = TWIN_ANIMALS | {
    "backpack": "basket", "bagel": "pretzel", "bicycle": "skateboard", "candle": "balloon", "car": "boat",
    "chair": "bed", "clock": "camera", "cookie": "cupcake", "croissant": "banana", "donut": "burger",
    "flower": "tree", "guitar": "drum", "motorcycle": "scooter", "mushroom": "carrot", "suitcase": "book",
    "toy": "kite", "truck": "tractor", "trumpet": "saxophone", "umbrella": "hat", "violin": "banjo",
}
TWIN_COLORS = {
    "black": "gray", "blue": "turquoise", "brown": "beige", "green": "teal", "pink": "magenta",
    "purple": "violet", "red": "maroon", "white": "silver", "yellow": "golden",
}
TWIN_PATTERNS = {"checkered": "plaid", "sparkling": "glowing", "spotted": "floral", "striped": "marbled"}
TWIN_MATERIALS = {
    "glass": "crystal", "metal": "ceramic", "plastic": "rubber", "stone": "concrete", "wooden": "cardboard",
}
# fmt: on
TWIN_ATTRIBUTES = TWIN_COLORS | TWIN_PATTERNS | TWIN_MATERIALS


MAX_GROUPS = 3
_COUNTS = {"a": 1} | {NUMBER_WORDS[count]: count for count in range(2, MAX_COUNT + 1)}
_LINK = re.compile(f",? ({'|'.join((AND, *POSITIONS, *VERBS))}) ")


@dataclass(frozen=True)
class Vocabulary:
    objects: Collection[str]
    animals: Collection[str]
    attributes: Collection[str]

    def covers_scene(self, scene: Scene) -> bool:
        """Return whether every word of `scene` is in this vocabulary, and every verb links two animals."""
        for group in scene.groups:
            if group.object not in self.objects or not set(group.attributes).issubset(self.attributes):
                return False
        return all(
            first.object in self.animals and second.object in self.animals
            for link, (first, second) in zip(scene.links, pairwise(scene.groups), strict=True)
            if link in VERBS
        )


BENCHMARK_WORDS = Vocabulary(OBJECTS, ANIMALS, ATTRIBUTES)
TWIN_WORDS = Vocabulary(TWIN_OBJECTS.values(), TWIN_ANIMALS.values(), TWIN_ATTRIBUTES.values())


def parse_scene(text: str) -> Scene | None:
    """Return the scene whose prompt is exactly `text`, in the official or the twin vocabulary, or else None.

    `parse_scene(text).to_prompt()` has the prompt's questions, skills and atomicity.
    """
    parts = _LINK.split(text, maxsplit=MAX_GROUPS - 1)
    groups = tuple(filter(None, map(_parse_group, parts[::2])))
    links = tuple(parts[1::2])
    # An unparsable phrase leaves too few objects. So does a repeated object, whose questions would be ambiguous.
    if len({group.object for group in groups}) != len(links) + 1:
        return None
    scene = Scene(groups, links)
    is_known = BENCHMARK_WORDS.covers_scene(scene) or TWIN_WORDS.covers_scene(scene)
    return scene if is_known and scene.to_prompt().text == text else None


def _parse_group(phrase: str) -> Group | None:
    words = phrase.split(" ")
    attributes = tuple(words[1:-1])
    if len(words) < 2 or words[0] not in _COUNTS or len(set(attributes)) < len(attributes):
        return None
    count = _COUNTS[words[0]]
    return Group(count, attributes, words[-1] if count == 1 else words[-1].removesuffix("s"))


def create_twin_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return each prompt's twin, in the same order. Their questions also correspond one to one."""
    twins = list(map(_create_twin_prompt, prompts))
    if unsupported := [prompt.text for prompt, twin in zip(prompts, twins, strict=True) if twin is None]:
        raise InputError(
            f"Only a prompt with the benchmark's grammar, words and questions has a twin. {len(unsupported)} of the "
            f"{len(prompts)} prompts have none:{format_list(unsupported, 5)}\nRemove them, or omit --twin."
        )
    return list(filter(None, twins))


def _create_twin_prompt(prompt: Prompt) -> Prompt | None:
    scene = parse_scene(prompt.text)
    if (
        scene is None
        or not BENCHMARK_WORDS.covers_scene(scene)
        or _list_questions(scene.to_prompt()) != _list_questions(prompt)
    ):
        return None
    groups = tuple(
        Group(group.count, tuple(TWIN_ATTRIBUTES[word] for word in group.attributes), TWIN_OBJECTS[group.object])
        for group in scene.groups
    )
    twin = Scene(groups, scene.links).to_prompt()
    # A custom file may label skills and atomicities differently, and both sets must be grouped identically.
    atoms = tuple(replace(atom, skill=original.skill) for atom, original in zip(twin.atoms, prompt.atoms, strict=True))
    return Prompt(twin.text, prompt.atomicity, atoms)


def _list_questions(prompt: Prompt) -> list[tuple[str, str]]:
    return [(atom.question, atom.bare_answer) for atom in prompt.atoms]
