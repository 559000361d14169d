"""Experiments on a model. None of them changes what the optimizer knows or offers."""
