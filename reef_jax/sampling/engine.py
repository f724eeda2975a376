"""Runs a scheduler for a server or an agent, on one thread that issues all device work.

Training hands over one microbatch at a time, so replies keep flowing during an update.

On several hosts, requests reach process 0 alone. Before each round it tells the others which have
come and gone, so that all run the same programs.
"""

import itertools
import json
import logging
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from reef_jax.core import hosts, preemption
from reef_jax.core.endpoint import Json, fail, settle
from reef_jax.core.errors import RunError
from reef_jax.core.records import Completion, Request
from reef_jax.model.policy import Policy, Weights, in_compute_type
from reef_jax.sampling.held_weights import HeldWeights
from reef_jax.sampling.scheduler import Generation, Scheduler
from reef_jax.sampling.slots import Reply

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, scheduler: Scheduler, first: HeldWeights) -> None:
        """Returns once every program that a request can need is compiled."""
        self._scheduler = scheduler
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._compiled: set[Any] = set()
        self._has_work, self._is_closed = threading.Event(), False
        self.is_preemptible = False  # A server lets its requests finish instead.
        self._closing = threading.Lock()
        self.load: Callable[[Json], Weights] | None = None  # Reads the weights of a release.
        self._cluster, self._arrived = hosts.cluster, deque[Generation]()
        # For several hosts: the requests and the weights in use, by the names that all know.
        self._jobs: dict[int, tuple[Generation, Future[Completion]]] = {}
        self._held: Any = weakref.WeakValueDictionary() if hosts.is_leader() else {}
        self._held[first.label] = first
        self._labels, self._tickets = itertools.count(), itertools.count()
        if self._cluster:
            self._number = len(self._cluster.engines)
            self._cluster.engines.append(self._follow)
        self._thread = threading.Thread(target=self._work, name="device", daemon=True)
        self._thread.start()
        self.call(scheduler.compile, first)

    def submit(self, job: Generation) -> None:
        with self._closing:  # Or a job could arrive after the last were failed, and wait for ever.
            if self._is_closed:
                raise RunError("The engine has stopped.")
            (self._arrived.append if self._cluster else self._scheduler.submit)(job)
        self._has_work.set()

    def hold(self, policy: Policy, weights: Weights) -> HeldWeights:
        """Every host must call it. `hold_release` is for a thread of process 0."""
        self._forget(hosts.on_leader(lambda: list(self._held))())
        held = HeldWeights(self.call(in_compute_type, policy, weights), next(self._labels))
        return self._held.setdefault(held.label, held)

    def hold_release(self, release: Json) -> HeldWeights:
        """Its label says how to load it, which the other hosts do when a request first needs it."""
        assert self.load
        label = json.dumps(release)
        return self._held.get(label) or self._held.setdefault(
            label, HeldWeights(self.load(release), label)
        )

    def issue(self, program: Any, *arguments: Any) -> Any:
        """Runs a jitted function on the device thread. The caller's thread does the compiling."""
        if self._cluster:
            started, result = time.monotonic(), self.call(program, *arguments)
            self._let_decode(until=2 * time.monotonic() - started)
            return result
        leaves, structure = jax.tree.flatten(arguments)
        shapes = (x if isinstance(x, int) else getattr(x, "shape", None) for x in leaves)
        if (signature := (program, structure, *shapes)) not in self._compiled:
            program.lower(*arguments).compile()
            self._compiled.add(signature)
        return self.call(program, *arguments)

    def close(self) -> None:
        """Whoever uses `issue` or `call` must have stopped."""
        with self._closing:
            self._is_closed = True
        self._has_work.set()
        self._thread.join()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._cluster:  # No round runs while the hosts are in step.
            return jax.block_until_ready(function(*arguments))
        future: Future[Any] = Future()
        self._calls.put(lambda: settle(future, lambda: jax.block_until_ready(function(*arguments))))
        self._has_work.set()
        return future.result()

    @property
    def _is_idle(self) -> bool:
        return not (self._arrived or (hosts.is_leader() and not self._scheduler.is_idle))

    @hosts.on_leader
    def _let_decode(self, until: float) -> None:
        while not self._is_idle and time.monotonic() < until:
            time.sleep(0.001)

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
            if self._is_idle and self._calls.empty() and not self._is_closed:
                self._has_work.wait()
        while self._arrived:
            self._scheduler.submit(self._arrived.popleft())
        self._scheduler.fail_all(RunError("The engine has stopped."), and_waiting=True)

    def _decode_a_round(self) -> bool:
        if self._is_idle:
            return False
        if not self._cluster:
            self._advance(preemption.requested.is_set())
            return True
        with self._cluster.followed() as is_followed:
            if is_followed:
                self._lead(self._cluster)
            return is_followed

    def _advance(self, is_stopping: bool) -> None:
        if self.is_preemptible and is_stopping:
            self._scheduler.fail_all(preemption.PreemptedError(), and_waiting=True)
            return
        try:
            self._scheduler.advance()
        except Exception as error:
            if self._cluster:
                self._cluster.abandon(error)
            logger.exception("Decoding failed.")
            self._scheduler.fail_all(RunError(f"Decoding failed: {error}"))

    def _lead(self, cluster: hosts.Cluster) -> None:
        """A client may cancel at any time, so the slots see a copy of its job that it cannot."""
        new = {next(self._tickets): self._arrived.popleft() for _ in range(len(self._arrived))}
        news = {
            "new": [(ticket, job.held.label, job.reply.request) for ticket, job in new.items()],
            "gone": [ticket for ticket, (_, asked) in self._jobs.items() if asked.done()],
            "held": list(self._held),
        }
        cluster.tell([self._number, news])
        self._round(news, {ticket: (_shielded(job), job.future) for ticket, job in new.items()})

    def _follow(self, news: Json) -> None:
        self._forget(news["held"])
        new = {}
        for ticket, label, request in news["new"]:
            held = self._held.get(label) or self.hold_release(json.loads(label))
            job = Generation(held, Reply(hosts.rebuilt(Request, request)))
            new[ticket] = job, job.future
        self._round(news, new)

    def _round(self, news: Json, new: dict[int, tuple[Generation, Future[Completion]]]) -> None:
        assert self._cluster
        for job, _ in new.values():
            self._scheduler.submit(job)
        for ticket in news["gone"]:
            self._jobs[ticket][0].future.cancel()
        self._advance(self._cluster.is_stopping)
        self._jobs = {
            t: pair for t, pair in (self._jobs | new).items() if not pair[0].future.done()
        }

    def _forget(self, labels_in_use: Sequence[Any]) -> None:
        if not hosts.is_leader():
            self._held = {k: v for k, v in self._held.items() if k in labels_in_use}


def _shielded(job: Generation) -> Generation:
    def on_progress(reply: Reply) -> None:
        try:
            if job.on_progress:
                job.on_progress(reply)
        except Exception as error:
            fail(job.future, RunError(repr(error)))

    copy = Generation(job.held, job.reply, on_progress)
    copy.future.add_done_callback(lambda done: settle(job.future, done.result))
    return copy
