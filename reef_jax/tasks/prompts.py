"""Renders tasks as prompts, and deals them out in a seeded order."""

import functools
import logging
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.chat import Chat
from reef_jax.core.errors import UserError
from reef_jax.core.records import Message, Prompt, Task
from reef_jax.core.seeds import Stream

logger = logging.getLogger(__name__)

T = TypeVar("T")


def conversation(question: str, system_prompt: str) -> list[Message]:
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system, {"role": "user", "content": question}]


def render_prompts(tasks: Sequence[Task], chat: Chat, data: ConfigDict) -> list[Prompt]:
    """A prompt over the limit is refused, or skipped and counted. It is never cut."""
    prompts = []
    for task in tasks:
        ids = chat.encode(conversation(task.question, data.system_prompt))
        if len(ids) <= data.max_prompt_tokens:
            prompts.append(Prompt(task, ids, chat.opens_reasoning(ids)))
        elif not data.skip_long_prompts:
            raise UserError(
                f"{task.origin}: the prompt has {len(ids)} tokens, more than "
                f"data.max_prompt_tokens={data.max_prompt_tokens}. Raise that limit, or set "
                "data.skip_long_prompts=true."
            )
    if tasks and not prompts:
        raise UserError(f"Every prompt is over data.max_prompt_tokens={data.max_prompt_tokens}.")
    if skipped := len(tasks) - len(prompts):
        logger.warning("Skipped %d of %d prompts that are too long.", skipped, len(tasks))
    return prompts


def deal(prompts: Sequence[T], seed: int, cursor: int, count: int) -> list[T]:
    """The next prompts of an endless stream that is reshuffled each epoch."""
    places = (divmod(position, len(prompts)) for position in range(cursor, cursor + count))
    return [prompts[_epoch_order(seed, epoch, len(prompts))[index]] for epoch, index in places]


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, Stream.TASK_ORDER, epoch]).permutation(size)
