"""The cache of compiled programs, and models that hold such programs in EPContext nodes."""

import dataclasses
import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import ortcore
from ortcore import InferenceSession, ModelCompiler, OrtCompileApiFlags, SessionManager, errors
from ortcore._memory import weights
from ortcore._planning import program_cache
from ortcore_providers import PRIMITIVES, Bridge
from tests.support import cli
from tests.support.graphs import parse, run_onnxruntime
from tests.support.models import model, node, ramp, save, tensor
from tests.support.npu import SavingNpu
from tests.support.providers import CPU, TOY, Toy, manager_with
from tests.support.saving import NeverLoads, Saver

W, V, X = ramp(5000), ramp(5000) % 7, ramp(2, 5000) % 11
Y = -((X + W) - V)


def sample(w=W, rows="n"):
    """The toy runs the first node and the last, and the CPU the one between them."""
    nodes = [
        node("Add", ["x", "w"], ["a"]),
        node("Sub", ["a", "v"], ["b"]),
        node("Neg", ["b"], ["y"]),
    ]
    return model(nodes, [tensor("x", [rows, 5000])], [tensor("y", [rows, 5000])], w=w, v=V)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    save(sample(), tmp_path / "work/m.onnx")
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def options(config=(), provider=TOY, settings=None, **fields):
    made = ortcore.SessionOptions(**fields)
    made.add_provider(provider, settings)
    for key, value in dict(config).items():
        made.add_session_config_entry(key, value)
    return made


def start(source, toy=None, config=(), **more):
    return InferenceSession(source, options(config, **more), manager=manager_with(toy or Saver()))


def run(session, x=X):
    return session.run(None, {"x": x})[0]


def compiler(source="m.onnx", toy=None, given=None, **more):
    return ModelCompiler(given or options(), source, manager=manager_with(toy or Saver()), **more)


def edited(path, **attributes):
    proto = onnx.load(path)
    for each in proto.graph.node[0].attribute:
        if each.name in attributes:
            each.CopyFrom(helper.make_attribute(each.name, attributes[each.name]))
    return save(proto, "edited.onnx")


CACHE = {"session.cache_dir": "cache"}


@pytest.mark.parametrize("fixed", [False, True])
def test_a_second_start_loads_its_programs_and_hashes_no_large_weight(fixed, monkeypatch):
    run(start("m.onnx", Saver(fixed_shapes=fixed), CACHE))
    hashed, digest_of = [], weights.digest_of
    monkeypatch.setattr(program_cache, "digest_of", lambda t: hashed.append(t) or digest_of(t))
    toy = Saver(fixed_shapes=fixed)
    session = start("m.onnx", toy, CACHE)
    np.testing.assert_array_equal(run(session), Y)
    assert (toy.compiled, toy.loads, hashed) == ([], 2, [])
    np.testing.assert_array_equal(run(session, X[:1]), Y[:1])
    assert len(toy.compiled) == 2 * fixed


def test_a_weight_that_a_lowering_derives_is_keyed_by_its_source(monkeypatch):
    def compiled(w):
        nodes = [node("Gemm", ["x", "w"], ["y"], transB=1)]
        proto = model(nodes, [tensor("x", ["n", 100])], [tensor("y")], w=w)
        start(save(proto, "gemm.onnx"), toy := Saver(operators=["MatMul"]), CACHE)
        return len(toy.compiled)

    assert [compiled(ramp(100, 100)), compiled(ramp(100, 100) + 1)] == [1, 1]
    monkeypatch.setattr(program_cache, "digest_of", None)
    assert compiled(ramp(100, 100)) == 0


@dataclasses.dataclass
class Options:
    level: int = 0


@pytest.mark.parametrize(
    ("source", "toy", "more"),
    [
        (sample(W + 1), {}, {}),
        (sample(rows=2), {}, {}),
        (sample(), {"compiler_version": "toycc 2"}, {}),
        (sample(), {"architecture": "toy v2"}, {}),
        (sample(), {}, {"settings": {"level": 1}}),
        (sample(), {}, {"intra_op_num_threads": 1}),
        (sample(), {}, {"graph_optimization_level": 1}),
        (sample(), {}, {"config": {**CACHE, "toy.fast": "1"}}),
    ],
    ids=["weights", "shapes", "compiler", "device", "options", "threads", "level", "config"],
)
def test_a_program_is_compiled_again_if_anything_differs(source, toy, more):
    start(sample(), Saver(options=Options), CACHE)
    start(source, toy := Saver(options=Options, **toy), **{"config": CACHE, **more})
    assert toy.compiled[0].nodes[0].op_type == "Add"


class NoCompiler(Saver):
    def compile(self, partition, context):
        raise ImportError("toycc is not installed")


class RaisesOnLoad(Saver):
    def load_program(self, content, context):
        raise RuntimeError("bad magic")


@pytest.mark.parametrize("kind", [Saver, NeverLoads, RaisesOnLoad])
def test_a_damaged_or_refused_entry_is_compiled_again(folder, kind):
    start("m.onnx", config=CACHE)
    for path in (folder / "cache/v1").iterdir() if kind is Saver else ():
        path.write_bytes(b"\0" + path.read_bytes()[1:])
    np.testing.assert_array_equal(run(start("m.onnx", toy := kind(), CACHE)), Y)
    assert len(toy.compiled) == 2
    start("m.onnx", config={**CACHE, "session.disable_model_compile": "1"})
    with pytest.raises(errors.Fail, match="would have to compile"):
        start("m.onnx", config={"session.disable_model_compile": "1"})


def test_a_program_that_cannot_be_saved_still_runs():
    with pytest.warns(UserWarning, match="not cached.*returned None from save_program"):
        session = start("m.onnx", Saver(save_program=lambda program: None), CACHE)
    np.testing.assert_array_equal(run(session), Y)


@pytest.mark.parametrize("embed", [False, True])
def test_a_compiled_model_runs_with_no_compiler_and_no_original(folder, embed):
    compiler(embed_compiled_data_into_model=embed).compile_to_file()
    (folder / "m.onnx").unlink()
    proto = onnx.load("m_ctx.onnx")
    onnx.checker.check_model(proto)
    assert [each.op_type for each in proto.graph.node] == ["EPContext", "Sub", "EPContext"]
    assert [each.name for each in proto.graph.initializer] == ["v"]
    assert len(list(folder.iterdir())) == (1 if embed else 3)
    for config in ({}, CACHE, CACHE):
        session = start("m_ctx.onnx", NoCompiler(), config)
        np.testing.assert_array_equal(run(session), Y)
    assert session.get_inputs()[0].shape == ["n", 5000]
    assert [each.provider for each in session.explain({"x": [1, 5000]}).nodes] == [TOY, CPU, TOY]


def test_a_partition_that_the_compiler_gave_back_is_not_compiled_at_load():
    class Choosy(Saver):
        def compile(self, partition, context):
            is_neg = partition.nodes[0].op_type == "Neg"
            return "it does not fit" if is_neg else super().compile(partition, context)

    session = start(compiler(toy=Choosy()).compile_to_bytes(), NoCompiler())
    np.testing.assert_array_equal(run(session), Y)
    assert "left out when the model was compiled" in session.explain().nodes[-1].declined[TOY]


@pytest.mark.parametrize("level", [0, 99])
def test_a_repeated_output_needs_no_compiler_and_no_cpu(level):
    proto = parse("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Identity(y) }")
    config = {"session.disable_cpu_ep_fallback": "1"}
    content = compiler(proto).compile_to_bytes()
    session = start(content, NoCompiler(), config, graph_optimization_level=level)
    np.testing.assert_array_equal(session.run(None, {"x": [1, -2]}), [[-1, 2], [-1, 2]])


def test_a_lowered_recurrent_layer_of_fixed_shapes_is_compiled_whole():
    text = "(float[20, 2, 3] x) => (float[20, 1, 2, 4] y) { y = RNN<hidden_size = 4>(x, w, r) }"
    proto = parse(text, w=ramp(1, 4, 3), r=ramp(1, 4, 4))
    toy = Saver(operators=PRIMITIVES, fixed_shapes=True)
    compiled = onnx.load_from_string(compiler(proto, toy).compile_to_bytes())
    assert [each.op_type for each in compiled.graph.node] == ["EPContext", "Scan", "EPContext"]


@pytest.mark.parametrize("declines", [False, True])
def test_a_derived_weight_is_compiled_for_a_new_shape_after_the_file_is_closed(declines):
    x, w = ramp(2, 100) % 3, ramp(100, 100) % 5
    nodes = [node("Gemm", ["x", "w"], ["y"], transB=1)]
    path = save(model(nodes, [tensor("x", ["n", 100])], [tensor("y")], w=w), "gemm.onnx")
    toy = Saver(operators=["MatMul"], fixed_shapes=True)
    if declines:
        toy.compile = lambda partition, context: "it does not fit"
    np.testing.assert_array_equal(run(start(path, toy, CACHE), x), x @ w.T)


def test_bytes_and_streams_hold_their_programs_unless_they_are_given_a_place(folder):
    chunks, made = [], compiler()
    made.compile_to_stream(chunks.append)
    assert b"".join(chunks) == made.compile_to_bytes()
    np.testing.assert_array_equal(run(start(chunks[0])), Y)
    assert [path.name for path in folder.iterdir()] == ["m.onnx"]

    made.set_ep_context_binary_information(folder, "side.onnx")
    content = made.compile_to_bytes()
    assert len(list(folder.glob("side_*.bin"))) == 2
    with pytest.raises(errors.InvalidArgument, match="given in memory"):
        start(content)
    session = start(content, config={"ep.context_file_path": "side.onnx"})
    np.testing.assert_array_equal(run(session), Y)


def test_programs_inside_control_flow_are_saved():
    def branch(operator):
        return helper.make_graph(
            [node(operator, ["x"], [operator])], operator, [], [tensor(operator)]
        )

    choose = node("If", ["c"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs"))
    inputs = [tensor("c", [], TensorProto.BOOL), tensor("x", [2])]
    content = compiler(model([choose], inputs, [tensor("y")])).compile_to_bytes()
    session = start(content, NoCompiler())
    assert session.run(None, {"c": np.array(True), "x": [1, -2]})[0].tolist() == [-1, 2]
    assert session.run(None, {"c": np.array(False), "x": [1, -2]})[0].tolist() == [1, 2]
    with pytest.raises(errors.Fail, match="compiled for a scalar"):
        session.run(None, {"c": [True], "x": [1, -2]})


def test_the_config_entries_write_one_once(folder, monkeypatch):
    monkeypatch.setattr(SessionManager, "_default", manager_with(Saver()))
    config = {
        "ep.context_enable": "1",
        "ep.context_file_path": "out.onnx",
        "ep.context_embed_mode": "1",
        "ep.context_node_name_prefix": "first_",
        "ep.context_model_external_initializers_file_name": "out.data",
    }
    session = InferenceSession("m.onnx", options(config))
    np.testing.assert_array_equal(run(pickle.loads(pickle.dumps(session))), Y)
    assert sorted(path.name for path in folder.iterdir()) == ["m.onnx", "out.data", "out.onnx"]
    assert (folder / "out.data").read_bytes() == V.tobytes()
    assert onnx.load("out.onnx").graph.node[0].name.startswith("first_")
    np.testing.assert_array_equal(run(start("out.onnx")), Y)
    with pytest.raises(errors.Fail, match="exists already"):
        start("m.onnx", config=config)


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        ("m.onnx", {"ep.share_ep_contexts": "1"}, "not supported"),
        ("m.onnx", {"ep.context_enabled": "1"}, "no config entry ep.context_enabled"),
        ("m.onnx", {"ep.context_embed_mode": "yes"}, "must be '0' or '1'"),
        ("m.onnx", {"ep.context_file_path": "missing/out.onnx"}, "folder does not exist"),
        ("m.onnx", {"ep.context_file_path": "m.onnx"}, "part of the original"),
        ("m.onnx", {"ep.context_model_external_initializers_file_name": "../w"}, "model's folder"),
        (sample(), {}, "set ep.context_file_path"),
    ],
    ids=range(7),
)
def test_a_bad_entry_is_refused_before_anything_is_compiled(folder, source, config, message):
    with pytest.raises(ortcore.OrtError, match=message):
        start(source, toy := Saver(), {"ep.context_enable": "1", **config})
    assert (toy.compiled, [path.name for path in folder.iterdir()]) == ([], ["m.onnx"])


def test_only_an_earlier_compiled_model_is_replaced(folder):
    for _ in range(2):
        compiler(external_initializers_file_path="w.data").compile_to_file("out.onnx")
    save(sample(), "mine.onnx")
    (folder / "notes").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for made, path, message in [
        (compiler(), "mine.onnx", "not replaced"),
        (compiler(), "notes", "not replaced"),
        (compiler(external_initializers_file_path="notes"), "out.onnx", "not replaced"),
        (compiler(flags=OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS), "out.onnx", "exists"),
        (compiler(toy=Toy(), flags=OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED), "a", "No node"),
        (compiler(toy=Saver(save_program=lambda _: "it is busy")), "out.onnx", "it is busy"),
        (compiler("out.onnx"), "again.onnx", "compiled already"),
    ]:
        with pytest.raises(ortcore.OrtError, match=message):
            made.compile_to_file(path)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_with_nothing_to_compile_the_compiler_writes_a_plain_model_and_the_entry_warns(folder):
    np.testing.assert_array_equal(run(InferenceSession(compiler(toy=Toy()).compile_to_bytes())), Y)
    with pytest.warns(UserWarning, match="nothing is written"):
        start("m.onnx", Toy(), {"ep.context_enable": "1"})
    assert not (folder / "m_ctx.onnx").exists()


@pytest.mark.parametrize(
    ("toy", "provider", "message"),
    [
        (Saver(), CPU, f"compiled for '{TOY}', which must be in providers"),
        (Saver(compiler_version="toycc 2"), TOY, "compiler version 'toycc 1', not 'toycc 2'"),
        (Saver(architecture="toy v2"), TOY, "device 'toy v1', not 'toy v2'"),
        (NeverLoads(), TOY, "cannot load .* does not know the format"),
    ],
)
def test_a_compiled_model_needs_what_it_was_compiled_for(toy, provider, message):
    with pytest.raises(ortcore.OrtError, match=message):
        start(compiler().compile_to_bytes(), toy, provider=provider)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"ep_cache_context": "missing.bin"}, "missing from"),
        ({"ep_cache_context": "m.onnx"}, "is damaged"),
        ({"ep_cache_context": 1}, "is damaged"),
        ({"ep_cache_context": "../m.bin"}, "nothing outside the model's folder"),
        ({"ep_cache_context": "link.bin"}, "leads outside"),
        ({"notes": json.dumps({"version": 2})}, "format version 2"),
        ({"notes": "[]"}, "'notes' .* is damaged"),
    ],
)
def test_a_damaged_model_never_reaches_the_provider(folder, attributes, message):
    compiler().compile_to_file()
    (folder.parent / "m.bin").write_bytes(b"outside")
    (folder / "link.bin").symlink_to(folder.parent / "m.bin")
    with pytest.raises(ortcore.OrtError, match=message):
        start(edited("m_ctx.onnx", **attributes), toy := Saver())
    assert not toy.loads


def test_a_program_from_elsewhere_is_loaded_only_if_it_is_trusted(folder, monkeypatch):
    content = compiler().compile_to_bytes()
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "another machine"))
    with pytest.raises(errors.Fail, match="If you trust its source"):
        start(content, toy := Saver())
    assert not toy.loads
    start(content, config={"session.trust_compiled_models": "1"})
    monkeypatch.setenv("ORTCORE_TRUST_COMPILED_MODELS", "1")
    np.testing.assert_array_equal(run(start(content)), Y)


def test_the_record_of_compiling_outlives_the_cache(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    content = compiler(given=options(CACHE)).compile_to_bytes()
    shutil.rmtree(folder / "cache")
    for config in ({}, CACHE, {"session.cache_dir": ""}):
        np.testing.assert_array_equal(run(start(content, config=config)), Y)


def test_compiling_warns_if_it_cannot_be_recorded(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "m.onnx"))
    with pytest.warns(UserWarning, match="load only with session.trust_compiled_models"):
        compiler().compile_to_bytes()


@pytest.mark.parametrize("cached", [False, True])
def test_a_duplicated_conversion_is_in_each_saved_program_and_stays_on_the_cpu(cached):
    text = """(uint8[n, 4] x) => (uint8[n, 4] y, float[n, 4] a) {
        a = DequantizeLinear(x, s) b = Add(a, a) q = QuantizeLinear(b, s)
        c = DequantizeLinear(q, s) d = Sqrt(c) r = QuantizeLinear(d, s)
        e = DequantizeLinear(r, s) f = Add(e, a) y = QuantizeLinear(f, s) }"""
    proto, feed = parse(text, s=0.25), {"x": np.uint8([[0, 2, 8, 50]])}
    if cached:
        start(source := save(proto, "qdq.onnx"), SavingNpu(), CACHE)
    else:
        source = compiler(proto, SavingNpu()).compile_to_bytes()
        onnx.checker.check_model(source)
    session = start(source, npu := SavingNpu(), CACHE)
    for got, want in zip(session.run(None, feed), run_onnxruntime(proto, feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert npu.compiled == []
    edges = [
        (part.inputs, part.outputs) for part in session.explain().partitions if part.provider == TOY
    ]
    assert [(set(inputs), outputs) for inputs, outputs in edges] == [
        ({"x"}, ("q",)),
        ({"r", "x"}, ("y",)),
    ]


@pytest.mark.parametrize("fixed", [False, True])
def test_a_program_refuses_other_shapes_whatever_the_model_declares(fixed):
    given = options()
    given.add_free_dimension_override_by_name("n", 2)
    content = compiler(toy=Saver(fixed_shapes=fixed), given=given).compile_to_bytes()
    proto = onnx.load_from_string(content)
    rows = proto.graph.input[0].type.tensor_type.shape.dim[0]
    rows.dim_param = "n"
    session = start(proto, Saver(fixed_shapes=fixed))
    np.testing.assert_array_equal(run(session), Y)
    with pytest.raises(errors.InvalidArgument, match=r"\[2, 5000\], but is given \[1, 5000\]"):
        run(session, X[:1])
    rows.dim_value = 3
    with pytest.raises(errors.InvalidArgument, match="Compile the original model for that shape"):
        start(proto, Saver(fixed_shapes=fixed))


class OtherRuntime(Toy, Bridge):
    operators = ("EPContext",)

    def type_rules(self):
        return {"com.microsoft.EPContext": None}


def test_another_runtimes_program_goes_only_to_a_provider_that_knows_such_nodes(folder):
    (folder / "qnn.bin").write_bytes(b"\xff\x00code")
    settings = {"source": "QNN", "embed_mode": 0, "ep_cache_context": "qnn.bin"}
    nodes = [node("EPContext", ["x"], ["y"], domain="com.microsoft", **settings)]
    proto = model(nodes, [tensor("x", [2])], [tensor("y", [2])], domains=[("com.microsoft", 1)])
    path = save(proto, "qnn.onnx")
    with pytest.raises(errors.NotImplemented, match="another runtime compiled for 'QNN'"):
        start(path, Toy(operators=("EPContext",)))
    start(path, bridge := OtherRuntime())
    given = bridge.compiled[0].nodes[0].attributes
    assert given["ep_cache_context"].encode(errors="surrogateescape") == b"\xff\x00code"
    assert given["embed_mode"] == 1
    with pytest.raises(
        errors.NotImplemented, match=r"declined: onnxruntime cannot run it.*EPContext"
    ):
        InferenceSession(path, providers=["OnnxruntimeExecutionProvider"])


@pytest.mark.parametrize("sizes", [["--dim", "n=2"], ["--shape", "x=2x5000"]])
def test_the_command_compiles_for_the_shapes_that_it_is_given(folder, monkeypatch, sizes):
    monkeypatch.setattr(SessionManager, "_default", manager_with(Saver(fixed_shapes=True)))
    assert "--shape or --dim" in cli.refusal("compile", "m.onnx", "-p", "toy")
    assert "No node runs" in cli.refusal("compile", "m.onnx")
    report = cli.ortcore_json("compile", "m.onnx", "-p", "toy", *sizes)
    assert (report["programs"], report["other_nodes"], len(report["files"])) == (2, 1, 3)
    session = start("m_ctx.onnx", NoCompiler(fixed_shapes=True))
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 5000]
    np.testing.assert_array_equal(run(session), Y)
    assert "exists already" in cli.refusal("compile", "m.onnx", "-p", "toy", *sizes)
    result = cli.ortcore("compile", "m.onnx", "-p", "toy", *sizes, "--force", "--embed")
    assert "2 compiled programs, and 1 other node." in result.stdout
