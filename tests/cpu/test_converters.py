"""What skl2onnx and onnxmltools write runs natively, and predicts what the libraries do."""

import warnings
from unittest import mock

import numpy as np
import onnxmltools
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common import data_types as boosting_types
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from ortcore._execution.executor import Executor
from tests.support.cpu import sample
from tests.support.steps import native_session

pytestmark = pytest.mark.filterwarnings("ignore")

X, UNSEEN = sample((120, 5)), sample((37, 5), seed=1)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
CLASSES = np.digitize(SIGNAL, [-0.5, 0.5])
CDIST = {"optim": "cdist"}


def convert(estimator, x, y=None, **options):
    with warnings.catch_warnings(action="ignore"):
        return native_session(to_onnx(estimator.fit(x, y), x[:1], options=options or None))


def name_of(each):
    return "-".join(map(str, each.values())) if isinstance(each, dict) else type(each).__name__


@pytest.mark.parametrize(
    ("classifier", "options"),
    [
        (svm.NuSVC(probability=True, random_state=0), {}),
        (neighbors.KNeighborsClassifier(), {}),
        (neighbors.KNeighborsClassifier(), CDIST),
        (naive_bayes.GaussianNB(), {}),
        (naive_bayes.BernoulliNB(), {}),
        (discriminant_analysis.LinearDiscriminantAnalysis(), {}),
        (discriminant_analysis.QuadraticDiscriminantAnalysis(), {}),
        (linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0), {}),
        (neural_network.MLPClassifier(4, max_iter=5, random_state=0), {}),
        (ensemble.AdaBoostClassifier(n_estimators=3, random_state=0), {}),
        (ensemble.BaggingClassifier(n_estimators=3, max_features=3, random_state=0), {}),
        (multiclass.OneVsRestClassifier(linear_model.LogisticRegression()), {}),
        (calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), {}),
    ],
    ids=name_of,
)
def test_classifiers(classifier, options):
    labels = np.array(["low", "mid", "high"])[CLASSES]
    predicted, maps = convert(classifier, X, labels, **options).run(None, {"X": UNSEEN})

    assert predicted.ravel().tolist() == classifier.predict(UNSEEN).tolist()
    probabilities = [list(each.values()) for each in maps]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(UNSEEN), atol=1e-4)


@pytest.mark.parametrize("trees", [10, 14, 22, 30])  # In float32, 1/n is rounded up or down.
def test_a_forest_that_is_evenly_split_picks_the_first_class(trees):
    forest = ensemble.RandomForestClassifier(trees, random_state=0)
    session = convert(forest, X, np.arange(len(X)) % 2, zipmap=False)

    labels, probabilities = session.run(None, {"X": UNSEEN})

    ties = forest.predict_proba(UNSEEN)[:, 0] == 0.5
    assert ties.any()
    assert (probabilities[ties] == 0.5).all()
    assert labels.tolist() == forest.predict(UNSEEN).tolist()


@pytest.mark.parametrize("y", [CLASSES, CLASSES // 2], ids=["three classes", "two"])
def test_the_leaves_that_a_forest_reached(y):
    forest = ensemble.RandomForestClassifier(3, max_depth=3, random_state=0)
    *_, leaves = convert(forest, X, y, zipmap=False, decision_leaf=True).run(None, {"X": UNSEEN})
    np.testing.assert_array_equal(leaves, forest.apply(UNSEEN))


def test_a_multi_output_classifier_gives_a_list_that_later_runs_leave_alone():
    classifier = multioutput.MultiOutputClassifier(linear_model.LogisticRegression())
    session = convert(classifier, X, np.stack([CLASSES, CLASSES // 2], 1), zipmap=False)

    labels, probabilities = session.run(None, {"X": UNSEEN})
    session.run(None, {"X": -UNSEEN})

    np.testing.assert_array_equal(labels, classifier.predict(UNSEEN))
    for got, want in zip(probabilities, classifier.predict_proba(UNSEEN), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (svm.NuSVR(kernel="poly"), {}),
        (svm.OneClassSVM(), {}),
        (neighbors.KNeighborsRegressor(), CDIST),
        (gaussian_process.GaussianProcessRegressor(RBF() + WhiteKernel(), optimizer=None), CDIST),
        (ensemble.AdaBoostRegressor(n_estimators=3, random_state=0), {}),
        (ensemble.IsolationForest(n_estimators=3, random_state=0), {}),
        (cluster.KMeans(3, random_state=0), {}),
        (mixture.GaussianMixture(2, random_state=0), {}),
    ],
    ids=name_of,
)
def test_other_predictors(estimator, options):
    proto = to_onnx(
        estimator.fit(X, SIGNAL), X[:1], options=options, target_opset={"": 18, "ai.onnx.ml": 3}
    )
    y = native_session(proto).run(None, {"X": UNSEEN})[0]
    np.testing.assert_allclose(y.ravel(), estimator.predict(UNSEEN), atol=1e-4)


HOLED = np.where(sample(X.shape, seed=2) > 1.5, np.nan, X)
COUNTS = np.floor(np.abs(X[:, :2]) * 2)


@pytest.mark.parametrize(
    ("transformer", "x"),
    [
        (preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), X),
        (preprocessing.PolynomialFeatures(), X),
        (preprocessing.PowerTransformer(), X),
        (preprocessing.RobustScaler(), X),
        (preprocessing.OneHotEncoder(sparse_output=False, drop="first"), COUNTS.astype(np.int64)),
        (preprocessing.OrdinalEncoder(), COUNTS),
        (impute.KNNImputer(), HOLED),
        (decomposition.PCA(2), X),
    ],
    ids=lambda each: type(each).__name__,
)
def test_transformers(transformer, x):
    (y,) = convert(transformer, x).run(None, {"X": x})
    np.testing.assert_allclose(y, transformer.transform(x), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_missing_number_is_an_unknown_category(dtype):
    encoder = preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    x = np.array([[0, np.nan], [np.nan, 1], [99, 0]], dtype)
    (y,) = convert(encoder, COUNTS.astype(dtype)).run(None, {"X": x})
    np.testing.assert_array_equal(y, encoder.transform(x))


@pytest.mark.parametrize("pattern", [r"\b\w+\b", r"\b\w\w+\b", r"\b[a-z]{2,}\b"])
def test_whole_words(pattern):
    texts = np.array(["a cat, a dog", "the_dog ran 2 km, 3km or km4", "", "x"], object)
    vectorizer = CountVectorizer(token_pattern=pattern).fit(texts)
    session = native_session(to_onnx(vectorizer, initial_types=[("X", StringTensorType([None]))]))
    (y,) = session.run(None, {"X": texts})
    np.testing.assert_array_equal(y, vectorizer.transform(texts).toarray())


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("text_dtype", [object, str])
def test_a_table_of_strings_and_numbers_takes_the_fast_path(zipmap, text_dtype):
    words = np.array(["Lima", "Oslo", "Zürich"], object)[CLASSES[:, None]]
    encoders = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [1, 2]),
    )
    pipeline = make_pipeline(encoders, linear_model.LogisticRegression())
    pipeline.fit(np.hstack([words, HOLED[:, :2]]), np.where(SIGNAL > 0, "yes", "no"))
    types = [("words", StringTensorType([None, 1])), ("numbers", FloatTensorType([None, 2]))]
    session = native_session(to_onnx(pipeline, initial_types=types, options={"zipmap": zipmap}))
    words[0] = "Pune"
    feed = {"words": words.astype(text_dtype), "numbers": HOLED[:, 2:4].copy()}
    names = [output.name for output in session.get_outputs()]

    with mock.patch.object(Executor, "run", side_effect=AssertionError):
        labels, scores = session.run(None, feed)
        (alone,), (_, last) = session.run(names[:1], feed), session.run(names[::-1], feed)

    table = np.hstack([words, feed["numbers"]])
    assert labels.tolist() == alone.tolist() == last.tolist() == pipeline.predict(table).tolist()
    scores = [list(each.values()) for each in scores] if zipmap else scores
    np.testing.assert_allclose(scores, pipeline.predict_proba(table), atol=1e-5)


BOOSTING = {"n_estimators": 20, "n_jobs": 1}
LIGHT = {**BOOSTING, "min_child_samples": 3, "verbose": -1}


@pytest.mark.parametrize(
    ("booster", "y", "settings"),
    [
        (XGBClassifier(**BOOSTING), CLASSES, {}),
        (XGBClassifier(**BOOSTING), CLASSES // 2, {}),
        (XGBRegressor(**BOOSTING), SIGNAL, {}),
        (LGBMClassifier(**LIGHT), CLASSES, {}),
        (LGBMClassifier(**LIGHT), CLASSES // 2, {}),
        (LGBMRegressor(**LIGHT), SIGNAL, {}),
        (LGBMRegressor(**LIGHT, min_data_per_group=2), SIGNAL, {"categorical_feature": [0]}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_boosted_trees_with_missing_values(booster, y, settings):
    x = np.hstack([np.floor(np.abs(X[:, :1] + 3) * 2), HOLED])
    booster.fit(x, y, **settings)
    is_light = isinstance(booster, LGBMClassifier | LGBMRegressor)
    converter = onnxmltools.convert_lightgbm if is_light else onnxmltools.convert_xgboost
    proto = converter(booster, initial_types=[("X", boosting_types.FloatTensorType([None, 6]))])
    x[:, 1:] += sample(X.shape, seed=3) / 4

    predicted, *scores = native_session(proto).run(None, {"X": x})

    np.testing.assert_allclose(predicted.ravel(), booster.predict(x), atol=1e-5)
    for rows in scores:
        probabilities = [list(each.values()) for each in rows] if is_light else rows
        np.testing.assert_allclose(probabilities, booster.predict_proba(x), atol=1e-5)
