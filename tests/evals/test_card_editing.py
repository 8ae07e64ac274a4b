"""Editing a model card changes only its marked sections and its metadata, which are found by parsing."""

from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from aurora.common.errors import InputError
from evals.card.markers import FRONT_MATTER, replace_sections
from evals.card.metadata import CardRun, set_yaml_value, update_metadata
from geneval2.synthetic.grammar import generate_prompts

OPEN, CLOSE = "<!-- geneval2:skills -->", "<!-- /geneval2:skills -->"
PAIR = f"{OPEN}\nOLD\n{CLOSE}\n"
CONTENTS = {"skills": "| NEW |\n| --- |\n| 1 |\n"}
NOT_MARKERS = [
    "```pip install x```\n",
    "~~struck~~ and ``` inside a line\n",
    f"`{OPEN}` and ``{CLOSE}``\n",
    f"```\n{OPEN}\n```\n",
    f"````md\n```\n{OPEN}\n```\n````\n",
    f"~~~\n```\n{CLOSE}\n~~~\n",
    f"Text.\n\n    {OPEN}\n",
    f"Text.\n\n\t{OPEN}\n",
    f"- item\n\n  ```\n  {OPEN}\n  ```\n",
    f"> ```\n> {OPEN}\n",
    f"<pre>\n\n{OPEN}\n```\n</pre>\n",
    f"\\{OPEN}\n",
    "<!--\n```\n-->\n",
    "A form feed \f and a line separator \u2028 end no line.\n",
]
STARTS = ["", "\ufeff", f"---\nnote: |\n  ```\n  {OPEN}\n---\n", "\ufeff---\n---\n"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(STARTS),
    st.lists(st.sampled_from(NOT_MARKERS), max_size=3),
    st.lists(st.sampled_from(NOT_MARKERS), max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_only_the_text_between_real_markers_changes(start, before, after, newline):
    text = start + "\n".join([*before, PAIR, *after])
    expected = text.replace("OLD", "\n" + CONTENTS["skills"])
    assert replace_sections(text.replace("\n", newline), CONTENTS) == expected.replace("\n", newline)


@pytest.mark.parametrize(
    ("text", "element"),
    [
        (f"- {OPEN}\n  OLD\n  {CLOSE}\n- next\n", "li"),
        (f"10. item\n\n    {OPEN}\n    OLD\n    {CLOSE}\n", "li"),
        (f"-\titem\n\n\t{OPEN}\n\t{CLOSE}\n", "li"),
        (f"> {OPEN}\n> OLD\n> {CLOSE}\n", "blockquote"),
        (f"> - {OPEN}\n>   {CLOSE}\n", "li"),
        (f"<details>\n<summary>More</summary>\n{PAIR}</details>\n", "details"),
        (f"<div>\n    {OPEN}\n    OLD\n    {CLOSE}\n</div>\n", "div"),
    ],
)
def test_table_stays_inside_the_enclosing_element(text, element):
    result = replace_sections(text, CONTENTS)
    assert result.startswith(text.split(OPEN)[0] + OPEN) and result.endswith(CLOSE + text.split(CLOSE)[1])
    assert "OLD" not in result and replace_sections(result, CONTENTS) == result
    page = MarkdownIt().enable("table").render(result)
    assert page.index(f"<{element}>") < page.index("<th>NEW</th>") < page.index(CLOSE) < page.index(f"</{element}>")


@pytest.mark.parametrize(
    "line", ["Text {0} OLD {1}", "{0}{1}", "{0} OLD\n{1}", "<p>{0}\n{1}</p>", "| a |\n| - |\n| {0}{1} |", "# {0}"]
)
def test_marker_that_shares_its_line_is_rejected(line):
    text = PAIR + "\n" + line.format(OPEN, CLOSE).replace("skills", "headline")
    with pytest.raises(InputError, match="Line [57] .* needs a line of its own"):
        replace_sections(text, CONTENTS | {"headline": "NEW\n"})


CARD_WITH_SEVERAL_ENTRIES = """---
model-index:   # two sizes
  - name: small
    results:
      - task: &task {type: text-to-image}
        dataset: {type: coco, name: "COCO", revision: 1.10}
        metrics: [{type: fid, value: 9.50}]  # théirs
  # the one that we ship
  - name: 1.10
    results:
    - dataset:
        type: coco
        revision: 1.10   # not 1.1
      task: *task

  # not measured yet
  - name: Large
    results: # to do
  - {name: flow, results: [{dataset: {type: coco}}, ]}
  - name: bare
    notes: |
      text

date: 2026-01-01
---
Body
"""


@pytest.fixture
def record(make_run):
    return make_run("mine", generate_prompts(16)).record


def read_entries(text):
    return yaml.safe_load(FRONT_MATTER.match(text)["yaml"])["model-index"]


@pytest.mark.slow
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("entry_index", "name"), list(enumerate(["small", "1.10", "large", "flow", "bare"])))
def test_named_entry_is_inserted_once_then_updated(record, entry_index, name, newline):
    text = CARD_WITH_SEVERAL_ENTRIES.replace("\n", newline)
    result = update_metadata(text, CardRun(name, record))
    prefix_length = next(index for index, (old, new) in enumerate(zip(text, result, strict=False)) if old != new)
    assert result.endswith(text[prefix_length:]) and result.count("\n") == result.count(newline)
    assert [old != new for old, new in zip(read_entries(text), read_entries(result), strict=True)].index(
        True
    ) == entry_index
    assert read_entries(result)[entry_index]["results"][-1]["metrics"][0]["value"] == round(
        record.metrics["gm"].value, 2
    )
    assert update_metadata(text, CardRun("final", record, entry=name)) == result

    annotated = result.replace("name: GenEval 2", "name: 'GenEval 2'").replace(
        f"soft-tifa{newline}", f"soft-tifa # ours{newline}"
    )
    later = replace(record, metrics=record.metrics | {"gm": replace(record.metrics["gm"], value=1.25)})
    expected = annotated.replace(f"value: {round(record.metrics['gm'].value, 2)}", "value: 1.25", 1)
    assert update_metadata(annotated, CardRun(name, later)) == expected != annotated


def test_user_edits_to_the_result_are_preserved(record):
    head = """---
model-index:
- name: Mine
  results:
  - dataset: {type: facebookresearch/GenEval2, config: soft-tifa, revision: 1.10}
    metrics:
    - {type: own, value: 0.50}
    - type: soft_tifa_gm
      value: %s  # on an H100
"""
    tail = "    source: {url: 'https://example.org'}\n---\n"
    result = update_metadata(head % "'old'" + tail, CardRun("final", record))
    assert result.startswith(head % round(record.metrics["gm"].value, 2)) and result.endswith(tail)
    assert len(read_entries(result)[0]["results"][0]["metrics"]) == 1 + len(record.metrics)


@pytest.mark.parametrize(
    "header", ["", "# note\n", "model-index:\n", "model-index: [] # none\na: 1\n", "{a: 1}\n", "  a: 1\n"]
)
def test_missing_or_empty_index_is_filled(record, header):
    assert [
        entry["name"] for entry in read_entries(update_metadata(f"---\n{header}---\n", CardRun("mine", record)))
    ] == ["mine"]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("model-index: [{name: a}, {name: b}]", "--entry .* 'a', 'b'"),
        ("model-index: [{name: mine}, {name: mine}]", "2 of the entries"),
        ("model-index: [{name: mine, results: &r [{a: 1}]}, {name: b, results: *r}]", "anchors"),
        ("model-index: [{name: b, results: &r [{a: 1}]}, {name: mine, results: *r}]", "anchors"),
        ("model-index: [{results: [&r {dataset: {type: facebookresearch/GenEval2, config: soft-tifa}}, *r]}]", "2 res"),
        ("model-index: {name: mine}", "must be a list"),
        ("model-index: [{name: mine, results: [3]}]", "must be a list"),
        ("a: [", "not valid YAML"),
        ("date: 2026-13-45", "not valid YAML"),
        ("Just a sentence.", "must be a YAML mapping"),
    ],
)
def test_invalid_or_ambiguous_metadata_is_rejected(record, header, message):
    with pytest.raises(InputError, match=message):
        update_metadata(f"---\n{header}\n---\n", CardRun("mine", record))


VALUES = st.recursive(
    st.none() | st.integers() | st.text("ab :#-\n'é", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(VALUES, min_size=1, max_size=3),
    st.sampled_from([True, False, None]),
    st.sampled_from([None, '"', "|"]),
    st.integers(2, 6),
)
def test_append_works_in_any_yaml_style(items, flow, style, indent):
    data = {"list": items, "next": 1}
    text = yaml.safe_dump(data, default_flow_style=flow, default_style=style, indent=indent, width=20)
    result = set_yaml_value(text, ["list", len(items)], {"new": [1.5]}, "\n")
    assert yaml.safe_load(result) == data | {"list": [*items, {"new": [1.5]}]}
