"""A size that would exhaust the memory, or a number that no float holds, is refused at once."""

import numpy as np
import pytest

import optimcore as oc

ONES = np.ones((2, 2))


@pytest.mark.parametrize("size", [10**9, 10**400], ids=["1e9", "1e400"])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("memory_size", oc.lbfgs),
        ("history_size", lambda **size: oc.LBFGS([np.ones(2)], **size)),
        ("ns_steps", lambda **size: oc.contrib.muon(0.1, **size)),
        ("ns_steps", lambda **size: oc.Muon([np.ones((2, 2))], **size)),
        ("num_betas", lambda **size: oc.contrib.mechanize(oc.sgd(1.0), **size)),
        ("axis", lambda **axis: oc.adaptive_grad_clip(1.0, **axis).update(ONES, None, ONES)),
    ],
)
def test_a_huge_size_is_refused(name, make, size):
    with pytest.raises(ValueError, match=name):
        make(**{name: size})


def test_noise_that_fades_at_once_does_not_overflow():
    tx = oc.add_noise(1.0, 1e9)
    _, state = tx.update(ONES, tx.init(ONES))
    np.testing.assert_array_equal(tx.update(ONES, state)[0], ONES)
