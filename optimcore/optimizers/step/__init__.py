"""One step: the pure function, and the fused and eager ways to run it."""
