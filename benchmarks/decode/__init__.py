"""Batch-1 decode: its speed, and the study of its schedule validator."""
