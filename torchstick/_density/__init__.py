"""Conditional densities: tensors of Gaussian kernels under stick-breaking weights."""
