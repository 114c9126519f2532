"""Triton kernels for CUDA. Import a module of this package only once ``uses_triton`` has said yes.

Each launch sits in a custom operator that fills tensors made by its caller, so ``torch.compile`` keeps it in the graph.
"""
