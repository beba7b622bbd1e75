"""The worker threads, which all optimizers of a process share. They never hold the GIL."""

import ctypes
import os
import threading
import time
from typing import Any

import numpy as np

from optimcore_numpy import driver, jit, tables

MOST_THREADS = 256
_SECONDS_TO_END = 2.0

_word = ctypes.c_int64
_new_lock = ctypes.PYFUNCTYPE(_word)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _word, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start = ctypes.PYFUNCTYPE(ctypes.c_long, _word, _word)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class _Pool:
    def __init__(self) -> None:
        self._workers = np.zeros(MOST_THREADS, tables.Worker.dtype)
        self._record = np.zeros((), tables.Pool.dtype)
        self.address = tables.address(self._record)
        self.forget_workers()

    def forget_workers(self) -> None:
        """Start afresh, as a forked child must: it has none of its parent's threads."""
        self._workers[...] = 0
        self._record[...] = (0, 0, 0, tables.address(self._workers))
        self._started = 0
        self._growing = threading.Lock()

    def grow(self, threads: int) -> int:
        """Start workers for `threads` with the caller, and return how many can be had."""
        if self._started + 1 < threads:
            with self._growing:
                recipes = [(driver.write_worker,), (driver.write_dismiss,)]
                code = jit.compiler_for(jit.host()).addresses(recipes)
                life, self._dismiss = (
                    code[recipes[0]],
                    ctypes.PYFUNCTYPE(_word, _word)(code[recipes[1]]),
                )
                while self._started + 1 < min(threads, MOST_THREADS) and self._start_one(life):
                    self._started += 1
        return min(threads, self._started + 1)

    def dismiss_workers(self) -> None:
        """End the threads, of which Python would warn at a fork. The next step starts others."""
        if not self._growing.acquire(blocking=False):
            return
        try:
            self._started = 0
            slots = [self._workers[i : i + 1] for i in np.flatnonzero(self._workers["pool"])]
            for slot in slots:
                self._dismiss(tables.address(slot))
            deadline = time.monotonic() + _SECONDS_TO_END
            while any(map(_is_running, slots)) and time.monotonic() < deadline:
                time.sleep(1e-4)
        finally:
            self._growing.release()

    def _start_one(self, life: int) -> bool:
        slot = self._workers[self._started : self._started + 1]
        if slot["pool"]:  # Ctrl-C came between its start and the count.
            return True
        if not slot["lock"]:
            lock = _new_lock()
            _acquire(lock, 1)
            slot["lock"] = lock
        slot["number"], slot["dismissed"], slot["pool"] = self._started + 1, 0, self.address
        if _start(life, tables.address(slot)) == -1:
            slot["pool"] = 0
        return bool(slot["pool"])


def _is_running(slot: np.ndarray[Any, Any]) -> bool:
    # Linux counts a thread for a moment after its function has returned.
    return bool(slot["pool"]) or os.path.exists(f"/proc/self/task/{slot['native_id'][0]}")


pool = _Pool()
# The workers outlive the interpreter's teardown, so their memory and code must as well.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((pool, jit.compiler_for(jit.host()))))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=pool.dismiss_workers, after_in_child=pool.forget_workers)
