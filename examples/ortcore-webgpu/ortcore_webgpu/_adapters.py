"""wgpu's adapters. Run as a script, this prints what the provider needs to know of each.

Enumerating them starts the graphics drivers, which a forked child cannot then use. So they are
listed by a short-lived process, and this one enumerates them only when it first uses a device.
"""

import json
import subprocess
import sys
from typing import Any

# One GPU is listed once for each API that reaches it. OpenGL's compute shaders are too limited.
_APIS = ("Metal", "Vulkan", "D3D12")
_PATIENCE_S = 120


def adapters() -> list[Any]:
    """Return the adapters of the best API, discrete GPUs first."""
    import wgpu

    every = wgpu.gpu.enumerate_adapters_sync()
    for api in _APIS:
        if found := [adapter for adapter in every if adapter.info["backend_type"] == api]:
            return sorted(found, key=lambda adapter: adapter.info["adapter_type"] != "DiscreteGPU")
    return []


def descriptions() -> list[dict[str, Any]]:
    """Return the `info`, `limits` and `features` of each of `adapters()`."""
    command = [sys.executable, "-P", __file__, *sys.path]
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=_PATIENCE_S)
    return list(json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    described = [
        {"info": dict(each.info), "limits": each.limits, "features": sorted(each.features)}
        for each in adapters()
    ]
    print(json.dumps(described))
