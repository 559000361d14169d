"""Candidates and the one tuner."""
