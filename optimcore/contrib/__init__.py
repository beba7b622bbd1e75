"""Newer and less settled rules, as in `optax.contrib`."""
