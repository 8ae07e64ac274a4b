"""The gate's and the sweep's early stopping, replicate images, and best-of-N."""

import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evals import geneval2, regression, sweep
from evals.checks.published import check_against_published
from evals.records.reading import read_run
from evals.run.gating import find_published_row
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.base import PublishedResult
from geneval2.benchmarks.geneval2.metrics import GM, compute_metrics
from geneval2.judges import Answer
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.files import hash_prompts, to_jsonl
from geneval2.scores.metrics import compute_best_of_n
from geneval2.synthetic.grammar import generate_prompts
from scripts.simulate_statistics import list_missed_targets, read_population, simulate_population
from tests import tiny

PROMPTS = generate_prompts(240)
MODEL = """
import zlib

import numpy as np
from PIL import Image

generated = []

def generate(prompts, seeds, cfg=60.0, salt=0):
    generated.extend(prompts)
    images = []
    for prompt, seed in zip(prompts, seeds):
        difficulty = np.random.default_rng(zlib.crc32(prompt.encode())).normal(0, 14)
        score = cfg + difficulty + np.random.default_rng(seed + salt).normal(0, 9)
        images.append(Image.new("RGB", (8, 8), (int(np.clip(2.55 * score, 1, 255)), 0, 0)))
    return images

def equal(prompts, seeds):
    return generate(prompts, seeds, salt=1)

def worse(prompts, seeds):
    return generate(prompts, seeds, cfg=50, salt=1)
"""


@pytest.fixture
def flags(tiny_judge, monkeypatch):
    """Return flags for a model that encodes each score in its image's red channel, and stub a judge that reads it."""

    def score(self, directory, items):
        return [[Answer(Image.open(path).getpixel((0, 0))[0] / 255, "")] * len(atoms) for path, atoms, *_ in items]

    monkeypatch.setattr(CachedJudge, "score", score)
    monkeypatch.setattr(CachedJudge, "validate_atoms", lambda *_: None)
    monkeypatch.setattr(CachedJudge, "log_run_plan", lambda *_: None)
    monkeypatch.setattr("evals.run.pipeline.write_run_report", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("red.py").write_text(MODEL)
    Path("prompts.jsonl").write_text(to_jsonl(PROMPTS))
    yield ["--judge", tiny_judge, "--benchmark-data", "prompts.jsonl", "--generator", "red:generate"]
    sys.modules.pop("red", None)


def pop_image_count():
    generated = sys.modules["red"].generated
    count = len(generated)
    generated.clear()
    return count


@pytest.mark.slow
def test_gate_stops_early_or_reports_undecided(run_cli, flags):
    status, out, _ = run_cli(geneval2, *flags, "--out", "base")
    assert (status, pop_image_count()) == (0, 240) and "lets the gate detect a drop of about 2." in out

    def run_gate(generator, *extra_flags):
        status, out, _ = run_cli(regression, "--baseline", "base", "--generator", generator, *extra_flags)
        return status, pop_image_count(), out

    status, images, out = run_gate("red:equal", "--max-drop", 5, "--order-seed", 0)
    assert status == 0 and 16 <= images < 120 and f"decided after {images} of the baseline's 240" in out
    status, images, out = run_gate("red:worse", "--max-drop", 5, "--order-seed", 0)
    assert status == 1 and images < 80 and "FAILED (GM drop, AM drop)" in out and "--order-seed 0 repeats" in out
    status, images, out = run_gate("red:equal", "--max-drop", 0.3, "--metric", "gm", "--order-seed", 0)
    assert (status, images) == (1, 240) and "undecided" in out and "the test needs about" in out
    assert run_gate("red:worse", "--max-drop", 5, "--update")[:2] == (0, 240)
    assert len(read_run(Path("base")).prompts) == 240


@pytest.mark.slow
def test_gate_accepts_finished_candidate(run_cli, make_run):
    scores = tiny.make_scores(PROMPTS)
    make_run("base", PROMPTS, [scores], {"kind": "images"})
    make_run("equal", PROMPTS, [tiny.make_scores(PROMPTS, 1), tiny.make_scores(PROMPTS, 2)])
    make_run("slightly-worse", PROMPTS, [tiny.make_scores(PROMPTS, scale=0.98)])
    make_run("other", PROMPTS[:8])

    def run_gate(candidate, *extra_flags):
        return run_cli(regression, "--baseline", "base", "--candidate", candidate, *extra_flags)[0]

    assert [run_gate(name) for name in ("equal", "slightly-worse", "other", "base")] == [0, 1, 2, 2]
    assert run_gate("equal", "--update") == 2
    assert [run_gate("slightly-worse", "--max-drop", drop) for drop in (1, 3, -1)] == [1, 0, 2]
    assert run_gate("equal", "--max-drop", 0.1) == 1


@pytest.mark.slow
def test_sweep_stops_trailing_points_unless_full_grid(run_cli, flags):
    flags += ["--cfg", 60, 59.9, 40, "--generator-version", "1", "--out", "out"]
    status, out, _ = run_cli(sweep, *flags)
    result = json.loads(Path("out/sweep.json").read_text())
    stops = {row["point"]["cfg"]: row.get("stopped_at") for row in result["ranking"]}
    assert status == 0 and stops[60] is None and stops[40] == 32 and "stopped" in out and result["effects"] == {}
    assert pop_image_count() == sum(stop or 240 for stop in stops.values())
    assert len(read_run(Path("out", result["ranking"][-1]["folder"])).prompts) == 32
    assert run_cli(sweep, *flags)[1] == out and pop_image_count() == 0 and not list(Path("out").glob("**/earlier"))

    status, out, _ = run_cli(sweep, *flags, "--full-grid")
    assert status == 0 and "The effect of each setting" in out and "stopped" not in out
    assert pop_image_count() == 3 * 240 - sum(stop or 240 for stop in stops.values())

    assert run_cli(sweep, *flags)[0] == 0
    assert [len(read_run(Path("out", row["folder"])).prompts) for row in result["ranking"]] == [240] * 3


@pytest.mark.slow
def test_interrupted_gate_resumes_in_recorded_order(run_cli, flags, monkeypatch):
    assert run_cli(geneval2, *flags, "--out", "base")[0] == 0
    gate_flags = ["--baseline", "base", "--generator", "red:equal", "--max-drop", 3, "--metric", "am"]
    module = sys.modules["red"]
    generate = module.generate
    module.generated.clear()

    def generate_until_failure(*args, **kwargs):
        if len(module.generated) >= 32:
            raise RuntimeError("injected failure")
        return generate(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(module, "generate", generate_until_failure)
        assert run_cli(regression, *gate_flags)[0] == 2
    [seed_file] = Path("runs/regression").rglob("order_seed.json")
    first_prompts = list(module.generated)
    module.generated.clear()

    _, out, _ = run_cli(regression, *gate_flags)
    assert f"--order-seed {seed_file.read_text().strip()} repeats" in out
    assert set(module.generated) & set(first_prompts) == set(
        module.generated[:12]
    )  # Only the two recorded batches are generated again.

    assert run_cli(regression, *gate_flags)[1] == out
    assert seed_file.read_text().strip() not in run_cli(regression, *gate_flags, "--out", "other")[1]


@pytest.mark.slow
def test_finished_checkpoint_gate_reuses_cache(run_cli, tiny_flags):
    assert run_cli(geneval2, *tiny_flags, "--out", "base")[0] == 0
    margin = read_run(Path("base")).record.metrics["gm"].value / 2
    first, second = (run_cli(regression, "--baseline", "base", "--max-drop", margin) for _ in range(2))
    assert first[:2] == second[:2] and "Generating" in first[2] and "Generating" not in second[2]


@pytest.mark.slow
def test_replicates_narrow_tolerance_without_changing_metrics(run_cli, flags, monkeypatch):
    row = PublishedResult(name="Red", source="a test", metrics={"gm": 60, "am": 60})
    monkeypatch.setattr(get_benchmark(), "load_published_results", lambda: [row])
    flags += ["--against", "Red"]
    assert run_cli(geneval2, *flags, "--out", "no-verdict")[0] == 0 and pop_image_count() == 240

    monkeypatch.setattr(get_benchmark(), "prompts_sha256", hash_prompts(PROMPTS))
    monkeypatch.setattr(get_benchmark(), "is_official_judge", lambda judge: True)
    assert run_cli(geneval2, *flags, "--skip-second-images", "--out", "single")[0] == 0 and pop_image_count() == 240
    status, out, _ = run_cli(geneval2, *flags, "--out", "replicated")
    single, replicated = read_run(Path("single")), read_run(Path("replicated"))
    check = replicated.record.against
    assert (status, pop_image_count(), check.replicate_count) == (0, 300, 60)
    assert replicated.record.metrics == single.record.metrics and replicated.record.images.total == 240
    assert check.metrics["gm"].tolerance < 0.75 * single.record.against.metrics["gm"].tolerance
    assert f"consistent, within ±{check.metrics['gm'].tolerance:.1f}" in out

    monkeypatch.setattr(get_benchmark(), "load_published_results", list)  # A user's row is rebuilt from the summary.
    assert check_against_published(replicated, find_published_row(replicated)) == check

    copies = replace(replicated.replicates, scores=[replicated.scores[0][i] for i in replicated.replicates.indices])
    assert check_against_published(replace(replicated, replicates=copies), row) == single.record.against


def test_best_of_n_averages_all_seed_combinations():
    scores = compute_metrics(PROMPTS[:8], [tiny.make_scores(PROMPTS[:8], seed) for seed in range(5)])[GM]
    for n in range(1, 6):
        choices = [scores.totals[list(seeds)].max(0).mean() for seeds in itertools.combinations(range(5), n)]
        assert compute_best_of_n(scores, n).value == pytest.approx(100 * np.mean(choices))


@pytest.mark.slow
def test_best_of_five_matches_reported_value(run_cli, reference_data):
    directory = reference_data / "geneval2/five_seeds"
    flags = ["--scores", *sorted(directory.glob("*.json")), "--benchmark-data", directory / "benchmark.jsonl"]
    status, out, _ = run_cli(geneval2, *flags, "--out", "out")
    summary = read_run(Path("out")).record
    assert status == 0 and round(summary.best_of_n["5"].value, 2) == 31.53 and "31.53" in out
    assert summary.best_of_n["1"].value == pytest.approx(summary.metrics["gm"].value)


@pytest.mark.slow
def test_simulated_error_rates_are_within_bounds(reference_data):
    """Loose enough for 300 trials; results/simulations.json has the full measurement."""
    bounds = {"covers": (88, 99.5), "false alarms": (0, 8), "caught": (85, 100), "dropped": (0, 8), "sharper": (1.6, 3)}
    bounds |= {"gate on AM: images for an equal": (0, 160)}
    assert not list_missed_targets(
        simulate_population(read_population(reference_data / "geneval2/five_seeds"), 300), bounds
    )
