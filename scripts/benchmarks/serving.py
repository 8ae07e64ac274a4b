"""Compare the reward server under eight clients with the in-process judge, and with `vllm serve` as UniRL uses it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aurora.common.errors import CheckFailed
from aurora.common.memory import release_memory
from benchmarks.judge import JudgeComparison, make_random_requests
from benchmarks.models import write_random_judge
from benchmarks.servers import get_json, make_unirl_item, post_json, start_reward_server, start_vllm_server
from benchmarks.timing import PartConfig, PartResult, Timing, check_difference, time_call
from geneval2.judges import JudgeRequest
from geneval2.judges.answer_rules import format_question
from geneval2.judges.remote.connection import encode_png_base64
from geneval2.prompts.schema import Atom
from geneval2.scores.metrics import geometric_mean

CLIENT_COUNT = 8
TOP_LOGPROBS = 20


class ClientRun(NamedTuple):
    cold_seconds: float
    seconds: float
    replies: list[Any]  # One for each image.


def _run_clients(
    send_request: Callable[[str, Sequence[Atom]], Any],
    warmup_requests: Sequence[JudgeRequest],
    requests: Sequence[JudgeRequest],
) -> ClientRun:
    """Time concurrent clients. Each sends one image per request, and waits for the reply before sending the next."""

    def time_clients(batch: Sequence[JudgeRequest]) -> tuple[float, list[Any]]:
        images = [encode_png_base64(request.image) for request in batch]
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            return time_call(lambda: list(executor.map(send_request, images, [request.atoms for request in batch])))

    cold_seconds, _ = time_clients(warmup_requests)
    return ClientRun(cold_seconds, *time_clients(requests))


def _query_reward_server(url: str, image: str, atoms: Sequence[Atom]) -> float:
    reply = post_json(f"{url}/score", {"requests": [make_unirl_item("a prompt", image, atoms)]}).json()
    return reply["results"][0]["geneval2"]["vqascore"]


def _query_vllm(url: str, image: str, atoms: Sequence[Atom]) -> list[int]:
    """Send an image's questions concurrently as separate chats, as UniRL does. Return their lengths in tokens."""

    def send_question(atom: Atom) -> int:
        content = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
            {"type": "text", "text": format_question(atom)},
        ]
        request = {"model": "judge", "messages": [{"role": "user", "content": content}]}
        settings = {"max_completion_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        response = post_json(f"{url}/v1/chat/completions", request | settings)
        response.raise_for_status()
        return response.json()["usage"]["prompt_tokens"]

    with ThreadPoolExecutor(len(atoms)) as executor:
        return list(executor.map(send_question, atoms))


def _compute_log_difference(comparison: JudgeComparison, rewards: Sequence[float]) -> float:
    scores = iter(comparison.scores)
    expected = [geometric_mean([next(scores) for _ in request.atoms]) for request in comparison.requests]
    return float(abs(np.log(rewards) - np.log(expected)).max())


def _run_vllm_clients(
    config: PartConfig, python: str, warmup_requests: Sequence[JudgeRequest], requests: Sequence[JudgeRequest]
) -> tuple[ClientRun, str]:
    """Return the clients' timing and replies, and vLLM's version."""
    with start_vllm_server(python, write_random_judge(config), config.device) as server:
        client_run = _run_clients(partial(_query_vllm, server.url), warmup_requests, requests)
        return client_run, get_json(f"{server.url}/version")["version"]


def _make_vllm_timing(comparison: JudgeComparison, client_run: ClientRun) -> Timing:
    # A random judge's top 20 tokens rarely include the expected answer, so verify vLLM's inputs instead of its scores.
    count_tokens = comparison.encoder.count_tokens
    if client_run.replies != [[count_tokens(image, atom) for atom in atoms] for image, atoms in comparison.requests]:
        raise CheckFailed("vLLM's prompt lengths differ from the packed judge's, so the workloads aren't the same.")
    label = f"vllm serve, {CLIENT_COUNT} clients, top {TOP_LOGPROBS}"
    return Timing(comparison.workload, label, client_run.seconds, client_run.cold_seconds)


def benchmark_serving(config: PartConfig) -> PartResult:
    """Time each implementation in sequence, so that it has the whole machine. vLLM is skipped if not installed."""
    warmup_requests, requests = make_random_requests(
        config.select_prompts(config.select_size(CLIENT_COUNT, 2 * CLIENT_COUNT, 800)), 256
    )
    judge_directory = write_random_judge(config)
    release_memory()
    vllm = _run_vllm_clients(config, config.vllm_python, warmup_requests, requests) if config.vllm_python else None
    with start_reward_server(judge_directory, "--device", config.device) as server:
        server_run = _run_clients(partial(_query_reward_server, server.url), warmup_requests, requests)
        details: dict[str, Any] = {"batches": get_json(f"{server.url}/health")["batches"] - len(warmup_requests)}
    comparison = JudgeComparison(config, warmup_requests, requests)

    difference = _compute_log_difference(comparison, server_run.replies)
    check_difference("The reward server", difference, comparison.tolerance)
    flops = comparison.timings[0].flops
    label = f"Our server, {CLIENT_COUNT} clients"
    server_timing = Timing(comparison.workload, label, server_run.seconds, server_run.cold_seconds, flops, difference)
    timings = [*comparison.timings, server_timing]
    figures = {"in_process": comparison.seconds / server_run.seconds}
    if vllm:
        vllm_run, version = vllm
        timings.append(_make_vllm_timing(comparison, vllm_run))
        figures["vllm"] = vllm_run.seconds / server_run.seconds
        details["versions"] = {"vllm": version}
    return PartResult(figures, timings, details)
