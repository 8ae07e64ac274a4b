import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evals import curve, geneval2


def read_points():
    return {
        p["provenance"]["source"]["step"]: p for p in json.loads(Path("run/geneval2/curve.json").read_text())["points"]
    }


@pytest.mark.slow
@pytest.mark.real_plots("curve")
def test_curve_keeps_points_of_pruned_checkpoints(run_cli, smoke_run, tiny_judge, prompt_file, monkeypatch):
    shutil.copytree(smoke_run, "run", ignore=shutil.ignore_patterns("step-15", "step-16", "step-20"))
    flags = ["--run", "run", "--judge", tiny_judge, "--benchmark-data", prompt_file, "--limit", 3, "--steps", 2]
    assert run_cli(curve, *flags)[0] == 0 and list(read_points()) == [5, 10]
    shutil.rmtree("run/checkpoints/step-5")

    pending_steps = ["step-20", "step-15"]

    def add_checkpoint(_):
        step = pending_steps.pop()
        shutil.copytree(smoke_run / "checkpoints" / step, f"run/checkpoints/{step}")

    monkeypatch.setattr(curve, "sleep", add_checkpoint)
    assert run_cli(curve, *flags, "--watch")[0] == 0 and list(read_points()) == [5, 10, 15, 20]
    assert Path("run/geneval2/plots/curve.png").exists()
    assert run_cli(geneval2, *flags, "--ckpt", "raw", "--out", "alone")[0] == 0
    assert read_points()[20]["am"] == json.loads(Path("alone/summary.json").read_text())["am"] != read_points()[5]["am"]

    assert run_cli(curve, *flags, "--cfg", 2)[0] == 0 and list(read_points()) == [10, 15, 20]
    status, _, err = run_cli(curve, *flags, "--ckpt", "ema0.5")
    assert status == 2 and "no weights called" in err


@pytest.mark.slow
def test_watch_waits_for_training_and_writes_tensorboard(run_cli, smoke_run, tiny_judge, prompt_file, monkeypatch):
    flags = ["--run", "run", "--judge", tiny_judge, "--benchmark-data", prompt_file, "--limit", 2, "--steps", 1]
    status, _, err = run_cli(curve, *flags)
    assert status == 2 and "--watch" in err and not Path("run").exists()
    events = [
        lambda: Path("run").mkdir(),
        lambda: shutil.copytree(smoke_run, "run", ignore=shutil.ignore_patterns("checkpoints"), dirs_exist_ok=True),
        lambda: shutil.copytree(smoke_run / "checkpoints/step-5", "run/checkpoints/step-5"),
        lambda: shutil.copytree(smoke_run / "checkpoints/step-20", "run/checkpoints/step-20"),
    ]
    monkeypatch.setattr(curve, "sleep", lambda _: events.pop(0)())
    status, _, err = run_cli(curve, *flags, "--watch")
    assert status == 0 and not events
    for event_description in ("aurora.train to start in run", "the first checkpoint", "the checkpoint after step 5"):
        assert err.count(f"Waiting for {event_description}") == 1
    assert "notice" not in read_points()[20] and read_points()[20]["provenance"]["source"]["ckpt"] == "raw"

    [log_directory] = Path("run/tensorboard").glob("geneval2-raw-*")
    scalars = EventAccumulator(str(log_directory)).Reload().Scalars("geneval2/am")
    assert [event.step for event in scalars] == [5, 20]
    assert [event.value for event in scalars] == pytest.approx(
        [point["am"]["value"] for point in read_points().values()]
    )
