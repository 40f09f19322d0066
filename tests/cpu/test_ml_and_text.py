"""What converters do not exercise, against onnxruntime or by hand."""

import operator
import pickle
from statistics import NormalDist

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortcore import InferenceSession
from ortcore.errors import InvalidArgument
from tests.support.cpu import cpu_session, run_nodes, run_operator, sample
from tests.support.models import model, node, ramp, tensor
from tests.support.steps import native_session, step_names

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
    version = 5 if op_type == "TreeEnsemble" else 3
    return model(nodes, inputs, results, 20, [(ML, version), ("com.microsoft", 1)])


def assert_as_onnxruntime(op_type, feed, domain=ML, tolerance=1e-5, **arguments):
    proto = single(op_type, feed, domain, **arguments)
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    is_native = domain == ML and op_type != "CastMap"
    session = native_session(proto) if is_native else cpu_session(proto)
    for got, want in zip(session.run(None, feed), wanted, strict=True):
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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_ensemble_that_tests_for_members_of_sets(dtype):
    """One tree asks if x0 is in {0, 3}, then if x1 < 2. The other asks if x1 is in {2}."""
    floats = {
        "nodes_splits": [0, 2, 0],
        "membership_values": [0, 3, np.nan, 2, np.nan],
        "leaf_weights": [1, 2, 4, 8, 16],
    }
    assert_as_onnxruntime(
        "TreeEnsemble",
        {"x": ROWS.astype(dtype)},
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=numpy_helper.from_array(np.uint8([6, 1, 6])),
        nodes_featureids=[0, 1, 1],
        nodes_missing_value_tracks_true=[0, 1, 1],
        nodes_truenodeids=[1, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 4],
        nodes_falseleafs=[1, 1, 1],
        leaf_targetids=[0, 1, 0, 1, 0],
        **{name: numpy_helper.from_array(np.array(each, dtype)) for name, each in floats.items()},
    )


def test_probit_is_the_normal_quantile():
    inside = np.float32([1e-38, 1e-9, 0.025, 0.4999, 0.5, 0.7, 1 - 1e-7]).tolist()
    x = np.float32([*inside, 0, 1, -1, 2, np.nan])[:, None]
    y = run_operator("LinearRegressor", x, domain=ML, coefficients=[1.0], post_transform="PROBIT")
    want = [*map(NormalDist().inv_cdf, inside), -np.inf, np.inf, *[np.nan] * 3]
    np.testing.assert_allclose(y[:, 0], want, 1e-6)


COMPARISONS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
}
EDGES = np.array([0, -0.0, 1, -1, 0.1, -0.1, 1e-60, -1e-60, 1e60, -1e60, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("nan_is_true", [0, 1])
@pytest.mark.parametrize("mode", COMPARISONS)
def test_double_thresholds_are_compared_exactly(mode, nan_is_true, dtype):
    """Each threshold has a tree, which votes 1 for its own target if its branch is true."""
    with np.errstate(over="ignore", under="ignore"):
        near = EDGES.astype(dtype)
        x = np.concatenate([near, *(np.nextafter(near, dtype(to)) for to in (np.inf, -np.inf))])
    trees = list(range(len(EDGES)))
    attributes = {
        "nodes_treeids": np.repeat(trees, 3).tolist(),
        "nodes_values_as_tensor": numpy_helper.from_array(np.repeat(EDGES, 3)),
        "nodes_nodeids": [7, 3, 5] * len(trees),
        "nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF"] * len(trees),
        "nodes_featureids": [0, 0, 0] * len(trees),
        "nodes_truenodeids": [3, 0, 0] * len(trees),
        "nodes_falsenodeids": [5, 0, 0] * len(trees),
        "nodes_missing_value_tracks_true": [nan_is_true, 0, 0] * len(trees),
        "target_treeids": trees,
        "target_ids": trees,
        "target_nodeids": [3] * len(trees),
        "target_weights": [1.0] * len(trees),
        "n_targets": len(trees),
    }
    feed = {"x": x[:, None]}
    (y,) = cpu_session(single("TreeEnsembleRegressor", feed, ML, **attributes)).run(None, feed)
    want = COMPARISONS[mode](feed["x"].astype(np.float64), EDGES)
    np.testing.assert_array_equal(y, want | (np.isnan(feed["x"]) & bool(nan_is_true)))


def machine(**changes):
    """Three classes, with four support vectors of two features."""
    return {
        "classlabels_ints": [4, 5, 6],
        "vectors_per_class": [1, 2, 1],
        "support_vectors": sample(8).tolist(),
        "coefficients": sample(8, seed=1).tolist(),
        "rho": [0.1, -0.2, 0.3],
        "kernel_params": [0.5, 1.0, 2.0],
        "outputs": 2,
        **changes,
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("more", [{}, {"prob_a": [-1.0, -2.0, -0.5], "prob_b": [0.1, 0.0, -0.1]}])
def test_support_vector_classifiers(kernel, more):
    attributes = machine(kernel_type=kernel, **more)
    x = sample((21, 2))
    x[3, 0] = np.nan
    assert_as_onnxruntime("SVMClassifier", {"x": x}, **attributes)


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize(
    "more", [{}, {"n_supports": 2, "support_vectors": [1.0, 2, -1, 0], "kernel_type": "RBF"}]
)
def test_support_vector_regressors(one_class, more):
    attributes = {"coefficients": [1.0, -2.0], "rho": [0.25], "kernel_params": [0.5, 0, 0], **more}
    assert_as_onnxruntime("SVMRegressor", {"x": sample((21, 2))}, one_class=one_class, **attributes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 1, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0, 1, 0, 0]}, r"\(0, 9\), which it lacks"),
        ({"nodes_featureids": [-1, 0, 0, 1, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [2, 0, 0, 1, 0, 0]}, "read 3 features, but got 2"),
        ({"target_ids": [0, 0, 2, 0, 0]}, "target 2"),
        ({"nodes_values": [1.0]}, "malformed"),
        ({"n_targets": 0}, "0 targets"),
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
        ("ArrayFeatureExtractor", {"x": WORDS, "i": np.array([[1], [1], [0]])}, {}),
        ("Binarizer", {"x": ramp(2, 2)}, {"threshold": 2.0}),
        ("OneHotEncoder", {"x": ramp(2, 2)}, {"cats_int64s": [4, 1]}),
        ("OneHotEncoder", {"x": WORDS}, {"cats_strings": ["é", "a"]}),
        ("LabelEncoder", {"x": WORDS}, {"keys_strings": ["é", "a"], "values_strings": ["b", ""]}),
        (
            "LabelEncoder",
            {"x": np.float32([0.1, -0.0, 3])},
            {"keys_floats": [0.0, 0.1], "values_int64s": [7, 8]},
        ),
        (
            "Imputer",
            {"x": ROWS},
            {"imputed_value_floats": [8.0, 9.0], "replaced_value_float": np.nan},
        ),
        (
            "Imputer",
            {"x": ramp(2, 2, dtype=np.int64)},
            {"imputed_value_int64s": [8, 9], "replaced_value_int64": 2},
        ),
    ],
)
def test_feature_operators(op_type, feed, attributes):
    assert_as_onnxruntime(op_type, feed, **attributes)


def test_nan_is_a_label_but_no_integer_category():
    x = np.float32([np.nan, 0.5, 1e30])
    proto = single("LabelEncoder", {"x": x}, ML, keys_floats=[np.nan], values_int64s=[7])
    assert cpu_session(proto).run(None, {"x": x})[0].tolist() == [7, -1, -1]
    assert run_operator("OneHotEncoder", x, domain=ML, cats_int64s=[0]).tolist() == [[0], [1], [0]]


def test_an_unknown_category_is_named():
    with pytest.raises(InvalidArgument, match="'zz' is not one of its categories"):
        run_operator("OneHotEncoder", WORDS, domain=ML, cats_strings=["a", "é"], zeros=0)


@pytest.mark.parametrize(("index", "message"), [(-1, "is negative"), (2, "is out of range")])
def test_a_feature_that_is_not_there_is_refused(index, message):
    with pytest.raises(InvalidArgument, match=f"index {index} {message}"):
        run_operator("ArrayFeatureExtractor", ROWS, np.array([0, index]), domain=ML)


@pytest.mark.parametrize(
    ("element_type", "x", "want"),
    [
        (TensorProto.STRING, {3: "a", 9: "b"}, ["a", "", "a"]),
        (TensorProto.DOUBLE, {1: 0.1}, [0, 0.1, 0]),
    ],
)
def test_a_vocabulary_may_repeat_a_key(element_type, x, want):
    values = helper.make_tensor_type_proto(element_type, None)
    types = helper.make_map_type_proto(TensorProto.INT64, values)
    proto = single("DictVectorizer", {"x": x}, ML, types=types, int64_vocabulary=[3, 1, 3])
    assert native_session(proto).run(None, {"x": x})[0].tolist() == [want]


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


def test_an_invalid_pattern_is_explained():
    with pytest.raises(InvalidArgument, match=r"not valid in RE2: invalid perl operator: \(\?u"):
        run_operator("RegexFullMatch", WORDS, pattern=r"(?u)\w+")


@pytest.mark.parametrize("x", [WORDS, ramp(2, 3), ramp(0, 2), np.array(True)], ids=repr)
def test_a_constructed_sequence_holds_copies(x):
    (items,) = run_nodes([node("SequenceConstruct", ["x", "x"], ["s"])], {"x": x}, ["s"])
    assert len(items) == 2
    for item in items:
        np.testing.assert_array_equal(item, x, strict=True)
        assert not np.shares_memory(item, x)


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
        ("Imputer", {"imputed_value_floats": [1.0] * 3}, "imputed_value_floats has 3 values"),
        ("Imputer", {"imputed_value_int64s": [1]}, "imputed_value_floats has 0 values"),
        ("FeatureVectorizer", {"inputdimensions": [1, 1]}, "1 inputs, but 2 inputdimensions"),
        ("FeatureVectorizer", {"inputdimensions": [-1]}, "negative"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "among keys such as 'a'"),
        ("OneHotEncoder", {"cats_int64s": [0, 1, 2], "zeros": 0}, "3.* is not one of its"),
        ("SVMClassifier", machine(vectors_per_class=[2, 2]), "3 labels, but 2 entries"),
        ("SVMClassifier", machine(vectors_per_class=[3, -1, 2]), "negative count -1"),
        ("SVMClassifier", machine(vectors_per_class=[1, 1, 1]), "8 support_vectors for 3"),
        ("SVMClassifier", machine(support_vectors=[1.0] * 12), "takes 3 features, not 2"),
        ("SVMClassifier", machine(coefficients=[1.0] * 4), "4 coefficients, but needs 8"),
        ("SVMClassifier", machine(rho=[1.0]), "rho has 1 values"),
        ("SVMClassifier", machine(prob_a=[1.0] * 3), "have 3 and 0 values"),
        ("SVMClassifier", machine(kernel_params=[1.0]), "kernel_params has 1 values"),
        ("SVMClassifier", machine(kernel_type="CUBIC"), "CUBIC"),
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


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("op_type", ["Identity", "Squeeze", "Transpose"])
def test_text_results_share_nothing_with_the_feed_or_each_other(op_type, shape, provider):
    nodes = [node(op_type, ["x"], [name]) for name in "yz"]
    x, *outputs = (tensor(name, shape, TensorProto.STRING) for name in "xyz")
    session = InferenceSession(model(nodes, [x], outputs), providers=[provider])
    words = np.array([*"pqrs"], object).reshape(shape)
    expected = (words.T if op_type == "Transpose" else words).tolist()
    for given in (words.copy(), pickle.loads(pickle.dumps(words)), words.astype(str)):
        for result in (*session.run(None, {"x": given}), *session.run(None, {"x": given})):
            assert result.tolist() == expected
            result[...] = "changed"
        assert given.flags.writeable
        assert given.tolist() == words.tolist()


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
