import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from aurora.sampling.settings import SamplerSettings
from evals import geneval2
from evals.checks.published import check_against_published, find_published
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.geneval2.metrics import AM, GM
from geneval2.scores.metrics import select_group

BENCHMARK = get_benchmark()
AURORA = "AuroraIMG2-100M"


@pytest.fixture
def sd35(reference_data):
    return json.loads((reference_data / "geneval2/sd35_large_score_lists.json").read_text())


def test_published_results_match_model_card(reference_data):
    rows = [line.split("\t") for line in (reference_data / "specs/aurora-model-card.txt").read_text().splitlines()]
    table = {row[0]: row[1:] for row in rows}
    expected = {("Qwen-Image", GM): "33.8", ("Qwen-Image", AM): "80.8"}
    for model in BENCHMARK.load_published_results()[:6]:
        parameters, expected[model.name, GM], expected[model.name, AM] = table[model.name]
        assert model.parameters == parameters
    for skill in ("object", "attribute", "position", "count", "verb"):
        expected |= {(name, f"skills/{skill}"): v for name, v in zip(table["Skill"], table[skill], strict=True)}
    expected |= {(AURORA, f"atomicity/{a}"): v for a, v in zip(table["Atomicity"], table["GM"], strict=True)}
    assert {
        (model.name, metric): model.format_value(metric)
        for model in BENCHMARK.load_published_results()[:7]
        for metric in model.metrics
    } == expected


def test_published_results_match_their_sources(reference_data):
    rows = json.loads((reference_data / "geneval2/published_rows.json").read_text())
    built_in = [
        (
            model.name,
            model.metrics[GM],
            model.metrics.get(AM),
            select_group(model.metrics, "skills") or None,
            model.rewritten,
            model.trained_on_benchmark,
        )
        for model in BENCHMARK.load_published_results()
    ]
    for row in rows:
        assert (
            tuple(row[key] for key in ("model", "gm", "am", "skills", "rewritten", "trained_on_benchmark")) in built_in
        )
    assert len(built_in) == len(rows) + 6  # Qwen-Image is in Aurora's model card too.


def test_models_are_found_by_alias():
    names = [find_published(BENCHMARK, name).name for name in ("sdxl", "AuroraAI-Research/AuroraIMG2-100M", "sd-2.1")]
    assert names == ["Stable Diffusion XL", AURORA, "Stable Diffusion 2.1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shift", "flags", "status", "verdict"),
    [(2, [], 0, "consistent"), (7, [], 1, "inconsistent"), (0, ["--limit", 64], 1, "not comparable")],
)
def test_strict_passes_only_consistent_run(run_cli, reference_data, monkeypatch, shift, flags, status, verdict):
    data = reference_data / "geneval2"
    metrics = BENCHMARK.extract_metrics(json.loads((data / "sd35_large_reported.json").read_text()))
    row = replace(find_published(BENCHMARK, AURORA), metrics=metrics | {GM: metrics[GM] + shift})
    monkeypatch.setattr(BENCHMARK, "load_published_results", lambda: [row])
    flags = [*flags, "--scores", data / "sd35_large_score_lists.json", "--benchmark-data", data / "geneval2_data.jsonl"]
    result, out, _ = run_cli(geneval2, *flags, "--against", AURORA, "--strict", "--out", "out")
    against = json.loads(Path("out/summary.json").read_text())["against"]
    assert (result, against["verdict"]) == (status, verdict) and re.search(rf"{verdict}.* \(as supplied\)", out)
    assert Path("out/plots/against.svg").exists() == (verdict != "not comparable")
    if verdict != "not comparable":
        assert against["am"]["verdict"] == "consistent" and 4.5 < against["gm"]["tolerance"] < 4.9
        assert re.search(r"6\.\d points for GM", out)
    assert run_cli(geneval2, *flags, "--out", "out")[0] == 0
    assert json.loads(Path("out/summary.json").read_text())["against"] == against  # The same results keep their check.
    assert (
        run_cli(geneval2, *flags, "--limit", 9, "--out", "out")[0] == 0 and not Path("out/plots/against.svg").exists()
    )


@pytest.mark.slow
def test_verdict_requires_published_settings(make_run, official_prompts, sd35):
    def check_run(model, **source):
        return check_against_published(
            make_run("a", official_prompts, [sd35], source), find_published(BENCHMARK, model)
        )

    assert check_run(AURORA).verdict == "inconsistent"
    fewer_steps = check_run(AURORA, settings=find_published(BENCHMARK, AURORA).settings | {"steps": 20})
    assert fewer_steps.reasons == ["The run has steps 20, and the published one 50."]
    assert {metric.verdict for metric in fewer_steps.metrics.values()} == {"not comparable"}
    assert "unknown" in check_run(AURORA, kind="images").reasons[0]
    assert check_run("SDXL", kind="images").verdict == "inconsistent"


@pytest.mark.slow
def test_verdict_requires_euler_solver(make_run, official_prompts, sd35):
    old = SamplerSettings().to_record()
    assert "solver" not in old
    for settings, reasons in [
        (old, []),
        (SamplerSettings(solver="multistep").to_record(), ["The run has solver multistep"]),
    ]:
        check = check_against_published(
            make_run("a", official_prompts, [sd35], {"settings": settings}), find_published(BENCHMARK, AURORA)
        )
        assert [reason.partition(",")[0] for reason in check.reasons] == reasons
