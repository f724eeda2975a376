"""SAO under `serve`: a report's score is the reward of the chats that it names."""

from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json, Sampled, Scorer
from reef_jax.core.records import Sample
from reef_jax.learning.learner import TrainState
from reef_jax.learning.turns import join_turns
from reef_jax.store.records import Record, Records, Status, chats_of, waiting
from reef_jax.weight_loop.lessons import Lesson
from reef_jax.weight_loop.sao.critic import Critic, Trajectory


class ServedSao:
    learns_from = "report"

    def __init__(self, config: ConfigDict, records: Records, critic: Critic) -> None:
        self.batch_size, self.max_staleness = config.rollout.prompts, config.sao.max_staleness
        self._config, self._records, self._critic = config, records, critic

    def link(self, scenario: str) -> None:
        for report in waiting(self._records, scenario):
            if "request" not in report.content and (chats := chats_of(self._records, report)):
                self._records.advance(scenario, {report.id: self._status(report, chats)})
        # A chat may have been deleted since its report was queued.
        for report in self._records.with_status(
            scenario, Status.QUEUED, limit=self.batch_size * 64
        ):
            chats_of(self._records, report)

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
        if longest > self._config.online.max_tokens:
            return Status.TOO_LONG, {}
        return Status.QUEUED, {
            "reward": report.content["score"],
            "version": min(c.version for c in chats),
        }

    def judge(self, scenario: str, turns: Sequence[Record]) -> None:
        """It has no judge. These are turns that another recipe left behind."""
        self._records.advance(scenario, {turn.id: (Status.RECORDED, {}) for turn in turns})

    def written(
        self,
        batch: Sequence[Record],
        step: int,
        policy: Scorer,
        companions: Mapping[str, TrainState],
    ) -> Lesson:
        chats = [chats_of(self._records, report) for report in batch]
        trajectories = [
            Trajectory(_pieces(own), report.notes["reward"])
            for report, own in zip(batch, chats, strict=True)
        ]
        state, samples, metrics = self._critic(companions["critic"], trajectories)
        lengths = [sum(sum(piece.mask) for piece in each.pieces) for each in trajectories]
        metrics["reward/mean"] = float(np.mean([each.reward for each in trajectories]))
        metrics["length/mean"] = float(np.mean(lengths))
        is_warm, read = step > self._config.sao.critic_warmup, [c.id for own in chats for c in own]
        return Lesson(samples if is_warm else [], metrics, {"critic": state}, read)


def _pieces(chats: Sequence[Record]) -> list[Sample]:
    fields = Sampled.__dataclass_fields__
    return join_turns(
        [Sampled(**{k: chat.content["training"][k] for k in fields}) for chat in chats]
    )
