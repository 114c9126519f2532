"""Deep stick-breaking likelihoods for PyTorch."""

from . import bounds, distributions, functional
from ._amortized.bottleneck import BottleneckStickBreakingHead
from ._amortized.few_shot import AmortizedStickBreakingHead
from ._amortized.posterior import TaskPosterior
from ._bayes.fitting import ConvergenceWarning, FitReport
from ._bayes.gaussian import Gaussian
from ._bayes.head import BayesianStickBreakingHead
from ._bayes.hidden import BayesianLinear, GaussianReLU, hidden_kl
from ._bayes.predictive import Uncertainty
from ._head import StickBreakingHead
from ._swap import replace_last_linear
from ._tree.structure import StickTree

__all__ = [
    "AmortizedStickBreakingHead",
    "BayesianLinear",
    "BayesianStickBreakingHead",
    "BottleneckStickBreakingHead",
    "ConvergenceWarning",
    "FitReport",
    "Gaussian",
    "GaussianReLU",
    "StickBreakingHead",
    "StickTree",
    "TaskPosterior",
    "Uncertainty",
    "bounds",
    "distributions",
    "functional",
    "hidden_kl",
    "replace_last_linear",
]
__version__ = "0.1.0"
