"""Smooth a function, such as an argmax, by averaging it over noise, so that it has a gradient."""

from optimcore.perturbations.noise import Gumbel, Normal
from optimcore.perturbations.perturbed import make_perturbed_fun

__all__ = ["Gumbel", "Normal", "make_perturbed_fun"]
