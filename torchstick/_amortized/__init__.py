"""Layers that learn to infer a posterior in one forward pass."""
