"""The dtypes that the tracer names, and those that stand for Python numbers."""

from typing import Any

import numpy as np

BOOL, INT, FLOAT32, FLOAT = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))
NUMBER_DTYPES: dict[type, np.dtype[Any]] = {bool: BOOL, int: INT, float: FLOAT}
NUMBER_TYPES = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}
