"""The kernelwright command."""
