"""Capture, regions and the small IR that a region is lowered to."""
