"""Training on rewards: one loop, and a recipe for each published method."""
