"""A pickled session is the same model, or an error."""

import copy
import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore import InferenceSession, OrtValue, RunOptions, SessionOptions, errors
from tests.support.models import ramp, save, weighted
from tests.support.processes import printed, python
from tests.support.providers import CPU, SIMULATED

SMALL, LARGE = 100, 300_000  # Elements. Only a small file is hashed while it loads.


def round_trip(thing):
    return pickle.loads(pickle.dumps(thing))


def weight_of(session):
    return session.run(None, {"x": np.zeros(1, np.float32)})[0]


def overwrite(path):
    """Change the last weight in place, keeping the file's size and times."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[content.rindex(np.float32(SMALL).tobytes()) + 3] ^= 0x80
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("form", [lambda proto: proto, lambda proto: proto.SerializeToString()])
def test_a_model_given_in_memory_travels_whole(form):
    proto = weighted("Add", ramp(SMALL))
    session = InferenceSession(form(proto))
    proto.Clear()
    assert_array_equal(weight_of(round_trip(session)), ramp(SMALL))


def test_a_file_travels_as_its_path_whatever_the_current_folder(tmp_path, monkeypatch):
    save(weighted("Add", ramp(LARGE)), tmp_path / "m.onnx", weights="w.bin")
    monkeypatch.chdir(tmp_path)
    data = pickle.dumps(InferenceSession("m.onnx"))
    monkeypatch.chdir("/")
    assert len(data) < 4000
    assert_array_equal(weight_of(round_trip(pickle.loads(data))), ramp(LARGE))


@pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("pickled_first", [False, True], ids=["then pickled", "once pickled"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("weights", [None, "w.bin"])
def test_a_changed_file_is_never_taken_for_the_model(
    weights, size, pickled_first, cached, tmp_path, monkeypatch
):
    path = save(weighted("Add", ramp(size)), tmp_path / "m.onnx", weights)
    if cached:
        monkeypatch.setenv("ORTCORE_CACHE_DIR", str(tmp_path / "cache"))
        InferenceSession(path)
    session = InferenceSession(path)
    data = pickle.dumps(session) if pickled_first else None
    overwrite(changed := tmp_path / (weights or "m.onnx"))
    with pytest.raises(errors.Fail, match=f"{changed.name}.*changed"):
        pickle.loads(data or pickle.dumps(session))
    with pytest.raises(errors.Fail, match=f"{changed.name}.*changed"):
        session.set_providers([CPU])
    assert_array_equal(weight_of(session), ramp(size))


def test_the_same_content_in_a_new_file_is_accepted_and_no_file_is_not(tmp_path):
    path = save(weighted("Add", ramp(LARGE)), tmp_path / "m.onnx")
    data, content = pickle.dumps(InferenceSession(path)), path.read_bytes()
    path.unlink()
    with pytest.raises(errors.NoSuchFile, match=r"m\.onnx"):
        pickle.loads(data)
    path.write_bytes(content)
    assert_array_equal(weight_of(pickle.loads(data)), ramp(LARGE))


class Labelled(InferenceSession):
    def __init__(self, label, *arguments):
        super().__init__(*arguments)
        self.label = label


def test_a_session_keeps_its_class_options_devices_and_initializers(tmp_path):
    options, replacement = SessionOptions(intra_op_num_threads=1), -ramp(SMALL)
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(replacement))
    second_device = [
        each for each in ortcore.get_ep_devices(include_emulated=True) if each.ep_name == SIMULATED
    ][1]
    options.add_provider_for_devices([second_device])
    session = Labelled("mine", weighted("Add", ramp(SMALL)), options)
    replacement[...] = 0
    (tmp_path / "saved.onnx").unlink()

    for twin in (round_trip(session), copy.deepcopy(session)):
        assert (type(twin), twin.label) == (Labelled, "mine")
        assert twin.get_provider_options()[SIMULATED]["device_id"] == "1"
        assert twin.get_session_options().intra_op_num_threads == 1
        assert_array_equal(weight_of(twin), -ramp(SMALL))
    assert list(tmp_path.iterdir()) == []


def test_a_closed_session_does_not_pickle():
    with InferenceSession(weighted("Add", ramp(1))) as session:
        pass
    with pytest.raises(errors.Fail, match="closed"):
        pickle.dumps(session)


def test_session_options_pickle():
    options = SessionOptions(logid="mine")
    options.add_session_config_entry("key", "value")
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(-ramp(3), "simulated"))
    twin = round_trip(options)
    assert (twin.logid, twin.get_session_config_entry("key")) == ("mine", "value")
    assert_array_equal(weight_of(InferenceSession(weighted("Add", ramp(3)), twin)), -ramp(3))


def test_run_options_pickle_into_a_flag_of_their_own():
    options = RunOptions()
    options.logid, options.terminate = "mine", True
    options.add_run_config_entry("key", "value")
    twin = round_trip(options)
    options.terminate = False
    assert (twin.logid, twin.get_run_config_entry("key")) == ("mine", "value")
    with pytest.raises(errors.Cancelled):
        InferenceSession(weighted("Add", ramp(3))).run(None, {"x": ramp(3)}, twin)


@pytest.mark.parametrize("name", errors.__all__)
def test_errors_pickle(name):
    twin = round_trip(getattr(errors, name)("the cause"))
    assert (type(twin), str(twin)) == (getattr(errors, name), "the cause")


@pytest.mark.parametrize(
    "make", [SessionOptions, RunOptions, lambda: InferenceSession(weighted("Add", ramp(1)))]
)
def test_a_pickle_of_another_version_is_refused(make):
    thing = make()
    with pytest.raises(errors.InvalidArgument, match="format version 3"):
        object.__new__(type(thing)).__setstate__({**thing.__getstate__(), "version": 3})


def test_spawned_workers_run_a_session_and_raise_its_errors(tmp_path):
    code = """
        import multiprocessing, ortcore
        def predict(session, feed):
            return session.run(None, feed)[0]
        if __name__ == "__main__":
            from tests.support.workloads import dense, dense_case
            session = ortcore.InferenceSession(dense(), providers=["SimulatedExecutionProvider"])
            feed, want = dense_case(3)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert (pool.apply(predict, (session, feed)) == want).all()
                try:
                    pool.apply(predict, (session, {}))
                except ortcore.errors.InvalidArgument as error:
                    print(error)
    """
    assert printed(python(code, folder=tmp_path)).startswith("Missing input")
