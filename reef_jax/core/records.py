"""What passes between tasks, the sampler and the learner, and the seeds that they draw from."""

import enum
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Message = Mapping[str, Any]
Metrics = dict[str, float]
Alternatives = Sequence[tuple[int, float]]  # One position's (token, log-prob), likeliest first.


@dataclass(frozen=True)
class Task:
    """A question and its gold answer. `task["name"]` reads either, or any column of its row."""

    question: str
    answer: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    origin: str = field(default="", compare=False)  # Where it was read, for error messages.
    history: Sequence[Message] = field(default=(), hash=False)  # What precedes the question.
    read_from: Sequence[str] = field(default=(), compare=False)  # The columns of those three.

    def __getitem__(self, name: str) -> Any:
        return {**self.columns, "question": self.question, "answer": self.answer}[name]

    @property
    def identity(self) -> bytes:
        """The same for one question, whatever its letter case and spacing."""
        return hashlib.sha256(" ".join(self.question.casefold().split()).encode()).digest()

    def messages(self, system_prompt: str = "") -> list[Message]:
        """What the model is shown. A system message of the task's own follows `system_prompt`."""
        turns = [*self.history, {"role": "user", "content": self.question.strip()}]
        return with_system_prompt(turns, system_prompt)


def with_system_prompt(messages: Sequence[Message], text: str) -> list[Message]:
    """Many chat templates take only one system message, so two are joined."""
    if not text:
        return list(messages)
    if messages and messages[0]["role"] == "system":
        text, messages = f"{text}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "system", "content": text}, *messages]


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
    share: float = 1.0  # Of its episode's trained tokens, if that is split into several samples.

    @property
    def mask(self) -> tuple[bool, ...]:
        return tuple(np.broadcast_to(self.loss_mask, len(self.token_ids)).astype(bool).tolist())


class Stream(enum.IntEnum):
    """Keeps the uses of one seed apart. Changing a value changes every stored run's future."""

    TASK_ORDER = 1
    ROLLOUT = 2
    EVALUATION = 3
    REWARD_SHUFFLE = 4
    SAMPLE_COMMAND = 5
    SERVED = 6
    HOMEWORK = 7
    EPISODE = 8
    PROPOSER = 9
    EXECUTOR = 10


def seed_for(seed: int, stream: Stream, *place: str) -> int:
    """For a draw that is named by text. It is small enough for every provider's `seed`."""
    digest = hashlib.sha256(json.dumps([seed, stream, place]).encode()).digest()
    return int.from_bytes(digest[:4]) >> 2
