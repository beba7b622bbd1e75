"""A bad run does not replace a good file, and no load is left half done."""

import math
import subprocess
import sys

import numpy as np
import pytest

import optimcore as oc
from optimcore.checkpoint import sections, tensor_file
from optimcore.optimizers.state import stored
from tests.checkpoints.helpers import model, refused, train


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["params/w", "state/w/exp_avg_sq"])
def test_a_diverged_run_does_not_replace_a_file(where, value, path):
    params = {"w": np.ones(3)}
    optimizer = oc.Adam(params, check_finite=False)
    oc.save(path, optimizer)
    good = path.read_bytes()
    (params["w"] if where == "params/w" else optimizer.state["w"]["exp_avg_sq"])[1] = value
    with pytest.raises(ValueError, match=f"'{where}' holds .* another name"):
        oc.save(path, optimizer)
    assert path.read_bytes() == good
    oc.save(path.with_name("other"), optimizer)


def test_nan_statistics_do_not_replace_a_file(path):
    optimizer = oc.Adam(np.ones(2), buffers={"mean": (mean := np.ones(2))})
    oc.save(path, optimizer)
    mean[0] = np.nan
    with pytest.raises(ValueError, match="'buffers/mean' holds a NaN"):
        oc.save(path, optimizer)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_intended_infinities_are_saved(path):
    bias = np.array([0.0, -np.inf], np.float16)
    optimizer = oc.Adam(bias, average_decay=0.9, update_every=2, skip_nonfinite=True, fused=False)
    for gradient in (1.0, 1.0, np.nan, 1.0, 1.0):
        optimizer.step(np.array([gradient, 0.0], np.float16))
        oc.save(path, optimizer)
    bias[:] = 0
    oc.load(path, optimizer)
    assert bias[1] == -np.inf


IMPOSSIBLE = [
    ("optimizer", "grad_norm", 10**400),
    *(("optimizer", "loss_scale", x) for x in (0.0, math.nan, -1.0, math.inf, 10**400)),
    *(("optimizer", "average_bias", x) for x in (-0.1, 1.5, math.nan)),
    *(("optimizer", key, -1) for key in ("steps", "clean_steps", "skips_in_a_row", "skipped")),
    *(("state", "step", x) for x in (-1, 0.5, math.nan, 10**400, np.array(-1))),
    *(("param_groups", "lr", x) for x in (-1.0, math.nan, "fast")),
]


@pytest.mark.parametrize(("part", "key", "value"), IMPOSSIBLE, ids=lambda x: str(x)[:16])
def test_impossible_numbers_are_refused(part, key, value, path, monkeypatch):
    def make(params):
        return oc.Adam(params, loss_scale="dynamic", average_decay=0.9, fused=False)

    source = train(make(params := model()), params, range(2))
    state = source.state_dict()
    entries = {"state": state["state"]["weight"], "param_groups": state["param_groups"][0]}
    entries.get(part, state[part])[key] = value
    with monkeypatch.context() as patch:
        patch.setattr(sections.snapshot, "state_dict", lambda *_, **__: state)
        tensor_file.write(path, *sections.encode(source, None, None))
    optimizer = make(params := model(1))
    with refused(optimizer, params, key):
        oc.load(path, optimizer)
    with refused(optimizer, params, key):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("shape", [(), (0, 2), (23,), (3, 7), (2, 3, 11)])
def test_pieces_reach_their_places_in_any_layout(shape, path, monkeypatch):
    monkeypatch.setattr(stored, "PIECE_BYTES", 40)
    values, weights = np.random.default_rng(0).normal(size=shape), np.zeros(shape[::-1]).T
    source, target = (oc.SGD(x, 0.0, momentum=0.5, fused=False) for x in (values, weights))
    source.step(values.copy())
    target.load_state_dict(source.state_dict())
    np.testing.assert_array_equal(target.state[0]["momentum_buffer"], values)
    oc.save(path, source)
    oc.load(path, target)
    np.testing.assert_array_equal(weights, values)


UNDER_A_LIMIT = """
import resource, sys
import numpy as np
import optimcore as oc

def run(value):
    params = {k: oc.Param(np.full(n, value)) for k, n in {"a": 4, "b": 2**22, "c": 2**21}.items()}
    optimizer = oc.SGD(params, value, momentum=0.5, fused=False)
    optimizer.step({name: param.data.copy() for name, param in params.items()})
    params["c"].data.flags.writeable = False
    return params, optimizer

def seen(params, optimizer):
    arrays = [x.data for x in params.values()] + oc.tree.leaves(optimizer.state_dict()["state"])
    return [optimizer.lr, *(float(np.sum(x)) for x in arrays)]

saved, (params, optimizer) = run(0.5), run(0.25)
oc.save(sys.argv[1], saved[1])
state, before = saved[1].state_dict(), seen(params, optimizer)
# safetensors maps the file as it checks the header, which takes addresses but no memory.
is_file = sys.argv[2] == "file"
limit, column = (resource.RLIMIT_DATA, 5) if is_file else (resource.RLIMIT_AS, 0)
usual = resource.getrlimit(limit)
for spare in range(0, 64, 2):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[column]) * resource.getpagesize()
    resource.setrlimit(limit, (used + spare * 2**20, usual[1]))
    try:
        oc.load(sys.argv[1], optimizer) if is_file else optimizer.load_state_dict(state)
        break
    except MemoryError:
        pass
    finally:
        resource.setrlimit(limit, usual)
    assert seen(params, optimizer) == before
skipped = 0 if is_file else 4
assert seen(params, optimizer)[skipped:] == seen(*saved)[skipped:]
print(spare)
"""


@pytest.mark.parametrize("source", ["file", "state_dict"])
def test_a_lack_of_memory_changes_nothing(source, path, monkeypatch):
    # Freed blocks then go back to the system, rather than serve as room that no limit counts.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    command = [sys.executable, "-c", UNDER_A_LIMIT, path, source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert 0 < int(result.stdout) <= 32  # Megabytes: the largest tensor has that many.
