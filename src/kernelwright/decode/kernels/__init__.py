"""The kernels of a decode step."""
