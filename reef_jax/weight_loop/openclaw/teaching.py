"""Judged turns to samples: the reward as it is, and a pull towards the frozen model given a hint.

A turn with no hint is pulled towards the frozen model on the same prompt, which anchors the policy.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.chat import Chat
from reef_jax.core.endpoint import Scorer
from reef_jax.core.errors import ContextError
from reef_jax.core.records import Message, Metrics, Sample
from reef_jax.learning.advantages import select_topk, token_advantages
from reef_jax.learning.scorer import query_for
from reef_jax.store.records import Record

HINT_LABEL = "\n\nA hint for your reply: "


def with_hint(messages: Sequence[Message], hint: str) -> list[Message]:
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    last = users[-1] if users else len(messages) - 1
    hinted = {**messages[last], "content": messages[last]["content"] + HINT_LABEL + hint}
    return [*messages[:last], hinted, *messages[last + 1 :]]


@dataclass(frozen=True)
class Teaching:
    settings: ConfigDict
    chat: Chat
    frozen: Scorer
    context: int

    def samples(self, turns: Sequence[Record], policy: Scorer) -> tuple[list[Sample], Metrics]:
        """Rewards are not centred: a batch that is all -1 still teaches."""
        rewards = np.array([turn.notes["reward"] for turn in turns])
        samples = [self._sample(at, turn) for at, turn in enumerate(turns)]
        metrics = {
            "reward/mean": rewards.mean(),
            "reward/positive": np.mean(rewards > 0),
            "reward/negative": np.mean(rewards < 0),
            "length/mean": np.mean([len(sample.token_ids) for sample in samples]),
        }
        if self.settings.teacher_weight:
            hinted = [self._hinted_prompts(turn) for turn in turns]
            teach = self._by_top_k if self.settings.teaching == "topk" else self._by_token
            samples, gaps = teach(samples, hinted, policy)
            metrics["teacher/hinted"] = np.mean([bool(prompts) for prompts in hinted])
            metrics["teacher/gap"] = np.abs(np.concatenate(gaps)).mean()
        return samples, {name: float(value) for name, value in metrics.items()}

    def _sample(self, group: int, turn: Record) -> Sample:
        sampled = turn.content["training"]
        return Sample(
            group=group,
            prompt_ids=tuple(sampled["prompt_ids"]),
            token_ids=tuple(sampled["token_ids"]),
            behaviour_logp=tuple(sampled["logprobs"]),
            temperature=sampled["temperature"] or 1.0,
            advantage=self.settings.reward_weight * turn.notes["reward"],
        )

    def _hinted_prompts(self, turn: Record) -> list[tuple[int, ...]]:
        """Shortest hint first. One that does not fit the context is dropped, not cut."""
        request, prompts = turn.content["request"], []
        room = self.context - len(turn.content["training"]["token_ids"])
        for hint in turn.notes["hints"]:
            with contextlib.suppress(ContextError):
                parts = with_hint(request["messages"], hint), request["tools"], request["options"]
                prompts.append(self.chat.encode(*parts, max_tokens=room))
        return prompts

    def _by_top_k(
        self, samples: list[Sample], hinted: list[list[tuple[int, ...]]], policy: Scorer
    ) -> tuple[list[Sample], list[np.ndarray]]:
        settings, taught, gaps = self.settings, [], []
        own = policy([query_for(sample) for sample in samples], settings.top_k)
        queries = [
            [query_for(sample, prompt, scores.top_ids) for prompt in prompts or [()]]
            for sample, prompts, scores in zip(samples, hinted, own, strict=True)
        ]
        answers = iter(self.frozen([query for each in queries for query in each], settings.top_k))
        for sample, scores, asked in zip(samples, own, queries, strict=True):
            teachers = [next(answers) for _ in asked]
            chosen, advantages = select_topk(
                scores,
                teachers,
                diff_clip=settings.diff_clip,
                selection=settings.selection,
                subset=settings.subset,
            )
            weighted = settings.teacher_weight * advantages
            taught.append(
                dataclasses.replace(sample, topk_ids=scores.top_ids, topk_advantages=weighted)
            )
            followed = np.stack([teacher.logp for teacher in teachers])[chosen, range(len(chosen))]
            gaps.append(followed - scores.logp)
        return taught, gaps

    def _by_token(
        self, samples: list[Sample], hinted: list[list[tuple[int, ...]]], policy: Scorer
    ) -> tuple[list[Sample], list[np.ndarray]]:
        """The longest hint teaches, and a turn without one has no teacher."""
        taught, gaps = list(samples), [np.zeros(len(sample.token_ids)) for sample in samples]
        for at in (at for at, prompts in enumerate(hinted) if prompts):
            sample = samples[at]
            [own], [teacher] = (
                policy([query_for(sample)]),
                self.frozen([query_for(sample, hinted[at][-1])]),
            )
            advantages = token_advantages(
                sample.advantage,
                teacher.logp,
                own.logp,
                teacher_weight=self.settings.teacher_weight,
            )
            taught[at] = dataclasses.replace(sample, advantage=advantages.tolist())
            gaps[at] = teacher.logp - own.logp
        return taught, gaps
