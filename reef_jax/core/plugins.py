"""Loads the user's own code, calls it within a time limit, and says where in it an error arose."""

import asyncio
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import queue
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from reef_jax.core import preemption
from reef_jax.core.errors import RunError, UserError, suggestion
from reef_jax.core.secrets import KEY_SHAPES
from reef_jax.core.text_files import read_text

T = TypeVar("T")


def search_for_modules_in(folder: str | os.PathLike[str]) -> None:
    """Appends, so that a user's `random.py` cannot shadow a library."""
    if (entry := str(Path(folder).resolve())) not in sys.path:
        sys.path.append(entry)


class Reference(str):
    """A reference that was given as the object itself, or as a list of references."""

    target: Any = None
    members: Sequence[str] = ()


def as_reference(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        members = list(map(as_reference, value))
        joined = Reference(",".join(members))
        joined.members = members
        return joined
    if not (callable(value) or hasattr(value, "changes")):
        raise TypeError(value)
    reference = Reference(f"{getattr(value, '__module__', '')}:{name_of(value)}")
    reference.target = value
    return reference


def members(references: str) -> Sequence[str]:
    """Those that commas separate. A path may have a comma of its own."""
    if listed := getattr(references, "members", ()):
        return listed
    if "," not in references or os.path.isfile(references.rpartition(":")[0]):
        return [references]
    return [each.strip() for each in references.split(",") if each.strip()]


def name_of(target: Any) -> str:
    return getattr(getattr(target, "func", target), "__name__", type(target).__name__)


_modules: dict[Path, ModuleType] | None = None
texts: dict[str, tuple[str, str]] = {}  # What this run has loaded: a reference's file and its text.
private: set[str] = set()  # The references among those whose text may not be copied.


@contextlib.contextmanager
def loading_once() -> Iterator[None]:
    """For a run: plug-ins of one file share its state, and an edit counts from the next start."""
    global _modules
    _modules = {}
    try:
        yield
    finally:
        _modules = None
        texts.clear()
        private.clear()


def import_file(path: Path) -> ModuleType:
    path, known = path.expanduser(), {} if _modules is None else _modules
    if path.resolve() in known:
        return known[path.resolve()]
    search_for_modules_in(path.parent)
    name = f"reef_jax_user_{path.stem}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path.resolve())
    sys.modules[name] = module  # Dataclasses look their module up by name.
    # Compiled afresh: cached bytecode misses an edit made within the same second.
    exec(compile(read_text(str(path)), module.__file__, "exec"), module.__dict__)
    known[path.resolve()] = module
    return module


def find(key: str, reference: str, shipped: Mapping[str, Any] | None = None) -> Any:
    """What the config gives for `key`: a shipped name, `file.py:name` or `module:name`."""
    if (target := getattr(reference, "target", None)) is not None:
        with contextlib.suppress(OSError, TypeError):  # Typed at a prompt, it has no source.
            file_name = f"{name_of(target).strip('<>')}.py"
            keep_text(reference, file_name, inspect.getsource(target), inspect.getfile(target))
        return target
    if ":" not in reference:
        if reference not in (shipped := shipped or {}):
            raise UserError(
                f"{key}={reference!r} is not one of {', '.join(shipped)}, nor file.py:name or "
                f"module:name.{suggestion(reference, shipped)}"
            )
        return shipped[reference]
    source, _, attribute = reference.rpartition(":")
    search_for_modules_in(Path.cwd())
    try:
        is_file = source.endswith(".py")
        module = import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Cannot import {key}={reference}: {describe_failure(error)}. Modules are sought on "
            "the Python path, beside the config file and in the working directory."
        ) from error
    if not hasattr(module, attribute):
        raise UserError(
            f"{key}={reference}: {source} has no {attribute}.{suggestion(attribute, dir(module))}"
        )
    if (file := getattr(module, "__file__", None) or "").endswith(".py"):
        keep_text(reference, Path(file).name, "" if reference in texts else read_text(file), file)
    return getattr(module, attribute)


def keep_text(reference: str, file_name: str, text: str, source: str | Path) -> None:
    """Notes a plug-in's text for the run. It is private if not everyone may read `source`."""
    if _modules is None:
        return
    texts.setdefault(str(reference), (file_name, text))
    is_closed = os.path.isfile(source) and not os.stat(source).st_mode & stat.S_IROTH
    if is_closed or KEY_SHAPES.search(text):
        private.add(str(reference))


def parameters_of(label: str, function: Any) -> inspect.Signature:
    """Without `config`, which `with_config` supplies."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise UserError(f"{label} is {function!r:.80}, not a function or a class.") from error
    return signature.replace(
        parameters=[each for each in signature.parameters.values() if each.name != "config"]
    )


def check_takes(label: str, function: Any, *names: str) -> None:
    try:
        parameters_of(label, function).bind(*names)
    except TypeError as error:
        raise refusal(label, function, f"must take ({', '.join(names)}): {error}") from error


def refusal(label: str, function: Any, cause: str) -> UserError:
    """For a plug-in of the wrong shape, with the line on which it is defined."""
    function = inspect.unwrap(getattr(function, "func", function))
    if isinstance(function, type):
        function = next(filter(inspect.isfunction, vars(function).values()), None)
    code = getattr(function, "__code__", None)
    place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
    return UserError(f"{label}{place} {cause}.")


def with_config(function: Callable[..., T], config: Any) -> Callable[..., T]:
    """If it has a parameter named `config`, that is filled in."""
    if "config" not in (names := list(inspect.signature(function).parameters)):
        return function
    at = names.index("config")

    @functools.wraps(function, updated=())
    def given(*arguments: Any, **keywords: Any) -> T:
        if at < len(arguments):
            return function(*arguments[:at], config, *arguments[at:], **keywords)
        return function(*arguments, config=config, **keywords)

    return given


@contextlib.contextmanager
def blamed(label: str, case: str = "", passing: Any = ()) -> Iterator[None]:
    """What a user's code raises in here stops the run, with its file, its line and the cause."""
    try:
        yield
    except (preemption.PreemptedError, *passing):
        raise
    except (Exception, SystemExit) as error:
        where = f" on {case}" if case else ""
        raise UserError(f"{label} failed{where}: {describe_failure(error)}") from error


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


POLL_SECONDS, CLOSING_SECONDS = 0.1, 30.0


class CallTimeoutError(Exception):
    """Apart from TimeoutError, which the function itself may raise."""


class _Interrupt(BaseException):
    """It passes through the `except Exception` of a retry loop."""


class Caller:
    """Calls a user's functions, which may be `async` and may never return.

    The calls are in place on the main thread, and otherwise all on one thread of the caller's own,
    since what they hold, such as a database connection, may belong to a thread.
    """

    def __init__(self, label: str, seconds: float, limit_key: str = "reward_timeout") -> None:
        self.label, self.seconds, self.limit_key = label, seconds, limit_key
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="user function", daemon=True)
        self._starting = threading.Lock()
        self._abandoned: futures.Future[Any] | None = None
        self._is_closed = self._is_busy = False

    def close(self, last: Callable[[], Any] | None = None) -> None:
        """Lets go of those who wait for a call. `last` is called even after a hang or a SIGTERM."""
        try:
            if last:
                is_free = self._thread.is_alive() and self._calls.empty() and not self._is_busy
                with blamed(self.label), contextlib.suppress(TimeoutError):
                    own = self if is_free else Caller(self.label, self.seconds)
                    result = own._in_thread(last).result(CLOSING_SECONDS)
                    own._calls.put(None)
                    if inspect.isawaitable(result):
                        _start(result).result(CLOSING_SECONDS)
        finally:
            self._is_closed = True
            self._calls.put(None)

    def __call__(
        self, function: Callable[..., Any], *arguments: Any, case: str = "", passing: Any = ()
    ) -> Any:
        """Errors of the types in `passing` are raised as they are."""
        try:
            with blamed(self.label, case, (CallTimeoutError, *passing)):
                return self._call(functools.partial(function, *arguments))
        except CallTimeoutError as error:
            raise RunError(
                f"{self.label} passed {self.limit_key}={self.seconds:g} seconds{case and ' on '}"
                f"{case}. Mend it or raise that limit, and the same command resumes."
            ) from error

    def _call(self, call: Callable[[], Any]) -> Any:
        preemption.check()
        # It need not be safe for threads, and those who queued must not each wait as long again.
        if self._is_closed or (self._abandoned and not self._abandoned.done()):
            raise CallTimeoutError
        deadline = time.monotonic() + self.seconds
        if threading.current_thread() is threading.main_thread():
            result = _in_place(call, self.seconds)
        else:
            result = self._wait(self._in_thread(call), deadline)
        return self._wait(_start(result), deadline) if inspect.isawaitable(result) else result

    def _in_thread(self, call: Callable[[], Any]) -> futures.Future[Any]:
        """A pool's thread would keep the process from exiting."""
        future: futures.Future[Any] = futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            self._is_busy = True
            try:
                settle = functools.partial(future.set_result, call())
            except BaseException as error:
                settle = functools.partial(future.set_exception, error)
            self._is_busy = False
            settle()

        self._calls.put(work)
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        return future

    def _work(self) -> None:
        while work := self._calls.get():
            work()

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


def _start(awaitable: Awaitable[Any]) -> futures.Future[Any]:
    return asyncio.run_coroutine_threadsafe(_await(awaitable), _loop())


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
