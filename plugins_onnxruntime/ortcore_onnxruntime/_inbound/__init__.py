"""Runs onnxruntime's providers and native libraries in ortcore.

This is the entry point, which every process imports. Nothing here loads onnxruntime until the user
names one of its providers or libraries.
"""

from ortcore_onnxruntime._inbound.providers import OnnxruntimeProvider
from ortcore_providers import Provider, hookimpl


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [OnnxruntimeProvider()]
