"""Expressions, their derivatives, and the types that residuals are written in."""
