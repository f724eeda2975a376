"""SIGTERM asks a training run to save and stop. Work that can be repeated checks for that."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from reef_jax.core.errors import RunError

requested = threading.Event()


class PreemptedError(RunError):
    def __str__(self) -> str:
        return "Stopped by SIGTERM, with every finished step saved. The same command resumes."


def check() -> None:
    if requested.is_set():
        raise PreemptedError


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Only the main thread can."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda *_: requested.set())
            stack.callback(requested.clear)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield
