"""SIGTERM or Ctrl-C asks a run to save and stop. Work that can be repeated checks for that."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from reef_jax.core.errors import RunError

requested = threading.Event()
_on_request: list[Callable[[], None]] = []


class PreemptedError(RunError):
    def __str__(self) -> str:
        return "Stopped by SIGTERM, with every finished step saved. The same command resumes."


def check() -> None:
    if requested.is_set():
        raise PreemptedError


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Only the main thread can. Ctrl-C ends in KeyboardInterrupt, and a second one at once."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if number == signal.SIGINT:  # Not through logging, whose write may be the one interrupted.
            os.write(2, b"\nSaving the finished steps. Press Ctrl-C again to stop at once.\n")
        received.append(number)
        requested.set()
        for callback in _on_request:
            callback()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(requested.clear)
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, receive))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, receive))
        try:
            yield
        except PreemptedError:
            if signal.SIGINT not in received:
                raise
    if signal.SIGINT in received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def interrupting(callback: Callable[[], None]) -> Iterator[None]:
    """For work on the main thread that never checks. What `callback` raises is raised in it."""
    _on_request.append(callback)
    try:
        yield
    finally:
        _on_request.remove(callback)
