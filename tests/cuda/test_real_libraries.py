"""What NVIDIA's own NVRTC, cuBLASLt and cuDNN can tell us without a GPU."""

import ctypes
import dataclasses
import json
import operator
import re
import subprocess
import threading
from unittest import mock

import pytest

from tests.cuda import standin

if reason := standin.missing():
    pytest.skip(reason, allow_module_level=True)

from ortcore_cuda import _compiler
from ortcore_cuda._driver import cu, failure
from ortcore_cuda._kernels import elementwise
from ortcore_cuda._kernels.convolution import unwanted_notes
from ortcore_cuda._kernels.formulas import float_formula
from ortcore_cuda._kernels.launch import kernel_source
from ortcore_cuda._libraries import cublaslt, cudnn, cudnn_constants
from ortcore_cuda._libraries.cudnn_graphs import Attention, Convolution
from ortcore_providers import DeviceLost, ElementType, Fail, Window

FLOATS = [ElementType.FLOAT, ElementType.FLOAT16, ElementType.BFLOAT16]
FILL = kernel_source("movement", "Fill<unsigned>", 24)
H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "totalGlobalMem": 80 << 30,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
    "memoryBusWidth": 5120,
    "l2CacheSize": 50 << 20,
}


class DevicelessCudnn(cudnn.Cudnn):
    """The real library, planning for a described device as it does ahead of time."""

    DEVICEPROP_DESCRIPTOR, JSON_REPRESENTATION, CHAR, DESCRIPTOR = 38, 2702, 24, 15
    DEVICEPROP = {"ENGINEHEUR": 204, "EXECUTION_PLAN": 407}

    def __init__(self):
        super().__init__(threading.RLock(), operator.call)
        self.device, text = ctypes.c_void_p(), json.dumps(H100).encode()
        self.call(
            "cudnnBackendCreateDescriptor", self.DEVICEPROP_DESCRIPTOR, ctypes.byref(self.device)
        )
        arguments = self.JSON_REPRESENTATION, self.CHAR, len(text), text
        self.call("cudnnBackendSetAttribute", self.device, *arguments)
        self.call("cudnnBackendFinalize", self.device)

    def bind_device(self, descriptor, attribute):
        if name := self.DEVICEPROP.get(attribute):
            arguments = name, self.DESCRIPTOR, 1, ctypes.byref(self.device)
            self.call("cudnnBackendSetAttribute", descriptor, *arguments)


@pytest.fixture(scope="module")
def library():
    return DevicelessCudnn()


def test_our_numbers_and_signatures_are_those_of_the_headers():
    lines = ["#include <cublasLt.h>", "#include <cudnn.h>", "#include <cstddef>"]
    lines.append("template <class R, class... A> constexpr bool has(R (*)(A...), auto... sizes) {")
    lines.append("return ((sizeof(A) == sizes) && ...); }")
    for constants in (cublaslt.Constants, cudnn_constants.Constants):
        lines += [f"static_assert({n} == {v:d});" for n, v in constants.__members__.items()]
    for name, (_, *arguments) in (cublaslt.SIGNATURES | cudnn.SIGNATURES).items():
        sizes = "".join(f", {ctypes.sizeof(kind)}u" for kind in arguments)
        lines.append(f"static_assert(has({name}{sizes}));")
    result = "cublasLtMatmulHeuristicResult_t"
    lines.append(f"static_assert(sizeof({result}) == {ctypes.sizeof(cublaslt.Algorithm)});")
    for name, _ in cublaslt.Algorithm._fields_:
        offset = getattr(cublaslt.Algorithm, name).offset
        lines.append(f"static_assert(offsetof({result}, {name}) == {offset});")
    flags = [f"-isystem{folder}" for folder in standin.include_folders()]
    command = ["g++", "-std=c++20", "-fsyntax-only", "-w", *flags, "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_cublaslt_takes_our_descriptors_and_would_refuse_others():
    problem = cublaslt.Problem(FLOATS[1], 8, 16, 24, 3, has_bias=True)
    plan = cublaslt.MatmulPlan(cublaslt.CublasLt(threading.RLock()), problem)
    plan._set_bias(1 << 20)
    with pytest.raises(Fail, match="INVALID_VALUE"):
        plan._operation.set(cublaslt.Constants.CUBLASLT_MATMUL_DESC_EPILOGUE, ctypes.c_int64(1))


@pytest.mark.parametrize("modes", [("A", "FALLBACK"), ("FALLBACK",)])
@pytest.mark.parametrize("element_type", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("channels", "filters", "groups", "size", "stride"),
    [(3, 64, 1, 7, 2), (64, 64, 1, 3, 1), (256, 512, 1, 1, 2), (32, 32, 32, 3, 1), (6, 9, 3, 3, 2)],
)
def test_cudnn_has_an_h100_engine(
    library, modes, element_type, channels, filters, groups, size, stride
):
    window = Window(*[(each, each) for each in (size, stride, 1, size // 2, size // 2)])
    shapes = (1, channels, 56, 56), (filters, channels // groups, size, size)
    plain = Convolution(element_type, *shapes, (1, filters, 56 // stride, 56 // stride), window)
    problems = [plain, dataclasses.replace(plain, channels_last=True)]
    if channels >= 64 and element_type is not ElementType.BFLOAT16:
        used = problems[element_type is not ElementType.FLOAT]
        problems.append(dataclasses.replace(used, has_bias=True, has_residual=True, relu=True))
    for problem in problems:
        notes = unwanted_notes(problem, use_tf32=False)
        assert next(cudnn.plans(library, problem.describe(library), modes, notes, 1 << 28), None)


@pytest.mark.parametrize("tile", ["", "_TILE_4x4", "_TILE_6x6", "_TILE_13x13"])
def test_no_winograd_engine_is_taken(library, monkeypatch, tile):
    """cuDNN suggests no such engine here, so every engine is given the note."""
    note, get = cudnn.Constants[f"CUDNN_NUMERICAL_NOTE_WINOGRAD{tile}"], cudnn.Descriptor.get

    def with_note(self, attribute, *arguments):
        return get(self, attribute, *arguments) + [note] * (attribute == "ENGINE_NUMERICAL_NOTE")

    window, image = Window(*[(each, each) for each in (3, 1, 1, 1, 1)]), (1, 64, 28, 28)
    problem = Convolution(ElementType.FLOAT, image, (64, 64, 3, 3), image, window)
    notes = unwanted_notes(problem, use_tf32=True)
    assert any(cudnn.plans(library, problem.describe(library), ["A"], notes, 1 << 28))
    monkeypatch.setattr(cudnn.Descriptor, "get", with_note)
    assert not any(cudnn.plans(library, problem.describe(library), ["A"], notes, 1 << 28))


def test_a_required_note_rules_out_the_engines_that_lack_it(library):
    window, image = Window(*[(each, each) for each in (3, 1, 1, 1, 1)]), (1, 64, 28, 28)
    problem = Convolution(FLOATS[1], image, (64, 64, 3, 3), image, window, True, True, True, True)
    strict = ["NUMERICAL_NOTE_STRICT_NAN_PROP"]

    def count(unwanted=(), required=()):
        operations, modes = problem.describe(library), ["A", "FALLBACK"]
        return len(list(cudnn.plans(library, operations, modes, unwanted, 1 << 28, required)))

    assert 0 < count(required=strict) == count() - count(unwanted=strict) < count()


def test_a_client_that_the_mps_server_ended_has_lost_its_device():
    status = cu.CUresult.CUDA_ERROR_MPS_CLIENT_TERMINATED
    assert isinstance(failure("cuStreamSynchronize", status), DeviceLost)


def test_cudnn_takes_our_description_of_attention(library):
    shapes, strides = [(1, 12, 128, 64)] * 4, [(128 * 768, 64, 768, 1)] * 4
    operations = Attention(ElementType.FLOAT16, shapes, strides).describe(library)
    graph = cudnn.Descriptor(library, "OPERATIONGRAPH").link("OPERATIONGRAPH_OPS", *operations)
    graph.finalize()  # Its engines are compiled, which takes a driver.
    with pytest.raises(Fail):
        cudnn.Descriptor(library, "OPERATION_SDPA_FWD").finalize()


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert b".entry ortcore_Fill" in _compiler.compile_image(FILL, 990)


def test_nvrtc_does_not_contract_a_chain(monkeypatch):
    call, kind = mock.Mock(), ElementType.FLOAT
    formulas = [float_formula("Mul", (0, 1), kind), float_formula("Add", (3, 2), kind)]
    elementwise.chain(call, formulas, [(kind, (8,))] * 3, (8,))
    source = call.backend.toolkit.functions.load.call_args.args[0]

    def arithmetic():
        return set(
            re.findall(rb"(?:add|mul|fma)[.a-z]*\.f32", _compiler.compile_image(source, 990))
        )

    # The assembler may not fuse instructions that name their rounding either.
    assert arithmetic() == {b"mul.rn.f32", b"add.rn.f32"}
    monkeypatch.setattr(_compiler, "_FLAGS", ("--std=c++17",))
    assert arithmetic() == {b"fma.rn.f32"}


def test_a_kernel_that_was_cached_under_other_flags_is_not_used(tmp_path, monkeypatch):
    cache = _compiler.kernel_cache({"session.cache_dir": str(tmp_path)})
    with monkeypatch.context() as patch:
        patch.setattr(_compiler, "_FLAGS", ("--std=c++17", "--no-cache"))
        patch.setattr(_compiler, "compile_image", lambda *_: b"contracted")
        _compiler.cached_image(FILL, 90, cache)
    assert _compiler.cached_image(FILL, 90, cache).startswith(b"\x7fELF")


def test_arguments_that_do_not_match_a_kernel_do_not_compile():
    with pytest.raises(Fail, match="do not match the fields"):
        _compiler.compile_image(kernel_source("movement", "Fill<unsigned>", 32), 90)


def test_the_cache_is_used_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    def cached(folder=tmp_path):
        cache = _compiler.kernel_cache({"session.cache_dir": str(folder)})
        return _compiler.cached_image(FILL, 90, cache)

    image = cached()
    assert image.startswith(b"\x7fELF")
    (path,) = (tmp_path / "v1").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    entry, compiled = path.read_bytes(), []
    monkeypatch.setattr(_compiler, "compile_image", lambda *_: compiled.append(1) or image)
    for count, content in enumerate([entry, b"", entry[:-9], b"?" + entry[1:]]):
        path.write_bytes(content)
        assert cached() == image
        assert (len(compiled), path.read_bytes()) == (count, entry)
    assert cached(path / "not a folder") == cached("") == image
