"""Sessions on the device that ORTCORE_TORCH_DEVICE names, which is by default PyTorch's CPU."""

import os

import ortcore

TORCH = "TorchExecutionProvider"
DEVICE = os.getenv("ORTCORE_TORCH_DEVICE", "cpu")
KIND = DEVICE.partition(":")[0]


def torch_session(model, provider=None, manager=None, **settings):
    """A session with no fallback."""
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    request = (provider, settings) if provider else (TORCH, {"device": DEVICE, **settings})
    return ortcore.InferenceSession(model, options, [request], manager=manager)


def placed(array):
    """A value in PyTorch's memory. The name "cuda" means the CUDA provider first."""
    import torch

    return ortcore.OrtValue.from_dlpack(torch.from_numpy(array).to(DEVICE))
