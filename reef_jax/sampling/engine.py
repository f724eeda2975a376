"""The one front end of the scheduler: it takes requests from any thread, and decodes them.

An engine decodes in one of two ways.

- By default it decodes on the caller's thread, and only within `finish` or `run_until`. Training
  uses it so. Requests gather during an update, and a batch that arrives whole is always scheduled
  in the same way, which makes a resume exact.
- After `start` it has a thread that decodes whenever there is work. A server uses it so, and so
  does a sampler with devices of its own. Training on the same devices hands that thread one
  microbatch at a time, through `issue`.
"""

import contextlib
import itertools
import json
import logging
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from reef_jax.core import hosts, preemption
from reef_jax.core.cpu_heap import cpu_heap
from reef_jax.core.endpoint import Json, fail, settle
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Completion, Request
from reef_jax.model.policy import Policy, Weights, in_compute_type
from reef_jax.sampling.capacity import Capacity
from reef_jax.sampling.held_weights import HeldWeights
from reef_jax.sampling.relay import Relay
from reef_jax.sampling.scheduler import Generation, Scheduler
from reef_jax.sampling.slots import Reply

logger = logging.getLogger(__name__)

# A request with these takes whichever weights are in use at each of its tokens.
LATEST = HeldWeights({}, "latest")
IDLE_SECONDS = 0.02


class Engine:
    """A scheduler, the requests that wait for it, and the weights that it decodes with."""

    def __init__(
        self,
        new_scheduler: Callable[[Capacity], Scheduler],
        capacity_for: Callable[[Sequence[Request]], Capacity],
        rounds_between_stops: int = 1,
    ) -> None:
        """Makes no cache yet. The first requests decide its capacity."""
        self._new_scheduler = new_scheduler
        self._capacity_for = capacity_for
        self._rounds_between_stops = rounds_between_stops
        self._scheduler: Scheduler | None = None
        self._arrived = deque[Generation]()
        self._admitting = threading.Lock()
        self._submitting = threading.Lock()
        self._has_work = threading.Event()
        self._is_closed = False
        self._latest = LATEST
        # A request may name weights that were once the latest, for as long as someone holds them.
        self._once_latest = weakref.WeakValueDictionary[object, HeldWeights]()
        self._labels = itertools.count()
        self._thread: threading.Thread | None = None
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._compiled: set[Any] = set()
        self.is_preemptible = False  # A server lets its requests finish instead.
        self.load: Callable[[Json], Weights] | None = None  # Reads the weights of a release.
        self._cluster = hosts.cluster
        self._relay = Relay(self._cluster.index if self._cluster else 0, self._weights_of)
        # The sets of weights in use, by the labels that all hosts know.
        self._held: Any = weakref.WeakValueDictionary() if hosts.is_leader() else {}

    def submit(self, job: Generation) -> None:
        # Under a lock, or a job could arrive after the last were failed, and wait for ever.
        with self._submitting:
            if self._is_closed:
                raise RunError("The engine has stopped.")
            self._arrived.append(job)
        self._has_work.set()

    def complete(self, request: Request, priority: int = 0) -> Future[Completion]:
        """The reply of the latest weights. Requests of a lower `priority` get slots first."""
        job = Generation(LATEST, Reply(request), priority=priority)
        self.submit(job)
        return job.future

    def together(self) -> contextlib.AbstractContextManager[Any]:
        """The requests that arrive in this block are scheduled as one batch."""
        return self._admitting

    @contextlib.contextmanager
    def using(self, weights: Weights, version: int | None = None) -> Iterator[HeldWeights]:
        """Makes these the latest weights. An unfinished reply keeps its cache, and goes on.

        Without a thread it then lets go of them, and of an idle cache, to make room for an update.
        """
        held = HeldWeights(weights, next(self._labels), version)
        self._once_latest[held.label] = held
        self.call(self._switch_to, held)
        try:
            yield held
        finally:
            if not self._thread:
                self._switch_to(LATEST)
                if self._scheduler and self._scheduler.is_idle:
                    self._scheduler = None

    def finish(self, priority: int = 0) -> None:
        """Decodes until the requests of this priority are done. Every host has made the same.

        Others take the slots that these leave. With a thread it returns at once.
        """
        if self._thread:
            return
        self._schedule(sorted(self._take_arrived(), key=_batch_order))
        for number in itertools.count():
            if not (self._scheduler and self._scheduler.has_work_at(priority)):
                return
            if number % self._rounds_between_stops == 0:
                hosts.check_stop()
            self._scheduler.advance()

    def run_until(self, is_done: Callable[[], bool], must_stop: Callable[[], bool]) -> None:
        """Decodes the requests of all hosts, until all are done or any must stop."""
        while True:
            if cluster := hosts.in_step():
                own = self._relay.news(self._take_arrived())
                news = cluster.tell(own | {"is_done": is_done(), "must_stop": must_stop()})
                self._schedule(self._relay.take(news))
                is_over = cluster.is_stopping or any(each["must_stop"] for each in news)
                is_over = is_over or all(each["is_done"] for each in news)
            else:
                is_over = preemption.requested.is_set() or must_stop() or is_done()
            if is_over:
                return hosts.check_stop()
            if self._thread:
                time.sleep(IDLE_SECONDS / 10)
            else:
                self._advance_or_wait(is_alone=not cluster)

    def wake(self) -> None:
        """Has `run_until` ask again at once."""
        self._has_work.set()

    def _advance_or_wait(self, *, is_alone: bool) -> None:
        self._has_work.clear()
        if is_alone:
            self._schedule(self._take_arrived())
        if self._scheduler and not self._scheduler.is_idle:
            self._scheduler.advance()
        else:
            self._has_work.wait(IDLE_SECONDS)

    def _take_arrived(self) -> list[Generation]:
        with self._admitting:
            jobs = [self._arrived.popleft() for _ in range(len(self._arrived))]
        return [job for job in jobs if not job.future.cancelled()]

    def _schedule(self, new: list[Generation]) -> None:
        """Hands new requests to the scheduler.

        If they need a larger cache, those under way are computed again in it.
        """
        if not new:
            return
        for job in new:
            if job.held is LATEST:
                job.takes_latest = True
                job.held = self._latest
        jobs = [*(self._scheduler.unfinished() if self._scheduler else ()), *new]
        needed = self._capacity_for([job.reply.request for job in jobs])
        if not (self._scheduler and self._scheduler.make_room_for(needed)):
            self._scheduler = None  # The old cache goes before the new one comes.
            self._scheduler = self._new_scheduler(needed)
            new = jobs
        for job in new:
            try:
                self._scheduler.submit(job)
            except UserError as error:
                fail(job.future, error)

    def _switch_to(self, latest: HeldWeights) -> None:
        if self._scheduler:
            if self._thread:  # While the old set lives, the two share one copy of a frozen base.
                self._scheduler.prepare(latest)
            for job in self._scheduler.unfinished():
                if job.takes_latest:
                    job.held = latest
        self._latest = latest

    def _fail_all(self, error: Exception) -> None:
        for job in self._take_arrived():
            fail(job.future, error)
        if self._scheduler:
            self._scheduler.fail_all(error, and_waiting=True)

    # The rest is for an engine with a thread.

    def start(self, first: HeldWeights | None = None) -> None:
        """Starts the thread. Given weights, it compiles every program that a request can need."""
        if self._cluster:
            self._number = len(self._cluster.engines)
            self._cluster.engines.append(self._follow)
        self._thread = threading.Thread(target=self._work, name="device", daemon=True)
        self._thread.start()
        if first:
            self._held[first.label] = first
            self._scheduler = self._new_scheduler(self._capacity_for(()))
            self.call(self._scheduler.compile, first)

    def close(self) -> None:
        """Fails what is left, and ends the thread. Whoever uses `issue` must have stopped."""
        with self._submitting:
            self._is_closed = True
        self._has_work.set()
        if self._thread:
            self._thread.join()
        self._fail_all(RunError("The engine has stopped."))

    def hold(self, policy: Policy, weights: Weights) -> HeldWeights:
        """A set of weights for requests to name. Every host must call it."""
        self._forget(self._labels_in_use())
        held = HeldWeights(self.call(in_compute_type, policy, weights), next(self._labels))
        return self._held.setdefault(held.label, held)

    def hold_release(self, release: Json) -> HeldWeights:
        """A release's weights, for any thread of process 0. Other hosts load them when needed."""
        assert self.load
        label = json.dumps(release)
        return self._held.get(label) or self._held.setdefault(
            label, HeldWeights(self.load(release), label)
        )

    def issue(self, program: Any, *arguments: Any) -> Any:
        """Runs a jitted function on the device thread. The caller's thread does the compiling."""
        if self._cluster:
            started = time.monotonic()
            result = self.call(program, *arguments)
            self._let_decode(until=2 * time.monotonic() - started)
            return result
        leaves, structure = jax.tree.flatten(arguments)
        shapes = (x if isinstance(x, int) else getattr(x, "shape", None) for x in leaves)
        if (signature := (program, structure, *shapes)) not in self._compiled:
            program.lower(*arguments).compile()
            self._compiled.add(signature)
        return self.call(program, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function between two rounds."""
        if self._cluster or not self._thread:  # No round runs while the hosts are in step.
            return _completed(function(*arguments))
        future: Future[Any] = Future()
        self._calls.put(lambda: settle(future, lambda: _completed(function(*arguments))))
        self._has_work.set()
        return future.result()

    @property
    def _is_idle(self) -> bool:
        is_decoding = hosts.is_leader() and self._scheduler and not self._scheduler.is_idle
        return not (self._arrived or is_decoding)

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

    def _decode_a_round(self) -> bool:
        if self._is_idle:
            return False
        if not self._cluster:
            self._round(self._take_arrived(), preemption.requested.is_set())
            return True
        # Requests reach process 0 alone, which speaks while the others wait for it.
        with self._cluster.followed() as is_followed:
            if is_followed:
                news = self._relay.news(self._take_arrived()) | {"held": list(self._held)}
                self._cluster.tell([self._number, news])
                self._round(self._relay.take([news]), self._cluster.is_stopping)
            return is_followed

    def _follow(self, news: Json) -> None:
        assert self._cluster
        self._forget(news["held"])
        self._round(self._relay.take([news]), self._cluster.is_stopping)

    def _round(self, new: list[Generation], is_stopping: bool) -> None:
        try:
            self._schedule(new)
            if self._scheduler and self.is_preemptible and is_stopping:
                self._scheduler.fail_all(preemption.PreemptedError(), and_waiting=True)
            elif self._scheduler:
                self._scheduler.advance()
        except Exception as error:
            if self._cluster:
                self._cluster.abandon(error)
            logger.exception("Decoding failed.")
            failure = RunError(f"Decoding failed: {error}")
            if self._scheduler:
                self._scheduler.fail_all(failure)
            else:
                for job in new:
                    fail(job.future, failure)

    def _weights_of(self, label: Any) -> HeldWeights:
        if label == LATEST.label:
            return LATEST
        known = self._once_latest.get(label) or self._held.get(label)
        return known or self.hold_release(json.loads(label))

    @hosts.on_leader
    def _labels_in_use(self) -> list[Any]:
        return list(self._held)

    def _forget(self, labels_in_use: Sequence[Any]) -> None:
        if not hosts.is_leader():
            self._held = {k: v for k, v in self._held.items() if k in labels_in_use}


def _batch_order(job: Generation) -> tuple[int, Sequence[int]]:
    """Puts prompts that begin alike side by side, so that they share pages."""
    return job.priority, job.reply.request.prompt_ids


def _completed(result: Any) -> Any:
    """Waits for a call's arrays. Its caller gets them too late to give back surplus memory."""
    if arrays := [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]:
        cpu_heap.release_surplus(during=arrays[0])
    return jax.block_until_ready(result)
