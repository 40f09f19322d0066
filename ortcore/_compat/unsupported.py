"""onnxruntime's names that ortcore refuses, each with what to use instead.

They can be imported, so that a library which merely mentions one still loads. Using one raises.
"""

from __future__ import annotations

from typing import Any, NoReturn

from ortcore._api.unsupported import ADAPTERS, COMPATIBILITY, COMPILED, refusal
from ortcore.errors import NotImplemented

_PACKAGES = "Give InferenceSession the path of the package's .onnx file."
_DEVICES = "Use get_ep_devices(), and session.explain() for why a provider declines a node."
_OPERATORS = "Use onnx.defs for schemas, and session.explain() for what each provider takes."

TOP_LEVEL = {
    **dict.fromkeys(["AdapterFormat", "LoraAdapter"], ADAPTERS),
    **dict.fromkeys(["OrtEpContextData", "OrtEpContextDataBuffer"], COMPILED),
    "OrtExternalInitializerInfo": "Give ModelCompiler an external_initializers_file_path.",
    **dict.fromkeys(["ModelPackage", "ModelPackageComponentContext"], _PACKAGES),
    **dict.fromkeys(["ModelPackageContext", "ModelPackageOptions"], _PACKAGES),
    "ModelPackageWriteMode": _PACKAGES,
    "SessionIOBinding": "Use session.io_binding().",
}

NATIVE = {
    **dict.fromkeys(
        ["OrtCompiledModelCompatibility", "get_compatibility_info_from_model"], COMPATIBILITY
    ),
    "get_compatibility_info_from_model_bytes": COMPATIBILITY,
    "get_model_compatibility_for_ep_devices": COMPATIBILITY,
    **dict.fromkeys(["OrtDeviceEpIncompatibilityReason", "get_hardware_devices"], _DEVICES),
    "get_hardware_device_ep_incompatibility_details": _DEVICES,
    **dict.fromkeys(["get_all_operator_schema", "get_all_opkernel_def"], _OPERATORS),
    **dict.fromkeys(["get_registered_ep_kernel_defs", "opkernel", "schemadef"], _OPERATORS),
    **dict.fromkeys(["SessionObjectInitializer", "get_session_initializer"], "Use SessionOptions."),
}


class Unsupported(type):
    """The metaclass of placeholders, which work in annotations but raise when they are used."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplemented(cls.__doc__)

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else NotImplemented(cls.__doc__)


def placeholders(remedies: dict[str, str]) -> dict[str, Unsupported]:
    return {
        name: Unsupported(name, (), {"__doc__": refusal(name, remedy)})
        for name, remedy in remedies.items()
    }
