"""A mock GPU: stubs for torch.cuda's device queries, and fake tensors whose operations are recorded.

Fake tensors have a device, a dtype and a shape, but no values. They raise on an operation that mixes devices.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
TURING = (7, 5)
AMPERE = (8, 0)
MATMUL_OPERATIONS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.linear, aten.conv2d)


def mock_cuda_device(monkeypatch, capability=AMPERE, gigabytes=24, count=1):
    """Make torch.cuda report a working GPU. No tensor can be allocated on it."""
    properties = SimpleNamespace(
        name="Fake GPU", major=capability[0], minor=capability[1], total_memory=gigabytes * 2**30
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr("aurora.common.devices._run_test_kernel", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)


class CudaRecorder(TorchDispatchMode):
    """Records GPU memory use, matmul dtypes, attention calls and host synchronizations."""

    def __init__(self):
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.matmul_dtypes = Counter()
        self.host_syncs = 0
        self.attention_calls = []  # (query shape, key shape, whether cuDNN was enabled) for each call.
        self._storages = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                self._track_storage(tensor.untyped_storage())
                if operation.overloadpacket in MATMUL_OPERATIONS:
                    self.matmul_dtypes[tensor.dtype] += 1
        return result

    def _track_storage(self, storage):
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._untrack_storage, id(storage), storage.nbytes())

    def _untrack_storage(self, key, size):
        self._storages.remove(key)
        self.live_bytes -= size


class _DriverStubs(TorchFunctionMode):
    """Replaces the calls that need values or a real driver."""

    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__bool__) and args[0].is_cuda:
            self.recorder.host_syncs += 1
            return True if function is torch.Tensor.__bool__ else _make_ones(args[0].shape)
        if function is torch.Tensor.cpu and args[0].is_cuda:
            self.recorder.host_syncs += 1
        if function is torch.Tensor.backward:
            return _assign_zero_gradients(args[0])
        if function is F.scaled_dot_product_attention:
            return self._run_attention(*args, **kwargs)
        return function(*args, **kwargs)

    def _run_attention(self, q, k, v, mask=None, **options):
        """Use the memory-efficient kernel, which every GPU supports, because kernel selection queries the driver."""
        self.recorder.attention_calls.append((q.shape, k.shape, torch.backends.cuda.cudnn_sdp_enabled()))
        if torch.is_autocast_enabled("cuda"):
            q, k, v = (x.to(torch.get_autocast_dtype("cuda")) for x in (q, k, v))
        assert q.dtype == k.dtype == v.dtype
        bias = None if mask is None else mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, torch.is_grad_enabled(), **options)[0]


def _make_ones(shape):
    return [_make_ones(shape[1:]) for _ in range(shape[0])] if shape else 1.0


def _assign_zero_gradients(loss):
    """Give each parameter that `loss` depends on a zero gradient. Autograd's engine needs a real CUDA context."""
    pending = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if hasattr(node, "variable") and node.variable.grad is None:
            node.variable.grad = torch.zeros_like(node.variable)


class _HostGenerator(torch.Generator):
    """A CPU generator for any device. A CUDA generator needs the driver, and fake tensors have no random values."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


def _convert_module(module, convert, recurse=True):
    """Replace each parameter with a converted one. Module.to swaps in place, which fails for referenced fakes."""
    for submodule in module.modules():
        for name, parameter in submodule.named_parameters(recurse=False):
            converted = convert(parameter)
            if converted is not parameter:
                setattr(submodule, name, torch.nn.Parameter(converted.detach(), parameter.requires_grad))
        for name, buffer in submodule.named_buffers(recurse=False):
            setattr(submodule, name, convert(buffer))
    return module


def _copy_tensor(tensor, memo):
    """Clone `tensor`. The default deep copy would also copy its FakeTensorMode."""
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


@contextmanager
def fake_cuda(capability=AMPERE, gigabytes=24):
    """Yield a CudaRecorder. Tensors created in the block are fake and can be on "cuda", so build modules in it."""
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    import torch._dynamo as _  # noqa: F401  Optimizers import it, which must happen before the stubs are active.

    recorder = CudaRecorder()
    with pytest.MonkeyPatch.context() as monkeypatch:
        mock_cuda_device(monkeypatch, capability, gigabytes)
        monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
        monkeypatch.setattr(torch, "Generator", _HostGenerator)
        monkeypatch.setattr(torch.nn.Module, "_apply", _convert_module)
        monkeypatch.setattr(FakeTensor, "tolist", torch.Tensor.tolist)  # FakeTensor's syncs once per element.
        monkeypatch.setattr(FakeTensor, "__deepcopy__", _copy_tensor)
        with FakeTensorMode(allow_non_fake_inputs=True), recorder, _DriverStubs(recorder):
            yield recorder
