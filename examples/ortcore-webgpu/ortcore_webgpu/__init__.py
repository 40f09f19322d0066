"""An ortcore provider that runs WGSL kernels on any Vulkan, Metal or DirectX GPU."""

import importlib.util

from ortcore_providers import Device, Provider, Unavailable, hookimpl

__all__ = ["WebGpuProvider"]


class WebGpuProvider(Provider):
    name = "WebGpuExecutionProvider"
    vendor = "ortcore"
    contract_version = 1

    def devices(self) -> list[Device]:
        if importlib.util.find_spec("wgpu") is None:
            raise Unavailable("wgpu is not installed: pip install wgpu")
        from ortcore_webgpu._adapters import descriptions
        from ortcore_webgpu._device import WebGpuDevice

        if found := descriptions():
            return [WebGpuDevice(described, index) for index, described in enumerate(found)]
        raise Unavailable(
            "wgpu found no Vulkan, Metal or DirectX adapter. Install the GPU's driver, or for a "
            "software one on Debian: apt install mesa-vulkan-drivers libvulkan1"
        )


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [WebGpuProvider()]
