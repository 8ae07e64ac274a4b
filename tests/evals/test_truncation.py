import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora.common.errors import InputError
from evals.sources.generated import find_truncated


@given(st.sets(st.text("ab", min_size=1, max_size=12), max_size=8), st.integers(1, 12))
def test_find_truncated_matches_direct_count(texts, limit):
    def find_texts():
        return find_truncated(texts, lambda text: text[:limit], operator.eq)

    if len({text[:limit] for text in texts}) < len(texts):
        with pytest.raises(InputError, match="same input"):
            find_texts()
    else:
        assert find_texts() == sorted(text for text in texts if len(text) > limit)


def test_identical_inputs_can_be_allowed(caplog):
    assert find_truncated(["aab", "aac"], lambda text: text[:2], operator.eq, allows_identical=True) == ["aab", "aac"]
    assert "truncates 2 prompts to the same input" in caplog.text


def test_unknown_letters_are_not_truncation():
    assert find_truncated(["一只猫", "两只狗"], lambda text: text.encode("ascii", "ignore"), operator.eq) == []


def test_short_texts_need_few_encodings():
    encoded = []
    assert (
        find_truncated(
            [f"prompt {index}" for index in range(800)], lambda text: encoded.append(text) or text, operator.eq
        )
        == []
    )
    assert len(encoded) <= 20
