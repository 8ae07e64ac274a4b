"""A run keeps its qualifiers, its files and its metrics through every command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from aurora import export, train
from aurora.checkpoints import find_checkpoint
from aurora.data.contamination import HASHES_FILE, has_benchmark_prompts, hash_caption
from aurora.data.shards import write_shard
from evals import compare, curve, geneval2, model_card, regression, report, table
from evals.checks.published_files import read_published
from evals.records.reading import read_run
from evals.records.source import make_portable, resolve_recorded_path
from geneval2 import InputError, load_prompts
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.rewrites import read_rewrites
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny


@pytest.mark.slow
def test_second_checkout_tests_local_weights(run_cli, judge_flags, tiny_run, tmp_path, monkeypatch):
    shutil.copytree(tiny_run, "main/training")
    monkeypatch.chdir("main")
    assert run_cli(geneval2, "--run", tmp_path / "main/training", *judge_flags, "--steps", 1, "--out", "base")[0] == 0
    assert str(tmp_path / "main") not in Path("base/summary.json").read_text()

    monkeypatch.chdir(shutil.copytree(tmp_path / "main", tmp_path / "branch"))
    shutil.copy("training/checkpoints/step-2/raw.safetensors", "training/checkpoints/step-10/ema0.999.safetensors")
    assert "The weights are new or unknown" in run_cli(regression, "--baseline", "base")[1]


def test_paths_are_relative_only_inside_the_checkout(tmp_path, monkeypatch):
    for directory in ("checkout/.git", "checkout/ci", "models"):
        Path(directory).mkdir(parents=True)
    Path("link").symlink_to("checkout")
    monkeypatch.chdir("checkout/ci")
    assert make_portable(str(tmp_path / "checkout/a.safetensors")) == "../a.safetensors"
    assert make_portable(str(tmp_path / "link/ci/a.safetensors")) == "a.safetensors"
    assert make_portable(str(tmp_path / "models")) == str(tmp_path / "models")
    assert make_portable("owner/name") == "owner/name"


def test_ambiguous_recorded_path_is_rejected():
    assert resolve_recorded_path("/first/checkout/adapter.safetensors", "--lora").startswith("/first")
    Path("adapter.safetensors").touch()
    with pytest.raises(InputError, match="Choose one with --lora"):
        resolve_recorded_path("/first/checkout/adapter.safetensors", "--lora")


@pytest.mark.slow
def test_marks_propagate_through_images_and_scores(run_cli, tiny_flags, judge_flags, prompt_file):
    prompts = load_prompts(prompt_file)
    Path("rewrites.json").write_text(json.dumps({prompt.text: f"A photo of {prompt.text}" for prompt in prompts}))
    assert run_cli(geneval2, *tiny_flags, "--rewrites", "rewrites.json", "--trained-on-benchmark", "--out", "a")[0] == 0
    Path("copies").mkdir()
    for row, path in enumerate(read_run(Path("a")).images[0]):
        shutil.copy(path, f"copies/{row}.png")

    sources = {
        "from-copies": ["--images", "copies", "--trust-order", *judge_flags],
        "from-scores": ["--scores", "a/score_lists.json", "--benchmark-data", prompt_file],
    }
    for name, flags in sources.items():
        assert run_cli(geneval2, *flags, "--out", name)[0] == 0
        assert "(rewritten prompts, trained on the benchmark)" in run_cli(table, name)[1]
    assert read_run(Path("from-scores")).record.reasons == read_run(Path("a")).record.reasons


@pytest.mark.slow
def test_trained_on_benchmark_persists_across_reruns(run_cli, tiny_flags, judge_flags):
    for flags in ([], ["--trained-on-benchmark"], []):
        assert run_cli(geneval2, *tiny_flags, *flags, "--out", "a")[0] == 0
    assert run_cli(geneval2, "--images", "a/image_paths.json", "--trust-order", *judge_flags, "--out", "b")[0] == 0
    assert [read_run(Path(name)).provenance.trained_on_benchmark for name in "ab"] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("prompt,Revised Prompt", '"{0}","A photo of {0}"', True),
        ("original_prompt,prompt", '"{0}","A photo of {0}"', True),
        ("prompt,actual_prompt", '"{0}","A photo of {0}"', True),
        ("prompt,prompt_enhancement", '"{0}",yes', True),
        ("prompt,rewritten", '"{0}",False', False),
        ("prompt,negative_prompt", '"{0}",' + "blurry " * 30, False),
    ],
)
def test_rewrite_column_marks_supplied_images(run_cli, judge_flags, prompt_file, header, cells, expected):
    Path("images").mkdir()
    lines = [f"file_name,{header}"]
    for row, prompt in enumerate(load_prompts(prompt_file)):
        tiny.make_image(row).save(f"images/{row}.png")
        lines.append(f"{row}.png,{cells.format(prompt.text)}")
    Path("images/metadata.csv").write_text("\n".join(lines))
    assert run_cli(geneval2, "--images", "images", "--trust-order", *judge_flags, "--limit", 1, "--out", "out")[0] == 0
    assert read_run(Path("out")).record.rewritten == expected


def test_missing_supplied_images_count_as_refusals_only_when_allowed(run_cli, judge_flags, prompt_file, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("images").mkdir()
    for row in (0, 1, 3, 4, 6, 7):
        tiny.make_image(row).save(f"images/{row}.png")
    flags = ["--images", "images", *judge_flags, "--out", "out"]
    assert run_cli(geneval2, *flags)[0] == 2
    assert run_cli(geneval2, *flags, "--allow-refusals")[0] == 0
    assert [row for row, atoms in enumerate(read_run(Path("out")).scores[0]) if not any(atoms)] == [2, 5]
    assert run_cli(geneval2, "--scores", "out/score_lists.json", "--benchmark-data", prompt_file, "--out", "b")[0] == 0
    assert [read_run(Path(name)).record.refused for name in ("out", "b")] == [2, 2]


def test_bundled_hashes_match_official_prompts(official_prompts):
    assert HASHES_FILE.read_text().split() == sorted(hash_caption(prompt.text) for prompt in official_prompts)
    assert has_benchmark_prompts(f"A photo of {prompt.text.upper()}." for prompt in official_prompts[:4])
    assert not has_benchmark_prompts([official_prompts[0].text] * 100)


@pytest.mark.slow
def test_contamination_propagates_to_derived_models(run_cli, official_prompts, judge_flags):
    tiny.write_flux2_run(Path("base"))
    tiny.write_real_shards(Path("clean"), grid=4)
    write_shard(Path("leaked/a.npz"), np.ones((8, 128, 4, 4)), [[prompt.text] for prompt in official_prompts[:8]])
    for init, data, out in [("base", "clean", "a"), ("base", "leaked", "b"), ("b", "clean", "c")]:
        train.main(["--preset", "smoke", "--steps", "1", "--init", init, "--data", data, "--out", out])
    assert [find_checkpoint(Path(name)).trained_on_benchmark for name in "abc"] == [False, True, True]

    assert run_cli(export, "--run", "c", "--out", "export")[0] == 0
    flags = ["--pipeline", "export", "--trust-remote-code", *judge_flags, "--steps", 1, "--limit", 1]
    assert "(trained on the benchmark)" in run_cli(geneval2, *flags)[1]


@pytest.mark.slow
def test_contaminated_run_is_ranked_separately(run_cli, make_run, official_prompts, reference_data):
    make_run("plain", official_prompts)
    flags = [
        "--scores",
        reference_data / "geneval2/sd35_large_score_lists.json",
        "--trained-on-benchmark",
        "--against",
        "SDXL",
    ]
    flags += ["--benchmark-data", reference_data / "geneval2/geneval2_data.jsonl"]
    assert run_cli(geneval2, *flags, "--out", "tuned")[0] == 0
    assert read_run(Path("tuned")).record.against.verdict == "not comparable"
    before, _, after = run_cli(table, "plain", "tuned")[1].partition("Trained on the benchmark")
    assert "tuned" in after and "tuned" not in before
    assert run_cli(model_card, "--card", "card.md", "--results", "tuned", "--model", "tuned")[0] == 2
    assert "would hide a drop" in run_cli(regression, "--baseline", "plain", "--candidate", "tuned")[2]


@pytest.mark.parametrize(
    "text",
    ["model,gm,Prompt Enhancement\nA,48,yes", "model,gm\nA + prompt rewriting,48", "model,gm,RL tuned\nA,48,yes"],
)
def test_published_row_with_undeclared_mark_is_rejected(text):
    Path("rows.csv").write_text(text)
    with pytest.raises(InputError, match="Add a column called"):
        read_published(get_benchmark(), [Path("rows.csv")])


PROMPTS = generate_prompts(40)
REWRITES = [f"A detailed photograph shows {prompt.text}, in soft light." for prompt in PROMPTS]


@pytest.mark.parametrize(
    "column",
    [
        REWRITES[1:] + REWRITES[:1],
        sorted(REWRITES),
        [REWRITES[1], REWRITES[0], *REWRITES[2:]],
        ["nan", *REWRITES[1:]],
        [f"I'm sorry, but I can't rewrite {PROMPTS[0].text!r}.", *REWRITES[1:]],
    ],
    ids=["shifted", "sorted", "swapped", "nan", "refusal"],
)
def test_misaligned_rewrites_are_rejected_unless_trusted(column):
    path = Path("rewrites.json")
    path.write_text(json.dumps({prompt.text: text for prompt, text in zip(PROMPTS, column, strict=True)}))
    with pytest.raises(InputError, match="--trust-rewrites"):
        read_rewrites(path, PromptSubset(PROMPTS))
    assert list(read_rewrites(path, PromptSubset(PROMPTS), trusted=True).texts.values()) == column


def test_non_latin_rewrites_are_accepted():
    Path("rewrites.json").write_text(json.dumps({prompt.text: f"一张照片 {row}" for row, prompt in enumerate(PROMPTS)}))
    assert len(read_rewrites(Path("rewrites.json"), PromptSubset(PROMPTS)).texts) == 40


@pytest.mark.slow
def test_twin_is_archived_with_its_run(run_cli, tiny_flags):
    flags = [*tiny_flags, "--limit", 2, "--out", "out"]
    assert run_cli(geneval2, *flags, "--twin", "--name", "first")[0] == 0
    assert run_cli(geneval2, *flags)[0] == 0
    summary = read_run(Path("out")).record
    assert summary.name == "first" and summary.twin and Path("out/twin/summary.json").exists()

    assert run_cli(geneval2, *flags, "--ckpt", "raw")[0] == 0
    summary = read_run(Path("out")).record
    assert (summary.name, summary.twin, Path("out/twin").exists()) == (None, None, False)
    [archived] = Path("out/earlier").glob("twin-*")
    assert read_run(archived).provenance.source.ckpt == "ema0.999"


@pytest.mark.slow
def test_thumbnails_survive_deleted_images(run_cli, tiny_flags):
    for name in ("raw", "ema0.999"):
        assert run_cli(geneval2, *tiny_flags, "--ckpt", name, "--limit", 2, "--out", name)[0] == 0
    assert run_cli(compare, "raw", "ema0.999", "--out", "both")[0] == 0
    shutil.rmtree("raw/previews")
    assert run_cli(report, "raw")[0] == 0
    pages = [Path(name, "report.html").read_text() for name in ("raw", "both")]
    assert pages[0].count("data:image/webp") == 2

    shutil.rmtree("raw/images")
    assert run_cli(report, "raw", "--name", "renamed")[0] == 2
    assert run_cli(compare, "raw", "ema0.999", "--out", "both")[0] == 2
    assert [Path(name, "report.html").read_text() for name in ("raw", "both")] == pages


def edit_summary(directory, change):
    path = Path(directory, "summary.json")
    summary = json.loads(path.read_text())
    change(summary)
    path.write_text(json.dumps(summary))


@pytest.mark.parametrize(
    ("change", "has_prompts"),
    [
        (lambda summary: summary["gm"].update(value=50.0), True),
        (lambda summary: summary["gm"].update(value=50.0), False),
        (lambda summary: summary["skills"]["count"].update(value=50.0), True),
        (lambda summary: summary.update(comparable=True), True),
    ],
)
def test_edited_summary_is_rejected(run_cli, make_run, change, has_prompts):
    make_run("run", PROMPTS)
    if not has_prompts:
        Path("run/benchmark.jsonl").unlink()
    assert run_cli(table, "run")[0] == 0
    edit_summary("run", change)
    assert run_cli(table, "run")[0] == 2
    assert run_cli(model_card, "--card", "card.md", "--results", "run")[0] == 2 and not Path("card.md").exists()


@pytest.mark.slow
def test_curve_rejects_edited_point(run_cli, judge_flags, smoke_run):
    flags = ["--run", shutil.copytree(smoke_run, "training"), *judge_flags, "--limit", 1, "--steps", 1]
    assert run_cli(curve, *flags)[0] == 0
    shutil.rmtree("training/checkpoints/step-5")
    [point] = Path("training/geneval2").glob("points-*/step-5")
    edit_summary(point, lambda summary: summary["am"].update(value=50.0))
    assert "its am differs from its metrics" in run_cli(curve, *flags)[2]
    edit_summary(point, lambda summary: summary["metrics"]["am"].update(value=50.0))
    assert "don't give the figures" in run_cli(curve, *flags)[2]


def test_table_separates_prompt_files(run_cli):
    sets = {"whole": PROMPTS, "part": PROMPTS[:8], "other": generate_prompts(8, seed=1)}
    for name, prompts in sets.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(prompt.to_record()) + "\n" for prompt in prompts))
        Path(f"{name}.json").write_text(json.dumps(tiny.make_scores(prompts)))
        run_cli(geneval2, "--scores", f"{name}.json", "--benchmark-data", f"{name}.jsonl", "--out", name)
    assert run_cli(table, "part", "whole")[0] == 0
    output = run_cli(table, "part", "other")[1]
    assert output.count("### Not comparable with published scores: 8 prompts") == 2 and "Rank" not in output
