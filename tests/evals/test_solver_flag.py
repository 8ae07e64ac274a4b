"""--solver gives the same images through every command that samples."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aurora import export, sample
from aurora.sampling.settings import SamplerSettings
from evals import curve, geneval2, sweep
from evals.records.reading import read_run


def read_first_image(directory):
    return np.asarray(Image.open(read_run(Path(directory)).images[0][0]), int)


@pytest.mark.slow
def test_solver_is_consistent_across_commands(run_cli, tiny_flags, tiny_run):
    flags = [*tiny_flags[2:], "--steps", 4, "--limit", 1]
    checkpoint_flags = ["--run", tiny_run, "--ckpt", "ema0.999"]
    assert run_cli(sweep, *checkpoint_flags, *flags, "--solver", "euler", "multistep", "--out", "grid")[0] == 0
    euler, multistep = map(read_first_image, sorted(Path("grid").glob("ema*")))
    assert abs(euler - multistep).max() > 1

    export.main(export.Options(out=Path("exported"), run=tiny_run))
    for name, model in {"own": checkpoint_flags, "other": ["--pipeline", "exported", "--trust-remote-code"]}.items():
        assert run_cli(geneval2, *model, *flags, "--solver", "multistep", "--out", name)[0] == 0
        assert abs(read_first_image(name) - multistep).max() <= 1

    prompt = read_run(Path("own")).prompts[0].text
    _, path, _ = run_cli(sample, prompt, *checkpoint_flags, "--steps", 4, "--solver", "multistep")
    assert (np.asarray(Image.open(path.strip())) == multistep).all()


@pytest.mark.slow
def test_curve_records_solver(run_cli, tiny_flags, smoke_run):
    shutil.copytree(smoke_run, "run")  # The curve writes to the run's TensorBoard directory.
    flags = ["--run", "run", *tiny_flags[2:], "--limit", 1, "--solver", "multistep", "--out", "out"]
    assert run_cli(curve, *flags)[0] == 0
    points = json.loads(Path("out/curve.json").read_text())["points"]
    assert {point["provenance"]["source"]["settings"]["solver"] for point in points} == {"multistep"}


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "is_regenerated"), [("euler", False), ("multistep", True)])
def test_solver_version_invalidates_only_multistep_images(run_cli, tiny_flags, monkeypatch, solver, is_regenerated):
    flags = [*tiny_flags, "--limit", 1, "--solver", solver, "--out", "out"]
    with monkeypatch.context() as patch:
        patch.setattr(SamplerSettings, "get_solver_version", lambda _: {})  # The cache key of release 0.2.0.
        assert run_cli(geneval2, *flags)[0] == 0
    assert ("Generating" in run_cli(geneval2, *flags)[2]) == is_regenerated
