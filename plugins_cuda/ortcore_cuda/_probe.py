"""Asks the driver for its GPUs. It uses the standard library alone, so it also runs as a script."""

import ctypes
import json

_COMPUTE_CAPABILITY = (75, 76)  # The attributes for its major and its minor number.


def ask_driver() -> tuple[int, list[tuple[str, int]]]:
    """Start the driver. Return its first error or 0, and each GPU's name and architecture."""
    driver = ctypes.CDLL("libcuda.so.1")
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return status, []
    gpus = []
    for ordinal in range(count.value):
        if status := (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY[0], device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY[1], device)
        ):
            return status, []
        gpus.append((name.value.decode(errors="replace"), 10 * major.value + minor.value))
    return 0, gpus


if __name__ == "__main__":
    print(json.dumps(ask_driver()))
