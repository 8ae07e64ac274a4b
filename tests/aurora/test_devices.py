"""Choosing the device, its dtype, and its matmul library."""

import copy

import pytest
import torch

from aurora.common import devices, matmul
from aurora.common.devices import choose_device, get_compute_dtype, resolve_device
from aurora.common.distributed import init_distributed
from aurora.common.errors import InputError
from aurora.common.matmul import use_onednn
from tests.fake_cuda import AMPERE, TURING, mock_cuda_device


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    """No device file and no nvidia-smi, until a test writes one in `tmp_path`."""
    monkeypatch.setattr(devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    mock_cuda_device(monkeypatch, count=0)


def fail_cuda_init(monkeypatch, message):
    def raise_error():
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "init", raise_error)


def test_cpu_is_the_default_without_a_gpu(no_driver):
    assert choose_device() == "cpu"
    with pytest.raises(InputError, match="No device 'cuda': torch sees 0 GPUs"):
        choose_device("cuda")


def test_gpu_is_the_default_and_can_be_named(monkeypatch):
    mock_cuda_device(monkeypatch, count=2)
    assert choose_device() == "cuda"
    assert choose_device(torch.device("cuda", 1)) == "cuda:1"
    with pytest.raises(InputError, match="torch sees 2 GPUs"):
        choose_device("cuda:2")


@pytest.mark.parametrize("name", ["gpu", "", "cuda:", "cuda:01", "cuda:-1", "mps"])
def test_invalid_device_name_is_rejected(name):
    with pytest.raises(InputError, match="use cpu, cuda or cuda:N"):
        choose_device(name)


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0"])
def test_old_driver_stops_the_run(monkeypatch, name):
    mock_cuda_device(monkeypatch)
    fail_cuda_init(monkeypatch, "The NVIDIA driver on your system is too old (found version 12040).")
    with pytest.raises(InputError, match=r"(?s)found version 12040.*Update the driver.*--device cpu"):
        choose_device(name)


@pytest.mark.parametrize("file_name", ["nvidia0", "nvidia-smi"])
def test_cpu_only_torch_with_a_gpu_stops_the_run(no_driver, monkeypatch, tmp_path, file_name):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert choose_device() == "cpu"
    (tmp_path / file_name).write_text("#!/bin/sh\necho 'GPU 0: Fake GPU'\n")
    (tmp_path / file_name).chmod(0o700)
    with pytest.raises(InputError, match=r"(?s)built without CUDA.*--device cpu"):
        choose_device()


def test_nvidia_smi_without_a_gpu_selects_the_cpu(no_driver, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'No devices were found'\nexit 6\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    assert choose_device() == "cpu"


def test_invalid_cuda_visible_devices_is_named(no_driver, monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    fail_cuda_init(monkeypatch, "No CUDA GPUs are available")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES=7"):
        choose_device()


def test_failed_kernel_launch_stops_the_run(monkeypatch):
    def launch_kernel(device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nDebugging advice")

    mock_cuda_device(monkeypatch)
    monkeypatch.setattr(devices, "_run_test_kernel", launch_kernel)
    with pytest.raises(InputError, match=r"(?s)Fake GPU: CUDA error: no kernel image.*install one.*--device cpu"):
        choose_device()


def test_resolve_device_validates_the_gpu_without_running_a_kernel(monkeypatch):
    mock_cuda_device(monkeypatch, count=2)
    monkeypatch.setattr(devices, "_run_test_kernel", lambda device: pytest.fail("a CUDA context was created"))
    assert resolve_device(None) == "cuda"
    with pytest.raises(InputError, match="torch sees 2 GPUs"):
        resolve_device("cuda:2")


def test_torchrun_rank_tests_only_its_gpu(monkeypatch):
    tested_devices = []
    mock_cuda_device(monkeypatch, count=2)
    monkeypatch.setattr(devices, "_run_test_kernel", tested_devices.append)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match="torchrun didn't start"), init_distributed(None):
        pass
    assert tested_devices == ["cuda:1"]


def test_cpu_never_initializes_cuda(monkeypatch):
    for name in ("init", "is_available", "device_count", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("CUDA was touched"))
    assert choose_device("cpu") == choose_device(torch.device("cpu")) == "cpu"
    assert get_compute_dtype("cpu") == torch.float32
    for value in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert choose_device() == "cpu"
        with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES hides"):
            choose_device("cuda")


@pytest.mark.parametrize(("capability", "dtype"), [(TURING, torch.float32), (AMPERE, torch.bfloat16)])
def test_bfloat16_starts_with_ampere(monkeypatch, capability, dtype):
    mock_cuda_device(monkeypatch, capability)
    assert get_compute_dtype("cuda") == dtype


def test_onednn_layers_match_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr("aurora.common.matmul._is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Linear(5, 4, bias=False))
    optimized = copy.deepcopy(plain)
    use_onednn([optimized])
    results = []
    for network in (plain, torch.compile(optimized, backend="aot_eager", fullgraph=True)):
        inputs = torch.linspace(-1, 1, 36).view(2, 3, 6).requires_grad_()
        with torch.profiler.profile() as profile:
            outputs = network(inputs)
            outputs.square().sum().backward()
        results.append([outputs, inputs.grad, *(parameter.grad for parameter in network.parameters())])
    assert "aurora::linear" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("capability", "expected"), [("AVX512", True), ("AVX2", False), ("DEFAULT", False)])
def test_amd_cpu_uses_onednn_only_with_avx512(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert matmul._is_amd_with_avx512.__wrapped__() == expected
