"""User-supplied prompt files and score lists, in the formats that other tools export."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geneval2 import Atom, InputError, Prompt, SoftTIFA, evaluation, load_prompts, soft_tifa_analysis
from geneval2.benchmarks.geneval2.metrics import AM, GM, compute_metrics
from geneval2.prompts.files import to_jsonl
from geneval2.prompts.schema import list_answer_variants
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.metrics import estimate_interval
from geneval2.scores.score_lists import read_score_lists
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

PROMPTS = generate_prompts(40)
RECORDS = [prompt.to_record() for prompt in PROMPTS[:3]]
MINIMAL = [Prompt(p.text, None, tuple(replace(atom, skill=None) for atom in p.atoms)) for p in PROMPTS]
KITE = {"prompt": "a red kite", "vqa_list": [["Is it a kite?", "Yes"], ["Its color?", "red"], ["A or B?", "B"]]}

LAYOUTS = [
    lambda values: "\n".join(map(json.dumps, values)),
    lambda values: "\n".join(json.dumps(value, indent=2) for value in values),
    json.dumps,
    lambda values: json.dumps(values, indent=1),
]
FILE_FORMATS = st.tuples(
    st.sampled_from(LAYOUTS),
    st.sampled_from(["", "\n", "My file, version 2\n\n", "# exported\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)


def save_values(path, values, layout, title, encoding, newline):
    path.write_text(title + layout(values), encoding, newline=newline)
    return path


def write_file(text, name="custom.jsonl"):
    Path(name).write_text(text)
    return Path(name)


@given(FILE_FORMATS, st.sampled_from([str, str.upper, str.title, lambda key: key.replace("_", " ")]), st.booleans())
def test_prompt_file_parses_in_any_layout(tmp_path_factory, file_format, rename, lists_as_text):
    records = [
        {rename(key): json.dumps(value) if lists_as_text and type(value) is list else value for key, value in r.items()}
        for r in RECORDS
    ]
    assert (
        load_prompts(save_values(tmp_path_factory.mktemp("file_format") / "p.jsonl", records, *file_format))
        == PROMPTS[:3]
    )


@given(FILE_FORMATS)
def test_score_lists_parse_in_any_layout(tmp_path_factory, file_format):
    lists = [[index / 7] * len(prompt.atoms) for index, prompt in enumerate(PROMPTS[:3])]
    path = save_values(tmp_path_factory.mktemp("file_format") / "s.json", lists, *file_format)
    assert read_score_lists(path, PromptSubset(PROMPTS[:3])) == lists


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", pd.DataFrame(RECORDS).to_csv(index=False), "a table or plain text"),
        ("p.jsonl", "a red kite\na blue mug\n", "a table or plain text"),
        ("p.parquet", "PAR1", "a .parquet file"),
        ("p.jsonl", " \n", "is empty"),
        ("p.jsonl", to_jsonl(PROMPTS[:3])[1:], "line 1 is"),  # A damaged first line is not a title.
        ("p.jsonl", "Title\n" + to_jsonl(PROMPTS[:3])[:-9], "line 4 is not valid JSON"),
        ("p.json", '["a red kite"]', "item 1 is 'a red kite'"),
        ("p.json", "[" * 10**5, "not valid JSON"),
        ("p.jsonl", '{"prompt": "a", "qa": []}', "vqa_list is missing.*'qa'"),
        ("p.jsonl", json.dumps(KITE | {"vqa_list": [["Is it red?", "True"]]}), "asks for Yes or No"),
        ("p.jsonl", json.dumps(KITE | {"vqa_list": [["Is it red?", 1]]}), "asks for Yes or No"),
        ("p.jsonl", json.dumps(KITE | {"Prompt": "b"}), "'prompt' twice"),
        ("p.jsonl", json.dumps(KITE | {"vqa_list": "Is it?"}), "the text in vqa_list is not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_reports_its_cause(name, text, message):
    with pytest.raises(InputError, match=message):
        load_prompts(write_file(text, name))


@pytest.mark.parametrize(
    ("canonical", "variants"),
    [
        ("Yes", [" YES. ", "'yes'", "\uff39es"]),
        ("three", [3, 3.0, "3.0", "Three."]),
        ("B", ["b", "(B)", "B)", "B."]),
        ("caf\xe9 noir", ["cafe\u0301\xa0noir."]),
    ],
)
def test_answers_and_skills_are_normalized(canonical, variants):
    record = {"prompt": "a", "vqa_list": [["Which?", answer] for answer in variants]}
    [prompt] = load_prompts(write_file(json.dumps(record | {"skills": [" Count."] * len(variants)})))
    assert {(list_answer_variants(atom), atom.skill) for atom in prompt.atoms} == {
        (list_answer_variants(Atom("Which?", canonical)), "count")
    }


def test_only_prompt_and_questions_are_required():
    assert list(MINIMAL[0].to_record()) == ["prompt", "vqa_list"]
    assert load_prompts(write_file(to_jsonl(MINIMAL))) == MINIMAL
    assert set(PromptSubset(MINIMAL, 8).indices) < set(PromptSubset(MINIMAL, 9).indices)
    scores = [tiny.make_scores(PROMPTS)]
    metrics = compute_metrics(MINIMAL, scores)
    assert list(metrics) == [GM, AM]
    assert estimate_interval(metrics[GM]) == estimate_interval(compute_metrics(PROMPTS, scores)[GM])


@pytest.mark.parametrize(("key", "groups"), [("skills", {"atomicity"}), ("atom_count", {"skills"})])
def test_metric_group_needs_its_key_on_every_prompt(caplog, key, groups):
    prompts = load_prompts(write_file(to_jsonl(PROMPTS[3:]) + json.dumps(RECORDS[0] | {key: None})))
    assert f"{key} is missing for 1 of the 38" in caplog.text
    assert {metric.partition("/")[0] for metric in compute_metrics(prompts, [tiny.make_scores(prompts)])} == {
        "gm",
        "am",
        *groups,
    }
    assert len(PromptSubset(prompts, 9).indices) == 9


def run_analysis(run_cli, prompts, score):
    write_file(
        json.dumps([[score] * len(prompt.atoms) for prompt in prompts[:-1]] + [[0.5] * len(prompts[-1].atoms)]), "s"
    )
    return run_cli(soft_tifa_analysis, "--benchmark_data", write_file(to_jsonl(prompts)), "--score_data", "s")


def test_analysis_prints_official_output(run_cli):
    expected = ["Per Atom Type Analysis (Soft-TIFA AM)"]
    for skill in ("Object", "Attribute", "Count", "Position", "Verb"):
        expected += [f"{skill}:", "50.0"]
    expected += ["", "Per Atomicity Analysis (Soft-TIFA GM)"]
    for atomicity in range(3, 11):
        expected += [f"Results for Atomicity={atomicity}", "50.0"]
    assert run_analysis(run_cli, PROMPTS, 0.5) == (0, "\n".join(expected) + "\n", "")


def test_analysis_warns_about_zeros_and_missing_keys(run_cli):
    assert "lower bound" in run_analysis(run_cli, PROMPTS, 0.0)[2]
    status, out, err = run_analysis(run_cli, [replace(prompt, atomicity=None) for prompt in PROMPTS], 0.5)
    assert status == 0 and len(out.splitlines()) == 11 and "needs atom_count" in err


@pytest.mark.slow
def test_open_answers_score_equally_from_file_and_dict(run_cli, tiny_judge):
    tiny.make_image(0).save("0.png")
    flags = ["--benchmark_data", write_file(json.dumps(KITE)), "--judge", tiny_judge, "--output_file", "o.json"]
    flags += ["--image_filepath_data", write_file('{"a red kite": "0.png"}', "map.json"), "--method"]
    assert run_cli(evaluation, *flags, "tifa")[0] == run_cli(evaluation, *flags, "soft_tifa_gm")[0] == 0
    [expected] = json.loads(Path("o.json").read_text())
    from_pandas = KITE | {"vqa_list": np.array(KITE["vqa_list"], object), "image": tiny.make_image(0), "raw": b"\xff"}
    for score in SoftTIFA(tiny_judge).score(["0.png"] * 2, [KITE, from_pandas]):
        assert score.atoms == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "prompts",
    [
        [{"prompt": "a kite"}],
        {"prompt": "a kite"},
        [None],
        [["a kite"]],
        PROMPTS[0],
        iter(PROMPTS[:1]),
        [Prompt("a kite", None, (("Is it?", "Yes"),))],
        [Prompt("a kite", None, Atom("Is it?", "Yes"))],
    ],
)
def test_invalid_prompt_argument_is_rejected(tiny_judge, prompts):
    with pytest.raises(InputError):
        SoftTIFA(tiny_judge).score([tiny.make_image(0)], prompts)
