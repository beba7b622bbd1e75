"""optax's small utilities."""
