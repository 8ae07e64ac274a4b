"""--twin adds the paired gap to a run, and leaves its own results as they were."""

from pathlib import Path

import pytest

from evals import evaluate, geneval2, report
from evals.checks.pairing import compare_with_twin
from evals.records.reading import read_run
from evals.sources.checkpoint import CheckpointSource
from geneval2 import InputError, SoftTIFA, load_prompts
from geneval2.benchmarks.geneval2.grammar import create_twin_prompts
from geneval2.judges.backends import PackedBackend
from geneval2.scores.metrics import select_group
from geneval2.synthetic.grammar import generate_prompts
from tests import processes, tiny


def test_twin_gap_is_paired_per_skill(make_run):
    prompts = generate_prompts(64)
    scores = tiny.make_scores(prompts)
    halved = [
        [score / 2 if atom.skill == "attribute" else score for atom, score in zip(prompt.atoms, row, strict=True)]
        for prompt, row in zip(prompts, scores, strict=True)
    ]
    run = make_run("run", prompts, [scores])
    check = compare_with_twin(run, make_run("twin", create_twin_prompts(prompts), [halved]))
    skills = select_group(check.metrics, "skills")
    gm = check.metrics["gm"]
    attribute = skills.pop("attribute")
    assert attribute.is_significant and attribute.gap.value == pytest.approx(
        run.record.metrics["skills/attribute"].value / 2
    )
    assert gm.is_significant and 0 < gm.gap.low < gm.gap.value < gm.gap.high
    assert len(skills) == 4
    assert all(pair.gap.low == pair.gap.high == 0 and not pair.is_significant for pair in skills.values())


@pytest.mark.slow
def test_twin_loads_models_once_and_preserves_metrics(run_cli, tiny_flags, monkeypatch):
    flags = ["--ckpt", "raw", *tiny_flags, "--limit", 4]
    assert run_cli(geneval2, *flags, "--out", "plain")[0] == 0
    loads = []
    load_model, load_judge = CheckpointSource.load_model, PackedBackend.load_judge
    monkeypatch.setattr(CheckpointSource, "load_model", lambda *args: loads.append("model") or load_model(*args))
    monkeypatch.setattr(PackedBackend, "load_judge", lambda *args: loads.append("judge") or load_judge(*args))
    monkeypatch.setattr(PackedBackend, "fits_beside_generator", lambda _: False)  # Load it through `load_judge`.

    status, out, _ = run_cli(geneval2, *flags, "--twin", "--out", "out")
    plain, run, twin = map(read_run, map(Path, ["plain", "out", "out/twin"]))
    assert status == 0 and loads == ["model", "judge"]
    assert run.prompts == plain.prompts and run.record.against.verdict == plain.record.against.verdict
    assert run.scores[0] == [pytest.approx(row, rel=1e-3) for row in plain.scores[0]]
    assert (
        twin.prompts == create_twin_prompts(run.prompts) and twin.record.against is None and not twin.record.comparable
    )
    assert run.record.twin.metrics["am"].gap.value == pytest.approx(
        run.record.metrics["am"].value - twin.record.metrics["am"].value
    )
    assert "twin" not in plain.summary

    assert run_cli(geneval2, *flags, "--twin", "--out", "out")[1] == out and len(loads) == 2
    outputs = [out, run_cli(report, "out")[1], Path("out/report.html").read_text()]
    assert all("never calibrated on real models" in " ".join(text.split()) for text in outputs)

    assert run_cli(geneval2, *flags, "--out", "out")[0] == 0
    assert read_run(Path("out")).record.twin == run.record.twin and not Path("out/earlier").exists()


@pytest.mark.slow
def test_twin_resumes_and_reports_refusals(tiny_judge, prompt_file):
    twins = sorted((twin.text for twin in create_twin_prompts(load_prompts(prompt_file))), key=len)
    requested_prompts = []

    def generate_images(prompts):
        requested_prompts.extend(prompts)
        return [None if prompt == twins[-3] else tiny.make_image(len(prompt)) for prompt in prompts]

    settings = {"judge": SoftTIFA(tiny_judge, prompt_file), "out": "out", "twin": True, "batch_size": 1}
    with pytest.raises(InputError, match="gave no image"):
        evaluate(generate_images, **settings)
    requested_prompts.clear()
    run = evaluate(generate_images, allow_refusals=True, **settings)
    assert requested_prompts[2:] == twins[-2:]  # The first two calls test whether the function has changed.
    assert (run.record.refused, run.record.twin.refused) == (0, 1)
    assert run.metrics()["geneval2/twin_gap/gm"] == run.record.twin.metrics["gm"].gap.value
    assert "1 of the twins" in Path("out/report.md").read_text()


def test_unsupported_twin_is_rejected_before_generation(run_cli, tiny_flags, prompt_file):
    rewrites = "".join(f"{prompt.text}\tA photo of {prompt.text}\n" for prompt in load_prompts(prompt_file))
    Path("rewrites.tsv").write_text(f"prompt\trewrite\n{rewrites}")

    def get_error_message(*flags):
        status, _, err = run_cli(geneval2, "--twin", *flags)
        assert status == 2 and not Path("runs").exists()
        return err

    assert "twin_prompts --out" in get_error_message("--images", ".") and "twin_prompts --out" in get_error_message(
        "--scores", "a.json"
    )
    assert "--rewrites" in get_error_message("--ckpt", "raw", *tiny_flags, "--rewrites", "rewrites.tsv")
    prompt_file.write_text('{"prompt": "a mug", "vqa_list": [["Is there a mug?", "Yes"]]}')
    assert "a mug" in get_error_message("--ckpt", "raw", *tiny_flags)


@pytest.mark.slow
def test_distributed_twin_matches_single_process(run_cli, tiny_flags):
    flags = ["--ckpt", "raw", "--twin", *("--training-run" if flag == "--run" else flag for flag in tiny_flags)]
    process = processes.run_torchrun(2, "evals.geneval2", *flags, "--out", "two")
    assert process.returncode == 0 and Path("two/twin/answers.worker1.jsonl").exists(), process.stderr
    assert run_cli(geneval2, *flags, "--out", "one")[0] == 0
    one, two = (read_run(Path(name, "twin")).scores[0] for name in ("one", "two"))
    assert two == [pytest.approx(row, rel=1e-3) for row in one] and read_run(Path("two")).record.twin
