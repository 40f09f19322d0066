"""Runs the accelerators' code on PyTorch's CPU device, with mocks for what only a GPU has.

`ortcore check tests/pytorch/standin.py:rocm` checks the ROCm provider in this way.
"""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import torch

from ortcore_torch import RocmProvider, _accelerator, _gpu_backend
from ortcore_torch._hardware import AMD

# As AMD's, but for DLPack, whose types must be ones that this build of PyTorch can import.
VENDOR = AMD._replace(dlpack_type=1, pinned_dlpack_type=None)
CALLS = []
"""What the mocks were asked to do, in order."""
# These wait for a GPU, or copy to it from pageable memory. A capture allows neither.
_WAITING = {"cpu", "item", "tolist", "nonzero", "tensor", "__bool__", "__int__", "__dlpack__"}


class Stream:
    current = None

    def __init__(self, *place, handle=4096, priority=0):
        self.native_handle, self.priority, self._user = handle, priority, None

    def __enter__(self):
        # PyTorch keeps the stream to go back to in this object, so threads cannot share it.
        assert self._user is None, "the stream is entered twice"
        Stream.current, self._user = self, threading.get_ident()

    def __exit__(self, *exception):
        Stream.current = self._user = None

    def synchronize(self):
        pass


class Graph:
    """Records PyTorch's calls, and repeats them on the same memory, as a real graph does."""

    def __init__(self):
        self.calls = None

    def replay(self):
        CALLS.append("replay")
        for function, arguments, keywords, result in self.calls:
            fresh = function(*arguments, **keywords)
            if isinstance(result, torch.Tensor) and fresh.data_ptr() != result.data_ptr():
                result.copy_(fresh)


class Capture(torch.overrides.TorchFunctionMode):
    def __init__(self, graph, stream, capture_error_mode):
        CALLS.append("capture")
        assert graph.calls is None, "a graph can be captured only once, even if that failed"
        assert stream.priority, "sessions' streams come from the same pool"
        self.graph, graph.calls = graph, []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        uploads = name in ("asarray", "as_tensor") and not torch.is_tensor(arguments[0])
        assert not uploads, f"{name} copies from the host"
        assert name not in _WAITING, f"{name} waits for the GPU"
        result = function(*arguments, **keywords or {})
        self.graph.calls.append((function, arguments, keywords or {}, result))
        return result


def miopen_convolution(x, w, bias, padding, strides, dilations, groups, benchmark, deterministic):
    CALLS.append(("miopen", benchmark))
    return torch.convolution(x, w, bias, strides, padding, dilations, False, [0], groups)


def cudnn_convolution(x, w, padding, strides, dilations, groups, benchmark, deterministic, tf32):
    CALLS.append(("cudnn", tf32))
    return torch.convolution(x, w, None, strides, padding, dilations, False, [0], groups)


def cudnn_transposed(x, w, padding, extra, strides, dilations, groups, benchmark, exact, tf32):
    CALLS.append(("cudnn", tf32))
    return torch.convolution(x, w, None, strides, padding, dilations, True, extra, groups)


def with_checked_arguments(real, mocked):
    """The real function has no kernel for the CPU, but it parses its arguments first."""

    def call(*arguments):
        with contextlib.suppress(NotImplementedError):
            real(*arguments)
        return mocked(*arguments)

    return call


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
    convolutions = {
        "miopen_convolution": miopen_convolution,
        "cudnn_convolution": cudnn_convolution,
        "cudnn_convolution_transpose": cudnn_transposed,
    }
    patches = {
        torch: {
            "Stream": Stream,
            "empty": lambda *sizes, pin_memory=False, **others: empty(*sizes, **others),
            **{
                name: with_checked_arguments(getattr(torch, name), mocked)
                for name, mocked in convolutions.items()
            },
        },
        torch.accelerator: {
            "current_accelerator": lambda: torch.device("cpu"),
            "device_count": lambda: 1,
            "current_stream": Stream,
            "synchronize": lambda device: None,
            "empty_cache": lambda: None,
            **({"empty_host_cache": lambda: None} if torch.__version__ >= (2, 13) else {}),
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
