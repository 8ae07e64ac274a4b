"""GenEval 2's diagnosis: scores by topic, and the findings derived from them."""

import json
import shutil
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from aurora.common.files import read_json
from evals import compare, geneval2, report
from evals.checks.pairing import compare_topics, describe_changes
from evals.records.reading import read_run
from evals.records.run import add_diagnosis
from evals.reports.blocks import Heading, Plot, Table
from evals.reports.run_report import build_run_report
from geneval2 import Atom
from geneval2.benchmarks.base import CountOutcomes, Topic
from geneval2.benchmarks.geneval2.diagnosis import GenEval2Diagnosis, get_topic, tally_count_outcomes
from geneval2.benchmarks.geneval2.grammar import Group, Scene
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny


@pytest.mark.slow
def test_reference_scores_give_known_breakdowns(run_cli, reference_data):
    data = reference_data / "geneval2"
    flags = ["--scores", data / "sd35_large_score_lists.json", "--benchmark-data", data / "geneval2_data.jsonl"]
    status, out, _ = run_cli(geneval2, *flags, "--out", "out")
    summary = json.loads(Path("out/summary.json").read_text())
    table = pd.read_csv("out/atoms.csv")
    for kind, name, value in [
        *(("count", "one", 84.7), ("count", "two", 51.3), ("count", "seven", 9.0)),
        *(("attribute", "stone", 35.9), ("attribute", "glass", 37.8)),
        *(("relation", "behind", 30.8), ("relation", "in front of", 54.7)),
    ]:
        estimate = summary["breakdown"][kind][name]
        assert (
            estimate["low"] < estimate["value"] == pytest.approx(value, abs=0.05)
            and estimate["value"] < estimate["high"]
        )
        assert 100 * table.groupby(kind).score.mean()[name] == pytest.approx(estimate["value"])
    assert [round(summary["gm_if_perfect"][skill]["value"], 1) for skill in ("count", "attribute")] == [57.1, 27.1]
    assert [len(topics) for topics in summary["breakdown"].values()] == [7, 18, 9, 40]
    assert summary["weaknesses"]["attribute"] == ["stone", "glass"] and "object" not in summary["weaknesses"]
    assert status == 0 and "If the judge accepted every count, GM would rise from 22.6 to 57.1." in out


def test_only_official_question_forms_have_a_topic():
    assert get_topic(Atom("Is the cat in front of the dogs?", "Yes")) == Topic("relation", "in front of")
    assert get_topic(Atom("How many cats are in the image?", "3", "count")) == Topic("count", "three")
    assert get_topic(Atom("Are there any cats in the image?", "No", "object")) is None
    assert get_topic(Atom("Is the cat asleep?", "Yes", "verb")) is None
    assert get_topic(Atom("What color is the cat?", "red", "attribute")) is None


def scale_topic(prompts, lists, topic, factor):
    return [
        [
            score * factor if get_topic(atom) == topic else score
            for atom, score in zip(prompt.atoms, scores, strict=True)
        ]
        for prompt, scores in zip(prompts, lists, strict=True)
    ]


@pytest.mark.slow
def test_injected_weakness_is_the_only_finding(make_run):
    prompts = generate_prompts(400)
    cow = Topic("object", "cow")
    even = make_run("even", prompts, [tiny.make_scores(prompts, 0)])
    weak = make_run("weak", prompts, [scale_topic(prompts, tiny.make_scores(prompts, 1), cow, 0.05)])
    even, weak = add_diagnosis(even), add_diagnosis(weak)
    assert even.record.diagnosis.weaknesses == {}
    assert weak.record.diagnosis.weaknesses == {"object": ["cow"]}
    even_findings, weak_findings = (run.record.diagnosis.list_findings(run.record.metrics) for run in (even, weak))
    assert even_findings[-1].startswith("No count, attribute, relation or object")
    assert weak_findings[-1].startswith("The one weak object is cow")
    [worse] = describe_changes(even.benchmark, compare_topics(even, weak))
    assert worse.startswith("Worse: the object cow (-") and "," not in worse
    assert describe_changes(even.benchmark, compare_topics(weak, even))[0].startswith("Better: the object cow")


def test_missing_object_is_distinguished_from_miscount():
    prompt = Scene((Group(3, (), "cat"),)).to_prompt()  # Its atoms are the count, and then the object.
    cases = [(3, 0.9), (2, 0.9), (2, 0.9), (5, 0.9), (0, 0.9), (1, 0.1), (None, 0.9)]
    scores = [[0.5, presence] for _, presence in cases]
    counting = tally_count_outcomes([prompt] * len(cases), [scores], [[[seen, None] for seen, _ in cases]])
    assert (counting.right, counting.too_few, counting.too_many, counting.missing) == (1, 2, 1, 2)
    assert counting.seen == {3: {0: 2, 2: 2, 3: 1, 5: 1}}
    [finding] = GenEval2Diagnosis(counting=counting, breakdown={"count": {}}).list_findings({})[:1]
    assert finding.startswith("The judge rejects 5 of 6 counts")


def get_count_blocks(summary):
    """Return the table of count outcomes, and then its plot if it has one."""
    blocks = build_run_report(summary)
    start = blocks.index(Heading("Counts asked for and seen"))
    section = takewhile(lambda block: not isinstance(block, Heading), blocks[start + 1 :])
    return [block for block in section if isinstance(block, Table | Plot)]


def test_boxed_cells_add_up_to_right_counts(make_run, official_prompts, reference_data):
    scores = [read_json(reference_data / "geneval2/sd35_large_score_lists.json")]
    # Every count is as requested, so only the real answers about presence make one wrong.
    seen = [[[atom.count for atom in prompt.atoms] for prompt in official_prompts]]
    counting = tally_count_outcomes(official_prompts, scores, seen)
    summary = make_run("run", generate_prompts(2)).record
    table, plot = get_count_blocks(replace(summary, diagnosis=replace(summary.diagnosis, counting=counting)))
    totals = {outcome: int(total) for outcome, total, _ in table.rows}
    assert sum(row.values[plot.labels.index(row.name)] for row in plot.series) == totals["right"] > 0
    assert sum(row.values[0] for row in plot.series) == totals["object missing"] > 0


def test_stored_counts_that_contradict_their_totals_are_not_plotted(make_run):
    counting = CountOutcomes(seen={3: {3: 2}}, right=1, missing=1, too_few=0, too_many=0)  # As release 0.2.0 stored.
    summary = make_run("run", generate_prompts(2)).record
    [table] = get_count_blocks(replace(summary, diagnosis=replace(summary.diagnosis, counting=counting)))
    assert table.rows[0] == ["right", "1", "50%"]


def test_report_adds_diagnosis_to_old_run(run_cli, version_1):
    directory = next(
        path.parent for path in sorted(version_1.glob("**/atoms.csv")) if (path.parent / "images").exists()
    )
    before = read_run(shutil.copytree(directory, Path("old")))
    assert before.greedy and not before.record.diagnosis.breakdown
    assert run_cli(report, "old", "--name", "My model")[0] == 0
    after = read_run(Path("old"))
    assert (after.scores, after.greedy, after.provenance) == (before.scores, before.greedy, before.provenance)
    counts = after.atoms().query("count != ''").groupby("count").score.mean()
    assert {
        name: estimate.value for name, estimate in after.record.diagnosis.breakdown["count"].items()
    } == pytest.approx(dict(100 * counts))
    assert "GenEval 2: My model" in Path("old/report.md").read_text()
    assert "My model" in run_cli(compare, directory, "old")[1]
    assert run_cli(report, ".")[0] == 2 and not Path(".geneval2").exists()


def test_judge_answers_are_read_unless_table_is_sorted(run_cli, tiny_flags):
    assert run_cli(geneval2, "--ckpt", "ema0.999", *tiny_flags, "--limit", 3, "--out", "out")[0] == 0
    table = pd.read_csv("out/atoms.csv", dtype=str, keep_default_na=False)
    table.loc[0, ["greedy", "seen"]] = ["'=1", "4"]
    table.to_csv("out/atoms.csv")
    run = read_run(Path("out"))
    assert (run.greedy[0][0][0], run.seen[0][0][:2]) == ("=1", [4, None])
    table.iloc[np.argsort(table.question)].to_csv("out/atoms.csv")
    assert read_run(Path("out")).greedy is None


def test_interrupted_report_preserves_run_and_edited_table(run_cli, make_run, monkeypatch):
    def raise_interrupt(run):
        raise KeyboardInterrupt

    before = make_run("run", generate_prompts(8))
    Path("run/atoms.csv").write_text("edited by the user")
    monkeypatch.setattr("evals.reports.output.write_run_report", raise_interrupt)
    assert run_cli(report, "run", "--name", "New")[0] == 130
    assert read_run(Path("run")).provenance == before.provenance
    assert Path("run/atoms.csv").read_text() == "edited by the user"
