"""Calls a user's function, which may be `async` and may never return."""

import asyncio
import contextlib
import functools
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any

from reef_jax.core import preemption

POLL_SECONDS = 0.1


class CallTimeoutError(Exception):
    """Apart from TimeoutError, which the function itself may raise."""


class _Interrupt(BaseException):
    """It passes through the `except Exception` of a retry loop."""


class Caller:
    """Calls one function, within a time limit and until the run is told to stop."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._abandoned: futures.Future[Any] | None = None
        self._is_closed = False

    def close(self) -> None:
        """Lets go of the threads that wait for a call, so that the process can exit."""
        self._is_closed = True

    def __call__(self, *arguments: Any, seconds: float) -> Any:
        preemption.check()
        # It need not be safe for threads, and those who queued must not each wait as long again.
        if self._abandoned and not self._abandoned.done():
            raise CallTimeoutError
        call, deadline = functools.partial(self._function, *arguments), time.monotonic() + seconds
        if threading.current_thread() is threading.main_thread():
            result = _in_place(call, seconds)
        else:
            result = self._wait(_in_thread(call), deadline)
        if inspect.isawaitable(result):
            return self._wait(asyncio.run_coroutine_threadsafe(_await(result), _loop()), deadline)
        return result

    def _wait(self, future: futures.Future[Any], deadline: float) -> Any:
        while not futures.wait([future], POLL_SECONDS).done:
            if self._is_closed or preemption.requested.is_set() or time.monotonic() > deadline:
                future.cancel()
                self._abandoned = future
                preemption.check()
                raise CallTimeoutError
        return future.result()


def _in_place(call: Callable[[], Any], seconds: float) -> Any:
    """Libraries that set alarms need the main thread, and only a signal can stop a regex."""
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _Interrupt

    # The function may cancel the alarm with one of its own, so a thread sends the signal too.
    watchdog = threading.Timer(
        seconds + 1, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM)
    )
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    try:
        try:
            watchdog.start()
            with preemption.interrupting(interrupt):
                return call()
        finally:
            is_running = False
    except _Interrupt:
        preemption.check()
        raise CallTimeoutError from None
    finally:
        watchdog.cancel()
        if watchdog.is_alive():  # With the old handler back, its signal would end the process.
            watchdog.join()
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _in_thread(call: Callable[[], Any]) -> futures.Future[Any]:
    """A pool's thread would keep the process from exiting."""
    future: futures.Future[Any] = futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="user function", daemon=True).start()
    return future


async def _await(awaitable: Awaitable[Any]) -> Any:
    with contextlib.suppress(SystemExit):  # It would end the loop.
        return await awaitable
    raise RuntimeError("it called sys.exit")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client that they share belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async user code", daemon=True).start()
    return loop
