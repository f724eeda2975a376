"""What passes between tasks, the sampler and the learner. All of it stays on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Message = Mapping[str, Any]
Metrics = dict[str, float]
Alternatives = Sequence[tuple[int, float]]  # One position's (token, log-prob), likeliest first.


@dataclass(frozen=True)
class Task:
    """A question and its gold answer. `task["name"]` reads either, or any other column."""

    question: str
    answer: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    origin: str = field(default="", compare=False)  # Where it was read, for error messages.

    def __getitem__(self, name: str) -> Any:
        return {**self.columns, "question": self.question, "answer": self.answer}[name]


@dataclass(frozen=True)
class Prompt:
    """A task as the model sees it."""

    task: Task
    ids: tuple[int, ...]
    opens_reasoning: bool = False


class Checked(NamedTuple):
    score: float | None  # None is unscored.
    note: str = ""  # What went wrong, in words that the agent may read.


@dataclass(frozen=True)
class SamplingSettings:
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    alternatives: int = 0  # How many of the likeliest tokens to record at each position.


@dataclass(frozen=True)
class Request:
    """One completion to sample. Its draws depend on `seed` alone, not on its batch or slot."""

    prompt_ids: tuple[int, ...]
    settings: SamplingSettings
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    """`token_ids` include the end token or the stop string that ended it; `text` does not.

    `logprobs` are at the sampling temperature (1 if greedy), over the tokenizer's whole
    vocabulary: top-k, top-p and `min_new_tokens` change the draw but not the record.
    """

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    text: str
    finish_reason: Literal["stop", "length"]
    stop_string: str | None = None
    alternatives: tuple[Alternatives, ...] = ()
    cached_tokens: int = 0  # Of the prompt, whose keys and values an earlier request had left.


@dataclass(frozen=True)
class Sample:
    """A completion ready to train on. Samples of one group share their prompt's computation."""

    group: int
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    behaviour_logp: tuple[float, ...]
    temperature: float
    advantage: float | Sequence[float]  # For the whole completion, or for each token.
    loss_mask: bool | Sequence[bool] = True  # Likewise.
    topk_ids: np.ndarray | None = None  # [tokens, k]: other tokens that a teacher pushes or pulls.
    topk_advantages: np.ndarray | None = None

    @property
    def mask(self) -> tuple[bool, ...]:
        return tuple(np.broadcast_to(self.loss_mask, len(self.token_ids)).astype(bool).tolist())
