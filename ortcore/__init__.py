"""An ONNX inference runtime in which every device is a plugin."""

import typing as _typing

import ortcore_providers as _providers
from ortcore import _api, errors
from ortcore._api import old_pickles as _old_pickles
from ortcore._compat.standing_in import install_as_onnxruntime
from ortcore_providers import _for_core

__version__ = "0.1.0"

__all__ = [
    "ExplainedCopy",
    "ExplainedNode",
    "ExplainedPartition",
    "ExplainedStep",
    "ExplainedValue",
    "ExplainedWeight",
    "Explanation",
    "ModelCompiler",
    "OrtCompileApiFlags",
    "errors",
    "install_as_onnxruntime",
]
__all__ += _api.__all__

globals().update({name: each for name, each in vars(_api).items() if name in __all__})
_for_core.publish(__name__, map(globals().get, __all__))
_old_pickles.redirect_old_pickles()

if _typing.TYPE_CHECKING:
    from ortcore._api import *  # noqa: F403

    # The API reference's generator does not follow the star to what is imported on first use.
    from ortcore._api import (  # noqa: F401
        ArenaExtendStrategy,
        IOBinding,
        OrtAllocatorType,
        OrtArenaCfg,
        OrtDevice,
        OrtDeviceMemoryType,
        OrtDeviceVendorId,
        OrtEpAssignedNode,
        OrtEpAssignedSubgraph,
        OrtEpDevice,
        OrtExternalAllocation,
        OrtHardwareDevice,
        OrtHardwareDeviceType,
        OrtMemoryInfo,
        OrtMemoryInfoDeviceType,
        OrtMemType,
        OrtSparseFormat,
        OrtSyncStream,
        OrtValue,
        OrtValueVector,
        SparseCsrView,
        SparseIndexView,
        SparseTensor,
        copy_tensors,
        create_and_register_allocator,
        create_and_register_allocator_v2,
    )
    from ortcore._api.session.model_compiler import ModelCompiler, OrtCompileApiFlags
    from ortcore._explanation.explanation import Explanation
    from ortcore._explanation.records import (
        ExplainedCopy,
        ExplainedNode,
        ExplainedPartition,
        ExplainedStep,
        ExplainedValue,
        ExplainedWeight,
    )
else:

    def __dir__():
        return list({*globals(), *__all__})

    def __getattr__(name):
        """Import the rarer classes, and the rest of onnxruntime's names, on first use."""
        if name in _api.__all__:
            return globals().setdefault(name, getattr(_api, name))
        if name in ("ModelCompiler", "OrtCompileApiFlags"):
            compiler = _providers.import_atomically("ortcore._api.session.model_compiler")
            return getattr(compiler, name)
        if name in __all__:
            return getattr(_providers.import_atomically("ortcore._explanation.explanation"), name)
        if not name.startswith("_"):
            from ortcore._compat.modules import module

            if name in (names := vars(module("onnxruntime"))):
                return names[name]
        raise AttributeError(f"module 'ortcore' has no attribute {name!r}")
