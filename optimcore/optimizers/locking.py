"""One lock for each optimizer, so that a second thread waits rather than see half a step."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])

_locks: set[weakref.ref[Any]] = set()
"""A `WeakSet` would run Python when a lock dies, and what a signal handler raises there is lost."""


def new_lock() -> "threading.RLock":
    """Return a lock that a closure or a signal handler can take again, as to save."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def synchronized(method: _Method) -> _Method:
    """Decorate a method, so that it runs with its object's `_lock`."""

    @functools.wraps(method)
    def locked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(_Method, locked)


def _free_locks_of_other_threads() -> None:
    """A forked child has none of those threads, so it would wait for them for ever."""
    for lock in filter(None, [reference() for reference in list(_locks)]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks_of_other_threads)
