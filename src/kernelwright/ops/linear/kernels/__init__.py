"""The kernels of linear layers: Triton in the modules, and CUDA C++ in the headers."""
