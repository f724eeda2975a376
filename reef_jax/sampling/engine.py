"""Continuous batching for a server or an agent, on one thread that issues all device work.

A slot holds a whole conversation and keeps it when the reply ends, labelled with the weights that
computed it. A request starts from the longest match with its own weights, and computes only the
rest. Requests take the lowest slots, and a chunk runs only as wide as they reach.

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
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from reef_jax.core import hosts, preemption
from reef_jax.core.endpoint import Json, fail, settle, succeed
from reef_jax.core.errors import RunError
from reef_jax.core.records import Completion, Request
from reef_jax.model.policy import Policy, Weights, in_compute_type
from reef_jax.model.sharding import round_up, shards
from reef_jax.sampling.cache import BLOCK, CacheShape
from reef_jax.sampling.decode import programs_for
from reef_jax.sampling.sampler import Reply, Sampler, SlotTable

SHORT_CHUNK = 8  # Tokens between two chances to join, to leave and to stream.
MOST_ALTERNATIVES = 20
SMALLEST_REUSE = 8  # Moving a slot for fewer tokens saves nothing.
WIDTH_FACTOR = 4


@dataclass(frozen=True, eq=False)
class HeldWeights:
    """Weights in the compute type. A slot remembers only the label, so they can be freed."""

    weights: Weights
    label: object = field(default_factory=object)


@dataclass(eq=False)
class Generation:
    held: HeldWeights
    reply: Reply
    on_progress: Callable[[Reply], None] | None = None
    future: Future[Completion] = field(default_factory=Future)


@dataclass
class _Content:
    label: object = None
    tokens: tuple[int, ...] = ()
    last_used: int = 0


def conversation_cache(policy: Policy, slots: int, context: int) -> CacheShape:
    return CacheShape(
        slots, 0, 0, 0, round_up(context, BLOCK), min(MOST_ALTERNATIVES, policy.usable_ids)
    )


class Conversations:
    """All but `submit` runs on the device thread."""

    def __init__(self, sampler: Sampler, *, context: int, prefill_tokens: int) -> None:
        slots, policy = sampler.max_slots, sampler.policy
        shape = conversation_cache(policy, slots, context)
        self._capacity = shape.new_tokens
        self._programs = programs_for(policy, sampler.end_ids, shape)
        self._slots = SlotTable(slots, sampler.end_ids, sampler.decode)
        narrower = (WIDTH_FACTOR**power for power in range(slots.bit_length()))
        # Slots that are spread over devices must all run, or most devices would idle.
        is_spread = shards(policy.settings.mesh, "batch") > 1
        self._widths = [width for width in narrower if width < slots and not is_spread] + [slots]
        self._pieces = sorted({max(1, prefill_tokens >> halvings) for halvings in range(3)})
        self._cache = self._programs.empty_cache()
        self._blank = self._programs.take_block(self._cache, np.int32(0), np.int32(0))
        self._contents = [_Content() for _ in range(slots)]
        self._waiting: deque[Generation] = deque()
        self._running: dict[int, Generation] = {}
        self._clock = itertools.count(1)

    def compile(self, held: HeldWeights) -> None:
        """Runs every program once, on nothing, so that no request ever waits for a compile."""
        for size in self._pieces:
            self._extend(held, 0, 0, (0,) * size)
        self._wipe(0)
        for width in self._widths:
            self._decode(held, [], width)

    def submit(self, job: Generation) -> None:
        self._waiting.append(job)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def advance(self) -> None:
        """One round: a piece of each new prompt, then a chunk for each set of weights in use."""
        for slot in [slot for slot, job in self._running.items() if job.future.cancelled()]:
            self._release(slot)
        for slot in list(self._running):
            self._prefill(slot)
        # Requests that arrive during these prefills still catch this round's chunk.
        following = []
        while self._waiting and len(self._running) < len(self._contents):
            if (job := self._waiting.popleft()).future.cancelled():
                continue
            if self._is_being_computed(job):
                following.append(job)
            else:
                self._prefill(self._place(job))
        self._waiting.extendleft(reversed(following))
        by_weights: dict[HeldWeights, list[int]] = {}
        for slot in self._slots.replies:
            by_weights.setdefault(self._running[slot].held, []).append(slot)
        for held, slots in by_weights.items():
            self._decode(held, slots, next(width for width in self._widths if width > max(slots)))
            for slot in slots:
                self._report(slot)

    def fail_all(self, error: Exception, *, and_waiting: bool = False) -> None:
        """For a fault of the device, which may have taken the donated cache with it."""
        for slot in list(self._running):
            fail(self._running[slot].future, error)
            self._release(slot)
        while and_waiting and self._waiting:
            fail(self._waiting.popleft().future, error)
        self._cache, self._contents = [], [_Content() for _ in self._contents]

    def _is_being_computed(self, job: Generation) -> bool:
        """Whether another prefill has yet to reach the end of an opening that this one shares."""
        prompt = job.reply.request.prompt_ids[:-1]
        return any(
            _shared(other.reply.request.prompt_ids[:-1], prompt) - len(self._contents[slot].tokens)
            >= self._pieces[0]
            for slot, other in self._running.items()
            if other.held is job.held and slot not in self._slots.replies
        )

    def _place(self, job: Generation) -> int:
        prompt, contents = job.reply.request.prompt_ids[:-1], self._contents
        free = [slot for slot in range(len(contents)) if slot not in self._running]
        slot = free[0]
        self._running[slot] = job
        self._cache = self._cache or self._programs.empty_cache()
        shared = [_shared(c.tokens, prompt) * (c.label == job.held.label) for c in contents]
        source = max(range(len(contents)), key=lambda at: (shared[at], at == slot))
        source = source if shared[source] >= SMALLEST_REUSE else slot
        # What the slot held moves aside, over the content that is needed least.
        is_continued = source in free and shared[source] == len(contents[source].tokens) > 0
        spare = source if is_continued else min(free, key=lambda at: contents[at].last_used)
        evicted = contents[slot]
        self._move((slot, spare, len(evicted.tokens)), (source, slot, shared[source]))
        contents[spare] = evicted
        contents[slot] = _Content(job.held.label, prompt[: shared[source]], next(self._clock))
        job.reply.cached_tokens = shared[source]
        return slot

    def _prefill(self, slot: int) -> None:
        job, content = self._running[slot], self._contents[slot]
        if slot in self._slots.replies:
            return
        prompt, start = job.reply.request.prompt_ids[:-1], len(content.tokens)
        end = min(len(prompt), start + self._pieces[-1])
        while left := end - len(content.tokens):
            # Pieces that pad no more than the smallest would.
            needed = round_up(left, self._pieces[0])
            size = max(size for size in self._pieces if size <= needed)
            piece = prompt[end - left : end][:size]
            self._extend(job.held, slot, end - left, piece)
            content.tokens += piece
        if len(content.tokens) == len(prompt):
            self._slots.start(slot, job.reply, held=len(prompt))

    def _report(self, slot: int) -> None:
        job = self._running[slot]
        try:
            completion = self._slots.completion(slot)
            if completion is None and job.on_progress:
                job.on_progress(job.reply)
        except Exception as error:  # One request's fault. Its neighbours go on.
            # A masked key is multiplied by 0, so NaN left in a slot would reach later requests.
            self._release(slot)
            self._wipe(slot)
            fail(job.future, error if isinstance(error, RunError) else RunError(repr(error)))
            return
        if completion:
            self._release(slot)
            succeed(job.future, completion)

    def _release(self, slot: int) -> None:
        reply, content = self._running.pop(slot).reply, self._contents[slot]
        if reply.token_ids:  # The last one was drawn, but never read.
            content.tokens = (*reply.request.prompt_ids, *reply.token_ids[:-1])
        content.last_used = next(self._clock)
        self._slots.stop(slot)

    def _wipe(self, slot: int) -> None:
        for start in np.arange(0, self._capacity, BLOCK, dtype=np.int32):
            self._cache = self._programs.put_block(self._cache, np.int32(slot), start, self._blank)
        self._contents[slot] = _Content()

    def _move(self, *moves: tuple[int, int, int]) -> None:
        """Copies (source, target, tokens), all at once, so that two slots may trade places."""
        take, put = self._programs.take_block, self._programs.put_block
        moves = tuple(move for move in moves if move[0] != move[1])
        for start in np.arange(0, self._capacity, BLOCK, dtype=np.int32):
            blocks = [
                (np.int32(target), take(self._cache, np.int32(source), start))
                for source, target, tokens in moves
                if start < tokens
            ]
            for target, block in blocks:
                self._cache = put(self._cache, target, start, block)

    def _extend(self, held: HeldWeights, slot: int, start: int, piece: tuple[int, ...]) -> None:
        size = next(size for size in self._pieces if size >= len(piece))
        tokens = np.pad(np.array(piece, np.int32), (0, size - len(piece)))
        place = np.int32(slot), np.int32(start)
        self._cache = self._programs.extend(held.weights, self._cache, *place, tokens)

    def _decode(self, held: HeldWeights, slots: list[int], width: int) -> None:
        self._cache, chunk = self._programs.decode_chunk(
            held.weights, self._cache, self._slots.only(slots, width), None, np.int32(SHORT_CHUNK)
        )
        self._slots.take(chunk)


def _shared(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    different = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(different, min(len(one), len(other)))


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
        self.call(conversations.compile, first)

    def submit(self, job: Generation) -> None:
        with self._closing:  # Or a job could arrive after the last were failed, and wait for ever.
            if self._is_closed:
                raise RunError("The engine has stopped.")
            (self._arrived.append if self._cluster else self._conversations.submit)(job)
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
        return not (self._arrived or (hosts.is_leader() and not self._conversations.is_idle))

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
            self._conversations.submit(self._arrived.popleft())
        self._conversations.fail_all(RunError("The engine has stopped."), and_waiting=True)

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
            self._conversations.fail_all(preemption.PreemptedError(), and_waiting=True)
            return
        try:
            self._conversations.advance()
        except Exception as error:
            if self._cluster:
                self._cluster.abandon(error)
            logger.exception("Decoding failed.")
            self._conversations.fail_all(RunError(f"Decoding failed: {error}"))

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
            self._conversations.submit(job)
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
