"""Keep signal handlers, such as Ctrl-C's, from tearing a change that takes more than one call."""

import contextlib
import functools
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# `signal` wraps these functions in conversions to enums, which would double a small eager step.
_signal: Any = importlib.import_module("_signal")
_SIGNALS = sorted(map(int, signal.valid_signals()))

Deliver = Callable[[], Any]
"""Runs the handler of a signal that has arrived."""


class Interception:
    """Sends each signal that has a Python handler to `intercept`, between `start` and `stop`."""

    def __init__(self, intercept: Callable[[Deliver, FrameType | None], Any]) -> None:
        self._intercept: Any = intercept
        self._handlers: dict[int, Any] = {}
        self.held: list[Deliver] = []  # `stop` delivers these.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        deliver = functools.partial(self._handlers[number], number, frame)
        if self._intercept is None:  # Another signal's handler raised during `stop`.
            deliver()
        elif frame and frame.f_code is Interception.stop.__code__:
            self.held.append(deliver)
        else:
            self._intercept(deliver, frame)

    def start(self) -> None:
        """Take the handlers' place. Python runs them on the main thread alone."""
        if threading.current_thread() is threading.main_thread():
            pairs = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
            self._handlers = {number: handler for number, handler in pairs if callable(handler)}
            for number in self._handlers:
                _signal.signal(number, self)

    def stop(self) -> None:
        """Put the handlers back, unless the user has set others since."""
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    _signal.signal(number, handler)
        finally:
            self._intercept = None
            self.deliver_held()

    def deliver_held(self) -> None:
        """Run the handlers in order, the later ones even if one raises."""
        if self.held:
            try:
                self.held.pop(0)()
            finally:
                self.deliver_held()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back every signal until the block ends, then run its handler."""
    signals: Interception = Interception(lambda deliver, frame: signals.held.append(deliver))
    try:
        signals.start()
        yield
    finally:
        signals.stop()


class _Interrupted(BaseException):
    """Carries a handler's exception past `except Exception`."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Make what a signal handler raises in the block come out of it, whatever the block catches.

    Tracing takes any exception for the rule's, and NumPy drops those of some attribute lookups.
    """
    raised: list[BaseException] = []

    def intercept(deliver: Deliver, frame: FrameType | None) -> None:
        try:
            deliver()
        except BaseException as error:
            raised.append(error)
            signals.stop()
            # In this module's own frames, or contextlib's, nothing would unwrap the carrier.
            if frame and frame.f_globals["__name__"] in (__name__, "contextlib"):
                raise
            raise _Interrupted from None

    signals = Interception(intercept)
    try:
        signals.start()
        yield
    except GeneratorExit:  # The error came as the block ended, and has reached the caller.
        raised.clear()
        raise
    finally:
        signals.stop()
        if raised:
            raise raised.pop(0) from None
