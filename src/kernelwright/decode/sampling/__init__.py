"""Chooses each token on the device, so that the host need not read the logits."""
