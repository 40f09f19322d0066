"""cuDNN's backend API: descriptors, the engines that it suggests for a graph, and running one."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from ctypes import byref, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property
from typing import Any

from ortcore_cuda._libraries.cudnn_constants import Constants
from ortcore_cuda._libraries.loading import declare
from ortcore_providers import Fail, OrtError, OutOfMemory, finalizer

_C = Constants
_P = c_void_p
_NULL = c_void_p()
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cudnnCreate": (c_int, _P),
    "cudnnGetVersion": (c_size_t,),
    "cudnnGetErrorString": (c_char_p, c_int),
    "cudnnGetLastErrorString": (None, _P, c_size_t),
    "cudnnSetStream": (c_int, _P, _P),
    "cudnnBackendCreateDescriptor": (c_int, c_int, _P),
    "cudnnBackendDestroyDescriptor": (c_int, _P),
    "cudnnBackendSetAttribute": (c_int, _P, c_int, c_int, c_int64, _P),
    "cudnnBackendGetAttribute": (c_int, _P, c_int, c_int, c_int64, _P, _P),
    "cudnnBackendFinalize": (c_int, _P),
    "cudnnBackendExecute": (c_int, _P, _P, _P),
}
_MAX_ENGINES = 128  # About 40 are suggested for a convolution on an H100.
_MAX_NOTES = 32
# By the name of an attribute's type. The others are enumerations.
_C_TYPES: dict[str, Any] = {
    "BACKEND_DESCRIPTOR": c_void_p,
    "BOOLEAN": c_bool,
    "FLOAT": c_float,
    "HANDLE": c_void_p,
    "INT64": c_int64,
    "VOID_PTR": c_void_p,
}


class Unsupported(Fail):
    """cuDNN has no way to do what was described."""


class Cudnn:
    def __init__(self, lock: AbstractContextManager[Any], release: Callable[..., None]) -> None:
        """`lock` and `release` are those of the `Gpu`."""
        self.library = declare("cudnn", SIGNATURES)
        self.lock = lock
        """One thread at a time may use a handle."""
        self.release = release

    @property
    def version(self) -> int:
        """The version of the loaded library, such as 91500 for 9.15.0."""
        return int(self.library.cudnnGetVersion())

    @cached_property
    def handle(self) -> int:
        handle = c_void_p()
        with self.lock:  # Creating one may wait for the whole device.
            self.call("cudnnCreate", byref(handle))
        return handle.value or 0

    def bind_device(self, descriptor: Descriptor, attribute: str) -> None:
        """Tell a graph, a search or a plan its device. Hold the lock until it is finalised."""
        # The stream of the last launch may be gone: a capture's is destroyed as soon as it ends.
        self.call("cudnnSetStream", self.handle, None)
        if attribute != "ENGINEHEUR":
            descriptor.set(f"{attribute}_HANDLE", "HANDLE", self.handle)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, name)(*arguments):
            detail = ctypes.create_string_buffer(1024)
            self.library.cudnnGetLastErrorString(detail, len(detail))
            kind = Fail
            if status == _C.CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED:
                kind = OutOfMemory
            elif status - status % 1000 == _C.CUDNN_STATUS_NOT_SUPPORTED:
                kind = Unsupported
            label = self.library.cudnnGetErrorString(status).decode()
            raise kind(f"{name} returned {label}. {detail.value.decode(errors='replace')}".strip())


class Descriptor:
    """Names are cuDNN's without their prefixes, as in set("TENSOR_STRIDES", "INT64", 8, 1)."""

    _as_parameter_ = _NULL

    def __init__(self, cudnn: Cudnn, kind: str) -> None:
        self._cudnn = cudnn
        self._parts: list[Descriptor] = []
        handle = self._as_parameter_ = c_void_p()
        code = Constants[f"CUDNN_BACKEND_{kind}_DESCRIPTOR"]
        cudnn.call("cudnnBackendCreateDescriptor", code, byref(handle))

    @finalizer
    def __del__(self) -> None:
        # The handle is dropped first, so that a restart after Ctrl-C cannot destroy it twice.
        handle, self._as_parameter_ = self._as_parameter_, _NULL
        if handle:
            self._destroy(handle)

    def _destroy(self, handle: c_void_p) -> None:
        self._cudnn.library.cudnnBackendDestroyDescriptor(handle)

    def set(self, attribute: str, kind: str, *values: Any) -> Descriptor:
        array = (_C_TYPES.get(kind, c_int) * len(values))(*values)
        codes = Constants[f"CUDNN_ATTR_{attribute}"], Constants[f"CUDNN_TYPE_{kind}"]
        self._cudnn.call("cudnnBackendSetAttribute", self, *codes, len(values), array)
        return self

    def link(self, attribute: str, *parts: Descriptor) -> Descriptor:
        self._parts += parts
        return self.set(attribute, "BACKEND_DESCRIPTOR", *[part._as_parameter_ for part in parts])

    def finalize(self) -> Descriptor:
        self._cudnn.call("cudnnBackendFinalize", self)
        return self

    def get(self, attribute: str, kind: str, most: int = 1) -> list[Any]:
        array = (_C_TYPES.get(kind, c_int) * most)()
        return list(array[: self._fill(attribute, kind, array)])

    def get_parts(self, attribute: str, kind: str, most: int = 1) -> list[Descriptor]:
        parts = [Descriptor(self._cudnn, kind) for _ in range(most)]
        for part in parts:
            part._parts.append(self)
        array = (c_void_p * most)(*[part._as_parameter_ for part in parts])
        return parts[: self._fill(attribute, "BACKEND_DESCRIPTOR", array)]

    def _fill(self, attribute: str, kind: str, array: Any) -> int:
        count = c_int64()
        codes = Constants[f"CUDNN_ATTR_{attribute}"], Constants[f"CUDNN_TYPE_{kind}"]
        self._cudnn.call("cudnnBackendGetAttribute", self, *codes, len(array), byref(count), array)
        return count.value


class Plan(Descriptor):
    """One engine, ready to run a graph."""

    def __init__(self, cudnn: Cudnn, configuration: Descriptor) -> None:
        self._process = os.getpid()
        super().__init__(cudnn, "EXECUTION_PLAN")
        with cudnn.lock:
            cudnn.bind_device(self, "EXECUTION_PLAN")
            self.link("EXECUTION_PLAN_ENGINE_CONFIG", configuration).finalize()
        self.workspace_nbytes: int = self.get("EXECUTION_PLAN_WORKSPACE_SIZE", "INT64")[0]

    def _destroy(self, handle: c_void_p) -> None:
        # A plan may own kernels on the GPU, so it is released as memory is: in the GPU's context,
        # and outside any capture. A forked child, or a lost device, has no context to do that in.
        if os.getpid() == self._process:
            with suppress(OrtError):
                self._cudnn.release(super()._destroy, handle)

    def launch(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """`addresses` are those of the tensors numbered 1, 2, ...; 0 for one that is absent."""
        cudnn = self._cudnn
        present = {uid: address for uid, address in enumerate(addresses, 1) if address}
        pack = Descriptor(cudnn, "VARIANT_PACK")
        pack.set("VARIANT_PACK_DATA_POINTERS", "VOID_PTR", *present.values())
        pack.set("VARIANT_PACK_UNIQUE_IDS", "INT64", *present)
        pack.set("VARIANT_PACK_WORKSPACE", "VOID_PTR", workspace).finalize()
        with cudnn.lock:
            cudnn.call("cudnnSetStream", cudnn.handle, stream)
            cudnn.call("cudnnBackendExecute", cudnn.handle, self, pack)


def plans(
    cudnn: Cudnn,
    operations: Sequence[Descriptor],
    modes: Sequence[str],
    unwanted: Collection[str],
    max_workspace_nbytes: int,
    required: Collection[str] = (),
) -> Iterator[Plan]:
    """Yield plans for a graph, in the order that the heuristics in `modes` suggest them.

    `unwanted` names the numerical and behavioural notes that rule an engine out, and `required`
    those that it must have.
    """
    graph = Descriptor(cudnn, "OPERATIONGRAPH")
    try:
        with cudnn.lock:
            cudnn.bind_device(graph, "OPERATIONGRAPH")
            graph.link("OPERATIONGRAPH_OPS", *operations).finalize()
    except Unsupported:
        return
    for mode in modes:
        for configuration in _suggestions(cudnn, graph, mode):
            notes = _notes(configuration)
            if notes.intersection(unwanted) or not notes.issuperset(required):
                continue
            try:
                plan = Plan(cudnn, configuration)
            except OutOfMemory:
                raise
            except Fail:
                continue  # A suggested engine may still be refused, with many different statuses.
            if plan.workspace_nbytes <= max_workspace_nbytes:
                yield plan


def _suggestions(cudnn: Cudnn, graph: Descriptor, mode: str) -> list[Descriptor]:
    search = Descriptor(cudnn, "ENGINEHEUR").link("ENGINEHEUR_OPERATION_GRAPH", graph)
    search.set("ENGINEHEUR_MODE", "HEUR_MODE", Constants[f"CUDNN_HEUR_MODE_{mode}"])
    try:
        with cudnn.lock:
            cudnn.bind_device(search, "ENGINEHEUR")
            return search.finalize().get_parts("ENGINEHEUR_RESULTS", "ENGINECFG", _MAX_ENGINES)
    except Unsupported:
        return []


def _notes(configuration: Descriptor) -> set[str]:
    """Return the names of an engine's notes, as far as `Constants` has them."""
    (engine,) = configuration.get_parts("ENGINECFG_ENGINE", "ENGINE")
    return {
        name.removeprefix("CUDNN_")
        for kind in ("NUMERICAL_NOTE", "BEHAVIOR_NOTE")
        for note in engine.get(f"ENGINE_{kind}", kind, _MAX_NOTES)
        for name, code in Constants.__members__.items()
        if code == note and name.startswith(f"CUDNN_{kind}")
    }
