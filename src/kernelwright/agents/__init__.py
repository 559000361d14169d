"""Language models that write kernels where the generator stops."""
