"""The figures of the library."""
