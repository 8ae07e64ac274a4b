import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from aurora import Denoiser
from aurora.checkpoints import DEMO_RUN, find_checkpoint
from aurora.common.errors import InputError
from aurora.sampling import pipeline
from aurora.sampling import solver as sampler
from evals import geneval2, regression
from evals.checks.gate import choose_gate_mode, decide_gate
from evals.records.output_directory import glob_files
from evals.records.reading import read_run
from evals.run.gating import update_baseline
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

DEMO_BASELINE = Path(__file__).parents[2] / "results/baselines/demo"


def inject_fault(monkeypatch, fault):
    sample_latents = pipeline.sample_latents
    build_time_grid = sampler.build_time_grid
    encode_context = Denoiser.encode_context
    if fault == "guidance off":
        monkeypatch.setattr(
            pipeline, "sample_latents", lambda *args: sample_latents(*args[:-1], replace(args[-1], cfg=1))
        )
    elif fault == "reversed time grid":
        monkeypatch.setattr(sampler, "build_time_grid", lambda *args: build_time_grid(*args)[::-1])
    elif fault == "dropped text mask":
        monkeypatch.setattr(Denoiser, "encode_context", lambda self, text, mask=None: encode_context(self, text))


@pytest.mark.exhaustive
def test_demo_gate_passes_unchanged_code(run_cli):
    """The control for the tests below, which a stale baseline would pass too."""
    status, out, _ = run_cli(regression, "--baseline", DEMO_BASELINE)
    print(out)
    assert status == 0 and "gate: passed" in out


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["guidance off", "reversed time grid", "dropped text mask"])
def test_demo_gate_detects_code_faults(run_cli, monkeypatch, fault):
    """With the real demo model and SmolVLM."""
    inject_fault(monkeypatch, fault)
    status, out, _ = run_cli(regression, "--baseline", DEMO_BASELINE)
    print(out)
    assert status == 1 and "FAILED (mean drift, largest drift)" in out


@pytest.mark.exhaustive
def test_demo_gate_detects_noisy_weights(run_cli):
    weights = find_checkpoint(shutil.copytree(DEMO_RUN, Path("noisy"))).weights
    torch.manual_seed(0)
    save_file({name: w + 0.5 * w.std() * torch.randn_like(w) for name, w in load_file(weights).items()}, weights)
    status, out, _ = run_cli(regression, "--baseline", DEMO_BASELINE, "--run", "noisy")
    print(out)
    assert status == 1 and "AM drop" in out and "minimum detectable effect" in out


@pytest.mark.slow
@pytest.mark.parametrize("is_minimal", [True, False])
def test_gate_reruns_and_updates_baseline(run_cli, tiny_flags, monkeypatch, is_minimal):
    flags = ["--ckpt", "raw", *tiny_flags, "--step", 2, "--cfg", 3, "--seeds", 4, 9, "--limit", 3]
    assert run_cli(geneval2, *flags, "--out", "base")[0] == 0
    if is_minimal:
        Path("base/answers.jsonl").unlink()
    before = read_run(Path("base"))
    status, out, _ = run_cli(regression, "--baseline", "base")
    assert status == 0 and out.startswith("## GenEval 2 gate: passed")

    inject_fault(monkeypatch, "guidance off")
    assert run_cli(regression, "--baseline", "base")[0] == 1 and read_run(Path("base")).scores == before.scores
    assert run_cli(regression, "--baseline", "base", "--update")[0] == 0
    assert run_cli(regression, "--baseline", "base")[0] == 0
    after = read_run(Path("base"))
    assert after.scores != before.scores and after.images == before.images
    assert is_minimal or f"{after.summary['am']['value']:.2f}" in Path("base/report.md").read_text()


@pytest.mark.slow
def test_different_judge_is_rejected(run_cli, tiny_flags, tmp_path):
    assert run_cli(geneval2, "--ckpt", "raw", *tiny_flags, "--limit", 1, "--out", "base")[0] == 0
    status, _, err = run_cli(regression, "--baseline", "base", "--judge", tiny.write_judge(tmp_path / "other", seed=1))
    assert status == 2 and "differ in their judge" in err


def test_gate_mode_depends_on_weights_and_device(make_run):
    prompts = generate_prompts(16)
    scales = {"base": 0.9, "rounded": 0.9005, "better": 1, "worse": 0.8}
    base, *runs = (make_run(name, prompts, [tiny.make_scores(prompts, scale=scale)]) for name, scale in scales.items())
    modes = [choose_gate_mode(base, *now) for now in [("base", "cpu"), ("base", "cuda"), ("new", "cpu")]]
    assert modes == ["drift", "change", "drop"]
    assert [bool(decide_gate(base, run, "drift").failures) for run in runs] == [False, True, True]
    assert [decide_gate(base, run, "drop").failures for run in runs] == [[], [], ["GM drop", "AM drop"]]
    assert [bool(decide_gate(base, run, "change").failures) for run in runs] == [False, True, True]
    with pytest.raises(InputError, match="8 prompts"):
        choose_gate_mode(make_run("few", prompts[:3]), "new", "cpu")


def test_gate_fetches_recorded_judge_revision(run_cli, monkeypatch):
    requested_revisions = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: requested_revisions.append(revision)
    )
    for flags in ([], ["--update"]):
        assert run_cli(regression, "--baseline", shutil.copytree(DEMO_BASELINE, f"b{len(flags)}"), *flags)[0] == 2
    assert requested_revisions == [read_run(DEMO_BASELINE).summary["provenance"]["judge"]["revision"], None]


@pytest.mark.slow
def test_outdated_answer_rule_requires_update(run_cli, tiny_flags):
    flags = ["--ckpt", "ema0.999", *tiny_flags, "--limit", 2, "--answer-rule", "whole-answer", "--out", "baseline"]
    assert run_cli(geneval2, *flags)[0] == 0
    summary = json.loads(Path("baseline/summary.json").read_text())
    del summary["provenance"]["judge"]["rule_version"]
    Path("baseline/summary.json").write_text(json.dumps(summary))
    status, _, error = run_cli(regression, "--baseline", "baseline")
    assert status == 2 and "earlier version of the whole-answer rule" in error
    assert run_cli(regression, "--baseline", "baseline", "--update")[0] == 0
    assert run_cli(regression, "--baseline", "baseline")[0] == 0


BLACK_IMAGE_CODE = """
from PIL import Image
from aurora.sampling.solver import derive_noise_seed

def draw_images(prompts, seeds, is_black):
    colors = [0 if is_black(int(prompt.split()[1]), seed == derive_noise_seed(prompt, 0)) else 200
              for prompt, seed in zip(prompts, seeds)]
    return [Image.new("RGB", (16, 16), (color,) * 3) for color in colors]

def complete(prompts, seeds):
    return draw_images(prompts, seeds, lambda index, is_first_seed: False)

def partly_black(prompts, seeds):
    return draw_images(prompts, seeds, lambda index, is_first_seed: index == 0 or is_first_seed)

def more_black(prompts, seeds):
    return draw_images(prompts, seeds, lambda index, is_first_seed: index < 2 or is_first_seed)

def one_black_prompt(prompts, seeds):
    return draw_images(prompts, seeds, lambda index, is_first_seed: index == 0)

def one_black_image(prompts, seeds):
    return draw_images(prompts, seeds, lambda index, is_first_seed: index == 1 and is_first_seed)

def judge(image, questions):
    return [float(image.getpixel((0, 0))[0] > 100)] * len(questions)
"""


@pytest.fixture
def write_oneig_run(run_cli, write_module, monkeypatch):
    """A function that evaluates a generator of BLACK_IMAGE_CODE on 20 prompts, with --allow-missing."""
    monkeypatch.setattr("evals.run.pipeline.write_run_report", None)
    monkeypatch.setattr("evals.run.gating.write_run_report", None)
    write_module(BLACK_IMAGE_CODE)
    records = [
        {"prompt": f"kite {index}", "vqa_list": [["Is there a kite?", "Yes"]], "category": "anime", "id": str(index)}
        for index in range(20)
    ]
    Path("prompts.json").write_text(json.dumps(records))

    def write_run(generator):
        flags = ["--benchmark", "oneig-alignment", "--benchmark-data", "prompts.json", "--allow-missing"]
        flags += ["--generator", f"my_model:{generator}", "--judge-function", "my_model:judge", "--out", generator]
        status, _, error = run_cli(geneval2, *flags)
        assert status == 0, error
        return generator

    return write_run


@pytest.mark.slow
def test_gate_omits_the_same_black_images_as_its_baseline(run_cli, write_oneig_run):
    def run_gate(*flags):
        status, _, error = run_cli(regression, "--baseline", baseline, "--json", "gate.json", *flags)
        return status, error, json.loads(Path("gate.json").read_text())

    baseline = write_oneig_run("partly_black")
    # A quarter of the images are black. If they scored 0, the unchanged model would drop by 25 points.
    status, error, result = run_gate("--max-drop", 20, "--order-seed", 0)
    assert (status, result["verdict"]) == (0, "passed"), error
    status, error, result = run_gate("--candidate", write_oneig_run("complete"))
    assert (status, result["prompts"], result["metrics"]["score"]["candidate"]) == (0, 19, 100), error
    status, error, result = run_gate("--generator", "my_model:more_black")
    assert (status, result["verdict"], "black images beyond" in error) == (1, "failed", True)


@pytest.mark.slow
def test_update_omits_black_images_only_with_allow_missing(run_cli, write_oneig_run):
    baseline = Path("baseline")
    baseline.mkdir()
    for path in glob_files(Path(write_oneig_run("complete")), "summary.json", "score_lists*", "benchmark.jsonl"):
        shutil.copy(path, baseline)
    flags = ["--baseline", baseline, "--update", "--generator"]
    status, _, error = run_cli(regression, *flags, "my_model:partly_black")
    assert status == 2 and "--allow-missing" in error
    assert run_cli(regression, *flags, "my_model:partly_black", "--allow-missing")[0] == 0
    assert run_cli(regression, *flags, "my_model:more_black")[0] == 0
    updated = read_run(baseline)
    assert (len(updated.prompts), updated.provenance.missing_image_count) == (18, 2 * 4 + 18)


@pytest.mark.slow
def test_prompts_that_the_baseline_lacks_allow_no_other_black_images(run_cli, write_oneig_run):
    baseline, candidate = map(write_oneig_run, ["one_black_prompt", "one_black_image"])
    status, _, error = run_cli(regression, "--baseline", baseline, "--candidate", candidate)
    assert status == 2 and "On the baseline's prompts" in error


@pytest.mark.parametrize(("score", "expected_date"), [(0.5, "2026-01-01T00:00:00Z"), (0.6, "2027-01-01T00:00:00Z")])
def test_update_changes_the_date_only_with_the_results(make_run, score, expected_date):
    def make_dated_run(atom_score, date):
        prompts = generate_prompts(2)
        run = make_run("base", prompts, [[[atom_score] * len(prompt.atoms) for prompt in prompts]])
        return replace(run, record=replace(run.record, date=date))

    rerun = make_dated_run(score, "2027-01-01T00:00:00Z")
    baseline = make_dated_run(0.5, "2026-01-01T00:00:00Z")
    for name in ("atoms.csv", "image_paths.json"):  # A committed baseline has only its scores and summary.
        (baseline.folder / name).unlink()
    update_baseline(baseline, rerun)
    assert read_run(baseline.folder).record.date == expected_date


def test_json_never_keeps_an_old_verdict_or_replaces_other_files(run_cli, make_run):
    for name in ("base", "new"):
        make_run(name, generate_prompts(8))
    flags = ["--baseline", "base", "--candidate"]
    assert run_cli(regression, *flags, "new", "--json", "gate.json")[0] == 0
    assert json.loads(Path("gate.json").read_text())["verdict"] == "passed"
    assert run_cli(regression, *flags, "absent", "--json", "gate.json")[0] == 2
    assert not Path("gate.json").exists()
    assert "Choose another --json" in run_cli(regression, *flags, "new", "--json", "base/summary.json")[2]
    assert read_run(Path("base"))
