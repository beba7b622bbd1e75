"""A function that can pause anywhere, as a generator cannot. It runs in a thread, but only while
its caller waits."""

import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any


class _Closed(BaseException):
    """Ends a paused function. It is no `Exception`, which the function might catch."""


class Turns:
    """Runs `function(pause)` within `setting()`, and with the caller's context variables."""

    def __init__(
        self,
        function: Callable[[Callable[[Any], None]], Any],
        setting: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._go, self._back = queue.SimpleQueue[None](), queue.SimpleQueue[tuple[Any, Any]]()
        self._is_closed = False

        def run() -> None:
            try:
                self._wait()
                with setting():
                    result = function(self._pause)
                self._back.put((result, None))
            except BaseException as error:
                self._back.put((None, error))

        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(run,), daemon=True)
        self._thread.start()

    def _pause(self, value: Any) -> None:
        self._back.put((value, None))
        self._wait()

    def _wait(self) -> None:
        if not self._is_closed:
            self._go.get()
        if self._is_closed:
            raise _Closed

    def resume(self) -> Any:
        """Return what the function next pauses with or returns, or raise what it raises."""
        self._go.put(None)
        value, error = self._back.get()
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        """End the function, if it has not ended."""
        self._is_closed = True
        self._go.put(None)
        self._thread.join()
