"""An emulated GPU: CPU tensors that report "cuda" as their device.

Fake tensors have no values, and transformers' vision models branch on values. These tensors have values, so a
whole judge runs on them. An operation that mixes devices raises, and each host synchronization is counted. A
non-blocking copy to the host holds zeros until an event that was recorded after it is synchronized.
"""

import weakref
from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
HOST_READS = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.cpu, Tensor.nonzero)
INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_queued_copies = []  # The destination and source of each non-blocking copy to the host since the last event.


class EmulatedCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.host_syncs = 0
        self.attention_calls = []  # Whether cuDNN was enabled, for each call.
        self._storages = weakref.WeakValueDictionary()

    def is_on_gpu(self, tensor):
        return id(tensor.untyped_storage()) in self._storages

    def _mark_on_gpu(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = [self.is_on_gpu(tensor) for tensor in tensors]
        if function == Tensor.device.__get__ and on_gpu[0]:
            return CUDA
        if function == Tensor.is_cuda.__get__:
            return on_gpu[0]
        if function is Tensor.pin_memory:
            return args[0].clone()
        if function is Tensor.to:
            return self._move_tensor(*args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            return self._mark_on_gpu(function(*args, **kwargs | {"device": "cpu"}))
        if not any(on_gpu):
            return function(*args, **kwargs)

        has_host_input = any(
            not is_gpu_tensor and tensor.ndim for tensor, is_gpu_tensor in zip(tensors, on_gpu, strict=True)
        )
        is_indexing = function in INDEXING and on_gpu[0]
        assert is_indexing or not has_host_input, f"{function} mixes devices"
        if function in HOST_READS or (is_indexing and any(tensor.dtype == torch.bool for tensor in tensors[1:])):
            self.host_syncs += 1
        if function is F.scaled_dot_product_attention:
            self.attention_calls.append(torch.backends.cuda.cudnn_sdp_enabled())
        return args[0].clone() if function is Tensor.cpu else self._mark_on_gpu(function(*args, **kwargs))

    def _move_tensor(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = self.is_on_gpu(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != self.is_on_gpu(tensor))
        if non_blocking and self.is_on_gpu(tensor) and not to_gpu:
            _queued_copies.append((moved.numpy(), moved.numpy().copy()))
            moved.zero_()
        return self._mark_on_gpu(moved) if to_gpu else moved


class _Event:
    def __init__(self):
        self._copies = _queued_copies.copy()
        _queued_copies.clear()

    def synchronize(self):
        for destination, source in self._copies:
            destination[...] = source


class _SynchronousStream:
    def __init__(self, device):
        pass

    def synchronize(self):
        pass

    def record_event(self):
        return _Event()


def stub_cuda_streams(monkeypatch):
    """Make streams synchronous. Weights are read on the calling thread, because a torch mode is thread-local."""

    def run_synchronously(function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

    monkeypatch.setattr(torch.cuda, "Stream", _SynchronousStream)
    monkeypatch.setattr(torch.cuda, "current_stream", _SynchronousStream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    reader = SimpleNamespace(submit=run_synchronously)
    monkeypatch.setattr("geneval2.judges.offload.streaming.create_device_thread", lambda device: reader)
