"""A file that is damaged or does not fit is refused, and nothing changes."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

import optimcore as oc
from optimcore import lr_scheduler
from optimcore.checkpoint import tensor_file
from tests.checkpoints.helpers import everything, model, refused, train
from tests.rules.problem import SHAPES


def adam(params, **options):
    return oc.Adam(params, fused=False, **options)


@pytest.fixture
def saved(path):
    params = model()
    oc.save(path, train(adam(params), params, range(2)))
    return path.read_bytes()


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


TERABYTES = {"x": {"dtype": "U8", "shape": [2**42], "data_offsets": [0, 2**42]}}
BAD_FILES = {
    "empty": (lambda good: b"", "not a whole"),
    "cut in the header": (lambda good: good[:100], "not a whole"),
    "one byte short": (lambda good: good[:-1], "not a whole"),
    "one byte long": (lambda good: good + b"x", "not a whole"),
    "pickle": (lambda good: pickle.dumps({"state": [1.0] * 20}), "not a whole"),
    "terabytes of header": (lambda good: (2**42).to_bytes(8, "little") + good[8:], "not a whole"),
    "terabytes of data": (lambda good: with_header(TERABYTES), "not a whole"),
    "foreign": (lambda good: safetensors.numpy.save({"w": np.ones(2)}), "not a checkpoint"),
    "newer": (lambda good: good.replace(b'"version":"2"', b'"version":"3"'), "version 3.*newer"),
    "wrong count": (lambda good: good.replace(b'steps\\": 2', b'steps\\": 3'), "metadata does not"),
    "wrong data": (lambda good: good[:-200] + b"oops" + good[-196:], "tensor .* checksum"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(kind, saved, path):
    spoil, message = BAD_FILES[kind]
    path.write_bytes(spoil(saved))
    optimizer = adam(params := model(1))
    with refused(optimizer, params, f"run.safetensors .*{message}"):
        oc.load(path, optimizer)


def test_a_flipped_bit_anywhere_is_refused(saved, path):
    optimizer = adam(params := model(1))
    before = everything(optimizer, params)
    for position in range(0, len(saved), 7):
        spoiled = bytearray(saved)
        spoiled[position] ^= 1
        path.write_bytes(spoiled)
        with pytest.raises(ValueError, match=r"run\.safetensors"):
            oc.load(path, optimizer)
    assert everything(optimizer, params) == before


@pytest.mark.parametrize(
    ("params", "make", "message"),
    [
        (model(1, shapes=SHAPES | {"weight": (11, 7)}), adam, r"'weight' .*\(7, 11\).*\(11, 7\)"),
        (model(1, "float64"), adam, "'bias' .*float32.*float64"),
        (model(1, shapes={"new": (2,)}), adam, "'weight' is extra; parameter 'new' is missing"),
        (model(1), oc.AdamW, "rule Adam, and this optimizer's is AdamW"),
        (model(1), lambda p: adam(p, average_decay=0.9), "'average' .* is missing"),
    ],
)
def test_other_optimizers(params, make, message, saved, path):
    optimizer = make(params)
    with refused(optimizer, params, message):
        oc.load(path, optimizer)


def test_groups_in_another_order_do_not_swap_their_rates(path):
    params = model()
    groups = [{"params": {name: params[name]}, "lr": len(name) / 10} for name in params]
    oc.save(path, adam(groups))
    optimizer = adam(groups[::-1])
    with refused(optimizer, params, "'gain' was in group 2, and is in group 0"):
        oc.load(path, optimizer)


def test_flat_state_is_not_loaded_in_another_order(path):
    params = model()
    for name, param in params.items():
        param.name = name
    oc.save(path, oc.Optimizer(list(params.values()), oc.flatten(oc.adam(0.1))))
    optimizer = oc.Optimizer(list(params.values())[::-1], oc.flatten(oc.adam(0.1)))
    with refused(optimizer, params, "saved order"):
        oc.load(path, optimizer)


def test_a_scheduler_that_is_missing(path):
    scheduler = lr_scheduler.StepLR(adam(model()), 2)
    oc.save(path, scheduler.optimizer)
    optimizer = adam(params := model(1))
    with refused(optimizer, params, r"schedulers \['StepLR'\]"):
        oc.load(path, optimizer)


def test_a_late_refusal_undoes_the_earlier_schedulers(path):
    source, target = adam(model(), lr=0.5), adam(params := model(1))
    theirs, ours = ([lr_scheduler.ExponentialLR(o, 0.5) for _ in "ab"] for o in (source, target))
    theirs[0].step(1)
    ours[1].added = 1
    oc.save(path, source)
    with refused(target, params, "lacks added"):
        oc.load(path, target)
    assert ours[0].last_epoch == 0


@pytest.mark.parametrize("value", [{1, 2}, {1: 2}, np.array(["a"]), np.array([None]), print])
def test_extra_that_cannot_be_held(value, saved, path):
    with pytest.raises(TypeError, match="extra/bad"):
        oc.save(path, adam(model()), {"bad": value})
    assert path.read_bytes() == saved


def test_a_header_too_long_to_read_is_not_written(saved, path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_LARGEST_HEADER", 10_000)
    with pytest.raises(ValueError, match="in arrays"):
        oc.save(path, adam(model()), list(range(10_000)))
    assert path.read_bytes() == saved


def test_wrong_paths_and_arguments(path):
    optimizer = adam(model())
    with pytest.raises(FileNotFoundError, match=path.name):
        oc.load(path, optimizer)
    with pytest.raises(FileNotFoundError, match="No such directory"):
        oc.save(path / "inside", optimizer)
    with pytest.raises(ValueError, match="not a regular file"):
        oc.save(path.parent, optimizer)
    with pytest.raises(TypeError, match="a path and then an optimizer"):
        oc.save(optimizer, path)
