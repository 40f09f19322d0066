"""Runs the accelerators' code on PyTorch's CPU device, with mocks for what only a GPU has.

`ortcore check tests/pytorch/standin.py:rocm` checks the ROCm provider in this way.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from ortcore_torch import RocmProvider, _accelerator, _gpu_backend
from ortcore_torch._hardware import AMD

# As AMD's, but for DLPack, whose types must be ones that this build of PyTorch can import.
VENDOR = AMD._replace(dlpack_type=1, pinned_dlpack_type=None)
CALLS = []
"""What the mocks were asked to do, in order."""


class Stream:
    current = None

    def __init__(self, *place, handle=4096):
        self.native_handle = handle

    def __enter__(self):
        Stream.current = self

    def __exit__(self, *exception):
        Stream.current = None

    def synchronize(self):
        pass


class Graph:
    """Records PyTorch's calls, and repeats them on the same memory, as a real graph does."""

    def __init__(self):
        self.calls = []

    def replay(self):
        CALLS.append("replay")
        for function, arguments, keywords, result in self.calls:
            fresh = function(*arguments, **keywords)
            if isinstance(result, torch.Tensor) and fresh.data_ptr() != result.data_ptr():
                result.copy_(fresh)


class Capture(torch.overrides.TorchFunctionMode):
    def __init__(self, graph, stream, capture_error_mode):
        CALLS.append("capture")
        self.graph = graph

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        assert name not in ("cpu", "item", "__bool__", "__dlpack__"), f"{name} waits for the GPU"
        result = function(*arguments, **keywords or {})
        self.graph.calls.append((function, arguments, keywords or {}, result))
        return result


def miopen_convolution(x, w, bias, padding, strides, dilations, groups, benchmark, deterministic):
    CALLS.append(("miopen", benchmark))
    return torch.nn.functional.conv2d(x, w, bias, strides, padding, dilations, groups)


def cudnn_convolution(x, w, padding, strides, dilations, groups, benchmark, deterministic, tf32):
    CALLS.append(("cudnn", tf32))
    return torch.nn.functional.conv2d(x, w, None, strides, padding, dilations, groups)


def tunable(settings):
    def setter(name):
        return lambda value: settings.update({name: value})

    return SimpleNamespace(
        settings=settings,
        enable=setter("enabled"),
        tuning_enable=setter("tuning"),
        set_max_tuning_duration=setter("ms"),
        is_enabled=lambda: settings["enabled"],
        tuning_is_enabled=lambda: settings["tuning"],
        get_max_tuning_duration=lambda: settings["ms"],
    )


def mocks():
    """Return a stack that has patched PyTorch, and that undoes that when it is closed."""
    empty, stack = torch.empty, contextlib.ExitStack()
    patches = {
        torch: {
            "Stream": Stream,
            "empty": lambda *sizes, pin_memory=False, **others: empty(*sizes, **others),
            "miopen_convolution": miopen_convolution,
            "cudnn_convolution": cudnn_convolution,
        },
        torch.accelerator: {
            "current_accelerator": lambda: torch.device("cpu"),
            "device_count": lambda: 1,
            "current_stream": Stream,
            "synchronize": lambda device: None,
            "empty_cache": lambda: None,
            "empty_host_cache": lambda: None,
        },
        torch.cuda: {
            "Stream": Stream,
            "ExternalStream": lambda handle, place: Stream(handle=handle),
            "default_stream": lambda place: Stream(handle=0),
            "CUDAGraph": Graph,
            "graph": Capture,
            "tunable": tunable({"enabled": False, "tuning": True, "ms": 30}),
        },
        _gpu_backend: {"AMD": VENDOR},
    }
    for target, names in patches.items():
        stack.enter_context(mock.patch.multiple(target, **names))
    return stack


class Rocm(RocmProvider):
    def __init__(self, vendor=VENDOR):
        self._vendor = vendor

    def devices(self):
        return [_accelerator.Accelerator("cpu", 0, self._vendor)]


def rocm():
    provider = Rocm()
    provider.mocks = mocks()
    return provider
