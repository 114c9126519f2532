"""Classifiers of categorical predictors behind one interface."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from data import Split
from sklearn.base import BaseEstimator
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from torch import Tensor

import torchstick as ts


class Fit(NamedTuple):
    predict: Callable[[Tensor], Tensor]  # codes to class probabilities
    inclusion: Tensor | None = None


def tensor_fit(train: Split, levels: list[int], **options: int) -> Fit:
    layer = ts.ConditionalTensorFactorization(levels, max(int(train.y.max()) + 1, 2), **options).fit(
        *train, progress=False
    )
    return Fit(lambda x: layer(x).detach().exp(), layer.inclusion_probabilities())


def two_stage(train: Split, levels: list[int], quick: bool) -> Fit:
    options = {"search_steps": 10, "draws": 5} if quick else {}
    posterior = ts.sample_tensor_posterior(
        *train, levels, int(train.y.max()) + 1, generator=torch.Generator().manual_seed(0), progress=False, **options
    )
    return Fit(posterior.probabilities, posterior.inclusion_probabilities())


def forest(train: Split, levels: list[int], quick: bool, tune: bool = False) -> Fit:
    model = RandomForestClassifier(5 if quick else 500, random_state=0, n_jobs=-1)
    return _scikit(model, {"max_features": ["sqrt", 0.25], "min_samples_leaf": [1, 3]} if tune else {}, train, levels)


def boosting(train: Split, levels: list[int], quick: bool, tune: bool = False) -> Fit:
    model = GradientBoostingClassifier(n_estimators=2 if quick else 100, random_state=0)
    return _scikit(model, {"max_depth": [1, 3, 5], "max_features": ["sqrt", None]} if tune else {}, train, levels)


def _scikit(model: BaseEstimator, grid: dict[str, list[object]], train: Split, levels: list[int]) -> Fit:
    """On one-hot columns, with any ``grid`` searched by cross-validation in the training rows."""

    def encode(x: Tensor) -> object:
        return F.one_hot(x, max(levels)).flatten(1).float().numpy()

    model = (GridSearchCV(model, grid, cv=3) if grid else model).fit(encode(train.x), train.y.numpy())
    return Fit(lambda x: torch.from_numpy(model.predict_proba(encode(x))).float())
