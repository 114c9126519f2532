"""Upper bounds on E softplus(ν) for Gaussian ν, which are lower bounds on a stick's expected log-likelihood."""

from ._expected import BOUNDS, DEFAULT_BOUND, expected_log_likelihood, expected_softplus

__all__ = ["BOUNDS", "DEFAULT_BOUND", "expected_log_likelihood", "expected_softplus"]
