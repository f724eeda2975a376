"""A reward model: a scalar head, trained on pairs by the Bradley-Terry loss (arXiv:2203.02155)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.chat import Chat
from reef_jax.core.endpoint import Scorer
from reef_jax.core.errors import UserError
from reef_jax.core.records import Metrics, Task, Trajectory, Weights
from reef_jax.recipes.base import refuse, refuse_pictures
from reef_jax.recipes.weights.supervised import Sft, check_pairwise, pairwise_loss, summed_logp
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.conversations import Target, preference
from reef_jax.tasks.ranked import conversation_ids, scored_at_end
from reef_jax.tasks.splits import Splits
from reef_jax.tasks.supervised_rows import Reply, RowReader

if TYPE_CHECKING:
    from reef_jax.resources.run_models import RunModels


@dataclass(frozen=True)
class PairReader(RowReader):
    """Reads each side of a pair as one whole conversation, which is scored at its end."""

    pad_id: int | None = None

    def _samples(self, task: Task, target: Target) -> Reply:
        # DPO's samples are made first, since that refuses a reply which the template would drop.
        prompt = super()._samples(task, target)[0].prompt_ids
        messages, tools = self._shown(task, target)
        try:
            ids = conversation_ids(
                self.chat, messages, self.pad_id, tools, task.chat_template_kwargs
            )
        except UserError as error:
            raise UserError(f"{task.origin}: {error}") from error
        return [scored_at_end(ids, prompt)]


class RewardModel(Sft):
    """Trains the model and a new head to score the chosen reply above the rejected one.

    As in DPO, a pass before the update gives each reply its weight in the gradient, so a pair may
    lie in two microbatches.
    """

    keys = {
        # The loss also has this times the square of a pair's summed scores, which centres them.
        "reward_model.centering": 0.0,
    }
    positive = ()

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        check_pairwise("A reward model", config)
        refuse(
            (
                config.reward or config.env or config.eval.reward,
                "A reward model writes no replies to score. Unset reward, eval.reward and env.",
            ),
            (not config.data.chat_template, "A reward model needs data.chat_template=true."),
        )

    def setup(self, models: "RunModels", splits: Splits, run: RunDirectory) -> None:
        refuse_pictures("recipe=reward_model", splits)
        super().setup(models, splits, run)
        self._rows = replace(cast(PairReader, self._rows), pad_id=models.pad_id)
        self._head = models.new_score_head

    @classmethod
    def row_reader(cls, config: ConfigDict, chat: Chat, context: int) -> RowReader:
        return PairReader(config, chat, min(config.sft.max_tokens, context), reads_pairs=True)

    def new_parameters(self) -> Weights:
        return self._head()

    def advantages(self, weights: Weights, replies: Sequence[Reply]) -> tuple[np.ndarray, Metrics]:
        scores = summed_logp(self._scorer(weights), replies)
        pulls, metrics = pairwise_loss(scores)
        sums = scores[0::2] + scores[1::2]
        centering = self.config.reward_model.centering
        metrics["loss"] += centering * np.mean(sums**2)
        metrics["score/mean"] = scores.mean()
        return pulls - 2 * centering * np.repeat(sums, 2) / len(sums), metrics

    def measure(self, weights: Weights) -> Metrics:
        return {}  # The trials give the loss too.

    def held_out_trials(self, tasks: Sequence[Task]) -> Callable[[Weights], list[Trajectory]]:
        usable = self._rows.usable(tasks)
        return lambda weights: self._ranked(self._scorer(weights), usable)

    def _ranked(self, scorer: Scorer, tasks: Sequence[Task]) -> list[Trajectory]:
        """For each pair, the reply that the model prefers, with a reward of 1 if that is right."""
        replies = [reply for task in tasks for reply in self._rows.replies(task)]
        scores = summed_logp(scorer, replies).reshape(-1, 2)
        trials = []
        for number, (task, pair) in enumerate(zip(tasks, scores, strict=True)):
            is_right = bool(pair[0] > pair[1])
            preferred = 0 if is_right else 1
            figures = pairwise_loss(pair)[1]
            trial = Trajectory(
                task.question,
                preference(task)[preferred].messages[-1]["content"],
                float(is_right),
                completion_tokens=len(replies[2 * number + preferred][0].token_ids),
                task=replace(task, answer=""),  # No reply is compared with a gold answer.
                rewards={name: float(figures[name]) for name in ("loss", "margin")},
            )
            trials.append(trial)
        return trials
