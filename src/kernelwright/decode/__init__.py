"""Batch-1 decoding of Llama-family models, near the memory floor."""
