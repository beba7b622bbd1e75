"""Keras's hooks and neunet's state, on device arrays."""

import numpy as np

import optimcore as oc
from optimcore.compat import keras, neunet
from tests.cupy_suite.device import cp


class Bounded(oc.Param):
    def constraint(self, array):
        return array.clip(-0.15, 0.15)


def test_keras_hooks_give_what_they_give_on_the_host():
    def trained(xp):
        w = Bounded(xp.zeros(2))
        squared = [lambda pairs: [(g * abs(g), v) for g, v in pairs]]
        opt = keras.Adam(0.1, epsilon=0.01, clipnorm=1.0, gradient_transformers=squared)
        for _ in range(2):
            opt.apply_gradients([(xp.asarray([3.0, -1.0]), w)])
        return [w.data.tolist(), *opt.get_weights()[1:]]

    np.testing.assert_allclose(trained(cp), trained(np), rtol=1e-12)


def test_neunets_moments_can_be_assigned_from_the_host():
    def trained(xp):
        w = oc.Param(xp.ones(2))
        opt = neunet.AdamW([w], fused=True)
        opt.m, opt.v[0], opt.t, w.grad = [np.ones(2)], xp.ones(2), 3, xp.asarray([3.0, -1.0])
        opt.step()
        return [x.tolist() for x in (w.data, *opt.m, *opt.v)]

    np.testing.assert_allclose(trained(cp), trained(np), rtol=1e-12)


def test_keras_takes_rows_as_on_the_host():
    def trained(xp, **hooks):
        table, opt = xp.ones((4, 2)), keras.SGD(0.1, 0.5, clipnorm=1.0, **hooks)
        for indices in ([2, 0, 2], [1, 3, 0]):
            opt.apply_gradients([(oc.Rows(xp.asarray(indices), xp.ones((3, 2))), table)])
        return [table.tolist(), *opt.get_weights()[1:]]

    for hooks in ({"fused": True}, {"gradient_transformers": [list]}):
        np.testing.assert_allclose(trained(cp, **hooks), trained(np), rtol=1e-12)
