"""Turns what the optimizer has verified into a model that writes kernels."""
