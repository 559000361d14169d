"""Advice for writers: what ships, what runs have taught, and which of it a round gets."""
