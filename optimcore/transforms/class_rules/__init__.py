"""The chains that the optimizer classes run on each parameter, with PyTorch's names and numbers.

An option that has no state keeps its place in the chain when it is off, so that switching it during
a run leaves the structure of the state as it is.
"""
