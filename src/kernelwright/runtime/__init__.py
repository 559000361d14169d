"""Loads, compiles and interprets generated Triton."""
