"""Packs samples into rows of tokens, with each group's prompt held once.

A row is [prompt, reply, reply, ..., prompt, reply, ...]. A prompt's last token opens each of its
replies instead, so every reply position predicts one sampled token, and all fields line up.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from reef_jax.core.records import Sample
from reef_jax.model.attention import Layout
from reef_jax.model.sharding import bucket, round_up

SMALLEST_SPAN = 128


class Microbatch(struct.PyTreeNode):
    tokens: Int[Array, "rows time"]
    layout: Layout
    targets: Int[Array, "rows time"]
    loss_mask: Bool[Array, "rows time"]
    loss_weights: Float[Array, "rows time"]  # Set for the whole batch, so gradients just add up.
    advantages: Float[Array, "rows time"]
    temperature: Float[Array, "rows time"]
    behaviour_logp: Float[Array, "rows time"]
    owners: Int[Array, "rows time"]  # The sample's place in the list that was packed.
    span: int = struct.field(pytree_node=False)  # No prompt plus reply is longer.
    old_logp: Float[Array, "rows time"] | None = None
    ref_logp: Float[Array, "rows time"] | None = None
    teacher_logp: Float[Array, "rows time"] | None = None
    topk_ids: Int[Array, "rows time k"] | None = None
    topk_advantages: Float[Array, "rows time k"] | None = None


@dataclass(frozen=True)
class Packing:
    """Rows grow from `min_row_tokens` to fit the largest group; past the maximum it is split."""

    rows: int
    min_row_tokens: int
    max_row_tokens: int


class _Member(NamedTuple):
    sample: Sample
    weight: float
    owner: int


_Block = list[_Member]  # Replies that share one copy of their prompt.


def sample_weights(
    counts: np.ndarray, aggregation: str, *, norm: int, shares: np.ndarray | float = 1.0
) -> np.ndarray:
    """The loss weight of each of a sample's tokens, from every sample's count of trained tokens.

    With their `shares`, the samples of one episode weigh together what it would weigh whole.
    """
    trained = np.sum((counts > 0) * shares) or 1
    divisor = {
        "seq_mean": np.maximum(counts, 1) / np.where(counts > 0, shares, 1) * trained,
        "token_mean": max(1, counts.sum()),
        "fixed_norm": trained * norm,
        "token_sum": 1,
    }[aggregation]
    return (counts > 0) / divisor


def teaches(sample: Sample) -> bool:
    return bool(np.any(sample.advantage)) or sample.topk_ids is not None


def pack(
    samples: Sequence[Sample],
    packing: Packing,
    aggregation: str,
    *,
    norm: int,
    skip_idle: bool = False,
) -> list[Microbatch]:
    """Microbatches of one shape, on the host. There are none if no token is trained.

    `skip_idle` leaves out the samples with no advantage. They still count in the others' weights.
    """
    counts = np.array([sum(s.mask) for s in samples])
    groups: dict[tuple, _Block] = defaultdict(list)
    shares = np.array([sample.share for sample in samples])
    weights = sample_weights(counts, aggregation, norm=norm, shares=shares)
    if skip_idle and weights.any():
        is_needed = np.array(list(map(teaches, samples)))
        if not (weights * is_needed).any():  # A zero gradient still steps the optimiser.
            is_needed[np.flatnonzero(weights)[0]] = True
        weights = weights * is_needed
    for owner, (sample, weight) in enumerate(zip(samples, weights, strict=True)):
        if weight:
            groups[sample.group, sample.prompt_ids].append(_Member(sample, weight, owner))
    if not groups:
        return []
    blocks = [part for group in groups.values() for part in _split(group, packing.max_row_tokens)]
    length = bucket(max(map(_tokens, blocks)), smallest=packing.min_row_tokens, per_doubling=4)
    longest = max(_tokens([member]) for block in blocks for member in block)
    # A row that shares no prompt is little longer than its longest sample: spare it a compile.
    is_shared = any(len(block) > 1 for block in blocks)
    span = min(bucket(longest, smallest=SMALLEST_SPAN), length) if is_shared else length
    top_k = max((s.topk_ids.shape[1] for s in samples if s.topk_ids is not None), default=0)
    has_teacher = any(sample.teacher_logp is not None for sample in samples)
    rows = _fill_rows(blocks, length)
    rows += [[]] * (round_up(len(rows), packing.rows) - len(rows))
    return [
        _microbatch(rows[start : start + packing.rows], length, span, top_k, has_teacher)
        for start in range(0, len(rows), packing.rows)
    ]


def _tokens(block: _Block) -> int:
    return len(block[0].sample.prompt_ids) - 1 + sum(len(m.sample.token_ids) for m in block)


def _split(group: _Block, limit: int) -> list[_Block]:
    blocks = [group[:1]]
    for member in group[1:]:
        if _tokens([*blocks[-1], member]) <= limit:
            blocks[-1].append(member)
        else:
            blocks.append([member])
    return blocks


def _fill_rows(blocks: list[_Block], length: int) -> list[list[_Block]]:
    """First fit, largest block first."""
    rows: list[list[_Block]] = []
    room: list[int] = []
    for block in sorted(blocks, key=_tokens, reverse=True):
        size = _tokens(block)
        at = next((row for row, left in enumerate(room) if left >= size), len(rows))
        if at == len(rows):
            rows.append([])
            room.append(length)
        rows[at].append(block)
        room[at] -= size
    return rows


def _microbatch(
    rows: list[list[_Block]], length: int, span: int, top_k: int, has_teacher: bool
) -> Microbatch:
    shape = (len(rows), length)
    fields: dict[str, Any] = {"loss_mask": np.zeros(shape, bool)}
    fields |= {
        name: np.zeros(shape, np.int32) for name in ("tokens", "targets", "owners", *Layout._fields)
    }
    fields |= {
        name: np.zeros(shape, np.float32)
        for name in (
            "loss_weights",
            "advantages",
            "behaviour_logp",
            *["teacher_logp"] * has_teacher,
        )
    }
    fields["temperature"] = np.ones(shape, np.float32)
    if top_k:
        fields["topk_ids"] = np.zeros((*shape, top_k), np.int32)
        fields["topk_advantages"] = np.zeros((*shape, top_k), np.float32)
    for row, blocks in enumerate(rows):
        start = 0
        for segment in _segments(blocks):
            end = start + len(segment["tokens"])
            for name, values in segment.items():
                if values is not None:
                    fields[name][row, start:end] = values
            start = end
    layout = Layout(*(fields.pop(name) for name in Layout._fields))
    return Microbatch(layout=layout, span=span, **fields)


def _segments(blocks: list[_Block]) -> list[dict[str, Any]]:
    segments: list[dict[str, Any]] = []
    for block in blocks:
        *prefix, opener = block[0].sample.prompt_ids
        prefix_id = len(segments) + 1
        segments.append({"tokens": prefix, "positions": range(len(prefix)), "segments": prefix_id})
        for sample, weight, owner in block:
            segments.append(
                {
                    "tokens": (opener, *sample.token_ids[:-1]),
                    "positions": len(prefix) + np.arange(len(sample.token_ids)),
                    "segments": len(segments) + 1,
                    "prefixes": prefix_id,
                    "targets": sample.token_ids,
                    "loss_mask": sample.loss_mask,
                    "loss_weights": weight * np.asarray(sample.loss_mask),
                    "advantages": sample.advantage,
                    "temperature": sample.temperature,
                    "behaviour_logp": sample.behaviour_logp,
                    "teacher_logp": sample.teacher_logp,
                    "owners": owner,
                    "topk_ids": sample.topk_ids,
                    "topk_advantages": sample.topk_advantages,
                }
            )
    return segments
