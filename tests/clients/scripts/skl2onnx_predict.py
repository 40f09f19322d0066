"""Trains three classifiers, converts them with skl2onnx, and runs them."""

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
from threadpoolctl import threadpool_limits

COMMON = ["the", "a", "of", "with", "and"]
TOPICS = {
    "food": ["Bread", "butter", "soup", "oven", "salt", "Pepper", "dinner", "bake", *COMMON],
    "sport": ["Goal", "match", "team", "score", "referee", "League", "ball", "win", *COMMON],
    "weather": ["Rain", "cloud", "storm", "wind", "sunny", "Frost", "cold", "warm", *COMMON],
}


def on_text(estimator):
    random = np.random.default_rng(0)
    y = random.choice(list(TOPICS), 600)
    x = np.array([" ".join(random.choice(TOPICS[topic], 20)) + "." for topic in y], object)
    model = to_onnx(
        estimator.fit(x, y),
        initial_types=[("X", StringTensorType([None]))],
        options={TfidfVectorizer: {"locale": "C.UTF-8"}},
    )
    return model, x, estimator.predict(x)


def on_digits(estimator):
    x, y = load_digits(return_X_y=True)
    x = x.astype(np.float32)
    return to_onnx(estimator.fit(x[::2], y[::2]), x[:1]), x, estimator.predict(x)


def works(kind, model, x, expected):
    """Score every row at once, as a job does, and some alone, as a server does."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return {
        f"{kind}, batch": lambda: (*session.run(None, {"X": x}), expected),
        f"{kind}, rows": lambda: [session.run(None, {"X": x[i : i + 1]}) for i in range(100)],
    }


threadpool_limits(1)  # Two processes train at once, and their spinning threads would fight.
text = on_text(make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression()))
forest = on_digits(RandomForestClassifier(50, random_state=0))
linear = on_digits(make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)))
report(**works("text", *text), **works("forest", *forest), **works("linear", *linear))
