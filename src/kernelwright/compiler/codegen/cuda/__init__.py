"""The part of the generator that writes CUDA C++, where Triton cannot say what is needed."""
