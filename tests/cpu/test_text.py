"""The native text steps, against onnxruntime and Python's own strings."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from ortcore.errors import InvalidArgument
from tests.support.cpu import cpu_session, run_operator
from tests.support.models import model, node, tensor
from tests.support.steps import step_names

TEXTS = np.array([["a bb, é a.bb", ""], ["naïve 語 😀 a\na", "bb?bb  9 abb"]], object)
WORDS = ["a", "bb", "b", "é", "語", "😀", "naïve", "na", "9", "#", " ", "abb", "\x02", "bb,"]
PAIRS = ["a", "bb", "bb", "bb", "#", "#", "\x02", "a", "bb", "\x03", "b", "b", "語", "😀"]
COUNTING = {
    "pool_strings": WORDS + PAIRS,
    "ngram_counts": [0, len(WORDS)],
    "ngram_indexes": list(range(len(WORDS) + len(PAIRS) // 2)),
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 1,
    "mode": "TF",
}
NATIVE = [
    *({"tokenexp": p} for p in ["[a-zA-Z0-9_]+", r"\w\w+", r"\S+", "[^ ]{2,}", ".", r"[\d\-b]"]),
    *({"tokenexp": p} for p in [r"\b\w\w+\b", r"\b[ab]+\b", r"\b[b-n]{2,}\b"]),
    {"tokenexp": r"\S+", "mincharnum": 2},
    {"separators": [" +", "[.]", r"\?", ",", "\n"]},
    {"separators": [""]},
]
OTHERS = [
    *({"tokenexp": p} for p in [r"\pL+", "[a-zé]+", r"\b[ab,.]+\b", r"\b\w\b"]),
    {"separators": [", ", " "]},
]


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize("how", NATIVE + OTHERS, ids=str)
def test_tokens_are_counted_as_in_onnxruntime(how, mark):
    settings = {"mark": mark, "mincharnum": 1, "pad_value": "#", **how}
    nodes = [
        node("Tokenizer", ["x"], ["tokens"], domain="com.microsoft", **settings),
        node("Flatten", ["tokens"], ["rows"]),
        node("TfIdfVectorizer", ["rows"], ["y"], **COUNTING),
    ]
    inputs = [tensor("x", ["n", "c"], TensorProto.STRING)]
    proto = model(nodes, inputs, [tensor("y")], 20, [("com.microsoft", 1)])
    assert ("TokenNumbers" in step_names(proto)) == (how in NATIVE)
    theirs = onnxruntime.InferenceSession(proto.SerializeToString())
    for session in (cpu_session(proto), cpu_session(proto, optimize=False)):
        for x in (TEXTS, TEXTS.reshape(4, 1), TEXTS[:1, 1:]):
            np.testing.assert_array_equal(session.run(None, {"x": x}), theirs.run(None, {"x": x}))


@pytest.mark.parametrize("sensitive", [0, 1])
@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
def test_case_and_stop_words_follow_unicode(action, sensitive):
    words = ["Été", "été", "Straße", "", "THE", "the", "ΟΔΟΣ", "😀"]
    stop_words = ["ÉTÉ", "the", "😀"]
    kept = words[:5] + words[6:7] if sensitive else ["Straße", "", "ΟΔΟΣ"]
    settings = {"case_change_action": action, "is_case_sensitive": sensitive}
    y = run_operator(
        "StringNormalizer", np.array([words], object), stopwords=stop_words, **settings
    )
    change = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}[action]
    assert y.tolist() == [list(map(change, kept))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ngram_counts": [0, 99]}, "does not divide"),
        ({"ngram_counts": [0, 1]}, "does not divide"),
        ({"ngram_indexes": [0]}, "as many weights"),
        ({"max_skip_count": -1}, "max_skip_count"),
        ({"max_gram_length": 0}, "max_gram_length is 0"),
        ({"mode": "DF"}, "DF"),
        ({"mode": b"\xff"}, "mode holds text that is not UTF-8"),
        ({"pool_strings": [b"\xff"] * len(WORDS + PAIRS)}, "not UTF-8"),
    ],
)
def test_a_malformed_pool_is_refused(changes, message):
    with pytest.raises(InvalidArgument, match=f"'tested'.*{message}"):
        run_operator("TfIdfVectorizer", TEXTS, **{**COUNTING, **changes})
