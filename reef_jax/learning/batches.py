"""Packs samples into rows of tokens, in which a shared prefix is held once.

A row holds prefix trees, one after another and each depth first. For single replies that is
[prompt, reply, reply, ..., prompt, reply, ...]. A prompt's last token opens each of its replies
instead, so every reply position predicts one sampled token, and all fields line up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from reef_jax.core.model_input import has_images
from reef_jax.core.records import Sample
from reef_jax.learning.prefix_trees import Leaf, Node, Tree, depth_first, prefix_trees
from reef_jax.model.attention import Attend, Layout
from reef_jax.model.decoder import Forward
from reef_jax.model.expert_choices import UNRECORDED, recorded_choices
from reef_jax.model.image_inputs import Images, Stretch
from reef_jax.model.layers import DecoderSettings
from reef_jax.model.packed_recurrence import packed_recurrence
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.row_kernels import nesting_of, row_attention, sequence_widths
from reef_jax.model.sharding import bucket, place, round_up, sharding_for

SMALLEST_SPAN = 128
SHORT_ROW = 1024
SPAN_THAT_DOUBLES_COST = 2048  # An estimate, since it differs from model to model.
# A shape that is compiled is used again, unless it costs this much more than the best would.
TOLERANCE = 1.25
TOLERATED_TOKENS = 1024
# For cuDNN, a row's sequences are copied out and padded. Those of each width may take up so many
# times the row's length, which bounds the memory.
MOST_COPIED = (4, 2, 2)
COPIES_THAT_COST_A_TOKEN = 32  # By the bytes that a copy moves, against a layer's arithmetic.


class Microbatch(struct.PyTreeNode):
    """The rows of one forward pass, with all that a loss needs for each token."""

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
    # See `nesting_of`. It is counted only for Splash and for a recurrence, and is otherwise 0.
    nesting: int = struct.field(pytree_node=False, default=0)
    is_fresh: Bool[Array, "rows time"] | None = None  # Drawn by the very weights that score it.
    old_logp: Float[Array, "rows time"] | None = None
    ref_logp: Float[Array, "rows time"] | None = None
    teacher_logp: Float[Array, "rows time"] | None = None
    topk_ids: Int[Array, "rows time k"] | None = None
    topk_advantages: Float[Array, "rows time k"] | None = None
    arrays: Mapping[str, Float[Array, "rows time"]] = struct.field(default_factory=dict)
    # Of the samples with pictures. `on_devices` turns them into `images`.
    stretches: tuple[Stretch, ...] = struct.field(pytree_node=False, default=())
    images: Images | None = None
    experts: Int[Array, "rows time layers chosen"] | None = None  # The sampler's, to replay.

    def attention(self, settings: DecoderSettings) -> Attend:
        return row_attention(settings, self.layout, self.span, self.sequences, self.nesting or 1)

    def forward(self, policy: Policy, weights: Weights) -> Forward:
        """The model's pass over these rows."""
        assert not self.stretches, "A microbatch with pictures must pass through `on_devices`."
        attend = self.attention(policy.settings)
        recur = None
        if policy.settings.architecture.recurrence:
            assert self.nesting, "A recurrent model's microbatch must pass through `on_devices`."
            recur = packed_recurrence(policy.settings, self.layout, self.nesting)
        replayed = None if self.experts is None else jnp.moveaxis(self.experts, 2, 0)
        return policy.forward(
            weights,
            self.tokens,
            self.layout.positions,
            attend,
            recur=recur,
            images=self.images,
            replayed=replayed,
        )


def row_sharding(policy: Policy, batch: Microbatch) -> NamedSharding:
    return sharding_for(policy.settings.mesh, batch.tokens.shape, ("batch", None))


def on_devices(policy: Policy, weights: Weights, batch: Microbatch) -> Microbatch:
    """A packed microbatch as the programs of this policy and these weights take it."""
    if policy.settings.architecture.recurrence and not batch.nesting:
        batch = batch.replace(nesting=nesting_of(batch.layout))
    if batch.stretches:
        images = policy.images_in(np.asarray(batch.layout.positions), batch.stretches)
        batch = batch.replace(stretches=(), images=images)
    return place(batch, row_sharding(policy, batch))


@dataclass(frozen=True)
class Packing:
    """The limits on a microbatch's rows.

    A row holds at least its longest sample. A tree that does not fit in one row is split.
    """

    rows: int
    min_row_tokens: int
    max_row_tokens: int  # The most in one tree of several samples.
    ample_row_tokens: int = 0  # Enough to keep a device busy.
    attention: str = "xla"  # Splash needs no span, and cuDNN needs counts of sequences too.
    tolerated_tokens: int = TOLERATED_TOKENS  # The padding that is worth a compile saved.


class RowShape(NamedTuple):
    """The sizes for which a batch's programs are compiled."""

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


_Row = list[Tree]
_Placed = tuple[Node, int, int]  # With its row and its first column.
# By a sample's index: its reply's tokens, and then its part of each of `RowShape.sequences`.
_Sizes = Mapping[int, np.ndarray]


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


def has_advantage(sample: Sample) -> bool:
    """Whether the policy loss has a gradient on the sample, apart from any KL term."""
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
    shares = np.array([sample.share for sample in samples])
    weights = sample_weights(counts, aggregation, norm=norm, shares=shares)
    if skip_idle and weights.any():
        is_needed = np.array(list(map(has_advantage, samples)))
        if not weights[is_needed].any():  # A zero gradient still steps the optimiser.
            is_needed[np.flatnonzero(weights)[0]] = True
        weights = np.where(is_needed, weights, 0.0)
    trees = prefix_trees({owner: samples[owner] for owner in np.flatnonzero(weights).tolist()})
    if not trees:
        return []
    shape = _plain_shape(trees, packing) if shapes is None else _fit(trees, packing, shapes)
    top_k = max((s.topk_ids.shape[1] for s in samples if s.topk_ids is not None), default=0)
    has_teacher = any(sample.teacher_logp is not None for sample in samples)
    arrays = sorted({name for sample in samples for name in sample.arrays})
    rows = _rows(trees, shape, packing)
    rows += [[]] * (round_up(len(rows), packing.rows) - len(rows))
    microbatches = [
        _microbatch(rows[start : start + packing.rows], shape, weights, top_k, has_teacher, arrays)
        for start in range(0, len(rows), packing.rows)
    ]
    if packing.attention != "splash":
        return microbatches
    nesting = max(nesting_of(batch.layout) for batch in microbatches)
    return [batch.replace(nesting=nesting) for batch in microbatches]


def _split(tree: Tree, limit: int, sequences: Sequence[int], sizes: _Sizes) -> list[Tree]:
    """Trees of at most `limit` tokens and these `sequences`, unless one sample is larger."""
    parts: list[Tree] = []
    used = np.zeros(len(sequences), int)
    for leaf in tree.leaves:
        own = sizes[leaf.owner][1:] if sequences else 0
        fits = parts and parts[-1].tokens + parts[-1].tokens_added_by(leaf) <= limit
        if fits and not (sequences and (used + own > sequences).any()):
            parts[-1].add(leaf)
        else:
            parts.append(Tree(leaf))
            used[:] = 0
        used += own
    return parts


def _longest_sample(trees: list[Tree]) -> int:
    return max(leaf.length for tree in trees for leaf in tree.leaves)


def _largest_tree(trees: list[Tree], packing: Packing) -> int:
    parts = (part for tree in trees for part in _split(tree, packing.max_row_tokens, (), {}))
    return max(part.tokens for part in parts)


def roomiest_shape(length: int, longest: int, packing: Packing) -> RowShape:
    """The shape with this length that holds the most sequences."""
    span = bucket(longest, smallest=SMALLEST_SPAN, per_doubling=2 if longest > SHORT_ROW else 1)
    span = length if packing.attention == "splash" else min(span, length)
    if packing.attention != "cudnn":
        return RowShape(length, span)
    shares = zip(MOST_COPIED, sequence_widths(span), strict=False)
    counts = np.cumsum([max(1, share * length // width) for share, width in shares])
    return RowShape(length, span, tuple(np.minimum(counts, length).tolist()))


def _fitted_shape(trees: list[Tree], length: int, longest: int, packing: Packing) -> RowShape:
    """The shape with this length that has no more room for sequences than its rows need."""
    shape = roomiest_shape(length, longest, packing)
    if not shape.sequences:
        return shape
    sizes = _sizes(trees, shape)
    by_row = [
        np.sum([sizes[leaf.owner] for tree in row for leaf in tree.leaves], axis=0)
        for row in _rows(trees, shape, packing)
    ]
    used = np.max(by_row, axis=0)[1:]
    counts = (min(bucket(int(n)), most) for n, most in zip(used, shape.sequences, strict=True))
    return shape._replace(sequences=tuple(counts))


def _plain_shape(trees: list[Tree], packing: Packing) -> RowShape:
    """A shape that depends on this batch alone. It is rounded coarsely, to keep compiles few."""
    shortest = bucket(packing.min_row_tokens, per_doubling=4)
    has_no_groups = all(len(tree.leaves) == 1 for tree in trees)

    def shape_for(tokens: int) -> RowShape:
        length = shortest
        if tokens > shortest:
            length = bucket(tokens, per_doubling=2 if tokens < SHORT_ROW else 4)
        is_whole = length <= SHORT_ROW and has_no_groups
        return roomiest_shape(length, length if is_whole else _longest_sample(trees), packing)

    largest = _largest_tree(trees, packing)
    even_share = -(-sum(tree.tokens for tree in trees) // packing.rows)
    ample = shape_for(max(largest, min(packing.ample_row_tokens, even_share)))
    # Trees of just over half a row would leave the rest of each row empty.
    snug = shape_for(largest)
    return min(ample, snug, key=lambda shape: _cost(trees, shape, packing))


def _cost(trees: list[Tree], shape: RowShape, packing: Packing) -> float:
    """The time that the trees take in rows of this shape, counted in tokens."""
    microbatches = -(-len(_rows(trees, shape, packing)) // packing.rows)
    tokens = shape.length * (1 + shape.span / SPAN_THAT_DOUBLES_COST)
    if shape.sequences:  # cuDNN's arithmetic does not depend on the shape.
        tokens = shape.length + shape.copied_tokens / COPIES_THAT_COST_A_TOKEN
    return microbatches * (tokens + packing.ample_row_tokens / 4)


def _fit(trees: list[Tree], packing: Packing, shapes: list[RowShape]) -> RowShape:
    """The cheapest shape, with a preference for those that need no compile."""
    longest = _longest_sample(trees)
    most = max(_largest_tree(trees, packing), packing.ample_row_tokens)
    lengths = [bucket(longest, smallest=packing.min_row_tokens, per_doubling=4)]
    while lengths[-1] < most:
        lengths.append(bucket(lengths[-1] + 1, per_doubling=4 if lengths[-1] < SHORT_ROW else 8))
    fresh = [_fitted_shape(trees, length, longest, packing) for length in reversed(lengths)]
    # A run may have been resumed with another attention than that of its shapes.
    is_counted = packing.attention == "cudnn"
    known = [s for s in shapes if s.span >= longest and bool(s.sequences) == is_counted]
    costs = {shape: _cost(trees, shape, packing) for shape in (*fresh, *known)}
    best = min(fresh, key=costs.__getitem__)
    if near := [s for s in known if costs[s] <= TOLERANCE * costs[best] + packing.tolerated_tokens]:
        return min(near, key=costs.__getitem__)
    shapes.append(best)
    return best


def _sizes(trees: list[Tree], shape: RowShape) -> _Sizes:
    leaves = [leaf for tree in trees for leaf in tree.leaves]
    replies = np.array([leaf.reply_length for leaf in leaves])
    lengths = np.array([leaf.length for leaf in leaves])
    narrower = [*shape.widths[1:], 0] if shape.sequences else []
    sizes = np.column_stack([replies, lengths[:, None] > np.array(narrower)])
    return {leaf.owner: size for leaf, size in zip(leaves, sizes, strict=True)}


def _rows(trees: list[Tree], shape: RowShape, packing: Packing) -> list[_Row]:
    """The trees in rows of this shape. They are split further only if that saves a microbatch."""
    sizes = _sizes(trees, shape)
    room = shape.length, *shape.sequences
    limit = min(shape.length, packing.max_row_tokens)
    parts = [part for tree in trees for part in _split(tree, limit, shape.sequences, sizes)]
    options = _first_fit(parts, room, sizes), _reply_by_reply(trees, room, limit, sizes)
    return min(options, key=lambda rows: -(-len(rows) // packing.rows))


def _place(tree: Tree, left: np.ndarray, sizes: _Sizes) -> int:
    """Takes the tree's room from the first row that has it, and returns that row's number."""
    size = np.sum([sizes[leaf.owner] for leaf in tree.leaves], axis=0)
    size[0] = tree.tokens
    row = int(np.argmax((left >= size).all(axis=1)))
    left[row] -= size
    return row


def _first_fit(trees: list[Tree], room: Sequence[int], sizes: _Sizes) -> list[_Row]:
    """Puts each tree in the first row that has room for it, the largest tree first."""
    rows: list[_Row] = [[] for _ in trees]
    left = np.tile(room, (len(rows), 1))
    for tree in sorted(trees, key=lambda tree: tree.tokens, reverse=True):
        rows[_place(tree, left, sizes)].append(tree)
    return [row for row in rows if row]


def _reply_by_reply(
    trees: list[Tree], room: Sequence[int], limit: int, sizes: _Sizes
) -> list[_Row]:
    """Puts each reply beside a sibling if there is room, or else in the first gap.

    Of one prompt's replies, the longest goes first.
    """
    rows: list[_Row] = [[] for _ in sizes]
    left = np.tile(room, (len(rows), 1))
    for tree in sorted(trees, key=lambda tree: _longest_sample([tree]), reverse=True):
        begun: list[tuple[int, Tree]] = []
        for leaf in sorted(tree.leaves, key=lambda leaf: (leaf.rank, -leaf.reply_length)):
            if begun and begun[-1][1].leaves[0].rank != leaf.rank:
                del begun[:-1]  # The latest part shares the most with a new prompt.
            size = sizes[leaf.owner].copy()
            for row, part in begun:
                size[0] = part.tokens_added_by(leaf)
                if part.tokens + size[0] <= limit and (left[row] >= size).all():
                    part.add(leaf)
                    left[row] -= size
                    break
            else:
                part = Tree(leaf)
                row = _place(part, left, sizes)
                rows[row].append(part)
                begun.append((row, part))
    return [row for row in rows if row]


def real_tokens(microbatches: Sequence[Microbatch], samples: Sequence[Sample]) -> int:
    """The number of tokens that are neither padding nor a second copy of a shared prefix."""
    owners = {int(at) for batch in microbatches for at in np.unique(batch.owners[batch.loss_mask])}
    return sum(tree.tokens for tree in prefix_trees({owner: samples[owner] for owner in owners}))


def _microbatch(
    rows: list[_Row],
    row_shape: RowShape,
    weights: np.ndarray,
    top_k: int,
    has_teacher: bool,
    arrays: Sequence[str],
) -> Microbatch:
    shape = (len(rows), row_shape.length)
    fields: dict[str, Any] = {"loss_mask": np.zeros(shape, bool)}
    for name in ("tokens", "targets", "owners", *Layout._fields):
        fields[name] = np.zeros(shape, np.int32)
    for name in ("loss_weights", "advantages", "behaviour_logp"):
        fields[name] = np.zeros(shape, np.float32)
    fields["temperature"] = np.ones(shape, np.float32)
    if has_teacher:
        fields["teacher_logp"] = np.zeros(shape, np.float32)
    if top_k:
        fields["topk_ids"] = np.zeros((*shape, top_k), np.int32)
        fields["topk_advantages"] = np.zeros((*shape, top_k), np.float32)
    own_arrays: dict[str, Any] = {name: np.zeros(shape, np.float32) for name in arrays}
    placed: list[_Placed] = []
    for row, trees in enumerate(rows):
        start = 0
        nodes = [node for tree in trees for node in depth_first(tree)]
        for segment, node in enumerate(nodes, start=1):
            own = {
                "tokens": node.tokens,
                "positions": node.position + np.arange(len(node.tokens)),
                "segments": segment,
                "subtree_ends": segment + node.descendants,
            }
            end = start + len(node.tokens)
            placed.append((node, row, start))
            if node.leaf:
                own |= _reply_fields(node.leaf, weights[node.leaf.owner])
                for name, values in node.leaf.sample.arrays.items():
                    own_arrays[name][row, start:end] = values
            for name, values in own.items():
                if values is not None:
                    fields[name][row, start:end] = values
            start = end
    layout = Layout(*(fields.pop(name) for name in Layout._fields))
    return Microbatch(
        layout=layout,
        span=row_shape.span,
        sequences=row_shape.sequences,
        arrays=own_arrays,
        stretches=_stretches(placed),
        experts=_experts(placed, shape),
        **fields,
    )


def _stretches(placed: Sequence[_Placed]) -> tuple[Stretch, ...]:
    found = []
    for node, row, column in placed:
        sample = node.holder.sample
        if has_images(sample.prompt_ids) or has_images(sample.token_ids):
            sequence = sample.prompt_ids.followed_by(sample.token_ids)
            end = node.position + len(node.tokens)
            found.append(Stretch(sequence, node.position, end, row, column))
    return tuple(found)


def _experts(placed: Sequence[_Placed], shape: tuple[int, int]) -> Any:
    """The recorded experts of every token, if any has them. A shared token has one sample's."""
    samples = {node.holder.owner: node.holder.sample for node, _, _ in placed}
    recorded = {owner: recorded_choices(sample) for owner, sample in samples.items()}
    experts = None
    for node, row, column in placed:
        if (choices := recorded[node.holder.owner]) is None:
            continue
        if experts is None:
            experts = np.full((*shape, *choices.shape[1:]), UNRECORDED, choices.dtype)
        own = choices[node.position : node.position + len(node.tokens)]
        experts[row, column : column + len(own)] = own
    return experts


def _reply_fields(leaf: Leaf, weight: float) -> dict[str, Any]:
    sample = leaf.sample
    return {
        "targets": sample.token_ids,
        "loss_mask": sample.loss_mask,
        "loss_weights": weight * np.asarray(sample.loss_mask),
        "advantages": sample.advantage,
        "temperature": sample.temperature,
        "behaviour_logp": sample.behaviour_logp,
        "teacher_logp": sample.teacher_logp,
        "owners": leaf.owner,
        "topk_ids": sample.topk_ids,
        "topk_advantages": sample.topk_advantages,
    }
