"""`minimize`: L-BFGS-B, or any transformation, behind SciPy's interface."""
