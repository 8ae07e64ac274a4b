"""The packed judge's self-check: it passes despite rounding, and stops a run on each injected fault."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aurora.common.errors import CheckFailed
from geneval2.judges.adapters.qwen import QwenVLAdapter
from geneval2.judges.answer_rules import DEMO_JUDGE
from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.judges.offload.streaming import WeightStream
from geneval2.judges.packed import self_check, tree_model
from geneval2.judges.packed.self_check import MAX_LOG_DIFFERENCES, measure_log_differences, run_self_check
from geneval2.judges.prompt_encoder import PromptEncoder
from tests.emulated_cuda import EmulatedCuda, stub_cuda_streams


def compute_sequential_positions(prefix, tree):
    length = len(prefix.input_ids)
    return torch.tensor([*range(length), *np.add(length, tree.depths)]).expand(3, -1)


def drop_deepstack_features(adapter, model):
    QwenVLAdapter.optimize_vision_encoder(adapter, model)
    for merger in model.model.visual.deepstack_merger_list:
        merger.register_forward_hook(lambda _, __, features: 0 * features)


# The attribute of geneval2.judges that each fault replaces, and its replacement.
FAULTS = {
    "1-D positions": ("packed.inputs.compute_position_ids", compute_sequential_positions),
    "attention across questions": (
        "packed.tree_model.TokenTree.build_attention_mask",
        lambda tree: np.tri(len(tree.tokens), dtype=bool),
    ),
    "dropped deepstack features": ("adapters.qwen.Qwen3VLAdapter.optimize_vision_encoder", drop_deepstack_features),
    "attention across images": ("adapters.qwen._read_segment_lengths", lambda boundaries: [int(boundaries[-1])]),
}


@pytest.fixture
def official_architecture(reference_data, tiny_judge):
    """The 8B's config and processor. The self-check needs no weights."""
    spec = replace(resolve_judge(str(tiny_judge)), model_directory=reference_data / "qwen3-vl-8b")
    return spec, PromptEncoder(spec)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_self_check_detects_faults_in_any_dtype(tiny_judge, monkeypatch, dtype, fault):
    monkeypatch.setattr(f"geneval2.judges.{FAULTS[fault][0]}", FAULTS[fault][1])
    with pytest.raises(CheckFailed, match="--backend plain"):
        load_judge(resolve_judge(str(tiny_judge), dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_exceed_self_check_tolerance_tenfold(official_architecture, monkeypatch, fault):
    monkeypatch.setattr(f"geneval2.judges.{FAULTS[fault][0]}", FAULTS[fault][1])
    monkeypatch.setitem(MAX_LOG_DIFFERENCES, "float32", 10 * MAX_LOG_DIFFERENCES["float32"])
    with pytest.raises(CheckFailed, match="self-check"):
        run_self_check(*official_architecture)


def test_self_check_ignores_caller_precision(official_architecture, monkeypatch):
    spec, encoder = official_architecture
    monkeypatch.setitem(MAX_LOG_DIFFERENCES, "float32", MAX_LOG_DIFFERENCES["float32"] / 30)
    with torch.backends.mkldnn.flags(True, allow_tf32=None, fp32_precision="bf16"), torch.autocast("cpu"):
        run_self_check(replace(spec, dtype="bfloat16"), encoder)
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def inject_norm_fault(monkeypatch):
    """Make the GPU's fused norms lose their weights."""
    optimize_for_gpu = tree_model._optimize_for_gpu

    def drop_norm_weights(decoder):
        optimize_for_gpu(decoder)
        for module in decoder.modules():
            if isinstance(module, torch.nn.RMSNorm):
                module.weight = None

    monkeypatch.setattr(tree_model, "_optimize_for_gpu", drop_norm_weights)


def inject_attention_fault(monkeypatch):
    """Make the half-precision attention kernel ignore its mask."""
    attend = F.scaled_dot_product_attention

    def ignore_mask(query, key, value, attn_mask=None, **options):
        return attend(query, key, value, attn_mask if query.dtype == torch.float32 else None, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", ignore_mask)


def inject_copy_fault(monkeypatch):
    """Make the copy stream deliver each chunk before its last row has arrived."""
    fetch_chunk = WeightStream._fetch_chunk

    def fetch_partially(stream, chunk):
        rows = fetch_chunk(stream, chunk)
        if stream._copy_stream is not None:
            rows[-1] = 0
        return rows

    monkeypatch.setattr(WeightStream, "_fetch_chunk", fetch_partially)


# How to inject each fault, whether the judge is streamed, and the comparison that must fail.
GPU_FAULTS = {
    "fused norm": (inject_norm_fault, False, "in float32, the packed"),
    "half-precision attention": (inject_attention_fault, False, "in bfloat16, the packed"),
    "copy stream": (inject_copy_fault, True, "in float32, the streamed"),
}


def set_streamed(monkeypatch, streamed):
    monkeypatch.setattr(self_check, "plan_memory", lambda spec: SimpleNamespace(streamed=streamed))


@pytest.fixture
def run_on_emulated_gpu(tiny_judge, monkeypatch):
    spec = replace(resolve_judge(str(tiny_judge)), device="cuda", dtype="bfloat16")
    encoder = PromptEncoder(spec)
    stub_cuda_streams(monkeypatch)

    def run_check(streamed):
        set_streamed(monkeypatch, streamed)
        with EmulatedCuda() as gpu:
            run_self_check(spec, encoder)
        return gpu

    return run_check


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_self_check_passes_on_gpu_without_changing_rng_state(run_on_emulated_gpu, streamed):
    random_state = torch.get_rng_state()
    assert run_on_emulated_gpu(streamed).attention_calls
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_self_check_detects_gpu_faults(run_on_emulated_gpu, monkeypatch, fault):
    inject_fault, streamed, message = GPU_FAULTS[fault]
    inject_fault(monkeypatch)
    with pytest.raises(CheckFailed, match=f"on cuda {message}"):
        run_on_emulated_gpu(streamed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["Qwen3-VL", "Qwen2.5-VL", "SmolVLM"])
def test_rounding_stays_far_below_tolerance(request, family, dtype):
    if family == "Qwen3-VL":
        spec, encoder = request.getfixturevalue("official_architecture")
    else:
        spec = resolve_judge(DEMO_JUDGE if family == "SmolVLM" else str(request.getfixturevalue("qwen2_5_judge")))
        encoder = PromptEncoder(spec)
    results = [measure_log_differences(replace(spec, dtype=dtype), encoder, False, seed) for seed in range(8)]
    for name in ("float32", dtype):
        differences = [result[name] for result in results]
        print(f"{family} in {name}, by seed:", *(f"{difference:.1e}" for difference in differences))
        assert max(differences) < MAX_LOG_DIFFERENCES[name] / 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_gpu_faults_exceed_tolerance_on_official_architecture(official_architecture, monkeypatch, fault):
    spec, encoder = official_architecture
    inject_fault, streamed, _ = GPU_FAULTS[fault]
    inject_fault(monkeypatch)
    stub_cuda_streams(monkeypatch)
    with EmulatedCuda():
        differences = measure_log_differences(replace(spec, device="cuda", dtype="bfloat16"), encoder, streamed)
    print(f"{fault}: {differences}")
    assert max(value / MAX_LOG_DIFFERENCES[name] for name, value in differences.items()) > 2
