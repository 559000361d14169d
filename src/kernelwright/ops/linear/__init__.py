"""Linear layers with low-precision or sparse weights."""
