"""What a release names. `store.releases` keeps the history, `checkpoints` the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

DEFAULT_SCENARIO = "default"


@dataclass(frozen=True)
class BaseModel:
    """The pretrained model of a run. It is not copied; its hash is checked whenever it is read."""

    name: str  # A hub id or an absolute path.
    revision: str | None  # The hub commit.
    content_hash: str
    parameters: int


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]


@dataclass(frozen=True)
class ReleaseWeights:
    """A base model, and the stored tensors that adapt it (with `lora`) or replace it."""

    base: BaseModel
    tensors_hash: str | None = None
    lora: Lora | None = None


@dataclass(frozen=True)
class Release:
    id: str
    parent: str | None
    operation: Literal["creation", "training", "rollback", "promote"]
    step: int  # The training step that made its content.
    weights: ReleaseWeights
    recorded_at: float
    files: Mapping[str, str] = field(default_factory=dict)  # The harness tree: path to hash.
    evidence: Mapping[str, Any] = field(default_factory=dict)
