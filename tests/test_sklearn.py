"""The scikit-learn estimators."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torchstick.sklearn import BayesianClassifier, TensorClassifier

estimators = pytest.mark.parametrize(
    "estimator", [BayesianClassifier(), TensorClassifier(num_tensors=1, effort=0.1)], ids=["Bayesian", "tensor"]
)


@estimators
def test_the_conventions_of_scikit_learn(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []


@pytest.mark.parametrize("estimator", [BayesianClassifier(), TensorClassifier(effort=0.1)], ids=["Bayesian", "tensor"])
def test_in_a_pipeline_under_cross_validation(estimator):
    assert cross_val_score(make_pipeline(StandardScaler(), estimator), *load_iris(return_X_y=True), cv=3).mean() > 0.85


def table(rows=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "colour": rng.choice(["red", "green", "blue"], rows),
            "size": pd.Categorical(rng.choice(["S", "L"], rows), ["S", "M", "L"]),
            "member": pd.array(rng.random(rows) < 0.5, "boolean"),
            "visits": pd.array(rng.integers(3, size=rows), "Int64"),
            "price": rng.lognormal(size=rows),
            "day": pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(rng.integers(900, size=rows), "D"),
            "id": [f"row {row}" for row in range(rows)],
            "mixed": pd.Series([1, "one", None, 2.5] * (rows // 4)),
            "empty": np.nan,
        }
    )
    labels = pd.Series(np.where((frame.colour == "red") ^ frame.member.astype(bool), "buys", "leaves"))
    return frame.mask(rng.random(frame.shape) < 0.03), labels


def test_a_table_as_it_comes():
    frame, labels = table()
    model = TensorClassifier(num_tensors=2).fit(frame, labels)
    assert model.selected_features_ == ["colour", "member"]
    assert model.inclusion_probabilities_.index.tolist() == frame.columns.tolist()
    assert model.level_groups_["colour"] == [["blue", "green"], ["red"]]
    assert model.conditional_table().loc[("red", False), "buys"] > 0.9
    assert model.score(frame, labels) > 0.93
    new = frame.head(20)
    np.testing.assert_allclose(
        model.predict_proba(new.assign(colour="violet")), model.predict_proba(new.assign(colour=None))
    )
    np.testing.assert_allclose(model.predict_proba(new.astype(object)), model.predict_proba(new))
    with pytest.raises(TypeError, match="column 'price'"):
        model.predict(new.assign(price="dear"))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(new[new.columns[::-1]])


def test_a_failed_fit_leaves_the_old_one():
    x, y = load_iris(return_X_y=True, as_frame=True)
    model = BayesianClassifier().fit(x, y)
    before = model.uncertainty(x[::9])
    with pytest.raises(ValueError, match="two classes"):
        model.fit(x.to_numpy()[:, :2], 0 * y)
    pd.testing.assert_frame_equal(model.uncertainty(x[::9]), before)
    assert before.index.equals(x[::9].index)
    assert model.uncertainty(x * 10).ood.median() > before.ood.median()


DAYS = pd.Series(pd.date_range("2020-01-01", periods=120, unit="s"))
ORDERED = {
    "dates": DAYS.dt.date,
    "periods": DAYS.dt.to_period("D"),
    "decimals": pd.Series([Decimal(n) / 7 for n in range(120)]),
    "float16": pd.Series(np.arange(120, dtype=np.float16)),
    "mostly the largest": pd.Series(np.minimum(np.arange(120), 24) + 0.5),
}


@pytest.mark.parametrize("column", ORDERED.values(), ids=ORDERED)
def test_ordered_columns_keep_their_order(column):
    frame, labels = column.to_frame("a"), np.arange(120) < 24
    assert TensorClassifier(num_tensors=1).fit(frame[::2], labels[::2]).score(frame[1::2], labels[1::2]) > 0.95
