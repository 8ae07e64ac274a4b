"""`evals.audit`: the sample, reading labels, reference runs, and the audit in a run's report."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aurora.checkpoints import DEMO_NOTICE
from aurora.common.errors import InputError
from aurora.common.files import read_json
from evals import audit, report
from evals.auditing.items import Item
from evals.auditing.labels import read_labels
from evals.auditing.questions import QuestionTable
from evals.records.audit import Correction, find_audit
from evals.records.reading import read_run
from evals.records.run import add_diagnosis
from evals.records.summary import create_summary
from evals.records.writing import write_run
from evals.reports.attribution import format_correction, list_judge_errors
from evals.reports.blocks import to_terminal
from evals.reports.run_report import build_terminal_report
from geneval2 import Atom, Prompt
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.geneval2.grammar import Group, Scene
from geneval2.scores.metrics import Estimate
from geneval2.synthetic.counting import count_objects
from geneval2.synthetic.drawing import BACKGROUND, CELL_SIZE, GRID_SIZE, choose_layout
from tests import tiny

PROMPTS = [
    Prompt(
        f"=three cats, variant {index}",
        None,
        (Atom("How many cats are in the image?", "three", "count"), Atom("Are the cats red?", "Yes", "attribute")),
    )
    for index in range(20)
]


@pytest.fixture
def make_scored_run(make_run):
    """A function that writes a run without images, in which every count and every attribute has one score."""

    def write_scored_run(name, count_score=0.1, attribute_score=0.9, **fields):
        scores = [[[count_score, attribute_score]] * len(PROMPTS)]
        run = make_run(name, PROMPTS, scores, **fields)
        (run.folder / "image_paths.json").unlink()
        return read_run(run.folder)

    return write_scored_run


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_labels(source, target, get_label):
    rows = [row | {"label": get_label(row)} for row in read_rows(source)]
    with Path(target).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["question"]))


def get_expected_answer(row):
    return "3" if row["question"].startswith("How many") else "Yes"


def test_labels_correct_the_report_until_the_scores_change(run_cli, make_scored_run):
    make_scored_run("run")
    assert run_cli(audit, "run", "--sample", 40, "--out", "out")[0] == 0
    rows = read_rows("out/labels.csv")
    assert list(rows[0]) == ["item", "prompt", "seed", "question", "label"] and rows[0]["prompt"].startswith("'=")
    assert not Path("out/label.html").exists()
    assert run_cli(report, "run")[0] == 0
    summary = Path("run/summary.json").read_bytes()

    fill_labels("out/labels.csv", "saved.csv", get_expected_answer)
    assert run_cli(audit, "run", "--labels", "saved.csv", "--labelled-by", "a script", "--out", "out")[0] == 0
    result = read_json(Path("out/audit.json"))
    assert result["am"] == pytest.approx({"value": 100, "low": 100, "high": 100}) and "gm" not in result
    assert result["metrics"]["skills/count"]["agreement"]["false_reject_count"] == 20
    assert "cats" not in "".join(Path("out", name).read_text() for name in ("audit.json", "item_labels.csv"))
    assert Path("run/summary.json").read_bytes() == summary
    for text in (Path("run/report.html").read_text(), run_cli(report, "run")[1]):
        assert "AM, corrected" in text and "a script" in text
        assert "The judge, not the model" in text and "every count" not in text

    make_scored_run("run", count_score=0.2)
    assert find_audit(read_run(Path("run"))) is None
    status, _, error = run_cli(audit, "run", "--labels", "saved.csv", "--out", "out")
    assert status == 2 and "other scores or images" in error


def test_sample_keeps_labels_and_rejects_another_draw(run_cli, make_scored_run):
    make_scored_run("run")
    for name, seed in [("first", 1), ("again", 1), ("other", 2)]:
        assert run_cli(audit, "run", "--sample", 10, "--seed", seed, "--out", name)[0] == 0
    assert read_rows("first/labels.csv") == read_rows("again/labels.csv") != read_rows("other/labels.csv")
    fill_labels("first/labels.csv", "first/labels.csv", get_expected_answer)
    filled = Path("first/labels.csv").read_bytes()
    status, _, error = run_cli(audit, "run", "--sample", 10, "--out", "first")
    assert status == 2 and "holds labels" in error and Path("first/labels.csv").read_bytes() == filled
    status, _, error = run_cli(audit, "run", "--labels", "first/labels.csv", "--out", "other")
    assert status == 2 and "not a question of this draw" in error


def test_skipped_failures_stay_inside_the_interval(run_cli, make_scored_run):
    make_scored_run("run", count_score=0.9)
    run_cli(audit, "run", "--sample", 40, "--out", "out")
    fill_labels("out/labels.csv", "saved.csv", lambda row: "Can’t tell" if "many" in row["question"] else "yes")
    status, out, _ = run_cli(audit, "run", "--labels", "saved.csv", "--out", "out")
    result = read_json(Path("out/audit.json"))
    assert status == 0 and "the labeller skipped 20" in out
    assert result["counts"] == {"labelled": 20, "skipped": 20, "unlabelled": 0}
    assert result["am"]["low"] <= 50 + 1e-9


def parse_labels(tmp_path, labels, label_format=None):
    atoms = [Atom("Is it red?", "Yes"), Atom("Is it blue?", "No"), *[Atom("How many?", "three")] * 2]
    items = [Item(f"q{index}", 0, index, atom, {}) for index, atom in enumerate(atoms)]
    path = tmp_path / "labels.csv"
    path.write_text("item,label\n" + "".join(f"q{index},{label}\n" for index, label in enumerate(labels)))
    return [label.holds for label in read_labels(path, items, label_format).values()]


@pytest.mark.parametrize(
    ("labels", "label_format", "expected"),
    [
        (["Yes", "no.", "3", "1"], None, [True, True, True, False]),
        (["y", "?", "Three", "one"], None, [True, None, True, False]),
        (["1", "1", "1.0", "0"], None, [True, True, True, False]),
        (["FALSE", "TRUE", "TRUE", ""], None, [False, True, True]),
        (["yes", "no", "1", "0"], "correctness", [True, True, True, False]),
        (["1", "0", "3", "1"], "answers", [True, True, True, False]),
    ],
)
def test_labels_are_answers_or_correctness(tmp_path, labels, label_format, expected):
    assert parse_labels(tmp_path, labels, label_format) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["yes", "no", "1", "0"], "--label-format"),
        (["1", "", "3", "1"], "--label-format"),
        (["", "", "1", "1"], "--label-format"),
        (["", "", "yes", ""], "line 4: 'yes' is not a label"),
        (["maybe"], "line 2: 'maybe' is not a label"),
    ],
)
def test_ambiguous_and_invalid_labels_are_rejected(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        parse_labels(tmp_path, labels)


def test_reference_shows_that_a_tuned_gap_does_not_survive(run_cli, make_scored_run):
    for name, count_score in [("base", 0.3), ("tuned", 0.9), ("base-reference", 0.4), ("tuned-reference", 0.2)]:
        make_scored_run(name, count_score)
    flags = ["--reference", "base-reference", "tuned-reference", "--out", "out"]
    status, out, _ = run_cli(audit, "base", "tuned", *flags)
    gap = read_json(Path("out/audit.json"))["gap"]
    assert status == 0 and "does not survive" in out and "can't be verified" in out
    assert (gap["judged"]["value"], gap["corrected"]["value"]) == pytest.approx((30, -10))
    assert find_audit(read_run(Path("tuned"))).metrics["am"].corrected.value == pytest.approx(55)


@pytest.mark.parametrize(("label_count", "expected_errors"), [(4, set()), (5, {"skills/count"})])
def test_finding_against_the_judge_needs_five_labels(run_cli, make_run, label_count, expected_errors):
    prompts = PROMPTS[:label_count]
    for name, count_score in [("run", 0.1), ("reference", 0.9)]:
        make_run(name, prompts, [[[count_score, 0.9]] * label_count])
        Path(name, "image_paths.json").unlink()
    assert run_cli(audit, "run", "--reference", "reference", "--out", "out")[0] == 0
    run = read_run(Path("run"))
    assert list_judge_errors(run.record, find_audit(run)) & run.record.metrics.keys() == expected_errors


@pytest.mark.parametrize(
    ("corrected", "expected"), [(Estimate(55, 55, 55), "55.00"), (Estimate(55, 50, 60), "55.00 [50.00, 60.00]")]
)
def test_corrected_score_has_an_interval_unless_exact(corrected, expected):
    assert format_correction(Correction(judged=40, corrected=corrected, agreement=None)) == expected


def test_reference_of_other_images_is_rejected(run_cli, make_scored_run):
    for name, count_score in [("run", 0.3), ("reference", 0.4)]:
        run = make_scored_run(name, count_score)
        write_run(replace(run, previews=[[Path(f"{name}{index}.jpg") for index in range(len(PROMPTS))]]))
    status, _, error = run_cli(audit, "run", "--reference", "reference", "--out", "out")
    assert status == 2 and "different images" in error
    shutil.copy("run/previews.json", "reference")
    status, out, _ = run_cli(audit, "run", "--reference", "reference", "--out", "out")
    assert status == 0 and "can't be verified" not in out


def test_weights_reproduce_the_metrics_with_seeds_and_refusals(make_run):
    prompts = [replace(prompt, atoms=prompt.atoms[: 1 + index % 2]) for index, prompt in enumerate(PROMPTS[:6])]
    scores = [tiny.make_scores(prompts, seed) for seed in range(2)]
    scores[1][1] = [0.0, 0.0]
    run = make_run("run", prompts, scores)
    table = QuestionTable(replace(run, record=replace(run.record, refused=1)))
    values = {name: 100 * weights @ table.scores for name, weights in table.compute_metric_weights().items()}
    assert len(table.refused_questions) == 2
    assert values == pytest.approx({name: each.value for name, each in run.record.metrics.items() if name != "gm"})


def test_score_with_dependencies_is_not_corrected(make_run):
    prompts = [Prompt("a red kite", None, (Atom("A kite?", "Yes"), Atom("Is it red?", "Yes", parents=(0,))))]
    run = make_run("run", prompts, [[[0.2, 0.9]]])
    table = QuestionTable(
        replace(run, record=create_summary(get_benchmark("dpg"), prompts, run.scores, run.provenance))
    )
    assert list(table.compute_metric_weights()) == ["question_mean"] and table.scores.tolist() == [0, 1]


def draw_cells(cells):
    pixels = np.full((GRID_SIZE, CELL_SIZE, GRID_SIZE, CELL_SIZE, 3), BACKGROUND, np.uint8)
    for row, column in cells:
        pixels[row, 10:30, column, 10:30] = (240, 25, 25)
    return Image.fromarray(pixels.reshape(GRID_SIZE * CELL_SIZE, -1, 3))


def test_demo_miscounts_are_attributed_to_the_judge(make_run, tmp_path):
    scenes = [Scene((Group(count, (), "cat"),)) for count in range(2, 8)]
    [region] = choose_layout(())
    paths = [tmp_path / f"{index}.png" for index in range(len(scenes))]
    for path, drawn_count in zip(paths, [2, 3, 4, 5, 6, 6], strict=True):
        draw_cells(region[:drawn_count]).save(path)
    prompts = [scene.to_prompt() for scene in scenes]
    run = make_run("run", prompts, [[[0.1, 0.9]] * len(scenes)], {"notice": DEMO_NOTICE}, images=[paths])
    write_run(add_diagnosis(run))
    text = to_terminal(build_terminal_report(read_run(run.folder).record))
    assert "for 5 of 6 counts, and the judge rejects 5 of those" in text
    assert "The judge, not the model" in text and "every count" not in text
    assert count_objects(draw_cells([*region[:2], (5, 5)]), scenes[0]) == [None]
