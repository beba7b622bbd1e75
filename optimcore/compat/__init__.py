"""Other libraries' optimizer interfaces, on the same engine: `keras` and `neunet`."""
