"""Passes as CUDA C++."""
