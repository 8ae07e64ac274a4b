from dataclasses import replace

import pytest

from geneval2 import Atom, InputError, load_prompts, twin_prompts
from geneval2.benchmarks.geneval2 import grammar
from geneval2.benchmarks.geneval2.grammar import parse_scene
from geneval2.prompts.files import hash_prompts
from geneval2.synthetic.drawing import CELL_SIZE, draw_sprite


def make_prompt(text):
    return parse_scene(text).to_prompt()


def test_twin_words_are_distinct_and_regular():
    for kind in ("ANIMALS", "OBJECTS", "COLORS", "PATTERNS", "MATERIALS"):
        assert tuple(getattr(grammar, f"TWIN_{kind}")) == getattr(grammar, kind)
    words = grammar.TWIN_OBJECTS | grammar.TWIN_ATTRIBUTES
    assert len({*words, *words.values()}) == 2 * len(words)
    assert not any(word.startswith(tuple("aeiou")) for word in words.values())
    assert not any(word.endswith(("s", "x", "sh", "ch", "y", "f")) for word in grammar.TWIN_OBJECTS.values())


def test_twin_keeps_structure_counts_and_relations():
    original = make_prompt("three wooden cars, and a red cat chasing two striped sheeps")
    twin = make_prompt("three cardboard boats, and a maroon squirrel chasing two marbled llamas")
    assert grammar.create_twin_prompts([original]) == [twin]


def test_twin_prompts_match_checksum(run_cli, reference_data):
    official = reference_data / "geneval2/geneval2_data.jsonl"
    assert run_cli(twin_prompts, "--benchmark-data", official, "--out", "twins.jsonl")[0] == 0
    assert (
        hash_prompts(load_prompts("twins.jsonl")) == "3238daf57053a50719b5289c765a55c22bb4a6f5f0a20618ef439a09bac51c26"
    )


def test_twin_keeps_custom_labels():
    original = make_prompt("two red cats")
    relabeled = replace(original, atomicity=None, atoms=tuple(replace(atom, skill="custom") for atom in original.atoms))
    [twin] = grammar.create_twin_prompts([relabeled])
    assert twin.atomicity is None and {atom.skill for atom in twin.atoms} == {"custom"}


def test_prompt_outside_grammar_has_no_twin():
    cats = make_prompt("two red cats")
    others = [
        replace(cats, text="a photo of two red cats"),
        replace(cats, atoms=(Atom("Is it sunny?", "Yes"),)),
        make_prompt("two teal ducks"),
    ]
    for other in others:
        with pytest.raises(InputError, match=f"(?s)1 of the 2 prompts have none.*{other.text}"):
            grammar.create_twin_prompts([make_prompt("three blue dogs"), other])


def test_twin_sprites_are_distinct(font):
    attributes = [None, *grammar.TWIN_COLORS.values(), *grammar.TWIN_PATTERNS.values()]
    sprites = {
        draw_sprite(name, attribute, CELL_SIZE).tobytes()
        for name in grammar.TWIN_OBJECTS.values()
        for attribute in attributes
    }
    assert len(sprites) == 40 * 14
