"""Providers that are made of the array kit alone, for the tests and for `ortcore check`."""

from ortcore_providers import ArrayDevice, DeviceIdentity, DeviceType, Provider


class Library(Provider):
    name = "ArrayExecutionProvider"
    contract_version = 1

    def __init__(self, module, *tables, device=None):
        self._make = lambda: ArrayDevice(module, *tables, device=device)

    def devices(self):
        return [self._make()]


class Strict(Provider):
    """array-api-strict's devices that are not the host. The last has no 64-bit types."""

    name = "ArrayExecutionProvider"
    contract_version = 1

    def devices(self):
        import array_api_strict

        return [
            ArrayDevice(
                "array_api_strict",
                device=array_api_strict.Device(name),
                identity=DeviceIdentity(DeviceType.GPU, device_id=number),
            )
            for number, name in enumerate(["device1", "no_x64"])
        ]


def Torch():
    return Library("torch")


def Jax():
    return Library("jax.numpy")
