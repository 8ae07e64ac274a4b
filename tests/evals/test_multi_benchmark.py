"""Several benchmarks in one command, --generate-only, and the tables and model cards of several benchmarks."""

import csv
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from aurora import export
from aurora.common.files import read_json, write_json
from aurora.common.records import to_json
from evals import curve, geneval2, model_card, regression, sweep, table
from evals.records.reading import read_run, read_sweep
from evals.records.source import CheckpointRecord, SuppliedRecord
from evals.records.summary import create_summary
from evals.sources.checkpoint import CheckpointSource
from geneval2 import Atom, Prompt
from geneval2.benchmarks import BENCHMARKS
from geneval2.judges.loader import JudgeLoader
from geneval2.prompts.files import hash_prompts, to_jsonl
from tests import processes, tiny
from tests.evals.test_table import compile_latex

NAMES = ["geneval2", "oneig-alignment", "dpg"]
ATOMS = (Atom("Is there a dog?", "Yes"), Atom("Is it red?", "Yes"))
PROMPTS = [Prompt(f"{'a red ' * (index + 1)}dog", None, ATOMS) for index in range(8)]
USER_CODE = """
from tests import tiny

calls = []
fails_after = None

def generate(prompts, seeds, steps=1):
    if fails_after is not None and len(calls) >= fails_after:
        raise RuntimeError("interrupted")
    calls.extend(prompts)
    return [tiny.make_image(seed + steps) for seed in seeds]

def judge(image, questions):
    return [image.getpixel((index, 0))[0] / 255 for index in range(len(questions))]

def measure_red(image, prompt):
    return image.getpixel((0, 0))[0]
"""
FUNCTION_FLAGS = ["--generator", "my_model:generate", "--judge-function", "my_model:judge"]


@pytest.fixture
def data_flags(write_module):
    write_module(USER_CODE)
    Path("data.jsonl").write_text(to_jsonl(PROMPTS))
    return ["--benchmark", *NAMES, "--benchmark-data", *["data.jsonl"] * 3, "--limit", 2, "--out", "out"]


@pytest.fixture
def run_checked(run_cli):
    def run_module(module, *flags):
        status, out, err = run_cli(module, *flags)
        assert status == 0, err
        return out

    return run_module


def get_calls():
    return sys.modules["my_model"].calls


@pytest.mark.slow
def test_three_benchmarks_load_each_model_once_and_give_one_row(
    run_checked, data_flags, tiny_run, qwen2_5_judge, monkeypatch
):
    shutil.copytree(qwen2_5_judge, "judge")
    write_json(Path("judge/generation_config.json"), {"eos_token_id": 0})  # The default is outside its vocabulary.
    generator_loads = []
    load_model = CheckpointSource.load_model
    monkeypatch.setattr(CheckpointSource, "load_model", lambda *args: generator_loads.append(1) or load_model(*args))
    loaders = set()
    use_judge = JudgeLoader.use_judge

    def use_only_judge(loader):
        assert not any(other.is_loading_or_loaded for other in loaders - {loader})
        loaders.add(loader)
        return use_judge(loader)

    monkeypatch.setattr(JudgeLoader, "use_judge", use_only_judge)
    run_checked(geneval2, *data_flags, "--run", tiny_run, "--steps", 2, "--judge", "judge")
    runs = [read_run(Path("out", name)) for name in NAMES]
    assert (len(generator_loads), len(loaders)) == (1, 2)
    assert [len(run.seeds) for run in runs] == [1, 4, 4]
    assert [run.provenance.judge.answer_rule for run in runs] == ["whole-answer", "exact-reply", "whole-answer"]

    latex = run_checked(table, "out", "--format", "latex")
    [line] = [line for line in compile_latex(latex).splitlines() if line.strip().startswith("out")]
    for run in runs:
        assert f"{run.record.metrics[run.benchmark.primary_metric].value:.2f}†" in line


@pytest.mark.slow
def test_generate_only_needs_no_judge_and_is_reused(run_checked, data_flags):
    flags = [*data_flags, "--generator", "my_model:generate", "--generator-version", 1]
    out = run_checked(geneval2, *flags, "--generate-only", "--judge", "./absent")
    assert "DPG-Bench: 8 images in" in out and not list(Path("out").rglob("summary.json"))
    image_map = read_json(Path("out/dpg/image_paths.seed3.json"))
    assert len(image_map) == 2 and all(Path(path).is_file() for path in image_map.values())

    run_checked(geneval2, *flags, "--judge-function", "my_model:judge")
    assert len(get_calls()) == 2 + 8 + 8
    run_checked(geneval2, *flags, "--generate-only", "--seeds", 0)
    assert read_run(Path("out/geneval2")).images  # The same images leave a finished run as it is.
    assert [path.parts[2] for path in Path("out/dpg").rglob("summary.json")] == ["earlier"]


@pytest.mark.slow
def test_added_benchmark_keeps_a_pipelines_images(run_checked, data_flags, tiny_run):
    export.main(export.Options(run=tiny_run, out=Path("pipeline")))
    flags = ["--pipeline", "pipeline", "--trust-remote-code", "--steps", 2, "--limit", 1, "--generate-only"]
    run_checked(geneval2, *flags, "--benchmark-data", "data.jsonl", "--out", "out/geneval2")
    [path] = Path("out").rglob("*.png")
    modified_time = path.stat().st_mtime_ns
    run_checked(geneval2, *data_flags, *flags)
    assert path.stat().st_mtime_ns == modified_time
    assert len(list(Path("out/dpg").rglob("*.png"))) == 4


@pytest.mark.slow
def test_unversioned_function_resumes_in_a_later_benchmark(run_cli, run_checked, data_flags, write_module):
    write_module(USER_CODE.replace("fails_after = None", "fails_after = 14"))
    flags = [*data_flags, *FUNCTION_FLAGS, "--batch-size", 1]
    assert run_cli(geneval2, *flags)[0] == 2
    sys.modules["my_model"].fails_after = None
    run_checked(geneval2, *flags)
    assert len(get_calls()) == 18 + 2  # Two batches are repeated, to check that the function is the same.


@pytest.mark.parametrize(
    "flags", [["--benchmark", "geneval2,dpg"], ["--benchmark", "geneval2", "--benchmark", "dpg", "geneval2"]]
)
def test_benchmark_flag_accumulates(run_cli, flags):
    assert "--benchmark names 2" in run_cli(geneval2, *flags, "--scores", "scores.json")[2]
    assert "takes one --benchmark, not 2" in run_cli(sweep, *flags)[2]
    error = run_cli(geneval2, *flags, "--generator", "a:b", "--benchmark-data", "data.jsonl")[2]
    assert "one path for each benchmark (2)" in error


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[1:])
def test_gate_reruns_baseline_with_its_judge_function(run_cli, run_checked, data_flags, write_module, name):
    flags = ["--benchmark", name, "--benchmark-data", "data.jsonl", *FUNCTION_FLAGS, "--seeds", 0]
    run_checked(geneval2, *flags, "--out", "baseline")
    assert f"{BENCHMARKS[name].title}" in run_checked(regression, "--baseline", "baseline")
    write_module(f"{USER_CODE}\nTHRESHOLD = 1")
    assert "differ in their judge" in run_cli(regression, "--baseline", "baseline")[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[1:])
def test_sweep_and_curve_use_the_benchmark(run_checked, data_flags, smoke_run, name):
    flags = ["--benchmark", name, "--benchmark-data", "data.jsonl", "--limit", 2, "--judge-function", "my_model:judge"]
    run_checked(sweep, *flags, "--generator", "my_model:generate", "--steps", 1, 2, "--out", "sweep")
    ranking = read_sweep(Path("sweep"))
    assert (ranking.benchmark.name, ranking.ranked_by, ranking.provenance.seeds) == (name, "score", [0, 1, 2, 3])
    shutil.copytree(smoke_run, "run", ignore=shutil.ignore_patterns("step-1*", "step-20"))
    run_checked(curve, *flags, "--run", "run", "--steps", 2, "--out", "curve")
    assert {point["benchmark"] for point in read_json(Path("curve/curve.json"))["points"]} == {name}


@pytest.mark.exhaustive
def test_two_workers_match_one(run_checked, data_flags):
    flags = [*data_flags, *FUNCTION_FLAGS, "--metric-function", "my_model:measure_red"]
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.find_free_port()), "WORLD_SIZE": "2"}
    environment = processes.LOOPBACK_ENVIRONMENT | rendezvous
    workers = [processes.start_process("evals.geneval2", *flags, environment=environment | {"RANK": r}) for r in "01"]
    assert list(map(processes.wait_for_exit, workers)) == [0, 0]
    assert [len(path.read_text().split("\n")[1:]) for path in Path("out/dpg/metric_cache").rglob("*.jsonl")] == [4, 4]
    run_checked(geneval2, *flags, "--out", "single")
    for name in NAMES:
        sharded, single = (read_run(Path(directory, name)) for directory in ("out", "single"))
        assert (sharded.scores, sharded.function_values) == (single.scores, single.function_values)


@pytest.fixture
def write_summary(monkeypatch):
    """A function that writes a summary in which `score` percent of the prompts pass. By default, it is comparable."""
    for name in NAMES[:2]:
        monkeypatch.setattr(BENCHMARKS[name], "prompts_sha256", hash_prompts(PROMPTS))
        monkeypatch.setattr(BENCHMARKS[name], "is_official_judge", lambda judge: judge.official)

    def write_directory(directory, name, score, weights="a", label=None, judge=None, prompts=PROMPTS):
        benchmark = BENCHMARKS[name]
        source = SuppliedRecord(kind="images", name="images", sha256=directory)
        if weights:
            source = CheckpointRecord(kind="checkpoint", name="model", run="model", sha256=weights, settings={})
        record = replace(tiny.OFFICIAL_RECORD, answer_rule=benchmark.answer_rule)
        record = replace(record, name=judge, sha256=judge, official=False) if judge else record
        scores = [[[float(100 * index < score * len(prompts))] * 2 for index in range(len(prompts))]]
        scores *= benchmark.images_per_prompt
        summary = create_summary(
            benchmark, prompts, scores, tiny.make_provenance(prompts, source, record, range(len(scores)))
        )
        write_json(Path(directory, "summary.json"), to_json(replace(summary, name=label)))
        return directory

    return write_directory


@pytest.fixture
def read_scores(run_checked):
    """A function that returns each row's scores, by model and column."""

    def run_table(*flags):
        rows = csv.DictReader(run_checked(table, *flags, "--no-intervals", "--format", "csv").splitlines())
        others = ("model", "published", "rewritten", "comparable", "note", "sha256", "rank", "group", "date")
        return {
            row["model"]: {key: float(value) for key, value in row.items() if value and not key.endswith(others)}
            for row in rows
        }

    return run_table


def test_rows_never_merge_different_models(write_summary, read_scores):
    runs = [
        write_summary("supplied", "dpg", 75, weights=None, label="Ours", judge="vlm"),
        write_summary("unnamed", "oneig-alignment", 50),
        write_summary("named", "geneval2", 25, label="Ours"),
        write_summary("first", "geneval2", 50, weights="b", label="Same"),
        write_summary("second", "oneig-alignment", 100, weights="c", label="Same"),
    ]
    assert read_scores(*runs, "--published", "none") == {
        "Ours": {"GenEval 2 GM": 25, "OneIG-Bench Alignment": 50, "DPG-Bench (vlm, 8 prompts)": 75},
        "Same (first)": {"GenEval 2 GM": 50},
        "Same (second)": {"OneIG-Bench Alignment": 100},
    }


def test_columns_never_mix_judges_or_subsets(write_summary, read_scores, run_checked):
    runs = [
        write_summary("a/dpg", "dpg", 25, judge="one"),
        write_summary("b/dpg", "dpg", 50, weights="b", judge="two"),
        write_summary("a/oneig-alignment", "oneig-alignment", 75),
        write_summary("b/oneig-alignment", "oneig-alignment", 100, weights="b", prompts=PROMPTS[:4]),
    ]
    assert read_scores(*runs[:2]) == {"a": {"DPG-Bench (one, 8 prompts)": 25}, "b": {"DPG-Bench (two, 8 prompts)": 50}}
    scores = read_scores("a", "b", "--published", "SDXL")
    assert scores["b"]["OneIG-Bench Alignment (4 prompts)"] == 100
    assert scores["Stable Diffusion XL"] == {"OneIG-Bench Alignment": 68.8}
    markdown = run_checked(table, "a", "b", "--no-intervals")
    assert ("25.00†" in markdown, "100.00†" in markdown, "75.00†" in markdown) == (True, True, False)
    assert "Score (one)" in run_checked(table, runs[0])


def test_model_card_has_one_model_in_its_metadata(write_summary, run_cli, run_checked):
    for name, score in zip(NAMES, [25, 50, 75], strict=True):
        write_summary(f"results/ours/{name}", name, score)
    write_summary("results/other", "oneig-alignment", 100, weights="b")
    flags = ["--card", "card.md", "--published", "none"]
    run_checked(model_card, *flags, "--model", "ours")
    run_checked(model_card, *flags, "--model", "ours", "--check")
    card = ModelCard(Path("card.md").read_text())
    values = {each.dataset_name: each.metric_value for each in reversed(card.data.eval_results)}
    assert values == {"GenEval 2": 25, "OneIG-Bench Alignment": 50}
    assert "### DPG-Bench (" in card.text
    status, _, error = run_cli(model_card, "--card", "new.md", "--results", "results/ours/geneval2", "results/other")
    assert (status, "different models" in error) == (2, True)
