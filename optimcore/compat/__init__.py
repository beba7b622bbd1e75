"""Other libraries' optimizer interfaces, on the same engine: `keras`, `neunet` and `torch`."""
