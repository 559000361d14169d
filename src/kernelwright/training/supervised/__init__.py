"""Training on given replies, through TRL."""
