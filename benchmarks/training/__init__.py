"""Training runs with real weights, small enough for two cores."""
