"""The CUDA branches of the sampler and the trainer on fake tensors, and bfloat16 sampling on a CPU."""

from dataclasses import replace

import pytest
import torch

from aurora.common import devices
from aurora.common.distributed import DistributedContext
from aurora.data.dataset import open_dataset
from aurora.networks.model import Aurora
from aurora.networks.tokenizer import tokenize_prompts
from aurora.sampling.settings import SamplerSettings
from aurora.sampling.solver import generate_seeded_noise, sample_latents
from aurora.training.config import TrainConfig, build_smoke_config
from aurora.training.loop import _is_any_process_signaled
from aurora.training.memory_probe import probe_stage
from aurora.training.run import RuntimeOptions, set_up_training
from aurora.training.stages import JointStage, TextStage
from tests import tiny
from tests.fake_cuda import AMPERE, TURING, fake_cuda

GPUS = [(AMPERE, torch.bfloat16), (TURING, torch.float32)]


def set_up_on_cpu(config, data, directory):
    return set_up_training(
        config, open_dataset(str(data)), directory, RuntimeOptions(compile=False), None, DistributedContext()
    )


def move_to_gpu(setup):
    return replace(setup, model=Aurora(setup.model.config).to("cuda"), world=DistributedContext("cuda"))


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), GPUS)
def test_sampler_never_synchronizes(capability, dtype):
    with fake_cuda(capability) as gpu:
        model = Aurora(tiny.CONFIG).to("cuda")
        ids = torch.ones(3, 8, dtype=torch.long, device="cuda")
        noise = torch.zeros(3, *tiny.CONFIG.denoiser.latent_shape, device="cuda")
        latents = sample_latents(model, ids, ids != 0, noise, SamplerSettings(steps=2))
    assert latents.is_cuda and latents.dtype == torch.float32
    assert set(gpu.matmul_dtypes) == {dtype}
    assert gpu.host_syncs == 0


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), GPUS)
def test_step_synchronizes_once_and_encodes_text_without_cudnn(smoke_run, tmp_path, capability, dtype):
    setup = set_up_on_cpu(build_smoke_config(), smoke_run / "smoke-data", tmp_path / "run")
    with fake_cuda(capability) as gpu:
        text = TextStage(move_to_gpu(setup))
        text.trainer.accumulate_gradients(text.load_batches(0))
        assert {cudnn for _, _, cudnn in gpu.attention_calls} == {False}

        stage = JointStage(move_to_gpu(setup))
        stage.micro_batch_limit = 6
        assert f"on Fake GPU: {str(dtype).removeprefix('torch.')}, uncompiled, micro-batch 6" in probe_stage(stage)
        stage.trainer.global_step = 4
        gpu.host_syncs = 0
        losses = stage.trainer.accumulate_gradients(stage.load_batches(4))
        assert not _is_any_process_signaled(stage.trainer.world, [])
        stage.trainer.apply_gradients(1.0)
    assert {"flow", "alignment", "mlm"} <= set(losses)
    assert gpu.host_syncs == 1
    assert set(gpu.matmul_dtypes) == {dtype}
    assert {cudnn for _, _, cudnn in gpu.attention_calls} == {False, True}  # The denoiser's shapes are fixed.


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "gigabytes"), [(AMPERE, 24), (TURING, 16)])
def test_estimated_micro_batch_fits_gpu_at_full_size(tmp_path, capability, gigabytes):
    setup = set_up_on_cpu(TrainConfig(), tiny.write_real_shards(tmp_path / "data", images=1), tmp_path / "run")
    with fake_cuda(capability, gigabytes) as gpu:
        stage = JointStage(move_to_gpu(setup))
        stage.trainer.probe_update()
        stage.trainer.probe_backward(stage.build_worst_case_batch(stage.micro_batch_size))
    memory_fraction = gpu.peak_bytes / 2**30 / gigabytes
    print(f"A micro-batch of {stage.micro_batch_size} takes {memory_fraction:.0%} of the GPU.")
    assert 0.35 < memory_fraction < 0.9


def test_sampling_in_bfloat16_is_close_to_float32(monkeypatch):
    prompts = ["a cat", "two red cars"]
    noise = generate_seeded_noise(prompts, [0, 1], tiny.CONFIG.denoiser.latent_shape)
    arguments = (
        tiny.build_model(),
        *tokenize_prompts(tiny.build_tokenizer(), prompts, 40),
        noise,
        SamplerSettings(steps=5),
    )
    exact = sample_latents(*arguments)
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: True)
    rounded = sample_latents(*arguments)
    assert rounded.dtype == torch.float32
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.05
