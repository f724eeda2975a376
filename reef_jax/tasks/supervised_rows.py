"""Turns rows into the samples of SFT and DPO. Training and `reef-jax tasks` both use it."""

import itertools
import logging
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from ml_collections import ConfigDict

from reef_jax.core.chat import Chat
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import ContextError, UserError
from reef_jax.core.records import Message, Sample, Task, check_sources_remain, with_system_prompt
from reef_jax.core.targets import target_samples, text_sample
from reef_jax.tasks.cells import named
from reef_jax.tasks.conversations import Target, demonstration, is_undesirable, preference
from reef_jax.tasks.earlier_rules import EarlierTask
from reef_jax.tasks.messages import as_shown, listed_tools, read_tools

logger = logging.getLogger(__name__)

Reply = list[Sample]  # Several, where the chat template rewrites a conversation's past.


@dataclass(frozen=True)
class RowReader:
    """Reads a row's one reply for SFT, or its chosen and its rejected reply for DPO."""

    config: ConfigDict
    chat: Chat
    most_tokens: int  # Of a row, prompt and reply.
    reads_pairs: bool = False

    def replies(self, task: Task, known_turns: Set[bytes] = frozenset()) -> list[Reply]:
        """The samples of each reply. `known_turns` are context, which may leave no reply."""
        if task.is_text and not self.reads_pairs:
            return [[text_sample(self.chat, task.question)]]
        targets = self._targets(task)
        if known_turns:
            targets = [target.without(known_turns) for target in targets]
        if not all(target.learned for target in targets):
            return []
        return [self._samples(task, target) for target in targets]

    def usable(self, tasks: Sequence[Task]) -> list[Task]:
        """The rows to learn from. One that is too long is refused or skipped, and never cut."""
        wanted = list(tasks) if self.reads_pairs else _desirable(tasks)
        # One row's pictures are read now, so that a template which takes none is found early.
        for task in itertools.islice((task for task in wanted if task.pictures), 1):
            self.replies(task)
        kept = list(filter(self._fits, wanted))
        if wanted and not kept:
            raise UserError(f"Every row is longer than {self.most_tokens} tokens.")
        if skipped := len(wanted) - len(kept):
            logger.warning("Skipped %d of %d rows that are too long.", skipped, len(wanted))
        return kept

    def training_rows(self, tasks: Sequence[Task]) -> list[Task]:
        """The usable rows, of which there must be one."""
        if not (kept := self.usable(tasks)):
            raise UserError("Every row has label=false, so SFT has no reply to learn.")
        check_sources_remain(tasks, kept)
        return kept

    def shared_turns(self, train: Sequence[Task], held_out: Sequence[Task]) -> set[bytes]:
        """The held-out turns that are trained on too, as the first ones of chats that branch."""
        # A run of an earlier release counted them at step 0, so it goes on counting them.
        if not held_out or isinstance(held_out[0], EarlierTask):
            return set()
        asked = {turn for task in held_out for turn in self._learned_turns(task)}
        shared: set[bytes] = set()
        for task in train:
            own = asked.intersection(self._learned_turns(task))
            if own - shared and self._fits(task):
                shared |= own
        return shared

    def _fits(self, task: Task) -> bool:
        if task.pictures and self._most_length(task) <= self.most_tokens:
            return True
        length = self._length(task)
        if length > self.most_tokens and not self.config.data.skip_long_prompts:
            raise ContextError(
                f"{task.origin} has {length} tokens, and sft.max_tokens and the model allow "
                f"{self.most_tokens}. Raise that, or set data.skip_long_prompts=true."
            )
        return length <= self.most_tokens

    def _length(self, task: Task) -> int:
        samples = [sample for reply in self.replies(task) for sample in reply]
        return max(len(sample.prompt_ids) + len(sample.token_ids) for sample in samples)

    def _most_length(self, task: Task) -> int:
        """A bound on a row's length that decodes no picture. Their marks are counted as text."""
        try:
            in_pictures = self.chat.most_picture_tokens(file.size for file in task.pictures)
        except UserError as error:
            raise UserError(f"{task.origin}: {error}") from error
        return in_pictures + self._length(replace(task, pictures=()))

    def _learned_turns(self, task: Task) -> list[bytes]:
        if task.is_text or (is_undesirable(task) and not self.reads_pairs):
            return []
        return [turn for target in self._targets(task) for turn in target.learned_turns()]

    def _targets(self, task: Task) -> Sequence[Target]:
        return preference(task) if self.reads_pairs else [demonstration(task)]

    def _shown(self, task: Task, target: Target) -> tuple[Sequence[Message], Sequence[Json]]:
        """The messages and the tools of a target, as the chat template is given them."""
        shown = task.with_pictures(as_shown(target.messages))
        # Calls cannot be learned without their tools, so here mere names of tools are refused.
        tools = task.tools or read_tools(task.origin, listed_tools(task.columns))
        return with_system_prompt(shown, self.config.data.system_prompt), tools

    def _samples(self, task: Task, target: Target) -> Reply:
        messages, tools = self._shown(task, target)
        added = len(messages) - len(target.messages)
        learned = [at + added for at in target.learned]
        try:
            return target_samples(self.chat, messages, learned, tools, task.chat_template_kwargs)
        except (UserError, ValueError) as error:
            raise UserError(f"{task.origin}: {error}") from error


def _desirable(tasks: Sequence[Task]) -> list[Task]:
    """The rows whose label is not false."""
    _check_labels_are_clear(tasks)
    kept = [task for task in tasks if not is_undesirable(task)]
    if skipped := len(tasks) - len(kept):
        logger.warning("Skipped %d of %d rows whose label is false.", skipped, len(tasks))
    return kept


def _check_labels_are_clear(tasks: Sequence[Task]) -> None:
    """Refuses completions that are all labelled 0 or 1, which may be verdicts or two classes."""
    first_zero = None
    for task in tasks:
        row = named(task.columns)
        label = str(row.get("label")).strip().removesuffix(".0")
        if isinstance(task, EarlierTask) or "completion" not in row or label not in ("0", "1"):
            return
        if label == "0" and first_zero is None:
            first_zero = task
    if first_zero:
        raise UserError(
            f"{first_zero.origin}: label=0 may mark a bad completion, or name a class. Write the "
            "labels as false and true to skip such rows, or rename the column to train on all."
        )
