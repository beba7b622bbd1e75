"""The processor that code is made for, and the compiler."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from optimcore_numpy.ir import Function, Module

# Python's own locks and threads are the one kind that every platform has.
_PYTHON_SYMBOLS = (
    "PyThread_acquire_lock",
    "PyThread_get_thread_native_id",
    "PyThread_release_lock",
)


class Target(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        """Whether it is x86-64."""
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        """Whether it is 64-bit Arm."""
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        """Whether it has a feature such as `avx2`."""
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        """The width of its vector registers."""
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16


@functools.cache
def host() -> Target:
    """Return this machine's processor."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not tell.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def optimized(module: Module, target: Target) -> tuple[Any, Any]:
    """Return LLVM's form of `module`, and the machine that emits code for `target`."""
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # The code is written as it should run, vectors included; only variables are left to resolve.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed, machine


Recipe = tuple[Any, ...]
"""A function `write(module, target, *details)` that returns what it wrote, and the details."""


class Compiler:
    """Compiles each recipe once. The code is never freed: threads may be running it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._addresses: dict[Hashable, int] = {}
        self._engines: list[Any] = []

    def addresses(self, recipes: Iterable[Recipe]) -> dict[Recipe, int]:
        """Return the address of each recipe's function."""
        recipes = dict.fromkeys(recipes)
        with _lock:
            if missing := [recipe for recipe in recipes if recipe not in self._addresses]:
                module = Module()
                names = [write(module, self.target, *details).name for write, *details in missing]
                engine = llvm.create_mcjit_compiler(*optimized(module, self.target))
                engine.finalize_object()
                self._engines.append(engine)
                found = map(engine.get_function_address, names)
                self._addresses.update(zip(missing, found, strict=True))
            return {recipe: self._addresses[recipe] for recipe in recipes}

    def source(self, write: Callable[..., Function], *details: Any) -> str:
        """Return the IR of a recipe."""
        return str(write(Module(), self.target, *details))


@functools.cache
def compiler_for(target: Target) -> Compiler:
    """Return the compiler, with all that it has compiled, for a processor that this one can be."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _PYTHON_SYMBOLS:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    return Compiler(target)


_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's compilation.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
