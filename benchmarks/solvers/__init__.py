"""The figures of the solvers."""
