"""Run the speed benchmark's parts on tiny models, so that they work on first use on a GPU. No timing is asserted."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import check_bfloat16
import check_gpu
from aurora.common.errors import CheckFailed
from benchmarks import commands, full_depth, job, judge, page, sampling, serving, training
from benchmarks.flops import compute_judge_cost
from benchmarks.timing import PartConfig, PartResult, Timing, count_flops
from geneval2.judges import Answer, JudgeRequest
from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

PARTS = {
    "full": full_depth.benchmark_small_images,
    "judge": judge.benchmark_small_images,
    "judge-1024": judge.benchmark_large_images,
    "sampling": sampling.benchmark_sampling,
    "training": training.benchmark_training,
}


@pytest.fixture(scope="module")
def part_config(reference_data, official_prompts, tmp_path_factory):
    return PartConfig("cpu", True, official_prompts, reference_data / "qwen3-vl-8b", tmp_path_factory.mktemp("work"))


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_baselines_match_optimized_outputs(part_config, part):
    optimized, *baselines = PARTS[part](part_config).timings
    assert optimized.implementation.startswith("Ours")
    assert len(baselines) == (2 if part == "judge" else 1)
    for baseline in baselines:
        assert baseline.difference < 1e-4


@pytest.mark.exhaustive
def test_job_times_each_stage_cold_and_warm(part_config):
    result = job.benchmark_job(part_config)
    for cache_state in ("cold", "warm"):
        assert len(result.details["stages"][cache_state]) == 6
        assert result.figures[cache_state] == sum(result.details["stages"][cache_state].values())
        assert any(line.startswith("Generating 4 images") for line in result.details["plan_lines"][cache_state])


@pytest.mark.exhaustive
def test_tools_part_runs_each_command(part_config):
    result = commands.benchmark_tools(part_config)
    assert result.figures == {"small": max(result.details["seconds"]["small"].values())}


@pytest.mark.slow
def test_large_image_part_reports_peak_memory(part_config):
    assert full_depth.benchmark_large_images(part_config).figures["gigabytes"] > 0.1


@pytest.mark.slow
def test_baseline_with_different_outputs_fails(part_config, monkeypatch):
    monkeypatch.setattr(judge, "score_padded_batches", lambda *arguments: judge.score_one_by_one(*arguments)[::-1])
    with pytest.raises(CheckFailed, match="left-padded batch per image: outputs differ"):
        judge.benchmark_small_images(part_config)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_flop_formula_matches_counter(tiny_judge, official_prompts, packed):
    spec = resolve_judge(str(tiny_judge))
    loaded_judge = load_judge(spec)
    encoder = PromptEncoder(spec)
    requests = [JudgeRequest(tiny.make_image(0, (128, 128)), official_prompts[0].atoms)]
    if packed:
        counted = count_flops(lambda: judge.score_packed(loaded_judge, requests))
    else:
        counted = count_flops(lambda: judge.score_one_by_one(loaded_judge.model, encoder, requests))
    expected = compute_judge_cost(loaded_judge.model.config, encoder, requests, packed).flops
    assert 1 <= counted / expected < 1.25  # The counter includes masked attention.


def test_timings_table_reads_part_record():
    record = PartResult({}, [Timing("A workload", "A baseline", 2.0, flops=1e11)]).to_record()
    table = page.build_timings_table([record | {"matrix_rate": 1e11}])
    assert table.rows == [["A workload", "A baseline", "2.0", "50%", ""]]


def test_page_marks_missed_and_unmeasured_targets():
    Path("docs").mkdir()
    names = ("cpu", "gpu", "arithmetic")
    page.PAGE_PATH.write_text("".join(f"<!-- geneval2:{name} -->\n<!-- /geneval2:{name} -->\n" for name in names))
    machine = {"device": "cpu", "machine": "A CPU", "threads": 2, "versions": {"torch": "2", "transformers": "5"}}
    record = {"figures": {"time": 12, "memory": 1.1}, "timings": [], "details": {}, "matrix_rate": 1e11}
    (page.RECORDS_DIRECTORY / "cpu").mkdir(parents=True)
    (page.RECORDS_DIRECTORY / "cpu/scale.json").write_text(json.dumps(record | machine))
    page.refresh_page()
    for cells in ("| 12× (missed) | ≤ 11× |", "| 1.1× | ≤ 1.25× |", "| vllm | Speedup over vLLM ≥ 1.25× |"):
        assert cells in page.PAGE_PATH.read_text()


@pytest.mark.exhaustive
def test_reward_server_and_vllm_get_the_same_workload(part_config, vllm_python):
    result = serving.benchmark_serving(replace(part_config, vllm_python=vllm_python))
    assert set(result.figures) == {target.figure for target in page.GPU_TARGETS if target.part == "serve"}
    assert len(result.timings) == 3
    assert result.timings[1].difference < 1e-4


def test_gpu_check_continues_after_failure_and_timeout(run_cli, monkeypatch, prompt_file, tiny_judge):
    programs = {
        "judge": "raise SystemExit('outputs differ')",
        "job": "import time; time.sleep(60)",
        "sampling": "",
        "training": "import time; time.sleep(60)",
        "full": "",
    }
    monkeypatch.setattr(check_gpu, "build_command", lambda step, *_: [sys.executable, "-Sc", programs[step]])
    monkeypatch.setattr(check_gpu, "EXIT_SECONDS", 0)
    monkeypatch.setattr(check_gpu, "TIMEOUT_FRACTIONS", {"job": 0.1, "training": 1})
    inputs = ["--benchmark-data", prompt_file, "--judge-files", tiny_judge]
    status, _, err = run_cli(check_gpu, "--small", "--minutes", 0.03, "--steps", *programs, *inputs)
    assert status == 1
    assert "judge failed; job timed out." in err
    summary = Path("runs/gpu-check/summary.md").read_text()
    for text in ("outputs differ", "| sampling | passed |", "steps training full"):
        assert text in summary


def test_gpu_check_timeout_kills_descendants_in_other_sessions(tmp_path):
    program = "import subprocess as s; p = s.Popen(['sleep', '60'], start_new_session=True); print(p.pid); p.wait()"
    assert check_gpu.run_with_timeout([sys.executable, "-Suc", program], tmp_path / "log", 1) is None
    with suppress(psutil.NoSuchProcess):
        descendant = psutil.Process(int((tmp_path / "log").read_text()))
        with suppress(psutil.TimeoutExpired):  # A container's init process may never reap it.
            descendant.wait(0.5)
        assert descendant.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("flag", ["--benchmark-data", "--judge-files"])
def test_gpu_check_names_the_flag_of_a_missing_input(run_cli, prompt_file, tiny_judge, flag):
    inputs = {"--benchmark-data": prompt_file, "--judge-files": tiny_judge, flag: "absent"}
    status, _, err = run_cli(check_gpu, *(f"{name}={value}" for name, value in inputs.items()))
    assert status == 2
    assert flag in err


def test_emulated_bfloat16_matches_native_layers():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 2, stride=2), torch.nn.Flatten(), torch.nn.Linear(32, 16))
    inputs = torch.randn(4, 3, 4, 4).bfloat16()
    expected = model.bfloat16()(inputs)
    with check_bfloat16.emulate_bfloat16_matmul():
        torch.testing.assert_close(model(inputs), expected, atol=0.01, rtol=0.016)


def test_bfloat16_comparison_reports_paired_difference_and_flips():
    prompts = generate_prompts(4)
    float32 = [[Answer(0.51, "Yes")] * len(prompt.atoms) for prompt in prompts]
    bfloat16 = [[Answer(0.49, "No")] * len(prompts[0].atoms), *float32[1:]]
    for metric in check_bfloat16.compare_metrics(prompts, float32, bfloat16).values():
        difference = metric["difference"]
        assert difference["low"] < difference["value"] == pytest.approx(-0.5)
    questions = check_bfloat16.compare_questions(float32, bfloat16)
    assert questions["flips_across_one_half"] == questions["greedy_answer_flips"] == len(prompts[0].atoms)
    assert questions["max_difference"] == pytest.approx(0.02)
