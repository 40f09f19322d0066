"""The operators that the reference provider overrides, against onnxruntime."""

from itertools import product

import numpy as np
import onnx
import pytest

import ortcore
from ortcore_providers import ElementType, InvalidArgument
from ortcore_providers._reference.provider import ReferenceBackend
from tests.support.graphs import load, normal, parse, run_onnxruntime
from tests.support.models import model, node, tensor
from tests.support.partitions import Context, run


def check(proto, feed, tolerance=1e-4):
    graph, backend = load(proto).graph, ReferenceBackend()
    assert not backend.claim(graph, graph.nodes).reasons
    results = run(backend.compile(graph, Context()), *feed.values())
    for got, want in zip(results, run_onnxruntime(proto, feed), strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, tolerance, tolerance / 10, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def check_operator(op_type, *inputs, outputs=1, opset=22, **attributes):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    results = [f"y{index}" for index in range(outputs)]
    proto = model(
        [node(op_type, names, results, **attributes)],
        [tensor(name, x.shape, int(ElementType.of(x.dtype))) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        opset=opset,
        domains=[("ai.onnx.ml", 3)],
    )
    check(proto, feed)


WINDOWS = [
    {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1]},
    {"kernel_shape": [3, 2], "pads": [1, 0, 0, 1], "strides": [2, 3], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "pads": [1, 0, 1, 1], "strides": [2, 1], "dilations": [2, 3]},
    {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER", "strides": [2, 2]},
    {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [3, 3], "auto_pad": "VALID", "strides": [2, 2]},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_pooling(window):
    x = normal(2, 3, 7, 8)
    for flag in (0, 1):
        check_operator("MaxPool", x, outputs=2, storage_order=flag, **window)
        check_operator("AveragePool", x, count_include_pad=flag, **window)
    check_operator("MaxPool", (x * 40).astype(np.int8), **window)
    check_operator("LpPool", x, p=3, **window)


@pytest.mark.parametrize(
    ("op_type", "gates", "attributes"),
    [
        ("RNN", 1, {"activations": ["Relu", "Sigmoid"]}),
        ("RNN", 1, {"clip": 0.5}),
        ("GRU", 3, {"clip": 0.5}),
        ("GRU", 3, {"linear_before_reset": 1, "activations": ["Sigmoid", "Softsign"] * 2}),
        ("LSTM", 4, {"input_forget": 1}),
        ("LSTM", 4, {"clip": 0.5}),
        (
            "LSTM",
            4,
            {
                "activations": ["HardSigmoid", "Tanh", "LeakyRelu"] * 2,
                "activation_alpha": [0.3, 0.1, 0.4, 0.2],
                "activation_beta": [0.4, 0.6],
            },
        ),
    ],
)
def test_recurrent_layers(op_type, gates, attributes):
    inputs = [normal(5, 3, 2), normal(2, gates * 4, 2), normal(2, gates * 4, 4)]
    inputs += [normal(2, gates * 8), np.int32([5, 2, 0]), normal(2, 3, 4)]
    if op_type == "LSTM":
        inputs += [normal(2, 3, 4, seed=1), normal(2, 12)]
    attributes = attributes | {"hidden_size": 4, "direction": "bidirectional"}
    check_operator(op_type, *inputs, outputs=3 if op_type == "LSTM" else 2, **attributes)


SEQUENCE = """(float[5] x, int64 p) => (float[] y) {{ s = SplitToSequence(x, two) {}
    y = ConcatFromSequence<axis = 0>(t) }}"""
EDITS = [
    "t = SequenceInsert(s, x, p)",
    "t = SequenceErase(s, p)",
    "e = SequenceAt(s, p) t = SequenceConstruct(e)",
]


@pytest.mark.parametrize(("edit", "position"), [*product(EDITS, [-3, -1, 0, 2]), (EDITS[0], 3)])
def test_sequence_positions(edit, position):
    check(parse(SEQUENCE.format(edit), two=2), {"x": normal(5), "p": np.array(position)})


@pytest.mark.parametrize(("edit", "position"), list(product(EDITS, [-4, 4])))
def test_a_position_outside_a_sequence_is_an_error(edit, position):
    graph = load(parse(SEQUENCE.format(edit), two=2)).graph
    with pytest.raises(InvalidArgument, match=f"position {position} is out of range"):
        run(ReferenceBackend().compile(graph, Context()), normal(5), position)


def test_a_mapped_body_sees_every_sequence_and_what_it_captures():
    text = """(float[4] x, float z) => (float[] y) { s = SplitToSequence(x, two)
        t = SequenceMap(s, z, s) <body = b (float[2] a, float c, float[2] d) => (float[2] o) {
            m = Mul(a, d) n = Sum(m, c, w) o = Sub(n, z) }>
        y = ConcatFromSequence<axis = 0>(t) }"""
    check(parse(text, two=2, w=normal(2)), {"x": normal(4), "z": normal()})


def test_an_optional_gives_back_its_element():
    text = "(float[3] x) => (float[] y, bool h) { o = Optional(x) h = OptionalHasElement(o)"
    check(parse(text + " y = OptionalGetElement(o) }"), {"x": normal(3)})


def test_erf_keeps_float64_precision():
    graph = load(parse("(double x) => (double y) { y = Erf(x) }")).graph
    (y,) = run(ReferenceBackend().compile(graph, Context()), 0.5)
    assert y == pytest.approx(0.5204998778130465377, rel=1e-15)  # Abramowitz and Stegun, table 7.1.


@pytest.mark.parametrize(
    "window",
    [
        *({k: v for k, v in window.items() if k != "ceil_mode"} for window in WINDOWS),
        {"kernel_shape": [3, 3], "strides": [2, 2], "output_shape": [10, 12]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "output_padding": [1, 0], "pads": [1] * 4},
    ],
    ids=str,
)
def test_grouped_transposed_convolution(window):
    w = normal(4, 3, *window["kernel_shape"])
    check_operator("ConvTranspose", normal(2, 4, 5, 6), w, normal(6), group=2, **window)


SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-20, 100, 0.5, -2.5, 1e30])
WORDS = np.array(["The cat", "the", " a  b ", "", "É"], object)
ML = {"domain": "ai.onnx.ml"}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QuantizeLinear", [SPECIAL, np.float32(0.2), np.int8(3)], {}),
        ("QuantizeLinear", [normal(2, 3, 2), np.float32([0.1, 0.02, 0.3])], {"axis": -2}),
        ("QuantizeLinear", [normal(2, 5), np.float32([[0.1, 0.2], [0.3, 0.4]])], {"block_size": 3}),
        ("Cast", [SPECIAL], {"to": 8}),
        ("Cast", [[True, False]], {"to": 8}),
        ("Cast", [np.array(["1", "0"], object)], {"to": 9}),
        ("Softsign", [np.float32(0.3)], {}),
        ("Gelu", [normal(5)], {"approximate": "tanh"}),
        (
            "StringNormalizer",
            [WORDS],
            {"case_change_action": "LOWER", "stopwords": ["THE"], "locale": "C.UTF-8"},
        ),
        ("StringSplit", [WORDS], {"outputs": 2}),
        ("StringSplit", [WORDS], {"outputs": 2, "maxsplit": 1}),
        ("StringSplit", [WORDS], {"outputs": 2, "delimiter": " "}),
        ("TopK", [normal(2, 3), [0]], {"outputs": 2}),
        ("TopK", [np.int32([[1, 5], [2, 5], [2, -(2**31)]]), [2]], {"outputs": 2, "axis": 0}),
        ("TopK", [np.float32([2, 1, 3, 1]), [3]], {"outputs": 2, "largest": 0}),
        ("OneHot", [[0, -1, 5, -7], [3], np.float32([0.5, 2])], {"axis": 0}),
        ("Normalizer", [normal(5, 3)], {"norm": "MAX"} | ML),
        ("Normalizer", [normal(5, 3)], {"norm": "L2"} | ML),
        ("Scaler", [np.int32([[27, -3]])], {"offset": [1.5], "scale": [0.3]} | ML),
    ],
)
def test_conversions_and_small_operators(op_type, inputs, attributes):
    check_operator(op_type, *inputs, **attributes)


@pytest.mark.parametrize("align_corners", [0, 1])
def test_cubic_sampling_beyond_the_border(align_corners):
    settings = {"mode": "cubic", "padding_mode": "border", "align_corners": align_corners}
    check_operator("GridSample", normal(2, 3, 5, 6), normal(2, 4, 3, 2), **settings)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            """y, z = ai.onnx.ml.SVMClassifier<classlabels_ints = [0, 1], rho = [0.1],
                vectors_per_class = [1, 1], support_vectors = [1.0, 2.0],
                coefficients = [1.0, -1.0]>(x)""",
            "wrong label",
        ),
        (
            """y, z = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s = [0, 1],
                nodes_treeids = [0], nodes_nodeids = [0], nodes_modes = ["LEAF"],
                nodes_featureids = [0], nodes_values = [0.0], nodes_truenodeids = [0],
                nodes_falsenodeids = [0], class_treeids = [0], class_nodeids = [0],
                class_ids = [0], class_weights = [-1.0]>(x)""",
            "margin for a probability",
        ),
        (
            """y = Cast<to = 7>(x) z = TfIdfVectorizer<mode = "TFIDF", min_gram_length = 1,
                max_gram_length = 1, max_skip_count = 0, ngram_counts = [0],
                ngram_indexes = [1, 0], pool_int64s = [1, 2], weights = [0.5, 3.0]>(y)""",
            "weights by column",
        ),
    ],
    ids=["svm", "trees", "n-grams"],
)
def test_models_that_onnx_reference_scores_wrongly_are_declined(text, reason):
    graph = load(parse(f"(float[2, 1] x) => (int64[] y, float[] z) {{ {text} }}")).graph
    assert reason in ReferenceBackend().decline(graph.nodes[-1])


@pytest.mark.parametrize(
    ("operator", "operands"),
    [
        ("com.microsoft.Gelu", ""),
        ("com.microsoft.BiasGelu", ", w"),
        ("com.microsoft.FastGelu", ""),
        ("com.microsoft.FastGelu", ", w"),
        ("com.microsoft.QuickGelu", ""),
        ("SimplifiedLayerNormalization", ", w"),
        ("com.microsoft.SkipLayerNormalization", ", x, w, v, w"),
        ("com.microsoft.SkipSimplifiedLayerNormalization", ", x, w, v"),
    ],
)
@pytest.mark.parametrize("largest", [2, 300])
def test_float16_does_not_overflow_into_a_fused_layer(operator, operands, largest):
    def graph(kind):
        return onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
            g ({kind}[1, 1, 4] x, {kind}[4] w, {kind}[4] v) => ({kind}[1, 1, 4] y) {{
                size = Abs(x)  square = Mul(x, size)  z = {operator}(square{operands})
                y = Div(z, size) }}""")

    feed = {"x": [[[largest, 1, -1.5, 0.5]]], "w": [1, 2, -1, 0.5], "v": [0.5, -2, 1, 3]}
    (want,) = run_onnxruntime(graph("float"), {k: np.float32(x) for k, x in feed.items()})
    session = ortcore.InferenceSession(graph("float16"), providers=["ReferenceExecutionProvider"])
    (got,) = session.run(None, {name: np.float16(x) for name, x in feed.items()})
    np.testing.assert_allclose(got, want, 1e-3, 1e-6)
