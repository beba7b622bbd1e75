"""CuPy's sparse matrices as gradients."""

import numpy as np
import scipy.sparse

import optimcore as oc
from tests.cupy_suite.device import cp

ROWS, COLUMNS, VALUES = [4, 1, 4, 4], [2, 2, 1, 2], [3.0, -2.0, 4.0, -0.5]


def test_a_matrix_gives_what_it_gives_on_the_host():
    """The other formats are read through this one. They need cuSPARSE, and so a real GPU."""
    import cupyx.scipy.sparse

    def trained(xp, sparse):
        coordinates = xp.asarray(ROWS, "int32"), xp.asarray(COLUMNS, "int32")
        matrix = sparse.coo_matrix((xp.asarray(VALUES), coordinates), shape=(5, 3))
        param = oc.Param(xp.ones((5, 3)), matrix)
        optimizer = oc.SparseAdam([param], eps=0.1, fused=True)
        optimizer.step()
        oc.clip_grad_value_([param], 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        return param.data.tolist()

    expected = trained(np, scipy.sparse)
    np.testing.assert_allclose(trained(cp, cupyx.scipy.sparse), expected, rtol=1e-12)
