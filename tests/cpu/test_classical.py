"""scikit-learn's own predictions are the oracle for what skl2onnx exports."""

import warnings

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, impute, linear_model, preprocessing, svm, tree
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline

from tests.support.cpu import sample
from tests.support.steps import native_session

X, UNSEEN = sample((90, 5)), sample((71, 5), seed=1)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
LABELS = {
    "binary": np.where(SIGNAL > 0, 7, 3),
    "named": np.array(["low", "mid", "high"])[np.digitize(SIGNAL, [-0.5, 0.5])],
}


def convert(estimator, x, y=None, **arguments):
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x, y)
        return native_session(to_onnx(estimator, None if arguments else x[:1], **arguments))


def name_of(estimator):
    return f"{type(estimator).__name__}-{getattr(estimator, 'kernel', '')}"


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "classifier",
    [
        linear_model.LogisticRegression(),
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(9, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=7, random_state=0),
        svm.SVC(probability=True, random_state=0),
    ],
    ids=name_of,
)
def test_classifiers_give_labels_and_a_dict_of_probabilities(classifier, labels):
    predicted, maps = convert(classifier, X, LABELS[labels]).run(None, {"X": UNSEEN})

    assert predicted.tolist() == classifier.predict(UNSEEN).tolist()
    assert all(list(each) == classifier.classes_.tolist() for each in maps)
    probabilities = [list(each.values()) for each in maps]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(UNSEEN), atol=1e-5)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "classifier",
    [svm.LinearSVC(), *(svm.SVC(kernel=kernel) for kernel in ("linear", "poly", "sigmoid"))],
    ids=name_of,
)
def test_margin_classifiers(classifier, labels):
    predicted, scores = convert(classifier, X, LABELS[labels]).run(None, {"X": UNSEEN})

    assert predicted.tolist() == classifier.predict(UNSEEN).tolist()
    want = classifier.decision_function(UNSEEN).reshape(len(UNSEEN), -1)
    scores = np.array([list(row.values()) if isinstance(row, dict) else row for row in scores])
    np.testing.assert_allclose(scores[:, : want.shape[1]], want, atol=1e-4)


@pytest.mark.parametrize(
    "regressor",
    [
        linear_model.Ridge(),
        ensemble.ExtraTreesRegressor(9, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=7, random_state=0),
        svm.SVR(),
        svm.LinearSVR(random_state=0),
    ],
    ids=name_of,
)
def test_regressors(regressor):
    session = convert(regressor, X, SIGNAL)
    for rows in (UNSEEN, UNSEEN[:1]):
        (y,) = session.run(None, {"X": rows})
        np.testing.assert_allclose(y[:, 0], regressor.predict(rows), atol=1e-5)
    assert session.run(None, {"X": UNSEEN[:0]})[0].shape == (0, 1)


HOLED = np.where(X > 1, np.nan, X)
CATEGORIES = np.array([["a", "é"], ["b", "x"], ["a", "x"]])


@pytest.mark.parametrize(
    ("transformer", "x"),
    [
        (preprocessing.StandardScaler(), X),
        (preprocessing.Normalizer("l1"), X),
        (preprocessing.Normalizer("l2"), X),
        (preprocessing.Binarizer(threshold=0.25), X),
        (impute.SimpleImputer(), HOLED),
        (SelectKBest(k=2), X),
        (preprocessing.OneHotEncoder(sparse_output=False), CATEGORIES),
        (preprocessing.OrdinalEncoder(), CATEGORIES),
    ],
    ids=lambda each: type(each).__name__,
)
def test_transformers(transformer, x):
    (y,) = convert(transformer, x, LABELS["binary"][: len(x)]).run(None, {"X": x})
    np.testing.assert_allclose(y, transformer.transform(x), atol=1e-6)


def test_a_dict_is_vectorized():
    vectorizer = DictVectorizer(sparse=False)
    types = [("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    session = convert(vectorizer, [{"a": 1.0, "b": 2.0}, {"c": 3.0}], initial_types=types)
    assert session.run(None, {"X": {"c": 4, "a": 0.5, "new": 1}})[0].tolist() == [[0.5, 0, 4]]


@pytest.mark.parametrize(
    "vectorizer", [CountVectorizer(), TfidfVectorizer(ngram_range=(1, 2))], ids=name_of
)
def test_a_text_pipeline(vectorizer):
    texts = ["The cat sat", "the dog ran, the cat ran", "Dogs and cats!", "sat the dog"]
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression())
    session = convert(
        pipeline, texts, [0, 1, 0, 1], initial_types=[("X", StringTensorType([None]))]
    )
    unseen = ["THE CAT ran the cat", "", "nothing known"]

    _, maps = session.run(None, {"X": unseen})

    np.testing.assert_allclose(
        [each[1] for each in maps], pipeline.predict_proba(unseen)[:, 1], 1e-5
    )
