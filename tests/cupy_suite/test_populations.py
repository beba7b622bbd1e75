"""Arrays of rates and decays on the device."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp


@pytest.mark.parametrize("fused", [True, False])
def test_a_population_has_the_numbers_of_the_host(fused):
    def train(asarray):
        rng = np.random.default_rng(0)
        weight, grad = (asarray(rng.normal(size=(3, 4, 5)).astype(np.float32)) for _ in "wg")
        rates, b1 = (asarray(rng.random((3, 1, 1))) for _ in "rb")
        optimizer = oc.AdamW(weight, rates, (b1, 0.9), fused=fused)
        optimizer.step(grad)
        saved = optimizer.state_dict()
        optimizer.lr = rates / 2
        with counted() as counts:
            optimizer.step(grad)
        assert not fused or counts.compilations == 0
        optimizer.load_state_dict(saved)
        optimizer.step(grad)
        return weight

    np.testing.assert_allclose(train(cp.asarray).get(), train(np.asarray), rtol=1e-5, atol=1e-6)


def test_rates_on_the_host_are_refused():
    weight = cp.asarray(np.ones((3, 2), np.float32))
    with pytest.raises(TypeError, match="move it there"):
        oc.SGD(weight, np.ones((3, 1))).step(weight.copy())
