"""The judge's self-check on a real GPU: its margin over rounding, and injected faults in the GPU-only code."""

from dataclasses import replace

import pytest
import torch

from aurora.common.errors import CheckFailed
from geneval2.judges.backends import resolve_judge
from geneval2.judges.packed.self_check import MAX_LOG_DIFFERENCES, measure_log_differences, run_self_check
from geneval2.judges.prompt_encoder import PromptEncoder
from tests.geneval2.test_self_check import GPU_FAULTS, set_streamed


@pytest.fixture(scope="module")
def spec(tiny_judge):
    return resolve_judge(str(tiny_judge), device="cuda", dtype="bfloat16")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_stays_below_half_the_tolerance(spec, dtype, streamed):
    encoder = PromptEncoder(spec)
    for seed in range(3):
        differences = measure_log_differences(replace(spec, dtype=dtype), encoder, streamed, seed)
        print(f"Seed {seed}: {differences}")
        assert max(value / MAX_LOG_DIFFERENCES[name] for name, value in differences.items()) < 0.5


@pytest.mark.parametrize("streamed", [False, True])
def test_self_check_preserves_rng_state_and_frees_memory(spec, monkeypatch, streamed):
    set_streamed(monkeypatch, streamed)
    encoder = PromptEncoder(spec)
    random_state = torch.cuda.get_rng_state()
    run_self_check(spec, encoder)  # The first matmul allocates cuBLAS's workspace, which is never freed.
    allocated_bytes = torch.cuda.memory_allocated()
    run_self_check(spec, encoder)
    assert torch.cuda.memory_allocated() <= allocated_bytes
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_self_check_detects_gpu_faults(spec, monkeypatch, fault):
    inject_fault, streamed, message = GPU_FAULTS[fault]
    inject_fault(monkeypatch)
    set_streamed(monkeypatch, streamed)
    with pytest.raises(CheckFailed, match=f"on cuda {message}"):
        run_self_check(spec, PromptEncoder(spec))
