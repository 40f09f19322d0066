"""Every public name of the real onnxruntime has a counterpart that works, or that says why not."""

import enum
import inspect
import pkgutil
import queue

import numpy as np
import onnxruntime
import pytest

import ortcore
from ortcore import errors
from ortcore._compat import modules, real_package, unsupported
from ortcore._compat.type_helper import TypeHelper
from tests.support.models import unary

NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"
# What the real package's own imports leave behind.
ACCIDENTS = {"contextlib", "import_capi_exception", "onnxruntime_validation"}


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def is_refused(thing):
    return isinstance(thing, unsupported.Unsupported)


CLASSES = [
    name
    for name in public(onnxruntime)
    if inspect.isclass(getattr(onnxruntime, name)) and not is_refused(getattr(ortcore, name, None))
]


def test_every_top_level_name_is_there():
    wanted = set(public(onnxruntime)) - ACCIDENTS
    wanted -= {each.name for each in pkgutil.iter_modules(onnxruntime.__path__)} - {"capi"}
    assert {name for name in wanted if not hasattr(ortcore, name)} == set()
    assert wanted - set(dir(modules.module("onnxruntime"))) == set()


def test_every_native_name_is_there():
    real = onnxruntime.capi.onnxruntime_pybind11_state
    assert set(public(real)) - set(dir(modules.module(NATIVE))) == set()


def test_every_subpackage_is_served_by_us_or_by_the_real_package():
    for each in pkgutil.iter_modules(onnxruntime.__path__, "onnxruntime."):
        assert each.name in modules.CONTENTS or each.name.split(".")[1] in real_package.TOOLS


@pytest.mark.parametrize("name", CLASSES)
def test_every_member_of_a_class_is_there(name):
    real, ours = getattr(onnxruntime, name), getattr(ortcore, name)
    if issubclass(ours, enum.Enum):
        numbers = {member: int(value) for member, value in real.__members__.items()}
        assert numbers.items() <= dict(ours.__members__).items()
        for member in numbers:
            for show in (str, repr, format):
                assert show(getattr(ours, member)) == show(getattr(real, member))
        return
    declared = {field for base in ours.__mro__ for field in inspect.get_annotations(base)}
    assert set(public(real)) - set(dir(ours)) - declared == set()


@pytest.mark.parametrize("name", CLASSES)
def test_python_methods_take_the_same_arguments(name):
    real, ours = getattr(onnxruntime, name), getattr(ortcore, name)
    for member in set(public(real)):
        if not inspect.isfunction(function := getattr(real, member)):
            continue
        theirs = list(inspect.signature(function).parameters)
        mine = list(inspect.signature(getattr(ours, member)).parameters)
        assert mine[: len(theirs)] == theirs or mine == ["arguments", "keywords"], member


@pytest.mark.parametrize("name", [*unsupported.TOP_LEVEL, *unsupported.NATIVE])
def test_an_unsupported_name_imports_but_raises_with_a_remedy(name):
    thing = getattr(modules.module(NATIVE), name)
    assert not isinstance(3, thing | None)
    for use in (thing, lambda: thing.anything):
        with pytest.raises(
            errors.NotImplemented, match=rf"{name} is not supported by ortcore\. \w"
        ):
            use()
    assert name not in [*ortcore.__all__, *dir(ortcore)]


def test_unsupported_methods_raise_with_a_remedy():
    for method in (
        ortcore.SessionOptions().set_ep_context_data_read_func,
        ortcore.RunOptions().add_active_adapter,
        ortcore.InferenceSession(unary("Neg")).set_ep_dynamic_options,
    ):
        with pytest.raises(errors.NotImplemented, match=r"is not supported by ortcore\. \w"):
            method("anything")


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(ortcore, "InferenceSesion")


def test_the_fifteen_exceptions_are_ortcores_own():
    real = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    names = [name for name in real if inspect.isclass(real[name])]
    names = [name for name in names if issubclass(real[name], Exception)]
    ours = ortcore.capi.onnxruntime_pybind11_state
    assert len(names) == 15
    assert all(issubclass(getattr(ours, name), ortcore.OrtError) for name in names)
    with pytest.raises(ours.NoSuchFile):
        ortcore.InferenceSession("absent.onnx")


def test_the_functions_that_describe_the_build(capsys):
    ortcore.print_debug_info()
    assert ortcore.get_build_info() in capsys.readouterr().out
    assert set(ortcore.get_available_providers()) <= set(ortcore.get_all_providers())
    has_cuda = "CUDAExecutionProvider" in ortcore.get_available_providers()
    assert ortcore.get_device() == ("GPU" if has_cuda else "CPU")


@pytest.mark.parametrize("element", ["float", "float16", "double", "int64", "uint8", "bool"])
def test_type_helper_agrees_with_the_real_one(element):
    pytest.importorskip("torch")
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Real

    assert public(TypeHelper) == public(Real)
    text = f"tensor({element})"
    for method, argument in {
        "ort_type_to_numpy_type": text,
        "ort_type_to_torch_type": text,
        "ort_type_to_onnx_type": text,
        "numpy_type_to_torch_type": Real.ort_type_to_numpy_type(text),
        "torch_type_to_numpy_type": Real.ort_type_to_torch_type(text),
    }.items():
        assert getattr(TypeHelper, method)(argument) == getattr(Real, method)(argument)
    session = ortcore.InferenceSession(unary("Identity", Real.ort_type_to_onnx_type(text)))
    for method in ("get_io_numpy_type_map", "get_io_torch_type_map", "get_io_onnx_type_map"):
        assert getattr(TypeHelper, method)(session) == getattr(Real, method)(session)
    assert (
        TypeHelper.get_input_type(session, "x") == TypeHelper.get_output_type(session, "y") == text
    )


@pytest.mark.parametrize("from_file", [True, False])
def test_the_private_attributes_that_clients_read_agree(from_file, tmp_path):
    source = unary("Relu", shape=["n"]).SerializeToString()
    if from_file:
        (tmp_path / "relu.onnx").write_bytes(source)
        source = str(tmp_path / "relu.onnx")

    def read(runtime):
        options = runtime.SessionOptions()
        options.logid = "mine"
        session = runtime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return [
            (session._model_path, session._model_bytes, session._model_meta.graph_name),
            (session._providers, list(session._provider_options), session._sess_options.logid),
            [*map(str, session._inputs_meta + session._outputs_meta)],
            session._overridable_initializers,
        ]

    assert read(ortcore) == read(onnxruntime)


def test_a_subclass_may_keep_its_own_under_those_names():
    class Session(ortcore.InferenceSession):
        def __init__(self, model, providers):
            self._providers = providers
            super().__init__(model, providers=providers)

    session = Session(unary("Relu"), None)
    assert session._providers is None
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_session_leaves_ordinary_private_names_to_a_subclass():
    session = ortcore.InferenceSession(unary("Relu"))
    ours = {name for name in dir(session) if name.startswith("_") and "__" not in name}
    assert ours - set(dir(onnxruntime.InferenceSession(unary("Relu").SerializeToString()))) == {
        "_ortcore"
    }


@pytest.mark.parametrize("runtime", [ortcore, onnxruntime])
def test_a_subclass_does_not_get_in_the_way(runtime):
    class Session(runtime.InferenceSession):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._executor = self._log = self._execute = self._signature = "mine"

        def get_inputs(self):
            return [each.name for each in self._inputs_meta]

        def run(self, x):
            return super().run(None, {"x": x})

    options = runtime.SessionOptions()
    options.intra_op_num_threads = 2
    session = Session(unary("Relu", shape=["n"]).SerializeToString(), options)
    session.set_providers(["CPUExecutionProvider"])
    x, results = np.float32([-1, 2]), queue.SimpleQueue()
    session.run_async(["y"], {"x": x}, lambda outputs, *_: results.put(outputs[0].tolist()), None)
    assert session.run(x)[0].tolist() == results.get(timeout=30) == [0, 2]
    assert session.get_inputs() == ["x"]
    assert len(session.get_input_memory_infos()) == 1
    assert session._executor == session._log == "mine"


@pytest.mark.parametrize("name", modules.CONTENTS)
def test_a_module_does_not_look_like_a_namespace_package(name):
    module = modules.module(name)
    assert module.__spec__.origin == module.__file__
