"""The figures of docs/performance.md. Run them with ``python -m benchmarks NAME...``."""
