"""Process 0 announces each call, and every host makes it. An array travels as a number."""

import abc
import contextlib
import io
import itertools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from reef_jax.core import preemption
from reef_jax.core.errors import RunError
from reef_jax.model.hosts.wire import Wire

HEARTBEAT_SECONDS = 1.0


class Host(abc.ABC):
    def __init__(self) -> None:
        self._wire, self._numbers = Wire(), itertools.count()

    def exchange(self, own: bytes) -> list[bytes]:
        try:
            return self._wire.exchange(own)
        except Exception as error:
            _abandon("lost contact with another process", error)

    def _run(self, function: Callable[..., Any], arguments: tuple, is_program: bool) -> Any:
        """All hosts get one outcome. A failed program may leave others stuck in a collective."""
        result = failure = None
        try:
            result = jax.block_until_ready(function(*arguments))
        except Exception as error:
            if is_program or isinstance(error, jax.errors.JaxRuntimeError):
                _abandon("failed in a device program, or lost contact with another process", error)
            failure = error
        if not is_program:
            failures = self.exchange(_portable(failure) if failure else b"")
            if first := next(filter(None, failures), None):
                raise failure or pickle.loads(first)
        for leaf in jax.tree.leaves(result):
            if isinstance(leaf, jax.Array):
                self._keep(next(self._numbers), leaf)
        return result

    @abc.abstractmethod
    def _keep(self, number: int, array: jax.Array) -> None:
        """Every host numbers the arrays of each result alike."""


class Leader(Host):
    def __init__(self) -> None:
        super().__init__()
        self._lock, self._caller = threading.Lock(), threading.local()
        self._number_of: dict[int, int] = {}
        self._freed: list[int] = []
        self._ended = threading.Event()
        # An idle collective would time out, and would carry no word of a death or a SIGTERM.
        self._heartbeat = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heartbeat.start()

    def call(self, function: Callable[..., Any], arguments: tuple, *, is_program: bool) -> Any:
        if getattr(self._caller, "is_inside", False):
            return function(*arguments)
        with self._lock:
            if self._ended.is_set():
                raise RunError("The other hosts have stopped.")
            self._announce("call", (function, arguments, is_program))
            self._caller.is_inside = True
            try:
                return self._run(function, arguments, is_program)
            finally:
                self._caller.is_inside = False

    def end(self, result: Any, failure: BaseException | None) -> None:
        self._ended.set()
        self._heartbeat.join()
        with self._lock:
            if failure is not None and not isinstance(failure, Exception):
                return  # An interrupt may have cut a call in half, so nothing more can be said.
            self._announce("end", (result, failure and _portable(failure)))

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with self._lock:
                self._announce("wait", None)

    def _announce(self, kind: str, content: Any) -> None:
        number_of = self._number_of

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                if isinstance(item, jax.Device):
                    return "device", item.id
                return ("array", number_of[id(item)]) if id(item) in number_of else None

        count = len(self._freed)
        Pickler(message := io.BytesIO()).dump((self._freed[:count], kind, content))
        del self._freed[:count]
        if any(self.exchange(message.getvalue())[1:]):
            preemption.requested.set()

    def _keep(self, number: int, array: jax.Array) -> None:
        def forget(address: int) -> None:
            self._number_of.pop(address, None)
            self._freed.append(number)

        self._number_of[id(array)] = number
        weakref.finalize(array, forget, id(array))


class Follower(Host):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, dict[int, Any]] = {
            "array": {},
            "device": {d.id: d for d in jax.devices()},
        }

    def follow(self) -> Any:
        """Ends as process 0 does, with its result or its error."""
        known = self._known

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: tuple[str, int]) -> Any:
                return known[name[0]][name[1]]

        while True:
            message = self.exchange(b"SIGTERM" * preemption.requested.is_set())[0]
            try:
                freed, kind, content = Unpickler(io.BytesIO(message)).load()
            except Exception as error:
                _abandon("cannot repeat a call. Do all hosts have the same code and files?", error)
            for number in freed:
                del known["array"][number]
            if kind == "end":
                result, failure = content
                if failure:
                    raise pickle.loads(failure)
                return result
            if kind == "call":
                with contextlib.suppress(Exception):  # Process 0 has it too, and decides.
                    self._run(*content)
            del content

    def _keep(self, number: int, array: jax.Array) -> None:
        self._known["array"][number] = array


def _portable(error: BaseException) -> bytes:
    try:
        pickle.loads(dumped := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RunError(repr(error)))
    return dumped


def _abandon(what: str, error: Exception) -> NoReturn:
    """At once, since an orderly exit would wait for the others."""
    cause = str(error).strip().partition("\n")[0][:300]
    print(
        f"reef-jax: process {jax.process_index()} {what} ({cause}). Start all processes again, and "
        "the run resumes.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
