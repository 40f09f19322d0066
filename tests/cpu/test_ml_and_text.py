"""What converters do not exercise, against onnxruntime or by hand."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from ortcore.errors import InvalidArgument
from tests.support.cpu import cpu_session, run_nodes, run_operator, sample
from tests.support.models import model, node, ramp, tensor
from tests.support.steps import step_names

ML = "ai.onnx.ml"


def single(op_type, feed, domain, outputs=1, types=None, **attributes):
    def declare(name, given):
        if types:
            return helper.make_value_info(name, types)
        return tensor(name, given.shape, helper.np_dtype_to_tensor_dtype(given.dtype))

    names = [f"y{index}" for index in range(outputs)]
    nodes = [node(op_type, list(feed), names, "tested", domain=domain, **attributes)]
    inputs = [declare(*item) for item in feed.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in names]
    return model(nodes, inputs, results, 20, [(ML, 3), ("com.microsoft", 1)])


def assert_as_onnxruntime(op_type, feed, domain=ML, tolerance=1e-5, **arguments):
    proto = single(op_type, feed, domain, **arguments)
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    for got, want in zip(cpu_session(proto).run(None, feed), wanted, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def stumps(mode="BRANCH_LEQ", **changes):
    """Two trees of one branch each, which vote for two targets."""
    return {
        "nodes_treeids": [0, 0, 0, 5, 5, 5],
        "nodes_nodeids": [0, 1, 2, 0, 1, 2],
        "nodes_modes": [mode, "LEAF", "LEAF"] * 2,
        "nodes_featureids": [0, 0, 0, 1, 0, 0],
        "nodes_values": [1.0, 0, 0, 2.0, 0, 0],
        "nodes_truenodeids": [1, 0, 0, 1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0, 2, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0],
        "target_treeids": [5, 0, 0, 0, 5],
        "target_nodeids": [2, 1, 1, 2, 1],
        "target_ids": [0, 0, 1, 0, 0],
        "target_weights": [0.125, 0.25, 0.0625, -0.5, 0.375],
        "n_targets": 2,
        **changes,
    }


ROWS = np.array([[a, b] for a in (0, 1, 3, np.nan) for b in (0, 2, 3, np.nan)], np.float32)


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_every_branch_mode_and_aggregate(mode, aggregate):
    # The second base is zero, as onnxruntime drops the base of a target that got no vote.
    attributes = stumps(f"BRANCH_{mode}", aggregate_function=aggregate, base_values=[1.0, 0.0])
    assert_as_onnxruntime("TreeEnsembleRegressor", {"x": ROWS}, **attributes)


@pytest.mark.parametrize("name", ["SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_transforms(name):
    assert_as_onnxruntime("TreeEnsembleRegressor", {"x": ROWS}, **stumps(post_transform=name))


def test_probit_is_the_normal_quantile():
    x = np.array([[0.025], [0.5]], np.float32)
    y = run_operator("LinearRegressor", x, domain=ML, coefficients=[1.0], post_transform="PROBIT")
    np.testing.assert_allclose(y, [[-1.959964], [0]], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 1, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0, 1, 0, 0]}, r"\(0, 9\), which it lacks"),
        ({"nodes_featureids": [-1, 0, 0, 1, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [2, 0, 0, 1, 0, 0]}, "read 3 features, but got 2"),
        ({"target_ids": [0, 0, 2, 0, 0]}, "target 2"),
        ({"nodes_values": [1.0]}, "malformed"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"] * 2}, "mode 'BRANCH'"),
    ],
)
def test_a_malformed_forest_is_refused(changes, message):
    proto = single("TreeEnsembleRegressor", {"x": ROWS}, ML, **stumps(**changes))
    with pytest.raises(InvalidArgument, match=f"'tested'.*{message}"):
        cpu_session(proto).run(None, {"x": ROWS})


WORDS = np.array([["a", "zz"], ["é", "a"]], object)
CATEGORIES = {"cats_strings": ["a", "é"], "cats_int64s": [1, 3]}


@pytest.mark.parametrize(
    ("op_type", "feed", "attributes"),
    [
        ("CategoryMapper", {"x": WORDS}, CATEGORIES),
        ("CategoryMapper", {"x": ramp(4, dtype=np.int64)}, CATEGORIES),
        ("Normalizer", {"x": sample((3, 4))}, {"norm": "MAX"}),
        ("Normalizer", {"x": np.zeros(4, np.int64)}, {"norm": "L2"}),
        ("FeatureVectorizer", {"a": ramp(2, 3), "b": ramp(2, 1)}, {"inputdimensions": [2, 3]}),
        ("ArrayFeatureExtractor", {"x": ramp(4), "i": np.array([3, 0])}, {}),
        ("OneHotEncoder", {"x": ramp(2, 2)}, {"cats_int64s": [4, 1]}),
        (
            "Imputer",
            {"x": ramp(2, 2, dtype=np.int64)},
            {"imputed_value_int64s": [8, 9], "replaced_value_int64": 2},
        ),
    ],
)
def test_feature_operators(op_type, feed, attributes):
    assert_as_onnxruntime(op_type, feed, **attributes)


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(cast_to, form):
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    types = helper.make_map_type_proto(TensorProto.INT64, floats)
    attributes = {"cast_to": cast_to, "map_form": form, "max_map": 4}
    assert_as_onnxruntime("CastMap", {"x": {3: 2.5, 1: -1.0}}, types=types, **attributes)


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "how",
    [
        {"tokenexp": "a|ab|[c-zé]+", "mincharnum": 1},
        {"separators": [" +", ","], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
    ],
    ids=["longest match", "separators", "characters"],
)
def test_tokenizer(how, mark):
    feed = {"x": np.array([["ab  café,x", ""], ["a,,b ", "one"]], object)}
    assert_as_onnxruntime("Tokenizer", feed, "com.microsoft", mark=mark, pad_value="#", **how)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_with_skips_and_weights(mode):
    assert_as_onnxruntime(
        "TfIdfVectorizer",
        {"x": sample((3, 20), np.uint8).astype(np.int64) % 3},
        "",
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_int64s=[0, 2, 0, 1, 2, 2, 1, 0, 2],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[0, 1, 2, 3, 4],
        weights=[0.5, 2.0, 3.0, 0.25, 4.0],
    )


def test_a_pattern_that_would_backtrack_for_ever_does_not():
    texts = np.array(["a" * 100 + "!", "aa"], object)
    assert run_operator("RegexFullMatch", texts, pattern="(a+)+").tolist() == [False, True]


@pytest.mark.parametrize("position", [2, -3])
def test_a_position_outside_a_sequence_is_refused(position):
    nodes = [node("SequenceConstruct", ["x", "x"], ["s"]), node("SequenceAt", ["s", "i"], ["y"])]
    with pytest.raises(InvalidArgument, match=f"position {position} .* sequence of 2"):
        run_nodes(nodes, {"x": ramp(2), "i": np.array(position)}, ["y"])


@pytest.mark.parametrize(
    "pattern", ["[a-zA-Z0-9_]+", r"\w+", r"\d+", "[^ .]+", "[a-zé']+", "a|ab", "[[:alpha:]]+"]
)
def test_tokens_are_those_of_onnxruntime(pattern):
    x = np.array(["ab l'été_2, naïve.\nx9 ٣4", "", "Zürich abab"], object)
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": pattern}
    assert_as_onnxruntime("Tokenizer", {"x": x}, "com.microsoft", **settings)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Scaler", {"offset": [1.0, 2.0, 3.0]}, "offset has 3 values"),
        ("Normalizer", {"norm": "L3"}, "L3"),
        ("LinearRegressor", {"coefficients": [1.0] * 3}, "3"),
        ("LinearRegressor", {"coefficients": [1.0] * 3, "targets": 2}, "3 coefficients for 2"),
        ("LinearRegressor", {"coefficients": [1.0] * 2, "intercepts": [1.0] * 2}, "has 2 values"),
        ("LinearRegressor", {"coefficients": [1.0] * 2, "post_transform": "EXP"}, "'EXP'"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(op_type, attributes, message):
    with pytest.raises(InvalidArgument, match=f"'tested'.*{message}"):
        cpu_session(single(op_type, {"x": ROWS}, ML, **attributes)).run(None, {"x": ROWS})


def test_maps_and_labels_are_the_callers_own_and_bad_text_names_its_input():
    nodes = [
        node("ZipMap", ["x"], ["maps"], domain=ML, classlabels_strings=["a", "b"]),
        node("Identity", ["words"], ["same"]),
    ]
    inputs = [tensor("x", [1, 2]), tensor("words", [2], TensorProto.STRING)]
    outputs = map(helper.make_empty_tensor_value_info, ["maps", "same"])
    session = cpu_session(model(nodes, inputs, outputs, 20, [(ML, 3)]))
    feed = {"x": np.float32([[1, 2]]), "words": np.array(["p", "q"], object)}
    for _ in range(2):
        maps, same = session.run(None, feed)
        assert (maps, same.tolist()) == ([{"a": 1, "b": 2}], ["p", "q"])
        maps[0]["a"], same[0] = 9, "changed"
    with pytest.raises(InvalidArgument, match=r"Input 'words'.*of type int"):
        session.run(None, {**feed, "words": np.array(["p", 1], object)})


def test_a_text_pipeline_is_native():
    pool = {"pool_strings": ["a", "bb", "a", "bb", "bb", "c"], "ngram_counts": [0, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" ", ","]}
    nodes = [
        node("StringNormalizer", ["x"], ["low"], case_change_action="LOWER", locale="C"),
        node("Tokenizer", ["low"], ["tokens"], domain="com.microsoft", **settings),
        node("Flatten", ["tokens"], ["rows"]),
        node(
            "TfIdfVectorizer",
            ["rows"],
            ["y"],
            mode="TF",
            ngram_indexes=[3, 2, 1, 0],
            **pool,
            **lengths,
        ),
    ]
    inputs = [tensor("x", [3], TensorProto.STRING)]
    proto = model(nodes, inputs, [tensor("y")], 20, [("com.microsoft", 1)])
    (y,) = cpu_session(proto).run(None, {"x": np.array(["A  BB,c", "", "a z bb a"], object)})
    np.testing.assert_array_equal(y, [[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 1, 2]])
    assert step_names(proto) == ["StringNormalizer", "TokenNumbers", "Flatten", "TfIdfVectorizer"]
