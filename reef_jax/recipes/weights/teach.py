"""On-policy distillation: the student samples, and a teacher scores those same tokens.

The teacher is a larger model (OPD), or the starting model shown a demonstration (SDFT), or a slow
copy of the student shown a right reply from the same group (SDPO).
"""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from ml_collections import ConfigDict

from reef_jax.agent.building import has_episodes
from reef_jax.core import images
from reef_jax.core.endpoint import Query, Scorer, Scores, query_for
from reef_jax.core.errors import ContextError, UserError
from reef_jax.core.model_input import ModelInput
from reef_jax.core.records import Group, Sample, Stream, Trajectory, Weights, last_request
from reef_jax.learning.advantages import divergence_advantages, shuffled
from reef_jax.recipes.base import refuse
from reef_jax.recipes.weights.base import Batch, Memory, Needs, WeightRecipe
from reef_jax.rollouts.curves import describe
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.conversations import demonstration
from reef_jax.tasks.splits import Splits

if TYPE_CHECKING:
    from reef_jax.resources.run_models import RunModels

Taught = tuple[Sample, ModelInput | None]  # With the prompt that its teacher reads.


class Teach(WeightRecipe):
    """On-policy distillation from the teacher that `teacher.kind` names."""

    keys = {
        "teacher.kind": "model",  # Who teaches: model, demonstration or peer.
        "teacher.model": "",  # For model: a hub id, a folder or a run, with the policy's tokenizer.
        # sampled is the reverse KL at the sampled token. forward, reverse and js are over the
        # likeliest tokens, the teacher's for forward and else the student's, and one bucket.
        "teacher.divergence": "sampled",
        "teacher.top_k": 100,  # How many likeliest tokens forward, reverse and js are over.
        "teacher.importance_cap": 2.0,  # For forward, reverse and js, it caps the importance ratio.
        "teacher.follow": 0.0,  # How far the teacher moves towards the student at each step.
        # What the teacher is shown, for demonstration and peer.
        "teacher.prompt": "{question}\n\nA right reply is:\n{reply}\n\nNow write your own reply.",
    }
    group_keys = ("rollout.shuffle_rewards",)
    positive = ("teacher.top_k", "teacher.importance_cap")
    choices = {
        "teacher.kind": ("model", "demonstration", "peer"),
        "teacher.divergence": ("sampled", "forward", "reverse", "js"),
    }

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        teacher = config.teacher
        is_other = config.teacher.kind == "model"
        refuse(
            (is_other != bool(teacher.model), "teacher.model and teacher.kind=model go together."),
            (is_other and teacher.follow, "Another model cannot follow. Set teacher.follow=0."),
            (
                config.rollout.max_staleness,
                "A teacher corrects the student's present weights. Set rollout.max_staleness=0.",
            ),
            (teacher.follow > 1, f"teacher.follow={teacher.follow} may not exceed 1."),
            (
                not all(field in teacher.prompt for field in ("{question}", "{reply}")),
                "teacher.prompt must hold {question} and {reply}.",
            ),
            (
                not is_other and has_episodes(config),
                f"teacher.kind={teacher.kind} shows one reply, so it takes no env and no tools.",
            ),
            (
                teacher.kind == "peer" and config.rollout.group_size < 2,
                "teacher.kind=peer needs a rollout.group_size of 2 or more.",
            ),
            (
                teacher.kind != "peer" and config.rollout.shuffle_rewards,
                f"teacher.kind={teacher.kind} reads no reward. Unset rollout.shuffle_rewards.",
            ),
            (
                teacher.divergence != "sampled"
                and config.train.epochs * config.train.minibatches > 1,
                f"teacher.divergence={teacher.divergence} takes one update on each batch. Set "
                "train.epochs and train.minibatches to 1.",
            ),
        )

    @classmethod
    def needs(cls, config: ConfigDict) -> Needs:
        return super().needs(config)._replace(reward=config.teacher.kind == "peer")

    def setup(self, models: "RunModels", splits: Splits, run: RunDirectory) -> None:
        teacher = self.config.teacher
        self._models = models
        if teacher.kind == "demonstration":
            for task in splits.train:
                demonstration(task)
        self._other = models.frozen_scorer("teacher") if teacher.model else None
        # The tensors in which the teacher differs from the student.
        self._own = {} if self._other else dict(models.starting_weights)
        if self.config.model.lora_rank:
            self._own = {name: own for name, own in self._own.items() if name not in models.base}

    def sample(self, weights: Weights, cursor: int) -> Batch:
        started = time.perf_counter()
        rate = self.config.teacher.follow
        own = self._own
        groups = self.draw(weights, cursor)
        metrics = describe(groups, time.perf_counter() - started)
        if rate:
            own = {name: old + rate * (weights[name] - old) for name, old in own.items()}
        taught = []
        for number, right in enumerate(self._right_replies(groups, cursor)):
            taught += self._taught(number, groups[number], right)
        teacher = self._other or self._models.scorer(weights | own)
        samples: list[Sample] = []
        gaps: list[np.ndarray] = []
        if taught:
            samples, gaps = self._advantages(self._models.scorer(weights), teacher, taught)
        metrics["teacher/replies"] = len({id(sample.source) for sample in samples})
        if samples:
            trained = [gap[list(s.mask)] for s, gap in zip(samples, gaps, strict=True)]
            metrics["loss"] = metrics["teacher/divergence"] = np.concatenate(trained).mean()
        self._own = own
        return Batch(samples, groups, cursor + len(groups), metrics)

    def _right_replies(self, groups: Sequence[Group], cursor: int) -> Iterator[list[Trajectory]]:
        """Each group's right replies, whole ones first. The control takes as many at random.

        It shuffles over the whole batch. Within a group, a peer taken at random would still be
        right more often than by chance, since only groups with a right reply are taught.
        """
        rewards = [reward for group in groups for reward in group.rewards]
        if self.config.rollout.shuffle_rewards:
            shuffler = np.random.default_rng([self.config.seed, Stream.REWARD_SHUFFLE, cursor])
            rewards = shuffled(rewards, shuffler)
        least = self.config.eval.pass_reward
        is_right = (reward is not None and reward >= least for reward in rewards)
        for group in groups:
            right = [each for each in group.trajectories if next(is_right)]
            yield sorted(right, key=lambda each: each.is_truncated)

    def _taught(self, number: int, group: Group, right: Sequence[Trajectory]) -> list[Taught]:
        taught = []
        for trajectory in group.trajectories:
            prompt = None
            if not self._other:
                if (reply := self._shown_reply(group, trajectory, right)) is None:
                    continue
                prompt = self._prompt(trajectory, reply, group.prompt.task.origin)
            taught += [(sample, prompt) for sample in trajectory.samples(group=number)]
        return taught

    def _shown_reply(
        self, group: Group, student: Trajectory, right: Sequence[Trajectory]
    ) -> str | None:
        """The reply to show the teacher. It is never the student's own, which it would copy."""
        if self.config.teacher.kind == "demonstration":
            return demonstration(group.prompt.task).messages[-1]["content"]
        return next((peer.answer for peer in right if peer is not student), None)

    def _prompt(self, student: Trajectory, reply: str, origin: str) -> ModelInput:
        assert student.task
        messages = list(student.messages[: student.opening])
        at = last_request(messages)
        question = messages[at]["content"]
        fields: dict[str, images.Content] = {"{question}": question, "{reply}": reply}
        pieces = re.split(r"(\{question\}|\{reply\})", self.config.teacher.prompt)
        content = images.joined(*(fields.get(piece, piece) for piece in pieces))
        messages[at] = {**messages[at], "content": content}
        room = self._models.policy.settings.architecture.context - len(student.token_ids)
        task = student.task
        try:
            return self._models.chat.encode(
                messages, task.tools, task.chat_template_kwargs, max_tokens=room
            )
        except ContextError as error:
            raise UserError(f"{origin}: the teacher's prompt does not fit. {error}") from error

    def _advantages(
        self, student: Scorer, teacher: Scorer, taught: Sequence[Taught]
    ) -> tuple[list[Sample], list[np.ndarray]]:
        """The samples, and the divergence at each of their tokens."""
        settings = self.config.teacher
        samples = [sample for sample, _ in taught]
        asked = [query_for(*each) for each in taught]
        if settings.divergence == "sampled":
            gaps = [s.behaviour_logp - t.logp for s, t in zip(samples, teacher(asked), strict=True)]
            return [replace(s, advantage=-gap) for s, gap in zip(samples, gaps, strict=True)], gaps
        student_queries = [query_for(sample) for sample in samples]
        # One model chooses its top-k tokens, and the other is read at those same tokens.
        is_forward = settings.divergence == "forward"
        if is_forward:
            chosen = teacher(asked, settings.top_k)
            read = student(_at_top_ids(student_queries, chosen))
        else:
            chosen = student(student_queries, settings.top_k)
            read = teacher(_at_top_ids(asked, chosen))
        distilled = []
        gaps = []
        for sample, top, other in zip(samples, chosen, read, strict=True):
            if is_forward:
                gap, advantages = divergence_advantages(other.at_ids, top.top_logp, "forward")
                student_logp = other.logp
            else:
                gap, advantages = divergence_advantages(
                    top.top_logp, other.at_ids, settings.divergence
                )
                student_logp = top.logp
            ratio = np.exp(student_logp - sample.behaviour_logp)
            advantages *= np.minimum(ratio, settings.importance_cap)[:, None]
            distilled.append(replace(sample, topk_ids=top.top_ids, topk_advantages=advantages))
            gaps.append(gap)
        return distilled, gaps

    def remember(self) -> Memory:
        return Memory({}, self._own if self.config.teacher.follow else None)

    def recall(self, memory: Memory) -> None:
        self._own = memory.arrays or self._own


def _at_top_ids(queries: Sequence[Query], chosen: Sequence[Scores]) -> list[Query]:
    """The queries, each asking for the log-probabilities of another model's top-k tokens."""
    return [replace(query, ids=top.top_ids) for query, top in zip(queries, chosen, strict=True)]
