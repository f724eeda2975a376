"""The one thread that issues a server's device work: decoding, and other programs in between.

Training hands over one microbatch at a time, so replies keep flowing during an update.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

from reef_jax.core import preemption
from reef_jax.core.errors import RunError
from reef_jax.core.futures import settle
from reef_jax.model.hosts import calls
from reef_jax.sampling.conversations import Conversations, HeldWeights, Job

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, conversations: Conversations, first: HeldWeights) -> None:
        """Returns once every program that a request can need is compiled."""
        self._conversations = conversations
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._compiled: set[Any] = set()
        self._has_work, self._is_closed = threading.Event(), False
        self.is_preemptible = False  # A server lets its requests finish instead.
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="device", daemon=True)
        self._thread.start()
        self.call(conversations.compile, first)

    def submit(self, job: Job) -> None:
        with self._closing:  # Or a job could arrive after the last were failed, and wait for ever.
            if self._is_closed:
                raise RunError("The engine has stopped.")
            self._conversations.submit(job)
        self._has_work.set()

    def issue(self, program: Any, *arguments: Any) -> Any:
        """Runs a jitted function on the device thread. The caller's thread does the compiling."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = (x if isinstance(x, int) else getattr(x, "shape", None) for x in leaves)
        # Hosts with GPUs share the work of a compile, so there one may not compile alone.
        if (signature := (program, structure, *shapes)) not in self._compiled and not calls.host:
            program.jitted.lower(*arguments).compile()
            self._compiled.add(signature)
        return self.call(program, *arguments)

    def close(self) -> None:
        """Whoever uses `issue` or `call` must have stopped."""
        with self._closing:
            self._is_closed = True
        self._has_work.set()
        self._thread.join()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        future: Future[Any] = Future()
        self._calls.put(lambda: settle(future, lambda: jax.block_until_ready(function(*arguments))))
        self._has_work.set()
        return future.result()

    def _work(self) -> None:
        while not self._is_closed:
            self._has_work.clear()
            started = time.monotonic()
            if not self._calls.empty():
                self._calls.get()()
            # While both have work, decoding gets as long as the call took, and at least a round.
            until = 2 * time.monotonic() - started
            while self._decode_a_round() and time.monotonic() < until:
                pass
            if self._conversations.is_idle and self._calls.empty() and not self._is_closed:
                self._has_work.wait()
        self._conversations.fail_all(RunError("The engine has stopped."), and_waiting=True)

    def _decode_a_round(self) -> bool:
        if self._conversations.is_idle:
            return False
        if self.is_preemptible and preemption.requested.is_set():
            self._conversations.fail_all(preemption.PreemptedError(), and_waiting=True)
            return False
        try:
            self._conversations.advance()
        except Exception as error:
            logger.exception("Decoding failed.")
            self._conversations.fail_all(RunError(f"Decoding failed: {error}"))
        return True
