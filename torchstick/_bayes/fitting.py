"""From rows to a posterior. Nothing here changes a module, so a fit that fails leaves it as it was."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .._runtime import full_precision
from .._tree.clustering import cluster
from .._tree.structure import from_layout
from .model import BayesianSticks
from .pairs import Pairs
from .precision import Diagonal, Full
from .prior import LOGIT_SCALE
from .rows import Rows, Stream
from .scores import fit_scores
from .solver import Belief, Design, Point, ascend, evaluate
from .summary import summarise
from .weights import GaussianWeights, with_ones

# How far the evidence may move the prior's scale from the default, either way.
EVIDENCE_RANGE = 10.0


class ConvergenceWarning(UserWarning):
    """A fit ran out of passes. Its result is the best that it found."""


@dataclass(frozen=True)
class FitReport:
    """What ``fit`` or ``update`` did.

    Attributes:
        elbo: The ELBO of all rows, in nats, of the best posterior after each pass.
        converged: Whether it stopped before ``max_passes``.
    """

    elbo: list[float]
    converged: bool


@dataclass(frozen=True)
class Plan:
    """How to fit, and what besides the posterior to take from the data."""

    bound: str
    covariance: str
    max_passes: int
    tol: float
    progress: bool
    builds_tree: bool = False
    trains_scores: bool = False
    sets_prior: bool = False

    def bar(self, name: str) -> "tqdm[Any]":
        return tqdm(desc=name, unit=" passes", leave=False, disable=not self.progress)


@contextmanager
def outside_autograd(like: Tensor) -> Iterator[None]:
    """A fit takes its own small gradients, whatever mode its caller is in."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(like):
        yield


def fit(model: BayesianSticks, data: Stream[Rows], rows: int, plan: Plan) -> tuple[BayesianSticks, FitReport]:
    """Start from the prior."""
    model, basis, converged = _adapt_to_data(model, data, rows, plan)
    design = _design(model, data, rows, basis)
    start = _prior_belief(model, plan)
    point = evaluate(
        design, start.mean.expand_as(model.weights.mean).contiguous(), _for_each_stick(start, model), plan.bound
    )
    if plan.sets_prior and model.sticks == "linear":
        steps = _with_evidence(model, design, point, plan)
    else:
        steps = _with_prior(model, design, point, start, plan)
    del point
    return _finish(steps, basis, plan, converged)


def update(model: BayesianSticks, data: Stream[Rows], rows: int, plan: Plan) -> tuple[BayesianSticks, FitReport]:
    """Start from the posterior, which is also the prior."""
    weights = model.weights
    basis = None if weights.is_full else weights.axes
    precision = (Full if weights.is_full else Diagonal).of(weights)
    start: Belief[Any] = Belief(
        (weights.mean if basis is None else weights.mean @ basis).to(precision.value), precision
    )
    design = _design(model, data, rows, basis)
    point = evaluate(design, start.mean, start.precision, plan.bound)
    return _finish(_with_prior(model, design, point, start, plan), basis, plan)


def _adapt_to_data(
    model: BayesianSticks, data: Stream[Rows], rows: int, plan: Plan
) -> tuple[BayesianSticks, Tensor | None, bool]:
    """The model with its tree, prior and scores; the shared basis; and whether the scores converged."""
    like, has_bias = model.weights.mean[:, : model.in_features], model.centre is not None
    centred = has_bias and plan.sets_prior
    summary = summarise(data, rows, like, model.tree, centred, rotated=plan.covariance != "diagonal")
    centre, converged = summary.mean * centred, True
    if plan.builds_tree:
        tree = from_layout(cluster(summary.class_means.cpu().double(), summary.class_counts.cpu()))
        model = replace(model, tree=tree.to(like.device))
    if plan.sets_prior:
        model = replace(model, prior_log_scale=like.new_tensor(math.log(LOGIT_SCALE[model.sticks] / summary.radius)))
    if plan.trains_scores:
        with plan.bar("scores") as bar:
            weight, bias, converged = fit_scores(data, summary, centre, has_bias, plan.max_passes, bar)
        model = replace(model, score_weight=weight, score_bias=bias if has_bias else None)
    basis = summary.axes if plan.covariance == "shared" else None
    if has_bias:
        model = replace(model, centre=centre)
        basis = None if basis is None else torch.block_diag(basis, basis.new_ones(1))
    return model, basis, converged


def _design(model: BayesianSticks, data: Stream[Rows], rows: int, basis: Tensor | None) -> Stream[Design]:
    dtype = torch.float64 if model.weights.is_full else model.weights.mean.dtype

    def prepare(block: Rows) -> Design:
        features, targets = block
        inputs, pairs = with_ones(features, model.centre).to(dtype), Pairs.of(model.tree, targets, dtype)
        offsets = 0.0 if model.score_weight is None else pairs.pick(model.offsets(features)).to(dtype)
        return Design(inputs if basis is None else inputs @ basis, pairs, offsets)

    return data.map(prepare, rows * (model.in_features + 8 * model.tree.depth))


def _prior_belief(model: BayesianSticks, plan: Plan) -> Belief[Any]:
    prior, kind = model.prior(), Full if plan.covariance == "full" else Diagonal
    precision = kind.from_diagonal(
        (-2 * prior.log_scale).exp() + model.weights.mean.new_zeros(1, model.weights.mean.shape[1])
    )
    return Belief(prior.mean.to(precision.value), precision)


def _for_each_stick(prior: Belief[Any], model: BayesianSticks) -> Any:
    value = prior.precision.value
    return type(prior.precision)(value.expand(model.tree.num_sticks, *value.shape[1:]).contiguous())


Step = tuple[BayesianSticks, Point[Any], float]  # the model that holds the prior, a posterior, and its ELBO


def _with_prior(
    model: BayesianSticks, design: Stream[Design], point: Point[Any], prior: Belief[Any], plan: Plan
) -> Iterator[Step]:
    yield model, point, float(point.elbo(prior).sum())
    points = ascend(design, point, prior, plan.bound, plan.tol)
    for point in points:
        yield model, point, float(point.elbo(prior).sum())


def _with_evidence(model: BayesianSticks, design: Stream[Design], point: Point[Any], plan: Plan) -> Iterator[Step]:
    """Alternate between a rough posterior and MacKay's update of the prior's scale, and then refine the best."""
    default, reach, width = model.prior_log_scale, math.log(EVIDENCE_RANGE), model.in_features
    rough, best = replace(plan, tol=max(plan.tol, 1e-3)), (model, point, -math.inf)
    while True:
        for step in _with_prior(model, design, point, _prior_belief(model, plan), rough):
            yield step
        if not step[2] > best[2] + 1e-4 * abs(step[2]):
            model, point, _ = max(best, step, key=lambda candidate: candidate[2])
            break
        best, point = step, step[1]
        variances = point.precision.marginal_variances()[:, :width]
        determined = (1 - variances * (-2 * model.prior_log_scale).exp()).sum()
        log_scale = ((point.mean[:, :width].square().sum() / determined).log() / 2).to(default)
        log_scale = log_scale.where(log_scale.isfinite(), model.prior_log_scale)
        model = replace(model, prior_log_scale=log_scale.clamp(default - reach, default + reach))
    del best, step
    yield from _with_prior(model, design, point, _prior_belief(model, plan), plan)


def _finish(
    steps: Iterator[Step], basis: Tensor | None, plan: Plan, converged: bool = True
) -> tuple[BayesianSticks, FitReport]:
    model, point, elbo = next(steps)
    trace = [elbo]
    with plan.bar("posterior") as bar:
        for step in islice(steps, plan.max_passes):
            if step[2] >= elbo:
                model, point, elbo = step
            trace.append(elbo)
            bar.set_postfix(elbo=f"{elbo:.6g}", refresh=False)
            bar.update()
    if not math.isfinite(elbo):
        raise ValueError(f"the ELBO is {elbo}: the features, the prior or the class scores are too large")
    report = FitReport(trace, converged and len(trace) <= plan.max_passes)
    if not report.converged:
        message = f"the fit did not converge in max_passes={plan.max_passes}; raise that, or tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=5)
    weights: GaussianWeights = point.precision.to_weights(point.mean)
    if basis is not None:
        weights = GaussianWeights(weights.mean @ basis.T, weights.log_scale, basis)
    return replace(model, weights=weights), report
