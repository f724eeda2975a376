"""SAO (arXiv:2607.07508): one rollout for each prompt, with a critic for its baseline."""

from __future__ import annotations

import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core import hosts
from reef_jax.core.config_checks import loss_name
from reef_jax.core.endpoint import Json, Scorer
from reef_jax.core.errors import RunError
from reef_jax.core.records import (
    Group,
    Metrics,
    Prompt,
    Sample,
    Sampled,
    Stream,
    Trajectory,
    join_turns,
    sampling_settings,
    shuffled_slice,
)
from reef_jax.learning.advantages import gae, length_lambda
from reef_jax.recipes.base import Batch, Memory, ServedRecipe, Update, WeightRecipe, refuse
from reef_jax.rollouts.rollout import LiveAgent, describe
from reef_jax.store.records import Record, Records, Status, chats_of, waiting

if TYPE_CHECKING:
    from reef_jax.learning.learner import TrainState
    from reef_jax.loop.parts import Parts
    from reef_jax.model.policy import Weights


class Rewarded(NamedTuple):
    pieces: Sequence[Sample]
    reward: float


class Critic:
    """The baseline: it is fitted to a batch, and each token's advantage is then read from it."""

    def __init__(self, parts: Parts) -> None:
        self.settings = parts.config.sao
        self.learner = parts.scalar_learner("squared_error", self.settings.critic_learning_rate)

    def __call__(
        self, state: TrainState, batch: Sequence[Rewarded]
    ) -> tuple[TrainState, list[Sample], Metrics]:
        gamma, batch = self.settings.gamma, [each for each in batch if each.pieces]
        if not batch:
            return state, [], {}
        # With lambda 1 the values cancel, which leaves the discounted reward.
        returns = [
            gae(np.zeros(len(m := _mask(t))), m, t.reward, gamma=gamma, lam=1) for t in batch
        ]
        fitted, reports = _spread(batch, returns), []
        for _ in range(self.settings.critic_updates):
            state, report = self.learner.update(state, fitted)
            reports.append(report)
        values = self._values(state, batch)
        advantages = [
            gae(v, _mask(t), t.reward, gamma=gamma, lam=length_lambda(len(v), self.settings.alpha))
            for t, v in zip(batch, values, strict=True)
        ]
        targets = np.concatenate(returns)[np.concatenate(list(map(_mask, batch)))]
        # From the first update's forward pass, when the batch is still new to the critic.
        before = {name: total / len(targets) for name, total in reports[0].items()}
        missed = before["squared_errors"] - before["errors"] ** 2
        metrics = {
            "critic/loss": reports[0]["loss"],
            "critic/explained_variance": float(1 - missed / targets.var())
            if np.ptp(targets)
            else 0.0,
            "critic/value": before["values"],
        }
        # A critic that has diverged is caught by the policy's guard against non-finite gradients.
        return (
            state,
            _spread(batch, advantages),
            {k: v for k, v in metrics.items() if np.isfinite(v)},
        )

    def _values(self, state: TrainState, batch: Sequence[Rewarded]) -> list[np.ndarray]:
        found = iter(self.learner.predict(state.params, _spread(batch)))
        return [np.concatenate([next(found) for _ in each.pieces]) for each in batch]


def _mask(trajectory: Rewarded) -> np.ndarray:
    return np.concatenate([piece.mask for piece in trajectory.pieces]).astype(bool)


def _spread(batch: Sequence[Rewarded], per_token: Sequence[np.ndarray] = ()) -> list[Sample]:
    """Every piece, with its share of its trajectory's numbers as `advantage`."""
    samples = []
    for number, trajectory in enumerate(batch):
        start = 0
        for piece in trajectory.pieces:
            end = start + len(piece.token_ids)
            share = per_token[number][start:end].tolist() if per_token else 0.0
            samples.append(replace(piece, group=number, advantage=share))
            start = end
    return samples


def lag_metrics(lags: Sequence[int], most: int) -> Metrics:
    histogram = {f"staleness/lag_{lag}": float(lags.count(lag)) for lag in range(min(most, 16) + 1)}
    return histogram | {"staleness/max": max(lags), "staleness/mean": float(np.mean(lags))}


MOST_UNSCORED_BATCHES = 20


class ServedSao(ServedRecipe):
    """A report's score is the reward of the chats that it names."""

    def __init__(self, parts: Parts, records: Records) -> None:
        super().__init__(parts, records)
        self.batch_size, self.max_staleness = (
            self.config.rollout.prompts,
            self.config.sao.max_staleness,
        )
        self._critic = Critic(parts)
        self.auxiliary = {"critic": self._critic.learner}

    def link(self, scenario: str) -> None:
        for report in waiting(self.records, scenario):
            if "request" not in report.content and (chats := chats_of(self.records, report)):
                self.records.advance(scenario, {report.id: self._status(report, chats)})
        # A chat may have been deleted since its report was queued.
        for report in self.records.with_status(scenario, Status.QUEUED, limit=self.batch_size * 64):
            chats_of(self.records, report)

    def _status(self, report: Record, chats: Sequence[Record]) -> tuple[Status, Json]:
        if report.content["score"] is None:
            return Status.UNSCORED, {}
        if any(
            chat.status == Status.INCOMPLETE or not chat.content.get("training") for chat in chats
        ):
            return Status.INCOMPLETE, {}
        if any(chat.trained for chat in chats):
            return Status.RETRY, {}
        longest = max(len(piece.prompt_ids) + len(piece.token_ids) for piece in _pieces(chats))
        if longest > self.config.online.max_tokens:
            return Status.TOO_LONG, {}
        return Status.QUEUED, {
            "reward": report.content["score"],
            "version": min(c.version for c in chats),
        }

    @hosts.on_leader
    def _chats(self, batch: Sequence[Record]) -> list[list[Record]]:
        return [chats_of(self.records, report) for report in batch]

    def sample(
        self,
        batch: Sequence[Record],
        step: int,
        policy: Scorer,
        auxiliary: Mapping[str, TrainState],
    ) -> Update:
        chats = self._chats(batch)
        trajectories = [
            Rewarded(_pieces(own), report.notes["reward"])
            for report, own in zip(batch, chats, strict=True)
        ]
        state, samples, metrics = self._critic(auxiliary["critic"], trajectories)
        lengths = [sum(sum(piece.mask) for piece in each.pieces) for each in trajectories]
        metrics["reward/mean"] = float(np.mean([each.reward for each in trajectories]))
        metrics["length/mean"] = float(np.mean(lengths))
        is_warm, read = step > self.config.sao.critic_warmup, [c.id for own in chats for c in own]
        return Update(samples if is_warm else [], metrics, {"critic": state}, read)


def _pieces(chats: Sequence[Record]) -> list[Sample]:
    fields = Sampled.__dataclass_fields__
    return join_turns(
        [Sampled(**{k: chat.content["training"][k] for k in fields}) for chat in chats]
    )


class Queued(NamedTuple):
    place: int  # In the stream of prompts.
    version: int
    trajectory: Trajectory


class Taken(NamedTuple):
    batch: list[Queued]
    cursor: int
    stale: int
    unscored: int


class Sao(WeightRecipe):
    """Under `run`, rollouts go on in the engine while the learner takes whichever have finished."""

    keys = {
        # A batch is rollout.prompts rollouts.
        "sao.in_flight": 0,  # Rollouts that are running or queued. 0 is two batches.
        "sao.max_staleness": 4,  # Updates since a rollout began. Under `serve`, releases.
        "sao.critic_warmup": 10,  # Batches that train the critic alone.
        "sao.critic_updates": 2,  # For each batch.
        "sao.critic_learning_rate": 5e-6,
        "sao.gamma": 1.0,
        "sao.alpha": 1.5,  # GAE's lambda is 1 - 1 / (alpha * length).
    }
    positive = ("sao.critic_updates", "sao.alpha")
    is_asynchronous = True
    served = ServedSao

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        sees_lag = loss_name(config) in ("window", "none") or ":" in config.loss.function
        refuse(
            (
                not (sees_lag or config.loss.old_logp == "sampler"),
                "SAO's rollouts come from older weights, so its ratio must be against the sampler. "
                "Set loss.ratio=window.",
            ),
            (
                0 < config.sao.in_flight < config.rollout.prompts,
                f"sao.in_flight must hold a batch of rollout.prompts={config.rollout.prompts}.",
            ),
            (config.sao.gamma > 1, "sao.gamma may not exceed 1."),
        )

    @classmethod
    def build(cls, parts: Parts) -> Self:
        return cls(parts)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.config, parts.prompts, parts.rollouts)
        self._critic = critic = Critic(parts)
        self._state = critic.learner.init(critic.learner.first)
        self._in_flight = self.config.sao.in_flight or 2 * self.config.rollout.prompts
        self._pool = ThreadPoolExecutor(self._in_flight, "rollout")
        self._arrivals: queue.SimpleQueue[Future[Queued]] = queue.SimpleQueue()
        self._running: set[int] = set()
        self._unstarted: list[int] = []  # Those that a restart cut short.
        self._queue: list[Queued] = []
        self._recalled: set[int] = (
            set()
        )  # Those that were drawn before it, perhaps on other devices.
        self._cursor = self._version = self._batches = 0

    def sample(self, weights: Weights, cursor: int) -> Batch:
        config, started, rollouts = self.config, time.perf_counter(), self.rollouts
        agent = rollouts.agent(
            rollouts.engine().holding(weights), sampling_settings(config.sampling)
        )
        batch, cursor, stale, unscored = self._next_batch(agent)
        if not self._version:  # Later, an equal version may have been rolled back to other weights.
            own = (each for each in batch if each.place not in self._recalled)
            rollouts.note_fresh(weights, (each.trajectory for each in own))
        groups = [Group(self._prompt(each.place), [each.trajectory]) for each in batch]
        metrics = describe(groups, time.perf_counter() - started)
        del metrics["groups/no_spread"]
        rewarded = [Rewarded(t.samples(), t.reward or 0.0) for _, _, t in batch]
        self._state, samples, fit = self._critic(self._state, rewarded)
        self._batches += 1
        lags = lag_metrics([self._version - f.version for f in batch], config.sao.max_staleness)
        pieces = (piece for each in rewarded for piece in each.pieces)
        metrics["critic/tokens"] = sum(len(p.prompt_ids) + len(p.token_ids) for p in pieces)
        metrics |= fit | lags | {"staleness/dropped": stale, "reward/unscored": unscored}
        is_warm = self._batches > config.sao.critic_warmup
        return Batch(samples if is_warm else [], groups, cursor, metrics)

    @hosts.on_leader
    def _next_batch(self, agent: LiveAgent) -> Taken:
        size, most = self.config.rollout.prompts, self.config.sao.max_staleness
        stale = unscored = 0
        while True:
            fresh = [each for each in self._queue if self._version - each.version <= most]
            stale += len(self._queue) - len(fresh)
            self._queue = [each for each in fresh if each.trajectory.reward is not None]
            unscored += len(fresh) - len(self._queue)
            if len(self._queue) >= size:
                break
            if unscored > MOST_UNSCORED_BATCHES * size:
                raise RunError(f"reward={self.config.reward} left {unscored} rollouts unscored.")
            self._top_up(agent)
            self._take(self._arrivals.get())
        batch, self._queue = self._queue[:size], self._queue[size:]
        self._top_up(agent)  # These are drawn during the update.
        return Taken(batch, self._cursor, stale, unscored)

    def _top_up(self, agent: LiveAgent) -> None:
        """The queue counts too, or a slow learner would let it grow stale without bound."""

        def run(place: int, version: int) -> Queued:
            task, seed = self._prompt(place).task, self.rollouts.seed_at(Stream.ROLLOUT, place)
            return Queued(place, version, self.rollouts.one(agent, task, seed))

        while len(self._running) + len(self._queue) < self._in_flight:
            place = self._unstarted.pop(0) if self._unstarted else self._cursor
            self._cursor = max(self._cursor, place + 1)
            self._running.add(place)
            self._pool.submit(run, place, self._version).add_done_callback(self._arrivals.put)

    def _take(self, arrival: Future[Queued]) -> None:
        self._queue.append(finished := arrival.result())
        self._running.remove(finished.place)

    def _prompt(self, place: int) -> Prompt:
        return shuffled_slice(self.prompts, self.config.seed, place, 1)[0]

    def note_updates(self, count: int) -> None:
        self._version += count

    def remember(self) -> Memory:
        for arrival in [self._arrivals.get() for _ in range(self._arrivals.qsize())]:
            if arrival.exception():
                self._arrivals.put(arrival)  # The next step raises it.
            else:
                self._take(arrival)
        waiting = [(at, version, asdict(replace(t, task=None))) for at, version, t in self._queue]
        notes = {"format_version": 2, "version": self._version, "batches": self._batches}
        unfinished = sorted([*self._running, *self._unstarted])
        return Memory(
            notes | {"cursor": self._cursor, "queue": waiting, "unfinished": unfinished},
            self._state,
        )

    def recall(self, memory: Memory) -> None:
        notes, self._state = memory
        notes = notes if "format_version" in notes else _upgraded(notes)
        self._cursor, self._version = notes["cursor"], notes["version"]
        self._batches, self._unstarted = notes["batches"], notes["unfinished"]
        self._queue = hosts.rebuilt(list[Queued], notes["queue"])
        self._recalled = {each.place for each in self._queue}

    def auxiliary_models(self) -> dict[str, Weights]:
        return {"critic": self._state.params}

    @hosts.on_leader
    def settle(self) -> None:
        while self._running:
            self._take(self._arrivals.get())

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    @classmethod
    def group_size(cls, config: ConfigDict) -> int:
        return 1

    @classmethod
    def tasks_for_step(cls, config: ConfigDict, is_first: bool) -> int:
        """The first also fills the queue."""
        batch = config.rollout.prompts
        return batch + is_first * (config.sao.in_flight or 2 * batch)

    @classmethod
    def has_auxiliary_model(cls, config: ConfigDict) -> bool:
        return True


def _upgraded(notes: Json) -> Json:
    """Format version 1 queued joined samples. Each run of trained tokens in them was one turn."""

    def turns(piece: Json) -> Iterator[Sampled]:
        tokens, edges = piece["token_ids"], np.flatnonzero(np.diff([0, *piece["loss_mask"], 0]))
        for start, end in edges.reshape(-1, 2).tolist():
            drawn = tokens[start:end], piece["behaviour_logp"][start:end]
            yield Sampled(
                piece["prompt_ids"] + tokens[:start], *drawn, piece["temperature"], 1.0, 0
            )

    def trajectory(said: Json, reward: float | None, pieces: list[Json]) -> Trajectory:
        ending = "length" if said["finish_reason"] == "length" else "answer"
        own: Json = {
            "turns": [t for p in pieces for t in turns(p)],
            "completion_tokens": len(said["token_ids"]),
        }
        return Trajectory("", said["text"], reward, end_reason=ending, **own)

    waiting = [(place, version, trajectory(*rest)) for place, version, *rest in notes["queue"]]
    return notes | {"cursor": notes["dealt"], "queue": waiting}
