"""OpenClaw-RL (arXiv:2603.10165): whatever follows a served reply is the evidence about it.

A turn with no hint is pulled towards the frozen model on the same prompt, which anchors the policy.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core import hosts, images
from reef_jax.core.chat import Chat
from reef_jax.core.endpoint import Json, Scorer, query_for
from reef_jax.core.errors import ContextError, UserError
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.model_input import ModelInput
from reef_jax.core.records import Message, Metrics, Sample, Weights
from reef_jax.judging.judges import (
    Exchange,
    Judge,
    LabelJudge,
    Panel,
    Verdict,
    VotingJudge,
    WithHints,
    WithQuotes,
    load_examples,
)
from reef_jax.learning.advantages import select_topk, token_advantages
from reef_jax.recipes.weights.base import Batch, Needs, WeightRecipe
from reef_jax.recipes.weights.intake import Intake, Taken, as_group
from reef_jax.recipes.weights.sessions import Link, Sessions, Turn
from reef_jax.rollouts.reported import ReportedRollouts, reported_trajectory
from reef_jax.store.records import Record, Records, Status
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.splits import Splits

if TYPE_CHECKING:
    from reef_jax.resources.run_models import RunModels

logger = logging.getLogger(__name__)

PAGE = 64  # Records in memory at a time.
HINT_LABEL = "\n\nA hint for your reply: "

Changes = dict[str, tuple[Status, Json]]  # By receipt, a new status and more notes.


class Triage(Intake):
    """Pairs each served turn with what followed it, and has the judge score it by that."""

    learns_from = "inference"

    def __init__(self, online: ConfigDict, records: Records, judge: Judge) -> None:
        super().__init__(records, online.batch_size, online.max_staleness)
        self._online = online
        self._judge = judge
        self._sessions: dict[str, Sessions] = {}

    def link(self, scenario: str) -> None:
        """Pairs each new turn with the turn that it follows."""
        now = time.time()
        # It is removed meanwhile, so after a failed commit it is rebuilt from the database.
        sessions = self._sessions.pop(scenario, None) or self._reopen(scenario)
        for page in self._pages(scenario, Status.NEW):
            changes: Changes = {}
            for record in page:
                if _tags(record).get("turn-type", "").lower() == "side":
                    links = [Link(record.id, Status.SIDE_TURN)]
                else:
                    links = sessions.add(_turn(record))
                changes |= _changes(links)
            self.records.advance(scenario, changes)
        self.records.advance(scenario, _changes(sessions.expire(now)))
        self._sessions[scenario] = sessions

    def judge(self, scenario: str, turns: Sequence[Record]) -> None:
        exchanges = self._exchanges(scenario, turns)
        verdicts = self._judge(list(exchanges.values())) if exchanges else []
        self._record(scenario, dict(zip(exchanges, verdicts, strict=True)))

    def take(self, batch: Sequence[Record]) -> Taken:
        trajectories = (reported_trajectory([turn], turn.notes["reward"], "") for turn in batch)
        return Taken([as_group([each]) for each in trajectories])

    @hosts.on_leader
    def _exchanges(self, scenario: str, turns: Sequence[Record]) -> dict[str, Exchange]:
        """The exchanges to judge, by receipt. A turn that cannot be judged is closed."""
        changes: Changes = {turn.id: (Status.NO_NEXT_TURN, {}) for turn in turns}
        exchanges = {}
        for turn in turns:
            following = self.records.find(turn.notes["followed_by"], scenario)
            sampled = turn.content["training"]
            prompt = ModelInput.from_plain(sampled["prompt_ids"])
            if len(prompt) + len(sampled["token_ids"]) > self._online.max_tokens:
                changes[turn.id] = Status.TOO_LONG, {}
            elif following and following.content:  # Unless it has been deleted.
                next_state = following.content["request"]["messages"][-1]
                exchanges[turn.id] = Exchange(turn.content["response"]["message"], next_state)
        self.records.advance(scenario, {k: v for k, v in changes.items() if k not in exchanges})
        return exchanges

    @hosts.on_leader
    def _record(self, scenario: str, verdicts: Mapping[str, Verdict]) -> None:
        changes: Changes = {}
        for receipt, verdict in verdicts.items():
            notes = {"reward": verdict.reward, "hints": verdict.hints, "judge": verdict.note}
            changes[receipt] = _status_after(verdict), notes
            if verdict.reward is None:
                logger.warning("The judge left %s unscored: %s", receipt, verdict.note)
        self.records.advance(scenario, changes)

    def _reopen(self, scenario: str) -> Sessions:
        sessions = Sessions(ttl=self._online.session_ttl, limit=self._online.max_sessions)
        for page in self._pages(scenario, Status.AWAITING_NEXT):
            for record in page:
                sessions.reopen(_turn(record))
        return sessions

    def _pages(self, scenario: str, status: Status) -> Iterator[list[Record]]:
        after = 0
        while page := self.records.with_status(scenario, status, limit=PAGE, after=after):
            yield page
            if len(page) < PAGE:  # Otherwise steady traffic would keep this going for ever.
                return
            after = page[-1].number


def _tags(record: Record) -> dict[str, str]:
    return record.content["metadata"]["tags"]


def _turn(record: Record) -> Turn:
    messages = record.content["request"]["messages"]
    reply = record.content["response"]["message"]
    return Turn(record.id, record.created, _tags(record).get("session"), messages, reply)


def _changes(outcomes: Sequence[Link]) -> Changes:
    return {
        receipt: (status, {"followed_by": followed_by} if followed_by else {})
        for receipt, status, followed_by in outcomes
    }


def _status_after(verdict: Verdict) -> Status:
    if verdict.reward is None:
        return Status.UNSCORED
    return Status.QUEUED if verdict.reward or verdict.hints else Status.NEUTRAL


def with_hint(messages: Sequence[Message], hint: str) -> list[Message]:
    """Appends a hint to the last user message."""
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    last = users[-1] if users else len(messages) - 1
    hinted = {
        **messages[last],
        "content": images.joined(messages[last]["content"], HINT_LABEL + hint),
    }
    return [*messages[:last], hinted, *messages[last + 1 :]]


@dataclass(frozen=True)
class Teaching:
    """Turns judged turns into samples, with the frozen model, given the hints, as the teacher."""

    settings: ConfigDict
    chat: Chat
    frozen: Scorer
    context: int

    def samples(self, turns: Sequence[Record], policy: Scorer) -> tuple[list[Sample], Metrics]:
        """Builds a batch. Rewards are not centred, so one that is all -1 still has a gradient."""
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
        reward = turn.notes["reward"]
        reward *= self.settings.rejected_weight if reward < 0 else self.settings.approved_weight
        return Sample(
            group=group,
            prompt_ids=ModelInput.from_plain(sampled["prompt_ids"]),
            token_ids=tuple(sampled["token_ids"]),
            behaviour_logp=tuple(sampled["logprobs"]),
            temperature=sampled["temperature"] or 1.0,
            advantage=self.settings.reward_weight * reward,
        )

    def _hinted_prompts(self, turn: Record) -> list[ModelInput]:
        """The teacher's prompts, shortest hint first. One that does not fit is dropped."""
        request = turn.content["request"]
        if request.get("is_plain"):
            return []
        prompts = []
        room = self.context - len(turn.content["training"]["token_ids"])
        for hint in turn.notes["hints"]:
            with contextlib.suppress(ContextError):
                prompt = self.chat.encode(
                    with_hint(request["messages"], hint),
                    request["tools"],
                    request["options"],
                    prefill=request.get("prefill", ""),
                    max_tokens=room,
                    date=request.get("date"),  # The teacher is told the same date as the policy.
                )
                prompts.append(prompt)
        return prompts

    def _by_top_k(
        self, samples: list[Sample], hinted: list[list[ModelInput]], policy: Scorer
    ) -> tuple[list[Sample], list[np.ndarray]]:
        settings = self.settings
        taught = []
        gaps = []
        own = policy([query_for(sample) for sample in samples], settings.top_k)
        queries = [
            [query_for(sample, prompt, scores.top_ids) for prompt in prompts or [sample.prompt_ids]]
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
        self, samples: list[Sample], hinted: list[list[ModelInput]], policy: Scorer
    ) -> tuple[list[Sample], list[np.ndarray]]:
        """Distils at the sampled tokens, from the longest hint. A turn without one is unchanged."""
        taught = list(samples)
        gaps = [np.zeros(len(sample.token_ids)) for sample in samples]
        for at, prompts in enumerate(hinted):
            if not prompts:
                continue
            sample = samples[at]
            [own] = policy([query_for(sample)])
            [teacher] = self.frozen([query_for(sample, prompts[-1])])
            advantages = token_advantages(
                sample.advantage,
                teacher.logp,
                own.logp,
                teacher_weight=self.settings.teacher_weight,
            )
            taught[at] = dataclasses.replace(sample, advantage=advantages.tolist())
            gaps[at] = teacher.logp - own.logp
        return taught, gaps


class OpenClaw(WeightRecipe):
    """Learns from served chats, which the frozen base model judges."""

    keys = {
        "openclaw.reward_weight": 1.0,  # A turn's advantage is this times its reward.
        # An approved turn's advantage is also multiplied by this. 0 learns from rejections alone.
        "openclaw.approved_weight": 1.0,
        "openclaw.rejected_weight": 1.0,  # The same for a rejected turn.
        "openclaw.teacher_weight": 1.0,  # 0 learns from the rewards alone.
        "openclaw.teaching": "topk",  # topk, or token to teach through the sampled token only.
        "openclaw.top_k": 4,  # Tokens at each position that topk teaches through.
        # The limit on the gap between teacher's and student's log-probs.
        "openclaw.diff_clip": 1.0,
        "openclaw.selection": "sequence_optimal",  # Of the teacher; or token_optimal, or shortest.
        "openclaw.subset": "student",  # The policy's top K, or their overlap with the teacher's.
    }
    positive = ("openclaw.top_k",)
    choices = {
        "openclaw.teaching": ("topk", "token"),
        "openclaw.selection": ("sequence_optimal", "token_optimal", "shortest"),
        "openclaw.subset": ("student", "overlap"),
    }
    commands = ("serve",)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        if config.judge.url and config.judge.mode == "labels" and not config.judge.hints:
            raise UserError(
                "A judge.url can only vote and hint. Set judge.mode=votes or judge.hints."
            )
        if config.judge.model and not config.judge.url:
            raise UserError(
                f"recipe=openclaw is judged by the frozen base model, or at judge.url. To judge by "
                f"judge.model={config.judge.model}, serve it and set judge.url."
            )
        load_examples(config.judge.examples, config.judge.shown)
        if config.judge.url:
            HttpEndpoint.from_config(config.judge)

    @classmethod
    def needs(cls, config: ConfigDict) -> Needs:
        settings = config.openclaw
        has_top_k = settings.teacher_weight and settings.teaching == "topk"
        return super().needs(config)._replace(top_k=settings.top_k if has_top_k else 0)

    def setup(self, models: "RunModels", splits: Splits, run: RunDirectory) -> None:
        config = self.config
        settings = config.judge
        self._scorer = models.scorer
        frozen = models.scorer(models.starting_weights)
        if settings.url:
            panel = Panel(
                HttpEndpoint.from_config(settings, attempts=config.endpoint.attempts), settings
            )
        else:
            panel = Panel(models.endpoint, settings)
        judge: Judge = VotingJudge(panel)
        if settings.mode == "labels":
            judge = LabelJudge(
                frozen,
                models.chat.encode_text,
                load_examples(settings.examples, settings.shown),
                settings.shown,
                settings.margin,
                min_accuracy=settings.min_accuracy,
            )
        if settings.hints:
            judge = WithHints(judge, panel)
        self._judge = WithQuotes(judge) if settings.quote else judge
        self._teaching = Teaching(config.openclaw, models.chat, frozen, models.model.served_context)

    def intake(self, records: Records) -> Intake:
        return Triage(self.config.online, records, self._judge)

    def sample(self, weights: Weights, cursor: int) -> Batch:
        turns = cast(ReportedRollouts, self.rollouts).records
        samples, metrics = self._teaching.samples(turns, self._scorer(weights))
        return Batch(samples, metrics=metrics)
