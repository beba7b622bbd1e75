"""Graph capture, unified memory, interleaved views, and the code that a GPU would run."""

import contextlib
import os
import re
import sys

import numpy as np
import pytest

import optimcore as oc
from optimcore_cupy import kernels
from optimcore_cupy.expressions import OPTIONS
from tests import cuda_on_cpu
from tests.cupy_suite.device import IS_REAL, cp
from tests.processes import CHECKOUT, output_of


def ones(*shape):
    return cp.asarray(np.ones(shape, np.float32))


@contextlib.contextmanager
def capturing():
    cp.cuda.get_current_stream().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream, contextlib.ExitStack() as stack:
        if IS_REAL:
            stream.begin_capture()
            stack.callback(stream.end_capture)
        else:
            cuda_on_cpu.counter("capturing").value = 1
            stack.callback(setattr, cuda_on_cpu.counter("capturing"), "value", 0)
        yield


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("update_every", [1, 2])
def test_a_step_during_graph_capture_is_refused(fused, update_every):
    params, grads = [np.ones(3, np.float32), ones(3)], [np.ones(3, np.float32), ones(3)]
    optimizer = oc.SGD(params, lr=1.0, update_every=update_every, capturable=True, fused=fused)
    for call in range(6):
        with capturing(), pytest.raises(RuntimeError, match="CUDA graph capture"):
            optimizer.step(grads)
        assert optimizer.steps == call // update_every
        assert [param.tolist() for param in params] == [[1 - optimizer.steps] * 3] * 2
        optimizer.step(grads)


UNDER_UNIFIED_MEMORY = """
import numpy as np, optimcore as oc
from optimcore.arrays import memory
from tests.cupy_suite.device import IS_REAL, counted, cp
from optimcore_cupy import launches

host = np.zeros(3, np.float32)
wrapped = cp.array(host)
assert IS_REAL or wrapped.data.ptr == host.ctypes.data
assert memory.place_of(wrapped).copy(host).data.ptr != host.ctypes.data
assert oc.array_namespace(wrapped).asarray(host).data.ptr != host.ctypes.data

given, run = [], launches._Table.run
def recording(table, code, binder, step, *rest):
    given.extend([step, table._table, table._row_of_block])
    run(table, code, binder, step, *rest)
launches._Table.run = recording
optimizer = oc.SGD(wrapped, lr=1.0, clip_norm=10.0, fused=True)
optimizer.step(cp.array(np.ones(3, np.float32)))
assert {type(array.data.mem) for array in given} == {type(cp.empty(1).data.mem)}

with counted() as counts:
    copy = memory.to_numpy(wrapped)
    number = optimizer.grad_norm
assert IS_REAL or counts.syncs == 2
assert not np.shares_memory(copy, host)
print(copy.tolist(), round(number**2))
"""


def test_unified_memory_wraps_no_table_and_skips_no_wait():
    if IS_REAL and not cp.cuda.Device().attributes["PageableMemoryAccess"]:
        pytest.skip("this GPU cannot read the host's memory")
    environment = {**os.environ, "CUPY_ENABLE_UMP": "1"}
    output = output_of(sys.executable, "-c", UNDER_UNIFIED_MEMORY, cwd=CHECKOUT, env=environment)
    assert output.strip() == "[-1.0, -1.0, -1.0] 3"


def test_columns_are_stepped_in_place_until_two_overlap():
    matrix = ones(3, 20)
    params = [oc.Param(matrix[:, i]) for i in range(20)]
    for param in params:
        param.grad = ones(3)
    optimizer = oc.SGD(params, lr=1.0, fused=True)
    for _ in range(3):
        optimizer.step()
    assert optimizer.step_info().slow_steps == 1
    params[0].data = matrix[::-1, 7]
    for _ in range(2):
        with pytest.raises(ValueError, match="overlap"):
            optimizer.step()
    assert (matrix.get() == -2).all()


def test_adamw_compiles_to_global_accesses_with_few_divisions_and_no_spills(monkeypatch):
    sources, compile = [], kernels.raw_kernels
    monkeypatch.setattr(
        kernels, "raw_kernels", lambda new, device: sources.extend(new) or compile(sources, device)
    )
    oc.AdamW(ones(5), check_finite=False, fused=True).step(ones(5))
    text = kernels.module_text(sources)
    ptx = cuda_on_cpu.compile_for_gpu(text, OPTIONS)
    assert set(re.findall(r"\b(?:ld|st)\.(\w+)", ptx)) == {"global", "param"}
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx
    # One for each lane of the four strided reads and the three strided writes.
    assert len(re.findall(r"\b(?:div|rem)\.[su]64", ptx)) <= 7 * kernels.LANES
    assert set(re.findall(r"(\d+) bytes spill", cuda_on_cpu.assembler_report(text, OPTIONS))) == {
        "0"
    }
