"""Loads the user's own code, calls it within a time limit, and says where in it an error arose."""

import asyncio
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from pathlib import Path
from types import ModuleType
from typing import Any

from reef_jax.core import preemption
from reef_jax.core.errors import UserError, suggestion
from reef_jax.core.text_files import read_text


def search_for_modules_in(folder: str | os.PathLike[str]) -> None:
    """Appends, so that a user's `random.py` cannot shadow a library."""
    if (entry := str(Path(folder).resolve())) not in sys.path:
        sys.path.append(entry)


def import_file(path: Path) -> ModuleType:
    search_for_modules_in(path.parent)
    name = f"reef_jax_user_{path.stem}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path.resolve())
    sys.modules[name] = module  # Dataclasses look their module up by name.
    # Compiled afresh: cached bytecode misses an edit made within the same second.
    exec(compile(read_text(str(path)), module.__file__, "exec"), module.__dict__)
    return module


def load_function(key: str, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    """`name` is the `module:function` that the config gives for `key`."""
    source, _, attribute = name.rpartition(":")
    search_for_modules_in(Path.cwd())
    try:
        is_file = source.endswith(".py")
        module = import_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise UserError(
            f"Cannot import {key}={name}: {describe_failure(error)}. Modules are sought on the "
            "Python path, beside the config file and in the working directory."
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(
            f"{key}={name}: {source} has no function {attribute}."
            f"{suggestion(attribute, dir(module))}"
        )
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise UserError(f"{key}={name} must take ({', '.join(parameters)}): {error}.") from error
    return function


def describe_failure(error: BaseException) -> str:
    """The error, and the innermost line of the user's code that led to it."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    ours = (str(Path(__file__).parents[1]), sys.base_prefix + os.sep + "lib", "<")
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(ours)]
    # Their code is what we called and its neighbours; the libraries that it calls lie elsewhere.
    own = [f for f in outside if Path(f.filename).parent == Path(outside[0].filename).parent]
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    return f"{place}{type(error).__name__}: {error}"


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
