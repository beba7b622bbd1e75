"""The generated code is right for processors other than this one."""

import ctypes
import ctypes.util
import struct

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

import optimcore as oc
from optimcore_numpy import driver, executable, jit, strides
from optimcore_numpy.ir import Module
from tests.engine.formulas import IN_KERNELS
from tests.engine.helpers import assert_fuses_to_eager, leafwise, run

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "baseline x86-64": jit.Target(X86, "x86-64", ""),
    "AVX without F16C": jit.Target(X86, "x86-64", "+avx"),
    "AVX2": jit.Target(X86, "x86-64", "+avx,+avx2,+f16c"),
    "AVX-512": jit.Target(X86, "x86-64", "+avx,+avx2,+f16c,+avx512f,+avx512vl,+avx512bw"),
    "aarch64": jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def can_run(target):
    host = jit.host()
    features = [feature[1:] for feature in target.features.split(",") if feature]
    return (target.is_x86, target.is_arm) == (host.is_x86, host.is_arm) and all(
        map(host.has, features)
    )


def every_operation(xp, g, p, m):
    return -0.1 * m, sum(formula(xp, g, p) for formula in IN_KERNELS.values()).astype(m.dtype) / 9


@pytest.fixture(scope="module")
def recipes():
    """All that a few steps need, which between them use every operation and dtype."""
    needed = [(driver.write_worker,), *((strides.write_mover, size) for size in (1, 2, 4, 8))]
    compile_program = executable.NumpyBackend.compile

    def recorded(backend, program):
        needed.extend(executable.recipes(program))
        return compile_program(backend, program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable.NumpyBackend, "compile", recorded)
        for dtype in DTYPES:
            run(oc.adam(0.1), [(5,), ()], dtype, steps=1, loss_scale="dynamic", fused=True)
        for dtype in DTYPES[2:]:
            run(leafwise(every_operation), [(5,)], dtype, steps=1, fused=True)
    return list(dict.fromkeys(needed))


def undefined_symbols(elf):
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + 64 * i) for i in range(count)]
    _, start, size, names = next(section for section in sections if section[0] == 2)
    symbols = struct.iter_unpack("<I2xH16x", elf[start : start + size])
    starts = [sections[names][1] + name for name, section in symbols if name and not section]
    return {elf[at : elf.index(0, at)].decode() for at in starts}


@pytest.mark.parametrize("name", TARGETS)
def test_code_is_emitted_and_calls_no_helper_that_a_process_may_lack(name, recipes):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = Module()
    for write, *details in recipes:
        write(module, TARGETS[name], *details)
    parsed, machine = jit.optimized(module, TARGETS[name])
    needed = undefined_symbols(machine.emit_object(parsed))
    assert {"expf", "PyThread_acquire_lock"} <= needed
    libraries = [ctypes.CDLL(ctypes.util.find_library("m")), ctypes.pythonapi]
    assert {
        s for s in needed if s[0] == "_" or not any(hasattr(lib, s) for lib in libraries)
    } == set()


@pytest.fixture(params=[name for name, target in TARGETS.items() if can_run(target)])
def lesser_processor(request, monkeypatch):
    target = TARGETS[request.param]._replace(triple=jit.host().triple)
    monkeypatch.setattr(jit, "host", lambda: target)


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_every_operation_on_the_processors_that_this_one_can_be(lesser_processor, dtype):
    assert_fuses_to_eager(leafwise(every_operation), [(5, 9)], dtype, steps=2)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_number_is_converted_as_numpy_does(lesser_processor, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        nearby = [wide, wide / 2 + np.roll(wide, 1) / 2, wide * 1.0001, wide * 3]
        expected = [values.astype(dtype).astype(np.float32) for values in nearby]
    rule = leafwise(lambda xp, g, p, m: (m, g.astype(dtype).astype(np.float32)))
    params = [np.zeros_like(wide) for _ in nearby]
    optimizer = oc.Optimizer(params, rule, fused=True, check_finite=False)
    optimizer.step([np.asfortranarray(values) for values in nearby])
    np.testing.assert_array_equal(optimizer.state["m"], expected)
