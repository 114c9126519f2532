"""Conditional tensor factorization (Yang and Dunson 2016): the layer, its fit, and the published sampler."""
