"""What a release names. `store.releases` keeps the history, `checkpoints` the tensors."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

DEFAULT_SCENARIO = "default"
SCORE_HEAD = "score.weight"  # [1, width]: a reward model's, in place of the language head.


@dataclass(frozen=True)
class BaseModel:
    """The pretrained model of a run. It is not copied; its hash is checked whenever it is read."""

    name: str  # A hub id or an absolute path.
    revision: str | None  # The hub commit.
    content_hash: str  # Empty for a model behind a URL.
    parameters: int
    # Those of them in a vision tower, which is never trained.
    tower_parameters: int = field(default=0, repr=False)

    @property
    def fingerprint(self) -> str:
        return f"sha256 {self.content_hash[:16]}" if self.content_hash else "a model behind a URL"


@dataclass(frozen=True)
class Lora:
    """The shape of a LoRA adapter."""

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
    """One version of a scenario's weights and harness files."""

    id: str
    parent: str | None
    operation: Literal["creation", "training", "rollback", "promote"]
    step: int  # The training step that made its content.
    weights: ReleaseWeights
    recorded_at: float
    files: Mapping[str, str] = field(default_factory=dict)  # The harness tree: path to hash.
    evidence: Mapping[str, Any] = field(default_factory=dict)
    scenario: str = DEFAULT_SCENARIO
    version: int = 0  # How many heads came before it. A turn's staleness is counted in these.
    receipts: tuple[str, ...] = ()  # The records that it was trained on.
    pending: bool = False  # Held back by the gate or for review: listed, but never the head.
    # The other models of its run: a critic, a reward model, a frozen judge or executor.
    companions: Mapping[str, ReleaseWeights] = field(default_factory=dict)


def content_id(weights: ReleaseWeights, files: Mapping[str, str]) -> str:
    content = json.dumps([weights.base.content_hash, weights.tensors_hash, files], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()
