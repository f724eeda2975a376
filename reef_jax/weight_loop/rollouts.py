"""Samples and scores groups of replies, for training and for evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.records import Completion, Prompt, Request, SamplingSettings
from reef_jax.model.policy import Weights
from reef_jax.sampling.sampler import Sampler
from reef_jax.tasks.rewards import Reward


class Group(NamedTuple):
    """The replies to one dealing of a prompt. Two tasks with the same text stay two groups."""

    prompt: Prompt
    completions: list[Completion]
    rewards: list[float | None]


def sampling_settings(sampling: ConfigDict) -> SamplingSettings:
    return SamplingSettings(
        sampling.max_new_tokens,
        sampling.min_new_tokens,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.stop,
    )


@dataclass(frozen=True)
class Rollouts:
    sampler: Sampler
    reward: Reward

    def __call__(
        self,
        weights: Weights,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
    ) -> list[Group]:
        requests = [
            Request(prompt.ids, settings, (*seed, place, member))
            for place, prompt in enumerate(prompts)
            for member in range(size)
        ]
        completions = self.sampler.generate(weights, requests)
        groups = []
        for place, prompt in enumerate(prompts):
            replies = completions[place * size : (place + 1) * size]
            groups.append(Group(prompt, replies, [self.reward(prompt, r.text) for r in replies]))
        return groups
