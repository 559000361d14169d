"""Tasks captured from a real model, and candidates scored inside that model."""
