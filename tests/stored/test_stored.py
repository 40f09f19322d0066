"""What a release stored still opens, and what we store now names nothing private."""

import dataclasses
import importlib
import io
import pickle
import shutil
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore._planning.saved_programs import FORMAT_VERSION
from tests.stored import make, make_compiled
from tests.stored.make import SIMULATED, WEIGHT
from tests.support.processes import printed, python

RELEASED = Path(__file__).with_name("0.1.0")
X = np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    had_ray = "ortcore.ray" in sys.modules
    yield
    if not had_ray:
        sys.modules.pop("ortcore.ray", None)
        vars(ortcore).pop("ray", None)


def stored(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


def result(session, x=X):
    return session.run(None, {"x": x})[0]


def test_a_session_keeps_its_model_device_and_attributes():
    session = stored("session_from_bytes")
    assert_array_equal(result(session), X + WEIGHT[:3])
    assert (session.label, session.get_provider_options()[SIMULATED]["device_id"]) == ("mine", "1")
    assert_array_equal(result(stored("session_from_file"), WEIGHT), 2 * WEIGHT)
    assert_array_equal(stored("backend_rep").run(X)[0], X + WEIGHT[:3])


def test_options_keep_every_setting():
    made = ortcore.InferenceSession(make.add(WEIGHT[:3]), stored("session_options"))
    for session in (made, stored("session_with_options")):
        options = session.get_session_options()
        assert repr(options) == repr(make.session_options())
        assert options.get_session_config_entry("key") == "value"
        assert session.get_inputs()[0].shape == [3]
        assert session.get_provider_options()[SIMULATED]["device_id"] == "1"
        assert_array_equal(result(session), X - WEIGHT[:3])
    options = stored("run_options")
    assert (options.logid, options.terminate) == ("mine", True)
    assert options.get_run_config_entry("key") == "value"


def test_a_ray_predictor_keeps_its_columns():
    make.predictor(make.add(WEIGHT[:3]))  # This imports `ortcore.ray` without Ray.
    assert_array_equal(stored("predictor")({"column": X})["y"], X + WEIGHT[:3])


def test_enumerations_exceptions_and_records_equal_todays():
    for name, members in stored("enumerations").items():
        assert set(members) <= set(make.enumerations()[name])
    for name, error in stored("exceptions").items():
        assert (type(error), str(error)) == (type(make.exceptions()[name]), "the cause")
    today = make.records()
    for name, record in stored("records").items():
        assert (type(record), repr(record)) == (type(today[name]), repr(today[name])), name
    assert stored("records")["explanation"].steps == ()


@pytest.mark.parametrize("name", ["session_from_bytes", "enumerations", "records"])
def test_a_pickle_opens_in_a_process_that_has_not_imported_ortcore(name):
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    done = python(code, f"{name}.pickle", folder=Path.cwd())
    assert printed(done) == type(stored(name)).__name__


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", SIMULATED])
def test_a_cache_folder_opens_and_its_weights_are_used(provider):
    def weight_files():
        files = Path("cache").rglob("*")
        return {each: each.stat().st_ino for each in files if each.stat().st_size >= WEIGHT.nbytes}

    before = weight_files()
    for _ in range(2):
        assert_array_equal(result(make.cached_session(provider), WEIGHT), 2 * WEIGHT)
    assert before
    assert weight_files() == before


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["embedded.onnx", "side_files.onnx"])
def test_a_compiled_model_of_every_format_runs(version, name):
    options, manager = make_compiled.options_and_manager()
    path = RELEASED.with_name(f"compiled-{version}") / name
    session = ortcore.InferenceSession(path, options, manager=manager)
    assert_array_equal(result(session, np.ones((2, 3), np.float32)), [[8, 17, 26]] * 2)
    assert [node.op_type for node in session.explain().nodes] == ["EPContext", "Sub", "EPContext"]


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("ortcore"):
            assert "._" not in module, f"the pickle names {module}.{name}"
            assert name in importlib.import_module(module).__all__
        return super().find_class(module, name)


def test_a_new_pickle_names_only_what_is_public():
    things = make.everything()
    for module in map(importlib.import_module, ["ortcore", "ortcore.errors", "ortcore.backend"]):
        public = [getattr(module, name) for name in module.__all__]
        things[module.__name__] = [each for each in public if callable(each)]
    for thing in things.values():
        assert type(PublicOnly(io.BytesIO(pickle.dumps(thing))).load()) is type(thing)
    with pytest.raises(AssertionError, match=r"ortcore\._api"):
        PublicOnly(io.BytesIO(Path("run_options.pickle").read_bytes())).load()


@pytest.mark.parametrize(
    "name", [name for name in ortcore.__all__ if dataclasses.is_dataclass(getattr(ortcore, name))]
)
def test_a_public_dataclass_resolves_its_annotations(name):
    """Libraries that serialise dataclasses look annotations up in the class's `__module__`."""
    kind = getattr(ortcore, name)
    assert {field.name for field in dataclasses.fields(kind)} <= set(typing.get_type_hints(kind))
