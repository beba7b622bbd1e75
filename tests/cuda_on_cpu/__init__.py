"""Run the real CuPy wheel on a machine with no GPU. Call `install()` before importing cupy.

CuPy reaches CUDA through function pointers. These are swapped for host versions, and kernels are
built by g++, so CuPy's own checks, code generation and argument passing run unchanged.

NumPy does the matrix products, decompositions, sorts and cumulative sums. Not modelled: cuSOLVER's
choice of signs and its own launches and waits, cuRAND, CUB, graphs, stream order, several devices,
flush-to-zero, true races, speed. It is tied to CuPy 14.2.0's private ABI: use it in tests only, in
a process of its own.

Needs g++ and: pip install cupy-cuda13x==14.2.0 'cuda-toolkit[cudart,nvrtc,crt,cccl]==13.0.*'
"""

import ctypes
import hashlib
import importlib.util
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda_on_cpu import libraries

_HERE = Path(__file__).parent
_CACHE = Path(os.environ.get("CUDA_ON_CPU_CACHE", Path(tempfile.gettempdir(), "cuda_on_cpu")))
_COMPILER = ["g++", "-std=c++17", "-O0", "-w", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
_COMPILER += ["-fno-strict-aliasing"]
_RUNTIME = {
    "s_zero": "getDevice pointerGetMemoryType",
    "s_capturing": "streamIsCapturing",
    "s_one": "getDeviceCount eventCreateWithFlags streamCreate streamCreateWithFlags "
    "streamCreateWithPriority",
    "s_nothing": "setDevice _ensure_context eventRecord eventDestroy streamDestroy",
    "s_sync": "deviceSynchronize streamSynchronize eventSynchronize",
    "s_malloc": "malloc hostAlloc",
    "s_free": "free freeHost",
    "s_memcpy": "memcpy memcpyAsync",
    "s_memset": "memset memsetAsync",
    "s_attribute": "deviceGetAttribute",
    "s_pyzero": "eventQuery",
    "s_properties": "getDeviceProperties",
}
_DRIVER = {
    "s_load": "moduleLoadData",
    "s_function": "moduleGetFunction",
    "s_launch": "launchKernel",
    "s_nothing": "moduleUnload",
}

sources = []
"""Every (source, options) that CuPy asked to compile: hand them to `compile_for_gpu`."""

_stubs = None


def counter(name):
    """`launches`, `to_host`, `to_device` or `syncs`.

    Set `skip_kernels` to time the host alone, or `capturing` to have streams say that they are.
    """
    return ctypes.c_long.in_dll(_stubs, name)


def install():
    """Put the host in the device's place, and return the cupy module."""
    global _stubs
    if "cupy" in sys.modules:
        raise RuntimeError("install() must run before cupy is imported")
    os.environ["CUPY_ACCELERATORS"] = ""
    from cupy_backends.cuda.api import driver, runtime

    stub_source = (_HERE / "runtime.cpp").read_text()
    _stubs = ctypes.PyDLL(_made(stub_source, [*_COMPILER, "-shared", "-x", "c++"], ".so"))
    set_pointer = ctypes.pythonapi.PyCapsule_SetPointer
    set_pointer.argtypes = ctypes.py_object, ctypes.c_void_p
    for module, table in ((runtime, _RUNTIME), (driver, _DRIVER)):
        for stub, names in table.items():
            for name in names.split():
                capsule = module.__pyx_capi__[name]
                # A capsule is named by its C signature, and a wrong return type would crash.
                if ('"PyObject *' in repr(capsule)) != (f"X O {stub}(" in stub_source):
                    raise RuntimeError(f"this CuPy's {name} has another signature")
                set_pointer(capsule, ctypes.cast(getattr(_stubs, stub), ctypes.c_void_p))

    # Modules that import these, rather than cimport them, see the Python attributes.
    runtime.getDevice = lambda: 0
    runtime.getDeviceCount = lambda: 1
    runtime.setDevice = lambda device: None
    runtime.deviceGetAttribute = lambda attribute, device: _stubs.s_attribute(attribute)
    runtime.getDeviceProperties = lambda device: {"warpSize": 32}
    runtime.eventCreateWithFlags = lambda flags: 1
    runtime.eventQuery = lambda event: 0
    runtime.eventRecord = runtime.eventDestroy = lambda *args: None

    import cupy

    def compile_for_host(source, options=(), **_):
        sources.append((source, options))
        flags = [o for o in options if o[:2] == "-D" or (o[:2] == "-I" and "_core/include" in o)]
        module = cupy.cuda.function.Module()
        module.load(_build(source, flags).encode())
        return module

    cupy.cuda.compiler._compile_module_with_cache = compile_for_host
    libraries.install(cupy, counter("launches"))
    return cupy


def compile_for_gpu(source, options=(), arch="90", optimize=True):
    """Return the PTX that NVRTC makes of `source` with CuPy's options. Needs no driver.

    Optimizing is nine tenths of the time, and it is the front end that refuses a source.
    """
    quick = [] if optimize else ["--Ofast-compile=max"]
    ptx, _ = _nvrtc(source, options, "ptx", f"-arch=compute_{arch}", *quick)
    return ptx.decode().rstrip("\0")


def assembler_report(source, options=(), arch="90"):
    """Return what ptxas says of each kernel's registers and spills."""
    return _nvrtc(source, options, "cubin", f"-arch=sm_{arch}", "--ptxas-options=-v")[1]


def _nvrtc(source, options, method, *more):
    from cupy._core import core
    from cupy.cuda import compiler

    options = (
        *core.assemble_cupy_compiler_options(tuple(o for o in options if o[:2] == "-D")),
        *(option for option in options if option.startswith("--fmad")),
        "-ftz=true",
        "--device-as-default-execution-space",
        *more,
    )
    log = io.StringIO()
    code, _ = compiler._NVRTCProgram(source, "kernel.cu", method=method).compile(options, log)
    return code, log.getvalue()


def _build(source, flags=()):
    """Return a shared library that exports an hc::Kernel, hc_<name>, for each kernel."""
    kernels = re.findall(
        r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(", source
    )
    text = source.replace("#include <cupy/atomics.cuh>", "")
    fibers = int("__sync" in source or "__shfl" in source)
    for name in kernels:
        text += (
            f'\nextern "C" __attribute__((visibility("default"))) const hc::Kernel hc_{name}'
            f"{{[](void** a) {{ hc::call(::{name}, a); }}, {fibers}}};"
        )
    command = [*_COMPILER, "-pipe", "-fno-exceptions"]
    if re.search(r"float16\.cuh|cuda_(fp|bf)16\.h", source):
        toolkit = importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0]
        command += ["-DHC_CUDA_TYPES", f"-I{toolkit}/include", f"-I{toolkit}/include/cccl"]
    command += flags

    # Parsing headers would be most of a build, so ours and the source's first are precompiled.
    includes = re.match(r"(\s*#include <.*>)*", text)[0]
    header = (_HERE / "launch.hpp").read_text() + includes
    precompiled = _made(header, [*command, "-x", "c++-header"], ".h.gch")
    command += ["-include", precompiled.removesuffix(".gch")]
    # Reading libstdc++ would be most of the link, and kernels use none of it.
    command += ["-shared", "-nostdlib", "-Wl,--no-as-needed", _stubs._name, "-lm", "-x", "c++"]
    return _made(text.removeprefix(includes), command, ".so")


def _made(text, command, suffix):
    """Return the path of what `command` makes of `text`, which is made once."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    product = _CACHE / (hashlib.sha1((text + str(command)).encode()).hexdigest() + suffix)
    if not product.exists():
        partial = product.with_suffix(f".{os.getpid()}")
        source = partial.with_name(f"{partial.name}.txt")
        source.write_text(text)
        done = subprocess.run([*command, source, "-o", partial], text=True, capture_output=True)
        source.unlink()
        if done.returncode:
            raise RuntimeError("\n".join(ln for ln in done.stderr.splitlines() if "error" in ln))
        partial.replace(product)
    return str(product)
