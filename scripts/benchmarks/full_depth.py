"""Compare the full 8B judge, streamed under a memory cap, with the official script."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from aurora.common.memory import release_memory
from benchmarks.flops import compute_judge_cost
from benchmarks.judge import TOLERANCES, make_random_requests, score_one_by_one, select_typical_prompts
from benchmarks.memory import PeakMemory
from benchmarks.models import write_random_judge
from benchmarks.timing import OPTIMIZED_LABEL, PartConfig, PartResult, Timing, check_difference, time_call
from geneval2.judges import JudgeRequest
from geneval2.judges.backends import resolve_judge
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.offload.memory_plan import load_model_config
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.judges.spec import JudgeSpec

MEMORY_CAP_GB = 4
OFFLOAD_BUDGET = "6GB"


def _time_streamed_judge(spec: JudgeSpec, requests: Sequence[JudgeRequest]) -> tuple[Timing, list[list[float]], float]:
    """Time loading, the self-check, judging and caching. Return the timing, the scores and the peak memory in GB."""
    release_memory()  # This process may have just written the random judge, which must not count toward the peak.
    if spec.device != "cpu":
        torch.cuda.reset_peak_memory_stats(spec.device)
    with tempfile.TemporaryDirectory() as directory, PeakMemory(os.getpid()) as memory:
        items = [
            ImageQuestions(Path(directory, f"{index}.png"), request.atoms) for index, request in enumerate(requests)
        ]
        for item, request in zip(items, requests, strict=True):
            request.image.save(item.path)
        seconds, answers = time_call(CachedJudge(spec).score, Path(directory), items)
    peak = memory.peak_bytes if spec.device == "cpu" else torch.cuda.max_memory_reserved(spec.device)
    release_memory()
    question_count = sum(len(request.atoms) for request in requests)
    workload = f"Judge {len(requests)} images at {requests[0].image.width}², {question_count} questions, full depth"
    model_config = load_model_config(spec.model_directory)
    flops = compute_judge_cost(model_config, PromptEncoder(spec), requests, packed=True).flops
    scores = [[answer.probability for answer in image_answers] for image_answers in answers]
    return Timing(workload, f"{OPTIMIZED_LABEL}, in {MEMORY_CAP_GB} GB", seconds, flops=flops), scores, peak / 1e9


def _time_official_script(
    label: str, spec: JudgeSpec, requests: Sequence[JudgeRequest], expected_scores: list[float], **load_options: Any
) -> Timing:
    """Time the official loop, excluding model loading, and verify its scores."""
    model = AutoModelForImageTextToText.from_pretrained(spec.model_directory, **load_options)
    for parameter in model.parameters():
        parameter.sum()  # Reads the memory-mapped weights into memory.
    seconds, scores = time_call(score_one_by_one, model, PromptEncoder(spec), requests)
    difference = float(abs(np.log(scores) - np.log(expected_scores)).max())
    check_difference(label, difference, TOLERANCES[model.dtype])
    del model
    release_memory()
    workload = f"Judge {len(requests)} of those questions"
    return Timing(workload, label, seconds, difference=difference)


def benchmark_small_images(config: PartConfig) -> PartResult:
    """The official script runs in bfloat16 on a GPU. On a CPU, which may emulate that, it is offloaded in float32."""
    spec = _resolve_streamed_judge(config)
    prompts = config.select_prompts(200) if config.is_gpu and not config.small else select_typical_prompts(config)
    _, requests = make_random_requests(prompts, 256)
    streamed_timing, scores, gigabytes = _time_streamed_judge(spec, requests)
    seconds_per_question = streamed_timing.seconds / sum(map(len, scores))

    baseline_count = config.select_size(2, 1, 3)
    questions = [JudgeRequest(request.image, request.atoms[-1:]) for request in requests[:baseline_count]]
    expected = [image_scores[-1] for image_scores in scores[:baseline_count]]
    if config.is_gpu:
        label = "The official script, in bfloat16"
        baseline = _time_official_script(
            label, spec, questions, expected, dtype=torch.bfloat16, device_map=config.device
        )
    else:
        with tempfile.TemporaryDirectory(dir=config.work_directory) as directory:
            offloading = {"device_map": "auto", "max_memory": {"cpu": OFFLOAD_BUDGET}, "offload_folder": directory}
            label = "The official script, offloaded in float32"
            baseline = _time_official_script(label, spec, questions, expected, dtype=torch.float32, **offloading)

    speedup = baseline.seconds / baseline_count / seconds_per_question
    return PartResult({"official": speedup, "gigabytes": gigabytes}, [streamed_timing, baseline])


def benchmark_large_images(config: PartConfig) -> PartResult:
    _, requests = make_random_requests(select_typical_prompts(config)[:1], config.select_size(320, 1024, 1024))
    streamed_timing, _, gigabytes = _time_streamed_judge(_resolve_streamed_judge(config), requests)
    return PartResult({"gigabytes": gigabytes}, [streamed_timing])


def _resolve_streamed_judge(config: PartConfig) -> JudgeSpec:
    directory = write_random_judge(config, "tiny" if config.small else "full")
    return resolve_judge(str(directory), device=config.device, memory=MEMORY_CAP_GB)
