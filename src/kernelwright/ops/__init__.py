"""The library: tuned kernels for language models, each beside its plain PyTorch reference."""
