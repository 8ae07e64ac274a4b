"""evals.table on directories of runs: discovery, ranks and significance groups."""

import io
import json
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest

from aurora.common.files import write_json
from aurora.common.records import to_json
from evals import table
from evals.records.output_directory import DirectoryKind, lock_output_directory
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.files import hash_prompts
from geneval2.scores.significance import compute_p_value, compute_pairwise_p_values
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny
from tests.evals.pdf import compile_latex
from tests.evals.test_question_runs import draw_answers, write_question_run

PROMPTS = generate_prompts(24)
OTHER_JUDGE = {"name": "small", "sha256": "small", "official": False}


@pytest.fixture
def write_scaled_run(make_run):
    """A function that writes a run. Runs with different scales differ significantly."""

    def write_run(name, scale=1.0, prompts=PROMPTS, **options):
        return make_run(name, prompts, [tiny.make_scores(prompts, scale=scale)], **options)

    return write_run


@pytest.fixture
def read_table(run_cli):
    def run_table(*flags):
        status, output, error = run_cli(table, *flags, "--published", "none", "--format", "csv")
        assert status == 0, error
        return pd.read_csv(io.StringIO(output), index_col="model"), error

    return run_table


def test_vectorized_p_values_match_the_paired_test():
    prompts = generate_prompts(200)  # Enough for stratification.
    seeds = [[0], [0], [1], [2, 3]]
    score_sets = [[tiny.make_scores(prompts, seed) for seed in each] for each in seeds]
    runs = [get_benchmark().compute_metrics(prompts, scores)["gm"] for scores in score_sets]
    expected = [compute_p_value(first.subtract_paired(second)) for first, second in combinations(runs, 2)]
    assert compute_pairwise_p_values(runs).tolist() == pytest.approx(expected, rel=1e-9)


def test_only_runs_with_the_same_prompts_and_judge_are_ranked_together(write_scaled_run, read_table, run_cli):
    write_scaled_run("runs/worst", 0.1)
    write_scaled_run("runs/best")
    write_scaled_run("runs/copy")
    write_scaled_run("runs/judged-low", 0.2, judge=OTHER_JUDGE)
    write_scaled_run("runs/judged-high", 0.9, judge=OTHER_JUDGE)
    write_scaled_run("runs/other-rule", judge=OTHER_JUDGE | {"rule_version": 0})
    write_scaled_run("runs/subset", prompts=PROMPTS[:8])
    rewritten = write_scaled_run("runs/rewritten")
    write_json(rewritten.folder / "summary.json", to_json(replace(rewritten.record, rewritten=True)))

    rows, _ = read_table("runs")
    ranks = rows[["rank", "rank_low", "rank_high", "significance_group"]].dropna()
    assert ranks.T.to_dict("list") == {
        "best": [1, 1, 2, 1],
        "copy": [1, 1, 2, 1],
        "worst": [3, 3, 3, 2],
        "judged-high": [1, 1, 1, 1],
        "judged-low": [2, 2, 2, 2],
    }
    assert (len(rows), rows.ranking.nunique(), rows.ranked.any()) == (8, 5, False)
    markdown = run_cli(table, "runs")[1]
    assert markdown.count("### Not comparable with published scores: ") == 5 and "| 3 [3, 3] | 2 |" in markdown


def test_comparable_and_other_runs_share_a_ranking(write_scaled_run, read_table, run_cli, monkeypatch):
    monkeypatch.setattr(get_benchmark(), "prompts_sha256", hash_prompts(PROMPTS))
    write_scaled_run("runs/comparable", 0.5)
    write_scaled_run("runs/demo", source={"notice": "A demo."})
    rows, _ = read_table("runs")
    assert rows[["rank", "ranked"]].T.to_dict("list") == {"comparable": [2, True], "demo": [1, False]}
    text = compile_latex(run_cli(table, "runs", "--format", "latex")[1])
    assert "ranked with the comparable runs" in text and "2 [2, 2]" in text


def test_directory_search_reports_everything_that_it_omits(write_scaled_run, read_table, run_cli):
    with lock_output_directory(Path("runs/sweep"), DirectoryKind.SWEEP):
        write_scaled_run("runs/sweep/point")
    for name in ("runs/curve/points-1/point", "outside", "runs/sweep/point/nested", "runs/sweep/point/twin"):
        shutil.copytree("runs/sweep/point", name, ignore=shutil.ignore_patterns("nested"))
    for name in ("runs/edited", "runs/truncated", "runs/unfinished", "runs/.hidden", "runs/summary-only"):
        shutil.copytree("outside", name)
    Path("runs/edited/score_lists.json").write_text(json.dumps(tiny.make_scores(PROMPTS, 1)))
    Path("runs/truncated/summary.json").write_text("{")
    Path("runs/unfinished/summary.json").unlink()
    Path("runs/summary-only/score_lists.json").unlink()
    links = {"latest": "sweep/point", "linked": "../outside", "cycle": ".", "parent": "..", "broken": "absent"}
    for name, target in links.items():
        Path("runs", name).symlink_to(target)

    rows, error = read_table("runs", "runs/sweep")
    expected = ["curve/points-1/point", "linked", "summary-only", "sweep/point", "sweep/point/nested"]
    assert sorted(rows.directory) == [f"runs/{name}" for name in expected]
    assert rows.index.is_unique
    assert list(rows.directory[rows.significance_group.isna()]) == ["runs/summary-only"]
    for name in ("edited", "truncated", "unfinished", ".hidden", "latest", "parent", "broken", "sweep/point/twin"):
        assert f"runs/{name}" in error
    assert run_cli(table, "runs", "runs/edited")[0] == 2
    Path("empty").mkdir()
    assert "contains none" in run_cli(table, "runs", "empty")[2]


def test_csv_has_stored_dates_and_weights(write_scaled_run, read_table):
    run = write_scaled_run("runs/dated", source={"sha256": "abc123"})
    write_json(run.folder / "summary.json", to_json(replace(run.record, date="2020-01-02T03:04:05Z")))
    write_scaled_run("runs/supplied", source={"kind": "images"})
    rows, _ = read_table("runs")
    cells = rows[["date", "weights_sha256"]].fillna("").T.to_dict("list")
    assert cells == {"dated": ["2020-01-02T03:04:05Z", "abc123"], "supplied": ["", ""]}


@pytest.mark.slow
def test_each_benchmark_is_ranked_in_its_column(write_scaled_run, read_table, run_cli):
    for name, level in {"good": 0.9, "bad": 0.3}.items():
        write_scaled_run(f"runs/{name}", level)
        write_question_run(f"runs/{name}-oneig", draw_answers(level))
    rows, _ = read_table("runs")
    groups = rows.filter(like="significance_group").max(axis=1).to_dict()
    assert groups == {"good": 1, "bad": 2, "good-oneig": 1, "bad-oneig": 2}
    assert "rank 2 [2, 2], group 2" in compile_latex(run_cli(table, "runs", "--format", "latex")[1])
    assert list(read_table("runs", "--benchmark", "geneval2")[0].index) == ["good", "bad"]
