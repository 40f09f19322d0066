"""An ortcore provider that runs WGSL kernels on any Vulkan, Metal or DirectX GPU."""

from ortcore_providers import Device, Provider, Unavailable, hookimpl

__all__ = ["WebGpuProvider"]

# One GPU is listed once for each API that reaches it. OpenGL's compute shaders are too limited.
_APIS = ("Metal", "Vulkan", "D3D12")


class WebGpuProvider(Provider):
    name = "WebGpuExecutionProvider"
    vendor = "ortcore"
    contract_version = 1

    def devices(self) -> list[Device]:
        try:
            import wgpu
        except ImportError as error:
            raise Unavailable(f"wgpu cannot be imported ({error}): pip install wgpu") from error
        from ortcore_webgpu._device import WebGpuDevice

        adapters = wgpu.gpu.enumerate_adapters_sync()
        for api in _APIS:
            if found := [adapter for adapter in adapters if adapter.info["backend_type"] == api]:
                found.sort(key=lambda adapter: adapter.info["adapter_type"] != "DiscreteGPU")
                return [WebGpuDevice(adapter, index) for index, adapter in enumerate(found)]
        raise Unavailable(
            "wgpu found no Vulkan, Metal or DirectX adapter. Install the GPU's driver, or for a "
            "software one on Debian: apt install mesa-vulkan-drivers libvulkan1"
        )


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [WebGpuProvider()]
