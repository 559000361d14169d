"""Schedules, and what follows from one: tiles and passes."""
