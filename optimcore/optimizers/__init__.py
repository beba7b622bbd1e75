"""`Optimizer` and the classes: bookkeeping around a transformation."""
