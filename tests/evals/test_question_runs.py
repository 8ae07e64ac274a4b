"""Stored runs of the benchmarks with binary answers and dependencies: caveats, comparisons, the gate and reports."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from aurora.common.errors import InputError
from evals import compare, regression, report
from evals.checks.published import find_published
from evals.records.reading import read_run
from evals.records.run import Run, add_diagnosis
from evals.records.source import SuppliedRecord
from evals.records.summary import Caveat, create_summary
from evals.records.writing import write_run
from evals.reports.output import write_run_report
from geneval2 import Atom, Prompt
from geneval2.benchmarks import get_benchmark
from geneval2.judges.pinned import QWEN2_5_VL_7B
from geneval2.prompts.files import hash_prompts
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

ATOMS = (
    Atom("Is there a kite?", "Yes", "entity - whole"),
    Atom("Is it red?", "Yes", "attribute - color", parents=(0,)),
)
PROMPTS = [Prompt(f"kite {index}", None, ATOMS, f"{index:03}", ["anime", "human"][index % 2]) for index in range(20)]
JUDGE = replace(tiny.OFFICIAL_RECORD, name="owner/vlm", official=False, sha256="other", answer_rule="exact-reply")


def draw_answers(probability, prompt_count=20, seed_count=4):
    return (np.random.default_rng(0).random((seed_count, prompt_count, 2)) < probability).astype(float).tolist()


def write_question_run(name, scores, prompts=PROMPTS, benchmark="oneig-alignment", missing_count=0, judge=JUDGE):
    source = SuppliedRecord(kind="images", name=name, sha256=name)
    provenance = replace(
        tiny.make_provenance(prompts, source, judge, range(len(scores))), missing_image_count=missing_count
    )
    summary = create_summary(get_benchmark(benchmark), prompts, scores, provenance)
    greedy = [[["Yes" if score else "No" for score in atoms] for atoms in lists] for lists in scores]
    run = add_diagnosis(Run(Path(name), summary, prompts, scores, greedy=greedy))
    write_run(run, write_run_report)
    return run


def write_incomplete_run():
    """The first prompt is missing. The next has a black image, and a question whose parent fails."""
    scores = draw_answers(0.4, prompt_count=19)
    scores[0][0] = []
    scores[1][0] = [0.0, 1.0]
    return write_question_run("incomplete", scores, PROMPTS[1:], missing_count=5)


def test_oneig_is_comparable_only_under_its_protocol(monkeypatch):
    monkeypatch.setattr(type(get_benchmark("oneig-alignment")), "prompts_sha256", hash_prompts(PROMPTS))
    judge = replace(JUDGE, revision=QWEN2_5_VL_7B.revision)
    assert write_question_run("a", draw_answers(0.8), judge=judge).record.comparable
    for caveat, arguments in {
        Caveat.OTHER_JUDGE: {"judge": replace(tiny.OFFICIAL_RECORD, answer_rule="exact-reply")},
        Caveat.OTHER_IMAGE_COUNT: {"scores": draw_answers(0.8, seed_count=5)},
        Caveat.MISSING_IMAGES: {"missing_count": 1},
    }.items():
        run = write_question_run(caveat.name, **{"scores": draw_answers(0.8), "judge": judge} | arguments)
        assert list(run.record.caveats) == [caveat]


def test_dpg_names_its_judge_and_is_never_comparable(monkeypatch):
    benchmark = get_benchmark("dpg")
    monkeypatch.setattr(type(benchmark), "prompts_sha256", hash_prompts(PROMPTS))
    for name, judge in {"vlm": JUDGE, "unknown judge": None}.items():
        record = write_question_run(name, draw_answers(0.8), benchmark="dpg", judge=judge).record
        assert list(record.caveats) == [Caveat.OTHER_JUDGE]
        assert f"Score ({name})" in Path(name, "report.md").read_text()
    with pytest.raises(InputError, match="no published row"):
        find_published(benchmark, "SDXL")


def test_omitted_image_is_stored_and_verified(run_cli):
    run = write_incomplete_run()
    stored = read_run(run.folder)
    assert (stored.scores, stored.greedy, stored.record) == (run.scores, run.greedy, run.record)
    assert stored.atoms().query("id == '001' and seed < 2")[["score", "counted"]].values.tolist() == [[0, 0], [1, 0]]
    assert "5 images omitted" in run_cli(report, "incomplete")[1]
    summary = run.summary
    del summary["provenance"]["missing_image_count"]
    Path("incomplete/summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="don't have the 19 prompts"):
        read_run(run.folder)


def test_compare_pairs_the_shared_prompts(run_cli):
    complete = write_question_run("complete", draw_answers(0.9))
    incomplete = write_incomplete_run()
    status, output, error = run_cli(compare, "complete", "incomplete", "--out", "out")
    assert status == 0, error
    assert "Only the 19 prompts" in output
    expected = incomplete.prompt_scores["score"].value - 100 * complete.prompt_scores["score"].totals[:, 1:].mean()
    gap = json.loads(Path("out/comparison.json").read_text())["differences"]["incomplete"]["score"]
    assert (gap["value"], gap["real"]) == (pytest.approx(expected), True)
    write_question_run("subset", draw_answers(0.9, prompt_count=10), PROMPTS[:10], missing_count=1)
    assert "different prompts" in run_cli(compare, "complete", "subset")[2]


def test_gate_fails_on_drop_and_rejects_omitted_images(run_cli):
    write_question_run("good", draw_answers(0.9))
    write_question_run("bad", draw_answers(0.4))
    scores = draw_answers(0.9)
    scores[0][0] = []
    write_question_run("black", scores, missing_count=1)
    assert "FAILED (Score drop)" in run_cli(regression, "--baseline", "good", "--candidate", "bad")[1]
    assert run_cli(regression, "--baseline", "black", "--candidate", "good")[0] == 0
    assert "could hide a drop" in run_cli(regression, "--baseline", "good", "--candidate", "black")[2]


def test_score_of_zero_gets_a_warning():
    write_question_run("zero", draw_answers(0))
    assert "No answer counted" in Path("zero/report.md").read_text()


def test_geneval2_stores_gm_as_score_too(make_run):
    run = make_run("run", generate_prompts(8))
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["metrics"]["score"] == summary["metrics"]["gm"]
    assert "score" not in read_run(run.folder).record.metrics
    summary["metrics"]["score"]["value"] += 1
    Path("run/summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="its score differs from its gm"):
        read_run(run.folder)


@pytest.mark.slow
def test_gallery_explains_dependencies_and_omitted_images(open_page):
    write_incomplete_run()
    page = open_page("incomplete/report.html")
    assert page.locator("#filters select").evaluate_all("all => all.map(each => each.id)") == ["category", "order"]
    page.select_option("#category", "human")
    expect(page.locator("article")).to_have_count(10)
    card = page.locator("article").filter(has_text="id 001")
    expect(card.locator("figcaption").first).to_contain_text("omitted")
    cells = card.locator("tbody tr").nth(1).locator("td").all_text_contents()
    assert cells[:4] == ["2. Is it red? Needs 1.", "Yes", "–", "100.0% → 0.0% judge: Yes"]

    write_question_run("dpg", draw_answers(0.8), benchmark="dpg")
    page = open_page("dpg/report.html")
    page.get_by_role("link", name="attribute - color").click()
    expect(page.locator("article").first.locator(".highlighted .question")).to_contain_text("Is it red?")
