"""Sessions that run on files as people have them, and on files that they should not trust."""

import os

import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

from ortcore import InferenceSession, SessionOptions
from tests.support.models import model, node, ramp, save, tensor, weighted
from tests.support.processes import printed, python
from tests.support.providers import CPU, REFERENCE, SIMULATED
from tests.support.wire import header, opening

pytestmark = pytest.mark.slow

ROW = 4096
ROWS = (1 << 31) // ROW + 2


@pytest.mark.parametrize("is_external", [False, True], ids=["one file", "external"])
def test_a_model_past_two_gigabytes_runs(tmp_path, is_external):
    """The table is a hole in the file but for a few rows, so it takes no space on disk."""
    if psutil.virtual_memory().available < 3 * ROWS * ROW:
        pytest.skip("this machine has too little free memory")
    table = TensorProto(name="table", data_type=TensorProto.UINT8, dims=[ROWS, ROW])
    ends = [tensor("i", None, TensorProto.INT64)], [tensor("y", None, TensorProto.UINT8)]
    proto, path = model([node("Gather", ["table", "i"], ["y"])], *ends), tmp_path / "m.onnx"
    if is_external:
        start, data = 1 << 32, tmp_path / "table.bin"
        table.data_location = TensorProto.EXTERNAL
        table.external_data.add(key="location", value=data.name)
        table.external_data.add(key="offset", value=str(start))
        proto.graph.initializer.append(table)
        path.write_bytes(proto.SerializeToString())
        data.touch()
    else:
        head = table.SerializeToString() + header(9, ROWS * ROW)
        head = proto.SerializeToString() + opening([7, 5], len(head) + ROWS * ROW) + head
        start, data = path.write_bytes(head), path
    rows = np.array([0, ROWS - 3, ROWS - 2, ROWS - 1])
    want = np.random.default_rng(0).integers(1, 256, (len(rows), ROW), np.uint8)
    with data.open("r+b") as file:
        for row, content in zip(rows, want, strict=True):
            file.seek(start + row * ROW)
            file.write(content)

    with InferenceSession(path) as session:
        assert_array_equal(session.run(None, {"i": rows})[0], want, strict=True)
        assert not session.run(None, {"i": [1, ROWS - 4]})[0].any()


def weights_in_every_role():
    """A table, a packed matrix, an overridable bias, and a weight that only a branch reads."""
    scale = numpy_helper.from_array(ramp(64, 64) % 3, "scale")
    branches = {
        name: helper.make_graph([node(op, ["c", "scale"], ["t"])], name, [], [tensor("t")], [scale])
        for name, op in (("then_branch", "Mul"), ("else_branch", "Add"))
    }
    nodes = [
        node("Gather", ["table", "i"], ["a"]),
        node("MatMul", ["a", "w"], ["b"]),
        node("Add", ["b", "bias"], ["c"]),
        node("If", ["go"], ["y"], **branches),
    ]
    inputs = [tensor("i", None, TensorProto.INT64), tensor("go", [], TensorProto.BOOL)]
    weights = {"table": ramp(8192, 64) % 5, "w": ramp(64, 64) % 7, "bias": ramp(64, 64)}
    want = (weights["table"][-64:] @ weights["w"] + weights["bias"]) * (ramp(64, 64) % 3)
    proto = model(nodes, [*inputs, tensor("bias")], [tensor("y")], **weights)
    return proto, {"i": np.arange(-64, 0), "go": True}, want


DAMAGE = {
    "overwritten": lambda path: path.open("r+b", 0).write(bytes(path.stat().st_size)),
    "truncated": lambda path: os.truncate(path, 0),
    "deleted": os.remove,
}


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("layout", ["one file", "external", "a file each"])
def test_a_live_session_does_not_depend_on_its_files(tmp_path, layout, damage):
    proto, feed, want = weights_in_every_role()
    (folder := tmp_path / "mon modèle").mkdir()
    onnx.save(
        proto,
        folder / "m.onnx",
        save_as_external_data=layout != "one file",
        all_tensors_to_one_file=layout == "external",
    )
    (cached := SessionOptions()).add_session_config_entry("session.cache_dir", f"{tmp_path}/cache")
    sessions = [
        InferenceSession(folder / "m.onnx", options, [provider])
        for options, provider in [
            *((None, provider) for provider in (CPU, REFERENCE, SIMULATED)),
            *[(cached, CPU)] * 2,
        ]
    ]

    for path in folder.iterdir():
        DAMAGE[damage](path)

    for session in sessions:
        assert_array_equal(session.run(None, feed)[0], want, strict=True)


def test_memory_goes_back_to_the_system_when_a_session_closes(tmp_path):
    save(weighted("MatMul", ramp(4096, 4096) / 7), tmp_path / "m.onnx")
    code = """
        import numpy as np, psutil, ortcore
        from tests.support.workloads import dense, dense_case

        def resident_mib():
            return psutil.Process().memory_info().rss >> 20

        other = ortcore.InferenceSession(dense())
        other.run(None, dense_case(9)[0])
        before = resident_mib()
        session = ortcore.InferenceSession("m.onnx")
        session.run(None, {"x": np.ones((1, 4096), np.float32)})
        other.run(None, dense_case(1 << 16)[0])
        used = resident_mib() - before
        session.close()
        print(used, resident_mib() - before)
    """
    used, left = map(int, printed(python(code, folder=tmp_path)).split())
    assert used >= 64
    assert left <= 12


def test_nothing_in_a_model_is_executed_imported_or_opened(tmp_path):
    code = """
        import sys, warnings
        import numpy as np, ortcore
        from onnx import TensorProto, helper
        from tests.support.models import model, node, ramp, tensor

        MARK = "planted"
        TEXT = f"{MARK}'\\"); __import__('os').mkdir('{MARK}') #{{0.__class__}}%s\\n"
        x, y, w = (TEXT + name for name in "xyw")
        body = [node("Neg", [x], [y], TEXT)]
        nodes = [node(TEXT, [x], [TEXT], TEXT, TEXT, TEXT), node("Add", [TEXT, w], [y], TEXT)]
        proto = model(nodes, [tensor(x, [TEXT])], [tensor(y)], domains=[(TEXT, 1)], **{w: ramp(2)})
        proto.functions.append(helper.make_function(TEXT, TEXT, [x], [y], body, proto.opset_import))
        proto.producer_name = proto.graph.name = proto.doc_string = TEXT
        unknown = [
            model([node(name, [x], [y], domain=domain)], [tensor(x)], [tensor(y)], 21, [(MARK, 1)])
            for name, domain in ((TEXT, ""), (MARK, ""), ("Neg", MARK))
        ]
        seen, watched = [], ("compile", "import", "open", "os.", "subprocess", "ctypes", "pickle")

        def audit(event, arguments):
            if event.startswith(watched) and MARK in repr(arguments):
                seen.append(event)

        sys.addaudithook(audit)
        options = ortcore.SessionOptions(enable_profiling=True)
        options.add_session_config_entry("session.cache_dir", "cache")
        for provider in ("CPU", "CPU", "Reference", "Simulated"):
            providers = [f"{provider}ExecutionProvider"]
            with ortcore.InferenceSession(proto, options, providers) as session:
                assert session.run(None, {x: ramp(2) * 2})[0].tolist() == [-1, -2]
                str(session.explain())
            for each in unknown:
                try:
                    ortcore.InferenceSession(each, options, providers)
                except ortcore.OrtError:
                    continue
                raise AssertionError("an unknown operator was accepted")
        print(seen)
        eval(repr(MARK))
        print(seen)
    """
    assert printed(python(code, folder=tmp_path)).splitlines() == ["[]", "['compile']"]
