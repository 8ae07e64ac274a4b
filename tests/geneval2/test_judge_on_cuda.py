"""The judge's CUDA branches, without a GPU: devices, dtypes, host syncs and peak memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from geneval2.judges import JudgeRequest
from geneval2.judges.adapters import ADAPTERS
from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.judges.model_files import choose_default_dtype
from geneval2.judges.offload import streaming
from geneval2.judges.offload.loading import load_streamed_model, prepare_resident_model
from geneval2.judges.offload.memory_plan import fits_beside_generator, load_model_config, profile_model
from geneval2.judges.packed.judge import PackedJudge
from geneval2.judges.packed.tree_model import AttentionLayout, TreeModel
from geneval2.judges.plain import PlainJudge
from geneval2.judges.prompt_encoder import PromptEncoder
from tests import tiny
from tests.emulated_cuda import EmulatedCuda, stub_cuda_streams
from tests.fake_cuda import AMPERE, TURING, fake_cuda, mock_cuda_device
from tests.geneval2.test_judges import REQUESTS, compute_log_scores


@pytest.fixture
def gpu(monkeypatch):
    stub_cuda_streams(monkeypatch)
    return EmulatedCuda()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_judge", "qwen2_5_judge"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_streamed_judge_keeps_tensors_on_device(request, gpu, family, dtype, tolerance):
    spec = resolve_judge(str(request.getfixturevalue(family)))
    expected = compute_log_scores(load_judge(spec), REQUESTS)
    encoder = PromptEncoder(spec)
    with gpu:
        model, stream = load_streamed_model(replace(spec, device="cuda", dtype=dtype))
        stream.limit_cache(50_000)
        packed = compute_log_scores(PackedJudge(model, encoder, 10**4, batch_size=2), REQUESTS)
        plain = compute_log_scores(PlainJudge(model, encoder), REQUESTS[:1])
        assert model.device.type == "cuda" and all(map(gpu.is_on_gpu, stream._cache.values())) and stream._cache
    np.testing.assert_allclose(packed, expected, atol=tolerance, rtol=0)
    np.testing.assert_allclose(plain, expected[: len(plain)], atol=tolerance, rtol=0)
    assert len(stream._queued_matmuls) == streaming.MAX_QUEUED_MATMULS
    assert gpu.attention_calls and not any(gpu.attention_calls)  # cuDNN would build a plan for each shape.


def test_background_load_puts_every_tensor_on_device(tiny_judge, gpu):
    spec = resolve_judge(str(tiny_judge))
    expected = compute_log_scores(load_judge(spec), REQUESTS)
    with gpu:
        model = prepare_resident_model(replace(spec, device="cuda"))()()
        assert all(map(gpu.is_on_gpu, [*model.parameters(), *model.buffers()]))
        scores = compute_log_scores(PackedJudge(model, PromptEncoder(spec), 10**4, batch_size=2), REQUESTS)
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("peak_bytes", "fits"), [(2 * 10**9, True), (11 * 10**9, False)])
def test_generator_peak_memory_limits_background_load(tiny_judge, monkeypatch, peak_bytes, fits):
    spec = replace(resolve_judge(str(tiny_judge)), device="cuda")
    monkeypatch.setattr("geneval2.judges.offload.memory_plan.get_free_bytes", lambda device: 10**10)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10**9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: peak_bytes)
    assert fits_beside_generator(spec) == fits


def test_vision_encoder_sync_count_is_constant(tiny_judge, gpu):
    spec = resolve_judge(str(tiny_judge))
    encoder = PromptEncoder(spec)

    def count_calls(image_count, extra_block_copies):
        with gpu:
            model, _ = load_streamed_model(replace(spec, device="cuda"))
            blocks = model.model.visual.blocks
            for _ in range(extra_block_copies):
                blocks.extend(load_streamed_model(replace(spec, device="cuda"))[0].model.visual.blocks)
                for block in blocks:
                    block.attn.config = model.model.visual.config
            judge = PackedJudge(model, encoder, 10**5)
            gpu.host_syncs = 0
            gpu.attention_calls = []
            compute_log_scores(
                judge, [JudgeRequest(tiny.make_image(seed), REQUESTS[0].atoms) for seed in range(image_count)]
            )
        return gpu.host_syncs, len(gpu.attention_calls)

    syncs, calls = count_calls(image_count=1, extra_block_copies=0)
    assert calls == 2 + 2 * 2  # One for each vision block, and two for each text layer.
    assert count_calls(image_count=9, extra_block_copies=2) == (syncs, calls + 4)


@pytest.mark.parametrize(("capability", "dtype"), [(AMPERE, "bfloat16"), (TURING, "float32")])
def test_default_dtype_is_float32_without_native_bfloat16(monkeypatch, capability, dtype):
    mock_cuda_device(monkeypatch, capability)
    assert choose_default_dtype("bfloat16", "cuda") == dtype


@pytest.mark.slow
def test_8b_activations_fit_memory_plan(reference_data):
    """One full batch at the real widths. Depth doesn't change the peak."""
    config = load_model_config(reference_data / "qwen3-vl-8b")
    config.text_config.num_hidden_layers = 2
    config.vision_config.update({"depth": 1, "deepstack_visual_indexes": []})
    image_count = 32
    prefix_length = 69
    tree_length = 187
    token_count = image_count * (prefix_length + tree_length)
    with fake_cuda() as device, torch.no_grad():
        with torch.device("cuda"):
            model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        network = TreeModel(model, ADAPTERS["qwen3_vl"])
        weight_bytes = device.peak_bytes = device.live_bytes
        layout = AttentionLayout.from_trees(
            [prefix_length] * image_count, [np.tri(tree_length, dtype=bool)] * image_count, model.dtype, model.device
        )
        ids = torch.zeros(1, token_count, dtype=torch.long, device="cuda")
        inputs = {"input_ids": ids, "position_ids": ids.expand(3, 1, -1)}
        logits = network.compute_logits(inputs, layout, ids[0, : image_count * 11], lambda _: None)
    planned_bytes = token_count * profile_model(reference_data / "qwen3-vl-8b").activations_per_token * 2
    assert 0.4 * planned_bytes < device.peak_bytes - weight_bytes < planned_bytes
    assert (logits.device.type, set(device.matmul_dtypes), device.host_syncs) == ("cuda", {torch.bfloat16}, 0)
