"""Packs samples into rows of tokens, with each group's prompt held once.

A row is [prompt, reply, reply, ..., prompt, reply, ...]. A prompt's last token opens each of its
replies instead, so every reply position predicts one sampled token, and all fields line up.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from reef_jax.core.records import Sample
from reef_jax.model.attention import Layout
from reef_jax.model.row_kernels import sequence_widths
from reef_jax.model.sharding import bucket, round_up

SMALLEST_SPAN, SHORT_ROW = 128, 1024
SPAN_THAT_DOUBLES_COST = 2048  # Roughly: it differs from model to model.
# A shape that is compiled is used again, unless it costs this much more than the best would.
TOLERANCE, TOLERATED_TOKENS = 1.25, 1024
# For cuDNN, a row's sequences are copied out and padded. Those of each width may take up so many
# times the row's length, which bounds the memory.
MOST_COPIED = (4, 2, 2)
COPIES_THAT_COST_A_TOKEN = 32  # By the bytes that a copy moves, against a layer's arithmetic.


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
    sequences: tuple[int, ...] = struct.field(pytree_node=False, default=())  # As in `RowShape`.
    is_fresh: Bool[Array, "rows time"] | None = None  # Drawn by the very weights that score it.
    old_logp: Float[Array, "rows time"] | None = None
    ref_logp: Float[Array, "rows time"] | None = None
    teacher_logp: Float[Array, "rows time"] | None = None
    topk_ids: Int[Array, "rows time k"] | None = None
    topk_advantages: Float[Array, "rows time k"] | None = None


@dataclass(frozen=True)
class Packing:
    """A row holds at least its longest sample. A group that does not fit in one is split."""

    rows: int
    min_row_tokens: int
    max_row_tokens: int  # Of replies that share one copy of their prompt.
    ample_row_tokens: int = 0  # Enough to keep a device busy.
    attention: str = "xla"  # Splash needs no span, and cuDNN needs counts of sequences too.


class RowShape(NamedTuple):
    """All of a batch that its compiled programs depend on."""

    length: int
    span: int
    # For cuDNN: the most replies in a row that need the first of `sequence_widths`, then the most
    # that need the first or the second, and so on. A reply's prompt counts towards its width.
    sequences: tuple[int, ...] = ()

    @property
    def copied_tokens(self) -> int:
        return int(np.dot(np.diff([0, *self.sequences]), self.widths))

    @property
    def widths(self) -> list[int]:
        return sequence_widths(self.span) if self.sequences else []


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
    shapes: list[RowShape] | None = None,
) -> list[Microbatch]:
    """Microbatches of one shape, on the host. There are none if no token is trained.

    `skip_idle` leaves out the samples with no advantage. They still count in the others' weights.
    `shapes` are those used so far. With them rows are fitted to the batch, and a new one is added.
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
    whole = list(groups.values())
    shape = _plain_shape(whole, packing) if shapes is None else _fit(whole, packing, shapes)
    top_k = max((s.topk_ids.shape[1] for s in samples if s.topk_ids is not None), default=0)
    has_teacher = any(sample.teacher_logp is not None for sample in samples)
    rows = _rows(whole, shape, packing)
    rows += [[]] * (round_up(len(rows), packing.rows) - len(rows))
    return [
        _microbatch(rows[start : start + packing.rows], shape, top_k, has_teacher)
        for start in range(0, len(rows), packing.rows)
    ]


def _tokens(block: _Block) -> int:
    return len(block[0].sample.prompt_ids) - 1 + sum(len(m.sample.token_ids) for m in block)


def _split(group: _Block, room: Sequence[int], size_of: Callable[[_Member], Any]) -> list[_Block]:
    """Blocks that each fit in `room`, but for a single reply that does not."""
    blocks: list[_Block] = []
    left = np.zeros(len(room), int)
    for member in group:
        size = size_of(member)
        if not blocks or (size > left).any():
            blocks.append([])
            left = np.array(room)
            left[0] -= len(member.sample.prompt_ids) - 1
        blocks[-1].append(member)
        left -= size
    return blocks


def _longest(groups: list[_Block]) -> int:
    return max(_tokens([member]) for group in groups for member in group)


def _largest(groups: list[_Block], packing: Packing) -> int:
    def size_of(member: _Member) -> int:
        return len(member.sample.token_ids)

    parts = (part for group in groups for part in _split(group, [packing.max_row_tokens], size_of))
    return max(map(_tokens, parts))


def roomiest_shape(length: int, longest: int, packing: Packing) -> RowShape:
    """The shape with this length that holds the most sequences."""
    span = bucket(longest, smallest=SMALLEST_SPAN, per_doubling=1 + (longest > SHORT_ROW))
    span = length if packing.attention == "splash" else min(span, length)
    if packing.attention != "cudnn":
        return RowShape(length, span)
    shares = zip(MOST_COPIED, sequence_widths(span), strict=False)
    counts = np.cumsum([max(1, share * length // width) for share, width in shares])
    return RowShape(length, span, tuple(np.minimum(counts, length).tolist()))


def _fitted_shape(groups: list[_Block], length: int, longest: int, packing: Packing) -> RowShape:
    """The shape with this length that has no more room for sequences than its rows need."""
    shape = roomiest_shape(length, longest, packing)
    if not shape.sequences:
        return shape
    size_of = _sizes(groups, shape)
    rows = _rows(groups, shape, packing)
    used = np.max([np.sum([size_of(m) for b in row for m in b], axis=0) for row in rows], axis=0)
    counts = (min(bucket(int(n)), most) for n, most in zip(used[1:], shape.sequences, strict=True))
    return shape._replace(sequences=tuple(counts))


def _plain_shape(groups: list[_Block], packing: Packing) -> RowShape:
    """A function of the batch alone, with few values."""
    each = -(-sum(map(_tokens, groups)) // packing.rows)
    wanted = max(_largest(groups, packing), min(packing.ample_row_tokens, each))
    length = bucket(packing.min_row_tokens, per_doubling=4)
    coarse = bucket(wanted, per_doubling=2 if wanted < SHORT_ROW else 4)
    length = length if wanted <= length else coarse
    is_whole = length <= SHORT_ROW and all(len(group) == 1 for group in groups)
    return roomiest_shape(length, length if is_whole else _longest(groups), packing)


def _fit(groups: list[_Block], packing: Packing, shapes: list[RowShape]) -> RowShape:
    """The cheapest shape, with a preference for those that need no compile."""

    def cost(shape: RowShape) -> float:
        microbatches = -(-len(_rows(groups, shape, packing)) // packing.rows)
        tokens = shape.length * (1 + shape.span / SPAN_THAT_DOUBLES_COST)
        if shape.sequences:  # cuDNN's arithmetic does not depend on the shape.
            tokens = shape.length + shape.copied_tokens / COPIES_THAT_COST_A_TOKEN
        return microbatches * (tokens + packing.ample_row_tokens / 4)

    longest, most = _longest(groups), max(_largest(groups, packing), packing.ample_row_tokens)
    lengths = [bucket(longest, smallest=packing.min_row_tokens, per_doubling=4)]
    while lengths[-1] < most:
        lengths.append(bucket(lengths[-1] + 1, per_doubling=4 if lengths[-1] < SHORT_ROW else 8))
    fresh = [_fitted_shape(groups, length, longest, packing) for length in reversed(lengths)]
    # A run may have been resumed with another attention than that of its shapes.
    is_counted = packing.attention == "cudnn"
    known = [s for s in shapes if s.span >= longest and bool(s.sequences) == is_counted]
    costs = {shape: cost(shape) for shape in (*fresh, *known)}
    best = min(fresh, key=costs.__getitem__)
    if near := [s for s in known if costs[s] <= TOLERANCE * costs[best] + TOLERATED_TOKENS]:
        return min(near, key=costs.__getitem__)
    shapes.append(best)
    return best


def _sizes(groups: list[_Block], shape: RowShape) -> Callable[[_Member], np.ndarray]:
    """What a reply takes of a row: its own tokens, and then its part of each of `sequences`."""
    members = [member for group in groups for member in group]
    tokens = np.array([len(member.sample.token_ids) for member in members])
    whole = tokens + [len(member.sample.prompt_ids) - 1 for member in members]
    narrower = [*shape.widths[1:], 0] if shape.sequences else []
    sizes = np.column_stack([tokens, whole[:, None] > np.array(narrower)])
    by_owner = {member.owner: size for member, size in zip(members, sizes, strict=True)}
    return lambda member: by_owner[member.owner]


def _rows(groups: list[_Block], shape: RowShape, packing: Packing) -> list[list[_Block]]:
    """Groups are split further only if that saves a microbatch."""
    size_of = _sizes(groups, shape)
    room = shape.length, *shape.sequences
    limit = min(shape.length, packing.max_row_tokens)
    blocks = [
        part for group in groups for part in _split(group, (limit, *shape.sequences), size_of)
    ]
    options = _first_fit(blocks, room, size_of), _reply_by_reply(groups, room, limit, size_of)
    return min(options, key=lambda rows: -(-len(rows) // packing.rows))


def _place(block: _Block, left: np.ndarray, size_of: Callable[[_Member], np.ndarray]) -> int:
    """Takes the block's room from the first row that has it, and returns that row's number."""
    size = np.sum([size_of(member) for member in block], axis=0)
    size[0] = _tokens(block)
    at = int(np.argmax((left >= size).all(axis=1)))
    left[at] -= size
    return at


def _first_fit(
    blocks: list[_Block], room: Sequence[int], size_of: Callable[[_Member], np.ndarray]
) -> list[list[_Block]]:
    """The largest block first."""
    rows: list[list[_Block]] = [[] for _ in blocks]
    left = np.tile(room, (len(rows), 1))
    for block in sorted(blocks, key=_tokens, reverse=True):
        rows[_place(block, left, size_of)].append(block)
    return [row for row in rows if row]


def _reply_by_reply(
    groups: list[_Block], room: Sequence[int], limit: int, size_of: Callable[[_Member], np.ndarray]
) -> list[list[_Block]]:
    """The longest first: beside a sibling if there is room, or else in the first gap."""
    rows: list[list[_Block]] = [[] for group in groups for _ in group]
    left = np.tile(room, (len(rows), 1))
    for group in sorted(groups, key=lambda group: _longest([group]), reverse=True):
        begun: list[tuple[int, _Block]] = []
        for member in sorted(group, key=lambda each: len(each.sample.token_ids), reverse=True):
            size = size_of(member)
            for at, block in begun:
                if (left[at] >= size).all() and _tokens(block) + size[0] <= limit:
                    block.append(member)
                    left[at] -= size
                    break
            else:
                block = [member]
                at = _place(block, left, size_of)
                rows[at].append(block)
                begun.append((at, block))
    return [row for row in rows if row]


def real_tokens(microbatches: Sequence[Microbatch], samples: Sequence[Sample]) -> int:
    """Neither padding nor the second copy of a group's prompt."""
    owners = {int(at) for batch in microbatches for at in np.unique(batch.owners[batch.loss_mask])}
    prompts = {(samples[at].group, samples[at].prompt_ids) for at in owners}
    return sum(len(ids) - 1 for _, ids in prompts) + sum(
        len(samples[at].token_ids) for at in owners
    )


def _microbatch(
    rows: list[list[_Block]], row_shape: RowShape, top_k: int, has_teacher: bool
) -> Microbatch:
    shape = (len(rows), row_shape.length)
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
    return Microbatch(layout=layout, span=row_shape.span, sequences=row_shape.sequences, **fields)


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
