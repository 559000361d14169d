"""Fast kernels walked back to plain ones, with a card for each step forward."""
