"""Times optimcore's AdamW step beside NumPy, PyTorch and optax. Run `python -m benchmarks -h`."""
