"""A run directory's files stay consistent with each other, and no command loses stored results."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from aurora.common import files
from evals import compare, geneval2, regression, sweep
from evals.records.reading import read_run, read_summary
from geneval2 import InputError
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.judges.backends import PackedBackend
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny


@pytest.fixture
def run_evaluation(run_cli, tiny_flags):
    return lambda *flags: run_cli(geneval2, "--ckpt", "ema0.999", *tiny_flags, "--limit", 3, "--out", "out", *flags)


def read_images(directory):
    return [path.read_bytes() for path in read_run(Path(directory)).images[0]]


@pytest.mark.slow
def test_replaced_images_are_regenerated(run_evaluation):
    assert run_evaluation("--cfg", 1)[0] == 0
    other_images = read_images("out")  # These have cached answers too.
    assert run_evaluation()[0] == 0
    images = read_images("out")
    before = read_run(Path("out"))
    first, second, third = before.images[0]
    first.write_bytes(other_images[0])
    second.write_bytes(images[2])
    tiny.make_image(0).save(third)
    status, _, error = run_evaluation()
    assert status == 0 and "3 cached images" in error
    assert read_images("out") == images and read_run(Path("out")).scores == before.scores


@pytest.mark.slow
def test_interrupt_at_any_write_leaves_consistent_files(run_cli, prompt_file, monkeypatch):
    prompts = load_prompts(prompt_file)
    for name, seed in (("old", 0), ("new", 1)):
        Path(f"{name}.json").write_text(json.dumps(tiny.make_scores(prompts, seed)))

    def aggregate_scores(name, out):
        return run_cli(geneval2, "--scores", f"{name}.json", "--benchmark-data", prompt_file, "--out", out)[0]

    def read_results(directory):
        paths = [*Path(directory).glob("[!.]*.*"), *Path(directory).glob("plots/*")]
        return {path.name: path.read_bytes() for path in paths}

    monkeypatch.setattr("evals.records.writing.format_current_time", lambda: "2000-01-01T00:00:00Z")
    assert aggregate_scores("old", "old") == aggregate_scores("new", "new") == 0
    sync = files._sync_to_disk
    for sync_count in range(1000):
        syncs = iter(range(sync_count))

        def raise_interrupt(path, syncs=syncs):
            if next(syncs, None) is None:
                raise KeyboardInterrupt
            sync(path)

        out = shutil.copytree("old", f"killed-{sync_count}")
        monkeypatch.setattr(files, "_sync_to_disk", raise_interrupt)
        status = aggregate_scores("new", out)
        contents = read_results(out)
        if "summary.json" in contents:
            assert contents in (read_results("old"), read_results("new"))
        if contents != read_results("old"):
            [archive] = Path(out).glob("earlier/[!.]*")
            assert read_run(archive).scores == read_run(Path("old")).scores
        if status == 0:
            break
    assert sync_count > 10 and contents == read_results("new")


@pytest.mark.slow
def test_baseline_update_without_cache_rewrites_report(run_evaluation, run_cli):
    assert run_evaluation("--limit", 8, "--step", 2)[0] == 0
    Path("out/answers.jsonl").unlink()
    before = read_run(Path("out"))
    assert run_cli(regression, "--baseline", "out", "--step", 10, "--update")[0] == 0
    after = read_run(Path("out"))
    assert after.scores != before.scores and after.record.against and all(map(Path.exists, after.previews[0]))
    assert "step 10" in Path("out/report.md").read_text() and "step 10" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_copy_without_hidden_files_resumes(run_evaluation, monkeypatch):
    assert run_evaluation()[0] == 0
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    monkeypatch.setattr(PackedBackend, "load_judge", None)
    assert run_evaluation("--out", "copy")[0] == 0 and read_run(Path("copy")).record == read_run(Path("out")).record


@pytest.mark.parametrize("text", ['{"question": "mine"}\n', "my notes\n", "\n12\n", '\n["key", []]'])
def test_foreign_answer_file_is_not_modified(run_evaluation, text):
    Path("out").mkdir()
    Path("out/answers.jsonl").write_text(text)
    status, _, error = run_evaluation()
    assert status == 2 and "other than a judge's cached answers" in error
    assert Path("out/answers.jsonl").read_text() == text


@pytest.mark.slow
def test_second_sweep_archives_first(run_cli, tiny_flags):
    flags = [*tiny_flags, "--limit", 2, "--out", "out", "--cfg"]
    assert run_cli(sweep, *flags, 1, 2)[0] == 0
    first = {name: Path("out", name).read_bytes() for name in ("sweep.json", "report.html", "plots/sweep.svg")}
    assert run_cli(sweep, *flags, 2, 3)[0] == 0
    [archive] = Path("out/earlier").iterdir()
    assert all((archive / name).read_bytes() == old != Path("out", name).read_bytes() for name, old in first.items())


def test_summary_with_missing_key_is_rejected(run_cli, make_run, prompt_file):
    for name in ("a", "b"):
        make_run(name, load_prompts(prompt_file))
    stored = json.loads(Path("a/summary.json").read_text())
    for key in ("format_version", "prompts", "provenance", "gm", "comparable"):
        Path("a/summary.json").write_text(json.dumps({name: stored[name] for name in stored if name != key}))
        status, _, error = run_cli(compare, "a", "b")
        assert status == 2 and "summary.json" in error


@pytest.mark.parametrize("path", [["gm"], ["skills", "count"], ["metrics", "gm"], ["metrics", "skills/count"]])
def test_editing_either_copy_of_a_metric_is_rejected(make_run, prompt_file, path):
    stored = make_run("run", load_prompts(prompt_file)).summary
    reduce(getitem, path, stored)["value"] += 1
    Path("run/summary.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="figures in"):
        read_summary(Path("run"))
    Path("run/score_lists.json").unlink()
    with pytest.raises(InputError, match="disagree"):
        read_summary(Path("run"))


@pytest.mark.slow
def test_custom_prompts_without_skills_get_no_published_rows(run_evaluation, run_cli, prompt_file):
    lines = [json.loads(line) for line in prompt_file.read_text().splitlines()]
    minimal = [{"prompt": line["prompt"], "vqa_list": line["vqa_list"]} for line in lines]
    prompt_file.write_text("\n".join(map(json.dumps, minimal)))
    status, out, _ = run_evaluation()
    assert status == 0 and "skills" not in read_run(Path("out")).summary
    for text in (out, Path("out/report.html").read_text()):
        assert "SDXL" not in text and "by skill" not in text and "Soft-TIFA GM" in text
    assert run_evaluation("--cfg", 1, "--out", "other")[0] == run_cli(compare, "out", "other")[0] == 0


@pytest.mark.slow
def test_updated_baseline_keeps_twin(run_evaluation, run_cli):
    assert run_evaluation("--limit", 8, "--step", 2, "--twin")[0] == 0
    assert run_cli(regression, "--baseline", "out", "--step", 10, "--update")[0] == 0
    run, twin = read_run(Path("out")), read_run(Path("out/twin"))
    assert twin.provenance.source.step == 10 and run.record.twin.metrics["gm"].twin == twin.record.metrics["gm"]


def test_reasons_keep_their_stored_wording(make_run):
    """Reports deduplicate stored and new reasons by equality, so a reworded one would be shown twice."""
    run = make_run("run", generate_prompts(8), judge={"quantized": True, "backend": "server", "served": "judge"})
    assert run.record.reasons[-2:] == [
        "The judge ran on a server, whose revision, precision and quantisation can't be verified.",
        "The judge is quantised.",
    ]
