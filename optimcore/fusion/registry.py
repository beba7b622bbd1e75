"""Find the back end for an array library, and load it when its arrays are first met."""

import functools
import pkgutil

from optimcore.fusion.protocol import Backend

# Reading entry points is slow, and a checkout that was never installed has none.
_BUILT_IN = {"numpy": "optimcore_numpy:backend", "cupy": "optimcore_cupy:backend"}


class NoBackend(Exception):
    """Nothing can fuse these arrays."""


@functools.cache
def backend_for(library: str) -> Backend:
    """Return the back end for the arrays of `library`."""
    name = _BUILT_IN.get(library) or _registered().get(library)
    if name is None:
        raise NoBackend(f"no back end is installed for {library} arrays")
    try:
        backend: Backend = pkgutil.resolve_name(name)
    except (ImportError, OSError) as error:
        raise NoBackend(f"the back end for {library} arrays did not load: {error}") from error
    return backend


@functools.cache
def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="optimcore.backends.v2")}
