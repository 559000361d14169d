"""Whole models: converting their linear layers, and saving and loading the result."""
