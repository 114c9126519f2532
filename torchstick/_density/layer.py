"""The conditional density layer."""

from __future__ import annotations

import copy
import math
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import Data, as_integers, check_size, check_values
from .._runtime import outside_autograd, widen
from .._sticks import uniform_logits
from .._tensor.layer import ConditionalTensorFactorization
from .._tensor.predictors import EMPTY, MISSING, level_probabilities, read_codes
from .._tensor.state import check_table_size, starting_grouping
from .._tree.structure import chain_tree
from ..functional import stick_logits
from .bagging import PER_BAG, fit_kernels, widened
from .base import DensityLayer
from .kernels import WAVES, Kernels, Mixture, Slots, component_log_weights, starting_log_width
from .scales import narrowest_kernel, quantiles, spread_of
from .trend import fit_trend

# Selection sees a continuous predictor and the residual cut at these quantiles. A change of spread shows in the tails.
X_CUTS, Y_CUTS = [1 / 3, 2 / 3], [0.08, 0.35, 0.65, 0.92]
BINS, CLASSES = len(X_CUTS) + 1, len(Y_CUTS) + 1
# In robust standard deviations, however far the training rows went.
FARTHEST = 30.0


class ConditionalTensorDensity(DensityLayer):
    """The whole distribution of a continuous response, given a few relevant predictors among many.

        f(y | x) = Σ_t w_t Σ_h Π_m π_tm(h_m | x_j(m)) N(y; trend(x) + g_t(x_j) + μ_th + β_th · x_j, σ_th²)

    The weights w are broken from a stick. Each of M slots holds a predictor j(m) or none, and π softly groups its
    levels, or bins its values, into latent classes. g is a smooth additive curve in the slots' values, and the
    linear trend may use any predictor.

    Call :meth:`fit`; or :meth:`init_scales`, and train on ``layer(x, y)`` with any optimizer. A continuous predictor
    beyond the range that either saw counts as at the nearer end, and a missing one as at its median.

    Args:
        levels: For each predictor its number of levels, or 0 if it is continuous. An integer p means p continuous ones.
        max_features: M, the most predictors that can change more than the mean's trend.
        rank: The most latent classes of a slot. By default as many as keep a tensor to 64 cells, up to 8.
        components: T, a multiple of 3.
        num_data: The number of training rows, which scales the priors. The loss needs it, unless ``fit`` has run.

    Attributes:
        selector: The :class:`ConditionalTensorFactorization` that fills the slots, from five classes of the residual.

    Shape:
        ``(*, p)`` values and codes, with NaN for missing, to a :class:`~torchstick.distributions.GaussianMixture`.

    Example:
        >>> x = torch.randn(300, 5)
        >>> y = torch.randn(300) * x[:, 2].exp()
        >>> layer = ConditionalTensorDensity(5, max_features=1, components=3).fit(x, y, progress=False)
        >>> layer.selected_predictors()
        tensor([2])
        >>> low, high = layer(x).interval(0.9)
    """

    is_continuous: Tensor
    x_centre: Tensor
    x_scale: Tensor
    x_cuts: Tensor
    y_cuts: Tensor

    def __init__(
        self,
        levels: Data | int,
        *,
        max_features: int = 3,
        rank: int | None = None,
        components: int = 24,
        num_data: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        listed: Any = [0] * check_size("levels", int(levels)) if isinstance(levels, Integral) else levels
        sizes = as_integers("levels", listed).cpu()
        check_values("levels", sizes, sizes >= 0, "a number of levels, or 0 for a continuous predictor")
        super().__init__(sizes.numel(), device, dtype)
        if check_size("components", components) % PER_BAG:
            raise ValueError(f"components must be a multiple of {PER_BAG}, got {components}")
        self._continuous, self.components = sizes == 0, components
        self.max_features = modes = min(check_size("max_features", max_features), self.in_features)
        self.rank = max(min(int(64.5 ** (1 / modes)), 8), 2) if rank is None else check_size("rank", rank, 2)
        cells = self.rank**modes
        check_table_size("a batch's kernels", "1,024 rows, components, rank^max_features", 1024, components, cells)
        self.selector = ConditionalTensorFactorization(
            sizes.where(sizes > 0, BINS),
            CLASSES,
            max_features=modes,
            num_tensors=1,
            num_data=num_data,
            device=device,
            dtype=dtype,
        )

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        predictors, width = self.in_features, self.selector.max_level
        self.sticks = nn.Parameter(empty(components - 1))
        self.edges = nn.Parameter(empty(components, modes, self.rank - 1))
        self.log_width = nn.Parameter(empty(components, modes))
        self.grouping = nn.Parameter(empty(components, modes, width, self.rank))
        self.loc = nn.Parameter(empty(components, cells))
        self.slope = nn.Parameter(empty(components, cells, modes))
        self.log_scale = nn.Parameter(empty(components, cells))
        self.curve = nn.Parameter(empty(components, modes, WAVES))
        self.trend = nn.Parameter(empty(predictors, width))
        self.register_buffer("is_continuous", torch.empty(predictors, dtype=torch.bool, device=device))
        shapes = {
            "x_centre": (predictors,),
            "x_scale": (predictors,),
            "x_cuts": (predictors, BINS - 1),
            "y_cuts": (CLASSES - 1,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, empty(*shape))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Empty the slots, and expect standard normal predictors and responses."""
        self._reset_units(-FARTHEST, FARTHEST)
        self._store(
            sticks=0,
            slope=0,
            curve=0,
            trend=0,
            x_centre=0,
            x_scale=1,
            log_scale=-0.5,
            log_width=starting_log_width(self.rank),
        )
        self._store(x_cuts=_normal_cuts(X_CUTS), y_cuts=_normal_cuts(Y_CUTS), is_continuous=self._continuous)
        self.loc.copy_(0.8 * _normal_cuts(_even(self.components + 1))[:, None])
        self.edges.copy_(_normal_cuts(_even(self.rank))).add_(torch.randn_like(self.edges), alpha=0.1)
        self.grouping.copy_(starting_grouping(self.selector.max_level, self.rank, self.loc.device))
        self.selector.reset_parameters()

    def init_scales(self, x: Data, y: Data) -> ConditionalTensorDensity:
        """Take the units and ranges of a fresh layer, and its narrowest kernel, from these rows. Returns the layer."""
        x, y = self._read_rows(x, y)
        self._set_predictor_scales(x)
        self._set_response_scale(y, y)
        return self

    def fit(self, x: Data, y: Data, *, progress: bool = True) -> ConditionalTensorDensity:
        """Find the units, the trend, the predictors and the kernels. It is deterministic, and starts afresh.

        If it fails, the layer stays as it was. Returns the layer.
        """
        with outside_autograd(self.floor):
            x, y = self._read_rows(x, y)
            fitted = copy.deepcopy(self)
            fitted._fit(x, y, progress)
        with torch.inference_mode(self.floor.is_inference()):
            self.load_state_dict(fitted.state_dict())
        return self

    def inclusion_probabilities(self) -> Tensor:
        """``(p,)``. After ``fit``, the probability that a predictor is in the trend or a slot; otherwise in a slot."""
        return self.selector.inclusion_probabilities()

    def selected_predictors(self, threshold: float = 0.5) -> Tensor:
        """The columns whose inclusion probability is above ``threshold``, in ascending order."""
        return self.selector.selected_predictors(threshold)

    def extra_repr(self) -> str:
        return f"max_features={self.max_features}, rank={self.rank}, components={self.components}"

    def _mixture(self, x: Tensor) -> Mixture:
        values, levels = self._encode(x)
        parts = (self.edges, self.log_width, self.grouping, self.loc, self.slope, self.log_scale, self.curve)
        kernels = Kernels(component_log_weights(widen(self.sticks)), *map(widen, parts))
        mixture = kernels.mixture(self._slots(values, levels), widen(self.floor))
        return mixture._replace(loc=mixture.loc + self._trend(values, levels)[:, None])

    def _prior_share(self, x: Tensor, y: Tensor) -> Tensor:
        """Cells lean towards their tensor's mean. The selector's loss adds its gradient, but not its value."""
        deviations = [
            (cells - cells.mean(1, keepdim=True)).square().sum() for cells in map(widen, (self.loc, self.log_scale))
        ]
        squares = sum(deviations) / self.components + sum(
            widen(each).square().sum() for each in (self.slope, self.curve, self.trend)
        )
        values, levels = self._encode(x)
        classes = self._classes(y - self._trend(values, levels))
        search = self.selector(self._codes(x), classes).nan_to_num()
        return squares / (2 * self.selector._rows()) + (search - search.detach())

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``(N, p)`` standardised values and ``(N, p, d)`` probabilities of levels, each zero for the other kind."""
        levels = level_probabilities(self._codes(x), self.selector._frequencies().detach())
        return self._standardise(x), levels * ~self.is_continuous[:, None]

    def _standardise(self, x: Tensor) -> Tensor:
        x = x.where(self.is_continuous & ~x.isnan(), self.x_centre.to(x))
        return ((x - self.x_centre) / self.x_scale).to(self._dtype).clamp(widen(self.x_low), widen(self.x_high))

    def _codes(self, x: Tensor) -> Tensor:
        codes = read_codes(x.where(~self.is_continuous, 0), self.selector.levels)
        bins = (self._standardise(x)[..., None] > self.x_cuts).sum(2).where(~x.isnan(), MISSING)
        return bins.where(self.is_continuous, codes)

    def _classes(self, residuals: Tensor) -> Tensor:
        return (residuals[:, None] > self.y_cuts).sum(1)

    def _design(self, values: Tensor, levels: Tensor) -> Tensor:
        """``(N, p, d)``, with a continuous value in the place of the first level."""
        return levels + F.pad(values[..., None], (0, levels.shape[2] - 1))

    def _trend(self, values: Tensor, levels: Tensor) -> Tensor:
        return self._design(values, levels).flatten(1) @ widen(self.trend).flatten() / math.sqrt(self.in_features)

    def _slots(self, values: Tensor, levels: Tensor) -> Slots:
        q = self.selector._log_selection()[0].detach().exp()
        held = q[:, :-1]
        return Slots(
            values @ held.T, torch.einsum("mp,npd->nmd", held, levels), held @ self.is_continuous.to(q), q[:, EMPTY]
        )

    def _set_predictor_scales(self, x: Tensor) -> None:
        low, centre, high, scale = spread_of(x.where(self.is_continuous, 0))
        self._store(x_centre=centre, x_scale=scale)
        low, high = (((end - self.x_centre) / self.x_scale).clamp(-FARTHEST, FARTHEST) for end in (low, high))
        self._store(x_low=low, x_high=high)
        self._store(x_cuts=_cuts(self._standardise(x).where(~x.isnan(), torch.nan), X_CUTS).T)

    def _set_response_scale(self, y: Tensor, residuals: Tensor) -> Tensor:
        """Returns the standardised residuals."""
        _, centre, _, scale = spread_of(residuals[:, None])
        scale = scale.maximum(1e-4 * y.std())  # an exact trend leaves only rounding
        self._store(y_centre=centre[0], y_scale=scale[0], floor=narrowest_kernel(y, scale[0]))
        standard = (residuals - self.y_centre) / self.y_scale
        self._store(y_cuts=_cuts(standard[:, None], Y_CUTS)[:, 0])
        return standard.to(self._dtype)

    def _fit(self, x: Tensor, y: Tensor, progress: bool) -> None:
        selector = self.selector
        self._set_predictor_scales(x)
        codes = self._codes(x)
        selector.level_logits.copy_(_log_counts(codes, selector.max_level))
        values, levels = self._encode(x)
        design = self._design(values, levels).flatten(1).double()
        coefficients, in_trend = fit_trend(design, y)
        residuals = self._set_response_scale(y, y - design @ coefficients)
        self._store(trend=coefficients.view_as(self.trend) * math.sqrt(self.in_features) / self.y_scale)

        in_slot = selector.fit(codes, self._classes(residuals), progress=progress).inclusion_probabilities()
        in_trend = in_trend.view_as(self.trend).amax(1).to(in_slot)
        # A free slot goes to the trend's predictors, whose effect may not be quite linear.
        priority = (in_slot > 0.5) * (2 + in_slot) + (in_trend > 0.5) * in_trend
        best, held = priority.topk(self.max_features)
        if not best.any() and self.in_features == self.max_features:
            best = torch.ones_like(best)
        held, used = held.where(best > 0, EMPTY)[None], max(int(best.count_nonzero()), 1)
        selector.selection.copy_(selector._selection_of(held))
        selector.fitted_slots.copy_(held)
        selector.fitted_inclusion.copy_(in_slot.maximum(in_trend))

        seen = self._slots(values, levels)
        slots = Slots(seen.values[:, :used], seen.levels[:, :used], seen.continuous[:used], seen.empty[:used].round())
        kernels = fit_kernels(slots, residuals, widen(self.floor), self.components, self.rank, progress)
        fields = vars(widened(kernels, self.max_features, self.rank)).copy()
        equal = uniform_logits(chain_tree(self.components, x.device), self._dtype)
        self._store(sticks=stick_logits(fields.pop("log_weights")) - equal, **fields)


def _even(parts: int) -> list[float]:
    return [part / parts for part in range(1, parts)]


def _normal_cuts(levels: list[float]) -> Tensor:
    return torch.special.ndtri(torch.tensor(levels, device="cpu"))


def _cuts(values: Tensor, levels: list[float]) -> Tensor:
    """``(len(levels), p)`` quantiles. One at the largest value would part nothing, so it moves just below."""
    cuts = quantiles(values, [*levels, 1])
    return cuts[:-1].where(cuts[:-1] < cuts[-1], cuts[-1] - 1e-3)


def _log_counts(codes: Tensor, width: int) -> Tensor:
    counts = codes.new_zeros(width + 1, codes.shape[1]).scatter_add_(0, codes + 1, torch.ones_like(codes))
    return (counts[1:].T + 0.5).log()
