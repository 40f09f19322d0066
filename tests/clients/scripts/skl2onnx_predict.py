"""Trains a classifier, converts it with skl2onnx, and runs it. Usage: (text | forest | linear)."""

import sys

import numpy as np
import onnxruntime
from report import report
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

COMMON = ["the", "a", "of", "with", "and"]
TOPICS = {
    "food": ["Bread", "butter", "soup", "oven", "salt", "Pepper", "dinner", "bake", *COMMON],
    "sport": ["Goal", "match", "team", "score", "referee", "League", "ball", "win", *COMMON],
    "weather": ["Rain", "cloud", "storm", "wind", "sunny", "Frost", "cold", "warm", *COMMON],
}

(kind,) = sys.argv[1:]
if kind == "text":
    random = np.random.default_rng(0)
    y = random.choice(list(TOPICS), 600)
    x = np.array([" ".join(random.choice(TOPICS[topic], 20)) + "." for topic in y], object)
    estimator = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression()).fit(x, y)
    model = to_onnx(
        estimator,
        initial_types=[("X", StringTensorType([None]))],
        options={TfidfVectorizer: {"locale": "C.UTF-8"}},
    )
else:
    x, y = load_digits(return_X_y=True)
    x = x.astype(np.float32)
    if kind == "forest":
        estimator = RandomForestClassifier(50, random_state=0)
    else:
        estimator = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    model = to_onnx(estimator.fit(x[::2], y[::2]), x[:1])

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(model.SerializeToString(), options)
expected = estimator.predict(x)
report(
    batch=lambda: (*session.run(None, {"X": x}), expected),
    rows=lambda: [session.run(None, {"X": x[row : row + 1]}) for row in range(100)],
)
