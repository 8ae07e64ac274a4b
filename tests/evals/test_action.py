"""The GitHub Action's scripts, with the environment and the shells that a runner gives them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

REPOSITORY = Path(__file__).parents[2]
ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"] if "id" in step}
SHELLS = {"bash": ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
PROMPTS = generate_prompts(240)


def run_step(step_id, **variables):
    """Return the step's process and its outputs."""
    Path("outputs").write_text("")
    environment = {
        "GITHUB_OUTPUT": "outputs",
        "GITHUB_STEP_SUMMARY": "summary.md",
        "RUNNER_TEMP": str(Path.cwd()),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY),
    }
    step = STEPS[step_id]
    command = [*SHELLS[step["shell"]], step["run"]]
    process = subprocess.run(command, env=os.environ | environment | variables, capture_output=True, text=True)
    return process, dict(line.split("=", 1) for line in Path("outputs").read_text().splitlines())


@pytest.mark.slow
def test_failed_gate_forwards_inputs_and_sets_outputs(make_run):
    baseline = make_run("my base", PROMPTS).record.metrics
    candidate = make_run("new $(run)", PROMPTS, [tiny.make_scores(PROMPTS, scale=0.9)]).record.metrics
    inputs = {"BASELINE": "my base", "CANDIDATE": "new $(run)", "MAX_DROP": "2", "ARGS": "--metric\ngm"}
    assert STEPS["gate"]["env"].keys() == inputs.keys()
    process, outputs = run_step("gate", **inputs)
    assert process.returncode == 1 and "FAILED (GM drop)" in Path("summary.md").read_text(), process.stderr

    expressions = {name: output["value"] for name, output in ACTION["outputs"].items()}
    assert expressions == {name: "${{ steps.gate.outputs." + name + " }}" for name in outputs}
    assert outputs["verdict"] == "failed"
    expected = [candidate["gm"].value, baseline["gm"].value, candidate["gm"].value - baseline["gm"].value]
    scores = [float(outputs[name]) for name in ("score", "baseline-score", "difference")]
    assert scores == pytest.approx(expected, abs=0.005)
    assert json.loads(outputs["metrics"])["am"]["candidate"] == pytest.approx(candidate["am"].value)
    assert Path(outputs["report"]).read_text() == Path("summary.md").read_text()
    assert Path(outputs["run-directory"]).samefile("new $(run)")


@pytest.mark.slow
def test_invalid_input_gives_error_verdict():
    process, outputs = run_step("gate", BASELINE="base", CANDIDATE="", MAX_DROP="", ARGS="--typo")
    assert (process.returncode, outputs) == (2, {"verdict": "error", "metrics": "{}"})


@pytest.mark.slow
def test_cache_key_follows_requirements():
    shutil.copy(REPOSITORY / "pyproject.toml", ".")

    def compute_key(action_path):
        return run_step("key", GITHUB_ACTION_PATH=str(action_path), RUNNER_OS="Linux", RUNNER_ARCH="X64")[1]["key"]

    key = compute_key(REPOSITORY)
    assert compute_key(Path.cwd()) == key
    Path("pyproject.toml").write_text("[project]")
    assert compute_key(Path.cwd()) != key
