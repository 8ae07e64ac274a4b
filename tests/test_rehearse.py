"""The rehearsal of the main command, on tiny models. Nothing here checks a time."""

import json
import os
from pathlib import Path

import pytest

import rehearse
from aurora.common.errors import CheckFailed

# A stub of a command whose judge has a single long batch. Its arguments select the fault of the rerun.
ONE_BATCH = """
import sys, time
from pathlib import Path
from aurora.common.logs import ImageProgress

images = Path("runs/model/images/key")
images.mkdir(parents=True, exist_ok=True)
if "first" in sys.argv or "generate" in sys.argv:
    print("Generating on cpu.", file=sys.stderr)
    with ImageProgress("Generating", 16, 0):
        for number in range(16):
            (images / f"{number}.png").write_bytes(b"image")
if "first" in sys.argv:
    print("Judge: streamed.", file=sys.stderr)
    with ImageProgress("Judging", 16, 0) as progress:
        while True:
            progress.set_batch_progress(10.4)
            time.sleep(0.01)
with ImageProgress("Judging", 16, 0):
    Path("runs/model/answers.jsonl").write_text('\\n["key", []]' * (17 if "repeat" in sys.argv else 16))
sys.exit("fail" in sys.argv)
"""


@pytest.mark.slow
def test_rehearsal_downloads_kills_and_resumes(run_cli, reference_data, official_prompts, tmp_path):
    data = [
        "--benchmark-data",
        reference_data / "geneval2/geneval2_data.jsonl",
        "--judge-files",
        reference_data / "qwen3-vl-8b",
    ]
    status, _, err = run_cli(rehearse, "--small", "--work", "work", *data)
    assert status == 0, err
    assert "Generating" in err and "Judging" in err

    text = Path("work/small/rehearsal.json").read_text()
    record = json.loads(text)
    assert [stage["name"] for stage in record["stages"]] == [
        "download and checks",
        "generating",
        "judging until the kill",
        "resumed start",
        "judging",
        "report",
    ]
    # A process that has imported torch uses more memory than this.
    assert all(stage["peak_anonymous_bytes"] > 100e6 for stage in record["stages"])
    assert 0 < record["kill"]["images_saved"] < rehearse.CPU_IMAGE_COUNT

    assert str(tmp_path) not in text and str(reference_data) not in text
    assert not any(prompt.text in text for prompt in official_prompts)
    assert sorted(path.name for path in Path("work").iterdir()) == ["judge-tiny", "small"]


def kill_and_rerun(working_directory, *faults):
    with rehearse.start_command(["-c", ONE_BATCH, "first"], working_directory, dict(os.environ)) as first:
        kill = rehearse.run_until_killed(first, working_directory, 16)
    with rehearse.start_command(["-c", ONE_BATCH, *faults], working_directory, dict(os.environ)) as rerun:
        rehearse.run_to_completion(rerun, working_directory, 16)
    return first, kill


def test_single_batch_is_killed_by_progress_fraction(tmp_path):
    first, kill = kill_and_rerun(tmp_path)
    assert kill["images_saved"] == 0
    assert kill["images_on_the_bar"] == 10.4
    assert first.plan_lines == ["Generating on cpu.", "Judge: streamed."]


@pytest.mark.parametrize(
    "fault, message",
    [
        ("generate", "generated images again"),
        ("repeat", "exactly the 16 remaining images"),
        ("fail", "rerun exited with status 1"),
    ],
)
def test_faulty_rerun_is_reported(tmp_path, fault, message):
    with pytest.raises(CheckFailed, match=message):
        kill_and_rerun(tmp_path, fault)
