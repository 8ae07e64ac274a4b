import json
import re
from pathlib import Path

import pytest

from evals import compare, geneval2
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

PROMPTS = generate_prompts(40)


def test_paired_test_detects_a_drop_despite_overlapping_intervals(run_cli, make_run):
    base = make_run("base", PROMPTS)
    worse = make_run("worse", PROMPTS, [tiny.make_scores(PROMPTS, scale=0.97)])
    make_run("reseeded", PROMPTS, [tiny.make_scores(PROMPTS, seed=1), tiny.make_scores(PROMPTS, seed=2)])
    assert run_cli(compare, "base", "worse", "reseeded", "--out", "out")[0] == 0
    differences = json.loads(Path("out/comparison.json").read_text())["differences"]
    assert worse.summary["gm"]["high"] > base.summary["gm"]["value"]
    assert differences["worse"]["gm"]["real"] and differences["worse"]["gm"]["high"] < 0
    for metric, difference in base.benchmark.extract_metrics(differences["worse"]).items():
        assert difference["value"] == pytest.approx(-0.03 * base.prompt_scores[metric].value)
    assert not any(
        difference["real"] for difference in base.benchmark.extract_metrics(differences["reseeded"]).values()
    )


def test_changed_prompts_show_both_images(run_cli, make_run, tmp_path):
    scores = tiny.make_scores(PROMPTS)
    scores[7] = [0.0] * len(scores[7])
    scores[9] = [1.0] * len(scores[9])
    for seed, (name, lists) in enumerate({"a/run": tiny.make_scores(PROMPTS), "b/run": scores}.items()):
        tiny.make_image(seed).save(path := tmp_path / f"{seed}.png")
        make_run(name, PROMPTS, [lists], images=[[path] * 40])
    assert run_cli(compare, "a/run", "b/run", "--out", "out")[0] == 0
    improved, worsened = Path("out/report.md").read_text().split("## Prompts that ")[1:]
    assert improved.startswith("improved most in b/run") and PROMPTS[9].text in improved and PROMPTS[7].text in worsened
    assert improved.count("<img") == 2 == len(list(Path("out/images").iterdir()))


def test_report_names_the_fields_that_differ(run_cli, make_run):
    source = {"name": "aurora", "run": "aurora", "sha256": "0123456789abcdef", "settings": {"steps": 50}}
    make_run("base", PROMPTS, source=source)
    make_run("copy", PROMPTS, source=source)
    make_run("fast", PROMPTS, source=source | {"settings": {"steps": 20, "solver": "multistep"}})
    make_run("tuned", PROMPTS, source=source | {"ckpt": "ema", "step": 9, "sha256": "fedcba9876543210"})
    status, out, _ = run_cli(compare, "base", "copy", "fast", "tuned", "--out", "out")
    assert status == 0
    assert re.findall(r"- (The runs .*)", out) == [
        "The runs have the same model, settings and seeds.",
        "The runs differ in steps (50 → 20) and solver (euler → multistep).",
        "The runs differ in model (aurora → aurora ema, step 9) and source checksum (01234567 → fedcba98).",
    ]
    assert "| steps | 50 | 50 | 20 | 50 |" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"judge": {"sha256": "another", "official": False}}, "differ in their judge"),
        ({"judge": {"answer_rule": "whole-answer"}}, "differ in their answer rule"),
        ({"prompts": PROMPTS[::-1]}, "different prompts"),
    ],
)
def test_incompatible_runs_are_rejected(run_cli, make_run, other, message):
    make_run("a", PROMPTS)
    make_run("b", **{"prompts": PROMPTS} | other)
    status, _, err = run_cli(compare, "a", "b")
    assert status == 2 and message in err


def test_invalid_directories_are_rejected(run_cli, make_run):
    for name in "ab":
        make_run(name, PROMPTS)
    assert "two or more" in run_cli(compare, "a", "./a")[2]
    assert "not a finished run" in run_cli(compare, "a", "c")[2]
    assert "would be overwritten" in run_cli(compare, "a", "b", "--out", "a")[2]
    Path("b/score_lists.json").write_text(json.dumps(tiny.make_scores(PROMPTS, seed=1)))
    assert "don't give the figures" in run_cli(compare, "a", "b")[2]


@pytest.mark.slow
def test_only_soft_supplied_scores_pair_with_the_official_judge(run_cli, make_run):
    make_run("a", PROMPTS)
    soft = tiny.make_scores(PROMPTS, seed=1)
    for lists, status in [(soft, 0), ([[round(score) for score in atoms] for atoms in soft], 2)]:
        Path("lists.json").write_text(json.dumps(lists))
        assert (
            run_cli(geneval2, "--scores", "lists.json", "--benchmark-data", "a/benchmark.jsonl", "--out", "b")[0] == 0
        )
        assert run_cli(compare, "a", "b")[0] == status
