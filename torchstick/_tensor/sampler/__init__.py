"""The published two-stage algorithm: a stochastic search over the ranks, then Gibbs sampling at those ranks."""
