"""The cheapest way to pair rows with columns."""

from optimcore.assignment.hungarian import base_hungarian_algorithm, hungarian_algorithm

__all__ = ["base_hungarian_algorithm", "hungarian_algorithm"]
