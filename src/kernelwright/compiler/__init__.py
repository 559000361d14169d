"""Turns a PyTorch graph into regions, and a region and a schedule into Triton."""
