"""Sharded parameters and batches. JAX fixes its devices as it starts, so this is a script too."""

import os
import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimcore as oc
from tests.processes import CHECKOUT, output_of

RULES = {
    "adamw": lambda library: library.adamw(0.1),
    "adafactor": lambda library: library.adafactor(0.1, min_dim_size_to_factor=2),
    "sm3": lambda library: library.sm3(0.1),
    "lbfgs": lambda library: library.scale_by_lbfgs(2),
    "muon": lambda library: library.contrib.scale_by_muon(ns_steps=1),
    "flatten": lambda library: library.flatten(library.scale_by_trust_ratio()),
}
WEIGHTS = np.random.default_rng(0).standard_normal((4, 6)).astype("float32")


def test_on_four_devices():
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
    env = os.environ | {"XLA_FLAGS": flags}
    assert output_of(sys.executable, "-m", __name__, cwd=CHECKOUT, env=env) == "4\n"


def layout(state):
    arrays = (x for x in jax.tree.leaves(state) if x.size > 1)
    return sorted((x.shape, x.sharding.shard_shape(x.shape)) for x in arrays)


def check_sharded_parameters(make, mesh):
    tx, weights = make(oc), jax.device_put(WEIGHTS, NamedSharding(mesh, P("a", "b")))
    state = tx.init(weights)
    assert layout(state) == layout(make(optax).init(weights))
    updates, new_state = jax.jit(tx.update)(weights, state, weights)
    expected, _ = tx.update(WEIGHTS, tx.init(WEIGHTS), WEIGHTS)
    np.testing.assert_allclose(updates, expected, rtol=1e-4, atol=1e-6)
    if AxisType.Explicit in mesh.axis_types:
        assert layout((updates, new_state)) == layout((weights, state))


def check_sharded_batch(mesh):
    tx, weights = oc.adam(0.1), jax.numpy.ones(6)
    batch = jax.device_put(WEIGHTS, NamedSharding(mesh, P("a")))
    updates, _ = jax.jit(lambda s, batch: tx.update(batch.mean(0), s))(tx.init(weights), batch)
    np.testing.assert_allclose(updates, -0.1 * np.sign(WEIGHTS.mean(0)), rtol=1e-4)


if __name__ == "__main__":
    auto, explicit = (
        jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
        for kind in (AxisType.Auto, AxisType.Explicit)
    )
    check_sharded_batch(auto)
    check_sharded_parameters(RULES["adafactor"], auto)
    with jax.set_mesh(explicit):
        for make in RULES.values():
            check_sharded_parameters(make, explicit)
    print(jax.device_count())
