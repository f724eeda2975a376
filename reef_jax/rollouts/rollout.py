"""The one way to run a task. Training, search, the gate and `eval` all call `rollout`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.core import hosts, preemption
from reef_jax.core.config import with_overrides
from reef_jax.core.endpoint import ChatReply, Endpoint, Json, in_parallel
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import (
    Checked,
    Completion,
    Group,
    Message,
    Metrics,
    Outcome,
    Prompt,
    Request,
    Sampled,
    SamplingSettings,
    Stream,
    Task,
    Trajectory,
    seed_for,
)
from reef_jax.core.reply_format import ReplyFormat, as_reply
from reef_jax.judging.gate import MOST_DROPPED
from reef_jax.rollouts.agent import ToolAgent
from reef_jax.rollouts.environments import Environment, ScorerError, starting_files
from reef_jax.rollouts.episodes import ANSWERED, Agent, Episode, Log, Replied, ignore
from reef_jax.rollouts.harness import Harness, read_harness
from reef_jax.rollouts.outside import OutsideAgent
from reef_jax.sandbox import Sandbox, scratch_folder
from reef_jax.store.trees import write_folder
from reef_jax.tasks.rewards import Case

if TYPE_CHECKING:
    from reef_jax.model.policy import Weights
    from reef_jax.sampling.local_endpoint import LocalEndpoint
    from reef_jax.sampling.sampler import Pipeline, Sampler

logger = logging.getLogger(__name__)

Tree = Mapping[str, str]
LiveAgent = ToolAgent | OutsideAgent
NO_LIMIT = 1e9  # Seconds.


def rollout(
    agent: Agent,
    env: Environment,
    task: Task,
    seed: int = 0,
    *,
    log: Log = ignore,
    workspace: Path | None = None,
) -> Trajectory:
    """A fault of the infrastructure is an exception, and never a reward."""
    episodes, outcomes, replies = list[Episode](), list[Outcome](), list[ChatReply]()
    with contextlib.ExitStack() as stack:
        if not workspace and (task.columns.get("checker") or not isinstance(agent, Replied)):
            write_folder(workspace := stack.enter_context(scratch_folder()), starting_files(task))
        workspace, instance = workspace or Path(), stack.enter_context(env.start(task))
        asked = (messages := instance.reset())[-1]
        if agent.harness.files:
            messages[-1] = {**asked, "content": agent.harness.expand(asked["content"])}
        if instance.tools and isinstance(agent, ToolAgent):
            agent = replace(agent, extra_tools=[*agent.extra_tools, *instance.tools])
        given = len(messages)
        while True:
            turn_seed = seed + len(replies)
            last = agent.run(
                messages, workspace, seed=turn_seed, log=log, verifier=env.verifier(task)
            )
            episodes.append(last)
            replies += last.replies
            said = last.messages or [{"role": "assistant", "content": last.answer}] * bool(
                last.answer
            )
            if last.end_reason not in ANSWERED:
                outcomes += instance.give_up()
                break
            outcomes.append(outcome := instance.step(last.answer))
            if outcome.done or len(outcomes) == env.config.rollout.max_turns:
                break
            messages = [*messages, *said, *cast(Sequence[Message], outcome.observation)]
        turns = [reply.sampled for reply in replies if reply.sampled]
        drawn = [token for turn in turns for token in turn.token_ids]
        case = Case(task, last.response, [*messages[given:], *said[:-1]], drawn, instance.own)
        reward, feedback, parts = env.score(case, last, workspace, outcomes)
    whole = [*(last.opening or messages), *said]
    is_unfinished = last.end_reason == "answer" and not outcomes[-1].done
    return Trajectory(
        prompt=asked["content"],
        answer=last.answer,
        reward=reward,
        feedback=feedback,
        messages=whole,
        skills_read=list(dict.fromkeys(name for each in episodes for name in each.skills_read)),
        end_reason="max_turns" if is_unfinished else last.end_reason,
        calls=len(replies),
        prompt_tokens=sum(reply.prompt_tokens for reply in replies),
        completion_tokens=sum(reply.completion_tokens for reply in replies),
        task=task,
        opening=len(episodes[0].opening) or given,
        response=last.response,
        rewards=parts,
        turns=turns,
        release=replies[-1].release if replies else None,
    )


def make_agent(config: ConfigDict, endpoint: Endpoint, harness: Harness) -> LiveAgent:
    if config.agent.command:
        return OutsideAgent(config, harness, endpoint)
    return ToolAgent(config, endpoint, harness)


def overflowed(trajectory: Trajectory) -> bool:
    """Its very first prompt left no room for a reply, so the model did nothing."""
    return trajectory.end_reason == "context" and not trajectory.calls


def no_room(config: ConfigDict, place: str, cause: str) -> UserError:
    return UserError(
        f"{place}: sampling.max_new_tokens={config.sampling.max_new_tokens} does not fit in the "
        f"context after the prompt. Lower it, or raise server.context. {cause}".strip()
    )


class Job(NamedTuple):
    tree: Tree
    task: Task
    draw: str  # With the task, it decides the random numbers, which are the same for every tree.


@dataclass(frozen=True)
class Runner:
    """Rollouts under many harnesses, on one endpoint: for a search."""

    config: ConfigDict
    endpoint: Endpoint
    env: Environment

    def __call__(self, jobs: Sequence[Job], env: Environment | None = None) -> list[Trajectory]:
        """A fault of the infrastructure leaves an episode unscored. Too many are an error."""
        done, faults = list[Trajectory](), list[str]()
        run = functools.partial(self._run, env or self.env)
        with contextlib.closing(in_parallel(run, jobs, self.config.search.parallel)) as running:
            for trajectory in tqdm(running, "Episodes", len(jobs), leave=False, disable=None):
                done.append(trajectory)
                faults += [trajectory.feedback] * (trajectory.end_reason == "fault")
                if len(faults) > MOST_DROPPED * len(jobs):
                    raise RunError(
                        f"{len(faults)} of {len(jobs)} episodes could not be run. {faults[0]}"
                    )
        self._check_room([pair for pair in zip(jobs, done, strict=True) if overflowed(pair[1])])
        return done

    def _check_room(self, overflows: Sequence[tuple[Job, Trajectory]]) -> None:
        """A harness that is too long loses. A task that does not fit without one is a mistake."""
        for job, trajectory in overflows[:1]:
            bare = (
                self._run(replace(self.env, grade=lambda *_: (None, "")), job._replace(tree={}))
                if job.tree
                else trajectory
            )
            if overflowed(bare):
                raise no_room(self.config, job.task.origin, trajectory.feedback)
            logger.warning(
                "%d episode(s) score 0, since their harness leaves no room for a reply.",
                len(overflows),
            )

    def _run(self, env: Environment, job: Job) -> Trajectory:
        config, task, harness = self.config, job.task, read_harness(job.tree)
        agent = make_agent(config, self.endpoint, harness)
        hidden = [task.answer] * bool(config.env)  # Its tasks may all have one question.
        seed = seed_for(config.seed, Stream.EPISODE, task.question.strip(), job.draw, *hidden)
        for _ in range(2):
            try:
                return rollout(agent, env, task, seed)
            except ScorerError:
                raise
            except (OSError, RunError) as error:
                preemption.check()  # Or a request to stop would be stored as a fault.
                fault = str(error)
        return Trajectory(task.question.strip(), "", None, fault, end_reason="fault", task=task)


def needs_engine(config: ConfigDict) -> bool:
    """Whether a training rollout is more than one reply to a prompt that is known beforehand."""
    has_own_tools = any(":" in tool for tool in config.agent.tools)
    return bool(config.rollout.agent or config.env or has_own_tools)


@dataclass(frozen=True)
class Rollouts:
    """Groups of rollouts on given weights: for training, and for evaluating it."""

    config: ConfigDict
    env: Environment
    sampler: Sampler
    engine: Callable[[], LocalEndpoint] = NotImplemented  # It is started only if it is needed.
    harness: Harness = field(default_factory=Harness)
    # The `drawn_as` of what was drawn wholly by one set of weights, by the `id` of that set. The
    # loop empties it before each step, and then checks the trainer against it.
    fresh: dict[int, set[int]] = field(default_factory=dict, compare=False)

    def __call__(
        self,
        weights: Weights,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
    ) -> list[Group]:
        """`size` rollouts of each prompt."""
        if not (needs_engine(self.config) or self.harness.files):
            return self.start(self.sampler.pipeline(), prompts, size, settings, seed)(weights)
        agent = self.agent(self.engine().holding(weights), settings)
        places = itertools.product(enumerate(prompts), range(size))
        flat = self.run(agent, [(p.task, self.seed_at(*seed, at, n)) for (at, p), n in places])
        self.note_fresh(weights, flat)
        return _grouped(prompts, flat, size)

    def start(
        self,
        pipeline: Pipeline,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
    ) -> Callable[[Weights], list[Group]]:
        """Queues single replies, which are scored as they end. Call the result to finish them."""
        asked, replies = _requests(prompts, size, settings, seed), dict[int, ChatReply]()
        scores = hosts.SharedWork(
            lambda places: self._scored([(asked[at][0], replies[at]) for at in places])
        )
        is_early = not (self.env.reward and self.env.reward.needs_whole_batch)

        def on_done(at: int, completion: Completion) -> None:
            prompt, request = asked[at]
            replies[at] = as_reply(request, completion, ReplyFormat(prompt.opens_reasoning))
            if is_early:
                scores.begin(at)

        jobs = pipeline.submit([request for _, request in asked], on_done)

        def finish(weights: Weights) -> list[Group]:
            with contextlib.closing(scores):
                pipeline.finish(weights, jobs)
                flat = [
                    replace(
                        each, task=asked[at][0].task, turns=[cast(Sampled, replies[at].sampled)]
                    )
                    for at, each in enumerate(scores.results(len(asked), Trajectory))
                ]
            ages = map(pipeline.age_of, jobs)
            self.note_fresh(
                weights, (each for each, age in zip(flat, ages, strict=True) if not age)
            )
            return _grouped(prompts, flat, size)

        return finish

    def note_fresh(self, weights: Weights, trajectories: Iterable[Trajectory]) -> None:
        drawn = (sample.drawn_as for each in trajectories for sample in each.samples())
        self.fresh.setdefault(id(weights), set()).update(drawn)

    def replies(
        self,
        weights: Weights,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
    ) -> list[ChatReply]:
        """In one batch, which computes each prompt once for its group."""
        asked = _requests(prompts, size, settings, seed)
        drawn = self.sampler.generate(weights, [request for _, request in asked])
        return [
            as_reply(request, done, ReplyFormat(prompt.opens_reasoning))
            for (prompt, request), done in zip(asked, drawn, strict=True)
        ]

    def agent(self, endpoint: Endpoint, settings: SamplingSettings) -> LiveAgent:
        """Without `rollout.agent` it has no built-in tool, so its skills are in its prompt."""
        config, harness = self.config, self.harness
        own: Json = {
            f"sampling.{k}": getattr(settings, k) for k in ("temperature", "max_new_tokens")
        }
        if not config.rollout.agent:
            own["agent.tools"] = [tool for tool in config.agent.tools if ":" in tool]
            own |= {"agent.inline_skills": True, "agent.command": ()}
            if not (own["agent.tools"] or harness.extensions or harness.loop):
                own["agent.timeout"] = NO_LIMIT  # It only waits for the model.
        return make_agent(with_overrides(config, own), endpoint, harness)

    def seed_at(self, *place: int) -> int:
        return seed_for(self.config.seed, Stream.ROLLOUT, str(list(map(int, place))))

    def one(self, agent: LiveAgent, task: Task, seed: int) -> Trajectory:
        if overflowed(trajectory := rollout(agent, self.env, task, seed)):
            raise no_room(agent.config, task.origin, trajectory.feedback)
        return trajectory

    @hosts.on_leader
    def run(
        self, agent: LiveAgent, jobs: Sequence[tuple[Task, int]], workers: int = 0
    ) -> list[Trajectory]:
        """By default twice the slots, which then stay full while some episodes run tools."""
        workers = workers or 2 * self.config.server.slots
        return list(in_parallel(lambda job: self.one(agent, *job), jobs, workers))

    def _scored(self, pairs: Sequence[tuple[Prompt, ChatReply]]) -> list[Trajectory]:
        system, env = self.config.data.system_prompt, self.env

        def one(job: tuple[Prompt, ChatReply, Checked | None]) -> Trajectory:
            done = rollout(Replied(job[1], system), replace(env, known=job[2]), job[0].task)
            return replace(done, task=None, turns=())  # Every host already has these.

        cases = {
            at: Case(prompt.task, reply.response, (), reply.sampled.token_ids)
            for at, (prompt, reply) in enumerate(pairs)
            if env.reward and reply.sampled and not prompt.task.columns.get("checker")
        }
        known = dict(zip(cases, env.check_all(list(cases.values())) if cases else (), strict=True))
        jobs = [(*pair, known.get(at)) for at, pair in enumerate(pairs)]
        if len(cases) == len(pairs):
            return list(map(one, jobs))
        return list(in_parallel(one, jobs, Sandbox(self.config.sandbox).workers))


def _requests(
    prompts: Sequence[Prompt], size: int, settings: SamplingSettings, seed: tuple[int, ...]
) -> list[tuple[Prompt, Request]]:
    return [
        (prompt, Request(prompt.ids, settings, (*seed, at, member)))
        for at, prompt in enumerate(prompts)
        for member in range(size)
    ]


def _grouped(prompts: Sequence[Prompt], flat: Sequence[Trajectory], size: int) -> list[Group]:
    return [Group(p, flat[at * size : (at + 1) * size]) for at, p in enumerate(prompts)]


def describe(groups: Sequence[Group], seconds: float) -> Metrics:
    """Rewards are the verifier's, before any shaping or shuffling."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    scored = [each.reward for each in trajectories if each.reward is not None]
    lengths = [len(each.token_ids) for each in trajectories]
    rewards = {"reward/mean": np.mean(scored), "reward/std": np.std(scored)} if scored else {}
    metrics: dict[str, Any] = rewards | {
        **reward_parts(trajectories),
        "reward/unscored": len(trajectories) - len(scored),
        "length/mean": np.mean(lengths),
        "length/truncated": np.mean([each.is_truncated for each in trajectories]),
        "groups/no_spread": np.mean([len({*group.rewards} - {None}) < 2 for group in groups]),
        "tokens/sampled": sum(lengths),
        "time/sample": seconds,
        "speed/sampled_tokens_per_s": sum(lengths) / seconds,
    }
    return {name: float(value) for name, value in metrics.items()}


def reward_parts(trajectories: Iterable[Trajectory]) -> Metrics:
    scores = defaultdict[str, list[float]](list)
    for name, score in (part for each in trajectories for part in each.rewards.items()):
        scores[name] += [] if score is None else [score]
    return {f"reward/{name}/mean": float(np.mean(own)) for name, own in scores.items() if own}
