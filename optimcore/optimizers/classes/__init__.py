"""The optimizer classes, with PyTorch's arguments, numbers and state keys."""
