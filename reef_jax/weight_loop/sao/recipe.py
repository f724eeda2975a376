"""SAO under `run`: rollouts go on in the engine while the learner takes whichever have finished."""

import dataclasses
import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.errors import RunError
from reef_jax.core.records import Completion, Prompt, Sample, Stream
from reef_jax.model.decoder import Weights
from reef_jax.tasks.prompts import shuffled_slice
from reef_jax.weight_loop.engine_rollouts import EngineRollouts, Rollout
from reef_jax.weight_loop.recipe import Gathered, Memory, Recipe
from reef_jax.weight_loop.rollouts import Group, describe
from reef_jax.weight_loop.sao.critic import Critic, Trajectory, lag_metrics

MOST_UNSCORED_BATCHES = 20


class Queued(NamedTuple):
    place: int  # In the stream of prompts.
    version: int
    rollout: Rollout


class Sao(Recipe):
    def __init__(
        self,
        config: ConfigDict,
        prompts: Sequence[Prompt],
        rollouts: EngineRollouts,
        critic: Critic,
    ) -> None:
        self._config, self._prompts, self._rollouts = config, prompts, rollouts
        self._critic, self._state = critic, critic.learner.init(critic.learner.first)
        self._in_flight = config.sao.in_flight or 2 * config.rollout.prompts
        self._pool = ThreadPoolExecutor(self._in_flight, "rollout")
        self._arrivals: queue.SimpleQueue[Future[Queued]] = queue.SimpleQueue()
        self._running: set[int] = set()
        self._unstarted: list[int] = []  # Those that a restart cut short.
        self._queue: list[Queued] = []
        self._dealt = self._version = self._batches = 0

    def gather(self, weights: Weights, cursor: int) -> Gathered:
        config, started, size = self._config, time.perf_counter(), self._config.rollout.prompts
        rollouts = self._rollouts.holding(weights, config.sampling.temperature)
        stale = unscored = 0
        while True:
            fresh = [
                f for f in self._queue if self._version - f.version <= config.sao.max_staleness
            ]
            stale += len(self._queue) - len(fresh)
            self._queue = [each for each in fresh if each.rollout.reward is not None]
            unscored += len(fresh) - len(self._queue)
            if len(self._queue) >= size:
                break
            if unscored > MOST_UNSCORED_BATCHES * size:
                raise RunError(f"reward={config.reward} left {unscored} rollouts unscored.")
            self._top_up(rollouts)
            self._take(self._arrivals.get())
        batch, self._queue = self._queue[:size], self._queue[size:]
        self._top_up(rollouts)  # These are drawn during the update.
        groups = [
            Group(self._prompt(each.place), [each.rollout.completion], [each.rollout.reward])
            for each in batch
        ]
        metrics = describe(groups, time.perf_counter() - started)
        del metrics["groups/no_spread"]
        trajectories = [Trajectory(f.rollout.pieces, f.rollout.reward or 0.0) for f in batch]
        self._state, samples, fit = self._critic(self._state, trajectories)
        self._batches += 1
        lags = lag_metrics([self._version - f.version for f in batch], config.sao.max_staleness)
        pieces = (piece for each in batch for piece in each.rollout.pieces)
        metrics["critic/tokens"] = sum(len(p.prompt_ids) + len(p.token_ids) for p in pieces)
        metrics |= fit | lags | {"staleness/dropped": stale, "reward/unscored": unscored}
        is_warm = self._batches > config.sao.critic_warmup
        return Gathered(samples if is_warm else [], groups, self._dealt, metrics)

    def _top_up(self, rollouts: EngineRollouts) -> None:
        """The queue counts too, or a slow learner would let it grow stale without bound."""

        def run(place: int, version: int) -> Queued:
            task = self._prompt(place).task
            return Queued(place, version, rollouts.one(task, (Stream.ROLLOUT, place)))

        while len(self._running) + len(self._queue) < self._in_flight:
            place = self._unstarted.pop(0) if self._unstarted else self._dealt
            self._dealt = max(self._dealt, place + 1)
            self._running.add(place)
            self._pool.submit(run, place, self._version).add_done_callback(self._arrivals.put)

    def _take(self, arrival: Future[Queued]) -> None:
        self._queue.append(finished := arrival.result())
        self._running.remove(finished.place)

    def _prompt(self, place: int) -> Prompt:
        return shuffled_slice(self._prompts, self._config.seed, place, 1)[0]

    def note_updates(self, count: int) -> None:
        self._version += count

    def remember(self) -> Memory:
        for arrival in [self._arrivals.get() for _ in range(self._arrivals.qsize())]:
            if arrival.exception():
                self._arrivals.put(arrival)  # The next step raises it.
            else:
                self._take(arrival)
        waiting = [
            [place, version, vars(completion), reward, list(map(dataclasses.asdict, pieces))]
            for place, version, (completion, reward, pieces) in self._queue
        ]
        notes = {"dealt": self._dealt, "version": self._version, "batches": self._batches}
        unfinished = sorted([*self._running, *self._unstarted])
        return Memory(notes | {"queue": waiting, "unfinished": unfinished}, self._state)

    def recall(self, memory: Memory) -> None:
        notes, self._state = memory
        self._dealt, self._version = notes["dealt"], notes["version"]
        self._batches, self._unstarted = notes["batches"], notes["unfinished"]
        self._queue = [
            Queued(place, version, Rollout(Completion(**said), reward, list(map(_sample, pieces))))
            for place, version, said, reward, pieces in notes["queue"]
        ]

    def companions(self) -> dict[str, Weights]:
        return {"critic": self._state.params}

    def settle(self) -> None:
        while self._running:
            self._take(self._arrivals.get())

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _sample(fields: dict) -> Sample:
    return Sample(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]
