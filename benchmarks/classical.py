"""Models of scikit-learn, XGBoost and LightGBM, as their converters write them.

They are trained on synthetic data, once. Those libraries are imported only then, since workers
must not import onnx.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.cache import CACHE, staged
from benchmarks.public_models import Feed
from benchmarks.workloads import Workload

FEATURES, TREES, TRAINING_ROWS = 20, 100, 5000
CATEGORIES = {
    "city": ["Lagos", "Lima", "Oslo", "Pune", "Zürich"],
    "plan": ["free", "team", "enterprise"],
}
NUMERIC_COLUMNS = ["age", "income", "visits"]


def features(rows: int, seed: int) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal((rows, FEATURES), np.float32)


def training_set(rows: int = TRAINING_ROWS) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return features, and one of three classes that depends on a few of them and on noise."""
    x = features(rows, seed=0)
    signal = x[:, 0] + x[:, 1] * x[:, 2] + np.sin(2 * x[:, 3]) + features(rows, seed=1)[:, 0] / 2
    return x, np.digitize(signal, [-0.7, 0.7])


def table(rows: int, seed: int) -> Feed:
    """Return a column for each input of the pipeline. A tenth of the numbers are missing."""
    random = np.random.default_rng(seed)
    columns: Feed = {
        name: random.choice(np.array(words, object), (rows, 1))
        for name, words in CATEGORIES.items()
    }
    for name in NUMERIC_COLUMNS:
        columns[name] = random.standard_normal((rows, 1), np.float32)
        columns[name][random.random((rows, 1)) < 0.1] = np.nan
    return columns


def svc() -> Any:
    from skl2onnx import to_onnx
    from sklearn.svm import SVC

    x, y = training_set(500)
    return to_onnx(SVC().fit(x, y), x[:1])


def pipeline(zipmap: bool) -> Any:
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    columns = table(500, seed=0)
    labels = np.where((columns["age"] > 0) | (columns["plan"] == "team"), "stays", "leaves")
    encoders = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), [0, 1]),
        (make_pipeline(SimpleImputer(), StandardScaler()), [2, 3, 4]),
    )
    model = make_pipeline(encoders, LogisticRegression())
    model.fit(np.hstack(list(columns.values())), labels.ravel())
    types = [(name, StringTensorType([None, 1])) for name in CATEGORIES]
    types += [(name, FloatTensorType([None, 1])) for name in NUMERIC_COLUMNS]
    return to_onnx(model, initial_types=types, options={"zipmap": zipmap})


def random_forest(zipmap: bool) -> Any:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x, y = training_set()
    model = RandomForestClassifier(TREES, random_state=0).fit(x, y)
    return to_onnx(model, x[:1], options={"zipmap": zipmap})


def xgboost() -> Any:
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=TREES, n_jobs=1).fit(*training_set())
    return convert_xgboost(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def lightgbm() -> Any:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = LGBMClassifier(n_estimators=TREES, n_jobs=1, verbose=-1).fit(*training_set())
    types = [("X", FloatTensorType([None, FEATURES]))]
    proto = convert_lightgbm(model, initial_types=types, zipmap=False)
    proto.graph.output[0].type.tensor_type.shape.dim[0].Clear()  # It declares one label in all.
    return proto


def saved(convert: Callable[..., Any], *options: bool) -> str:
    """Return the path of a converted model, training it if it is not in the cache."""
    path = CACHE / ("_".join([convert.__name__, *map(str, options)]) + ".onnx")
    if not path.exists():
        with staged(path) as draft:
            draft.write_bytes(convert(*options).SerializeToString())
    return str(path)


def single_rows() -> list[Feed]:
    """Many different rows, so that no branch predictor learns their paths through the trees."""
    return [{"X": row} for row in features(500, seed=2)[:, None]]


def single_records() -> list[Feed]:
    return [table(1, seed) for seed in range(100)]


def batch() -> list[Feed]:
    return [{"X": features(10_000, seed=2)}]


# A random forest's classes often tie. scikit-learn and ortcore then take the first, but on several
# threads onnxruntime's rounding decides. So only its probabilities are compared, not its labels.
CLASSICAL_WORKLOADS = [
    Workload(
        name, partial(saved, *model), feeds, target, unchecked_outputs=int(random_forest in model)
    )
    for name, model, feeds, target in [
        ("SVC, 1 row", [svc], single_rows, 1.5),
        ("Pipeline, 1 row, ZipMap", [pipeline, True], single_records, 1.5),
        ("Pipeline, 1 row", [pipeline, False], single_records, 1.5),
        ("Random forest, 1 row, ZipMap", [random_forest, True], single_rows, 1.5),
        ("Random forest, 1 row", [random_forest, False], single_rows, 1.5),
        ("Random forest, 10,000 rows, ZipMap", [random_forest, True], batch, 2.0),
        ("Random forest, 10,000 rows", [random_forest, False], batch, 2.0),
        ("XGBoost, 1 row", [xgboost], single_rows, 1.5),
        ("XGBoost, 10,000 rows", [xgboost], batch, 2.0),
        ("LightGBM, 1 row", [lightgbm], single_rows, 1.5),
        ("LightGBM, 10,000 rows", [lightgbm], batch, 2.0),
    ]
]
