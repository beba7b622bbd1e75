"""`oc.read` gives what a load would, with no optimizer."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import optimcore as oc
from tests.checkpoints import test_version_2
from tests.checkpoints.helpers import bits, model, train
from tests.checkpoints.version_1 import record


def data(params):
    return bits({name: p.data if isinstance(p, oc.Param) else p for name, p in params.items()})


def save(path, value):
    params = {"a": np.full(5000, value), "b": np.full(5000, -value)}
    oc.save(path, oc.SGD(params, 0.1, fused=False), extra={"seen": np.full(2, value)})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_it_gives_what_was_saved(path, dtype):
    params, buffers = model(dtype=dtype), {"norm": {"count": np.arange(3)}}
    optimizer = oc.Adam(params, 0.1, average_decay=0.9, buffers=buffers, fused=False)
    extra = {"epoch": 3, "order": (np.arange(4), None)}
    oc.save(path, train(optimizer, params, range(3)), extra)
    saved = oc.read(path)
    assert data(saved.params) == data(params) != data(saved.average)
    with optimizer.averaged():
        assert data(saved.average) == data(params)
    assert bits(dict(saved.buffers)) == bits({"norm.count": np.arange(3)})
    assert (bits(saved.extra), saved.steps) == (bits(extra), 3)
    assert saved.groups == [list(saved.params)] == optimizer.state_dict()["groups"]


def test_before_an_update_the_average_is_the_weights(path):
    params = {"w": oc.Param(np.zeros(2)), "lazy": oc.Param(None)}
    optimizer = oc.SGD(params, 0.1, average_decay=0.9, fused=False)
    params["w"].data[:] = 7
    oc.save(path, optimizer)
    saved = oc.read(path)
    assert data(saved.average) == data(saved.params) == bits({"w": np.full(2, 7.0)})


def test_stored_files_of_both_formats():
    for name, start in record.RUNS.items():
        _, optimizer, _scheduler = start(0.0, False)
        extra = oc.load(record.FOLDER / f"{name}.safetensors", optimizer)
        saved, parameters = (
            oc.read(record.FOLDER / f"{name}.safetensors"),
            optimizer._stepper.parameters,
        )
        assert data(saved.params) == data(
            dict(zip(parameters.names, parameters.data(), strict=True))
        )
        assert (bits(saved.extra), saved.steps, len(saved.buffers)) == (
            bits(extra),
            optimizer.steps,
            0,
        )
        assert bool(saved.average) == (optimizer.average_decay is not None)
    params, buffers, _ = test_version_2.paused()
    saved = oc.read(test_version_2.FILE)
    np.testing.assert_allclose(
        [saved.params["w"], saved.buffers["mean"]], [params["w"], buffers["mean"]], rtol=1e-12
    )


def test_tensors_are_those_of_the_file_that_was_opened(path):
    save(path, 1.0)
    saved, params = oc.read(path), oc.read(path).params
    gc.collect()
    save(path, 2.0)
    assert (params["a"][0], saved.extra["seen"][0], oc.read(path).params["a"][0]) == (1, 1, 2)
    path.unlink()
    params["a"][:] = 9
    with ThreadPoolExecutor(4) as pool:
        assert [x[0] for x in pool.map(params.get, "ab" * 50)] == [1, -1] * 50


def test_a_file_overwritten_in_place_is_not_mixed_in(path):
    save(path, 1.0)
    save(other := path.with_name("other"), 2.0)
    saved = oc.read(path)
    path.write_bytes(other.read_bytes())
    with pytest.raises(ValueError, match=r"damaged.*'params/b' does not match"):
        saved.params["b"]
    path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"damaged.*cut short"):
        saved.params["b"]


def test_damage_shows_in_what_is_read(path):
    save(path, 1.0)
    whole = path.read_bytes()
    path.write_bytes(whole.replace(np.float64(-1).tobytes(), np.float64(-3).tobytes(), 1))
    saved = oc.read(path)
    assert "b" in saved.params and "'b'" in repr(saved) and (saved.params["a"] == 1).all()
    with pytest.raises(ValueError, match=r"run\.safetensors is damaged.*'params/b'"):
        saved.params["b"]
    for damaged, message in [
        (whole.replace(b'steps\\": 0', b'steps\\": 7'), "metadata does not match"),
        (whole[:-9], "not a whole safetensors file"),
        (safetensors.numpy.save({"w": np.ones(1)}), "not a checkpoint"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            oc.read(path)
    with pytest.raises(FileNotFoundError):
        oc.read(path.with_name("none"))
    with pytest.raises(TypeError, match="takes a path"):
        oc.read(0)


def test_printing_and_closing(path):
    save(path, 1.0)
    with oc.read(str(path)) as saved:
        assert dict(saved.average) == {}
    assert repr(saved) == (
        f"Checkpoint {str(path)!r} at step 0\n  params: <2 by name, 10,000 elements: 'a', 'b'>"
    )
    with pytest.raises(ValueError, match="has been closed"):
        saved.params["a"]
