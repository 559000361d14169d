"""Writes Triton source."""
