"""Exact and block-sparse attention."""
