"""Rollouts through the engine: each runs by itself, and may be a whole episode of the agent."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from ml_collections import ConfigDict

from reef_jax.agent.harness import Harness
from reef_jax.agent.loop import ToolAgent
from reef_jax.core.config import with_overrides
from reef_jax.core.endpoint import ChatReply, ChatRequest
from reef_jax.core.records import (
    Completion,
    Prompt,
    Sample,
    SamplingSettings,
    Stream,
    Task,
    seed_for,
)
from reef_jax.learning.turns import join_turns
from reef_jax.model.decoder import Weights
from reef_jax.sampling.local_endpoint import LocalEndpoint
from reef_jax.sandbox.processes import scratch_folder
from reef_jax.tasks.rewards import Reward
from reef_jax.weight_loop.rollouts import Group


class Rollout(NamedTuple):
    completion: Completion  # All that the model drew, and its final answer.
    reward: float | None
    pieces: list[Sample]


@dataclass(frozen=True)
class EngineRollouts:
    config: ConfigDict
    endpoint: LocalEndpoint
    reward: Reward
    harness: Harness

    def __call__(
        self,
        weights: Weights,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
    ) -> list[Group]:
        one = self.holding(weights, settings.temperature, settings.max_new_tokens).one
        # Twice the slots, so that they stay full while some episodes run their tools.
        pool = ThreadPoolExecutor(2 * self.config.server.slots, "rollout")
        with contextlib.ExitStack() as stack:
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            running = [
                [pool.submit(one, prompt.task, (*seed, place, member)) for member in range(size)]
                for place, prompt in enumerate(prompts)
            ]
            return [
                Group(prompt, *map(list, zip(*(each.result() for each in group), strict=True)))
                for prompt, group in zip(prompts, running, strict=True)
            ]

    def holding(self, weights: Weights, temperature: float, limit: int = 0) -> "EngineRollouts":
        endpoint, own = self.endpoint.holding(weights), self.config.sampling.max_new_tokens
        if limit not in (0, own):
            defaults = dataclasses.replace(endpoint.defaults, max_new_tokens=limit)
            endpoint = dataclasses.replace(endpoint, defaults=defaults)
        changes = {"sampling.temperature": temperature, "sampling.max_new_tokens": limit or own}
        config = with_overrides(self.config, changes)
        return dataclasses.replace(self, config=config, endpoint=endpoint)

    def one(self, task: Task, place: tuple[int, ...]) -> Rollout:
        config, prompt = self.config, Prompt(task, ())
        seed = seed_for(config.seed, Stream.ROLLOUT, str(list(map(int, place))))
        if not config.rollout.agent:
            messages = task.messages(config.data.system_prompt)
            request = ChatRequest(messages, temperature=config.sampling.temperature, seed=seed)
            reply = self.endpoint.submit(request).result()
            return _rollout([reply], reply.text, self.reward(prompt, reply.text))
        with scratch_folder() as workspace:
            episode = ToolAgent(config, self.endpoint, self.harness).run(
                task.messages(),
                workspace,
                seed=seed,
                log=lambda event: None,
                verifier=functools.partial(self.reward.check, prompt),
            )
        has_answer = episode.end_reason in ("answer", "length")
        reward = self.reward(prompt, episode.answer) if has_answer else 0.0
        if episode.end_reason == "timeout":  # Its time went on waiting for the engine, too.
            reward = None
        return _rollout(
            episode.replies, episode.answer, reward, is_cut=episode.end_reason != "answer"
        )


def _rollout(
    replies: Sequence[ChatReply], answer: str, reward: float | None, *, is_cut: bool | None = None
) -> Rollout:
    turns = [reply.sampled for reply in replies if reply.sampled]
    is_cut = replies[-1].finish_reason == "length" if is_cut is None else is_cut
    tokens = tuple(token for turn in turns for token in turn.token_ids)
    logprobs = tuple(logprob for turn in turns for logprob in turn.logprobs)
    completion = Completion(tokens, logprobs, answer, "length" if is_cut else "stop")
    return Rollout(completion, reward, join_turns(turns))
