import copy
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reef_jax.core.records import Sample, Sampled, join_turns
from reef_jax.learning.batches import Packing, RowShape, pack, real_tokens
from reef_jax.model.attention import Layout, visible
from reef_jax.model.row_kernels import sequence_widths
from support import tiny

samples = st.lists(
    st.builds(
        lambda group, length, advantage, is_trained: tiny.sample(
            group, 1 + 7 * group, length, advantage, loss_mask=is_trained
        ),
        st.integers(0, 4),
        st.integers(1, 20),
        st.integers(-9, 9),
        st.sampled_from([True, True, True, False]),
    ),
    max_size=20,
)
packings = st.builds(Packing, st.integers(1, 3), st.integers(1, 32), st.sampled_from([32, 4096]))


def unpack(microbatches):
    """Yields each reply's prompt, tokens and advantage, as attention and the loss see them."""
    for batch in microbatches:
        for row, segments in enumerate(batch.layout.segments):
            layout = Layout(*(ids[row] for ids in batch.layout))
            for segment in np.unique(segments[batch.loss_mask[row]]):
                own = segments == segment
                seen = visible(Layout(*(ids[own][-1:] for ids in layout)), layout)[0]
                assert batch.layout.positions[row][seen].tolist() == list(range(seen.sum()))
                assert seen.sum() <= batch.span
                inputs = batch.tokens[row][seen].tolist()
                reply = batch.targets[row][own].tolist()
                prompt = inputs[: len(inputs) - len(reply) + 1]
                assert inputs == prompt + reply[:-1]
                yield tuple(prompt), tuple(reply), batch.advantages[row][own][0]


@given(samples, packings, st.sampled_from([None, [], [RowShape(40, 40), RowShape(96, 24)]]))
def test_packing_loses_repeats_and_mixes_nothing(samples, packing, shapes):
    microbatches = pack(samples, packing, "seq_mean", norm=20, shapes=copy.copy(shapes))
    trained = [(s.prompt_ids, s.token_ids, s.advantage) for s in samples if s.loss_mask]
    assert sorted(unpack(microbatches)) == sorted(trained)
    assert len({(batch.tokens.shape, batch.span) for batch in microbatches}) <= 1
    assert all(len(batch.tokens) == packing.rows for batch in microbatches)


@given(samples, packings, st.sampled_from(["seq_mean", "token_mean"]))
def test_the_weights_of_a_mean_add_up_to_one_over_the_whole_batch(samples, packing, aggregation):
    microbatches = pack(samples, packing, aggregation, norm=20)
    total = sum(batch.loss_weights.sum() for batch in microbatches)
    assert total == pytest.approx(int(any(sample.loss_mask for sample in samples)), abs=1e-5)


def test_a_groups_prompt_takes_up_room_once():
    group = [tiny.sample(0, 30, 4, advantage) for advantage in range(8)]
    [batch] = pack(group, Packing(1, 16, 4096), "seq_mean", norm=4)
    assert np.count_nonzero(batch.layout.segments) == 29 + 8 * 4


# With so few different tokens, prompts share prefixes of every length, and branch in every way.
turns = st.lists(
    st.builds(
        lambda group, prompt, reply: Sample(
            group, prompt, tuple(reply), (0.0,) * len(reply), 1.0, 1.0, share=0.5
        ),
        st.integers(0, 1),
        st.lists(st.integers(1, 2), min_size=1, max_size=12),
        st.lists(st.integers(1, 2), min_size=1, max_size=5),
    ),
    min_size=1,
    max_size=24,
)


def packed_tokens(microbatches):
    return sum(np.count_nonzero(batch.layout.segments) for batch in microbatches)


@given(
    turns,
    packings,
    st.sampled_from(["xla", "splash", "cudnn"]),
    st.sampled_from([None, [], [RowShape(24, 24)]]),
)
def test_each_turn_sees_its_own_prompt_and_no_more_however_prompts_overlap(
    samples, packing, attention, shapes
):
    packing = dataclasses.replace(packing, attention=attention)
    microbatches = pack(samples, packing, "seq_mean", norm=1, shapes=copy.copy(shapes))
    assert sorted(unpack(microbatches)) == sorted((s.prompt_ids, s.token_ids, 1) for s in samples)
    assert real_tokens(microbatches, samples) <= packed_tokens(microbatches)


@given(turns)
def test_with_room_enough_each_prefix_of_a_groups_turns_is_held_once(samples):
    prefixes = {(s.group, s.prompt_ids[:n]) for s in samples for n in range(1, len(s.prompt_ids))}
    least = len(prefixes) + sum(len(sample.token_ids) for sample in samples)
    microbatches = pack(samples, Packing(1, 512, 512), "seq_mean", norm=1)
    assert packed_tokens(microbatches) == real_tokens(microbatches, samples) == least


def test_a_groups_opening_and_each_episodes_past_take_up_room_once():
    samples = tiny.rewritten_episodes(8, 8, opening=100, reply=20, kept=30)
    microbatches = pack(samples, Packing(1, 256, 4096, 512), "seq_mean", norm=1, shapes=[])
    assert len(samples) == 64
    assert packed_tokens(microbatches) == 100 + 8 * (7 * 30 + 8 * 20)


@pytest.mark.parametrize(("second", "prefixes"), [((1, 2, 3, 5), 3 + 3), ((1, 2, 3, 4, 5), 4)])
def test_whole_samples_share_a_prefix_only_if_one_prompt_continues_another(second, prefixes):
    samples = [Sample(0, prompt, (9,), (0.0,), 1.0, 1.0) for prompt in ((1, 2, 3, 4), second)]
    assert packed_tokens(pack(samples, Packing(1, 16, 16), "seq_mean", norm=1)) == prefixes + 2


def test_the_mask_comes_from_lengths_so_an_end_token_that_equals_the_padding_is_trained():
    sample = Sample(0, (7, 8), (5, 6, 0), (-1.0,) * 3, 1.0, 1.0)
    [batch] = pack([sample], Packing(1, 6, 6), "token_sum", norm=3)
    assert batch.tokens.tolist() == [[7, 8, 5, 6, 0, 0]]
    assert batch.targets.tolist() == [[0, 5, 6, 0, 0, 0]]
    assert batch.loss_mask.tolist() == [[False, True, True, True, False, False]]


def test_each_turn_trains_on_the_exact_ids_it_was_sampled_with(opened):
    # The tokenizer would write "ab" as one token, and this template drops the earlier reply.
    chat = opened[0].chat
    a, b = (chat.encode([{"role": "user", "content": letter}])[3] for letter in "ab")
    assert chat.decode([a, b]) == "ab"
    turns = [Sample(0, prompt, (a, b), (-1.0, -1.0), 1.0, 1.0) for prompt in ((9,), (9, 4, 9))]
    microbatches = pack(turns, Packing(1, 16, 16), "seq_mean", norm=2)
    assert sorted(unpack(microbatches)) == [((9,), (a, b), 1), ((9, 4, 9), (a, b), 1)]


@pytest.mark.parametrize("aggregation", ["seq_mean", "token_mean", "fixed_norm"])
def test_an_episode_weighs_the_same_whole_or_split(aggregation):
    def weights(second_prompt):
        calls = [((3, 4), (5, 6, 7)), (second_prompt, (9,))]
        pieces = join_turns([Sampled(p, t, (0.0,) * len(t), 1.0, 1.0, 0) for p, t in calls])
        samples = [*pieces, tiny.sample(1, 4, 2)]
        [batch] = pack(samples, Packing(1, 64, 64), aggregation, norm=8)
        return len(pieces), sorted(batch.loss_weights[batch.loss_mask])

    (one, whole) = weights((3, 4, 5, 6, 7, 8))
    (two, split) = weights((3, 8))
    assert (one, two) == (1, 2) and split == pytest.approx(whole)


def test_groups_are_split_to_fill_more_shards_than_there_are_groups():
    samples = [tiny.sample(group, 33, 120, 1.0) for group in range(32) for _ in range(8)]
    [batch] = pack(samples, Packing(64, 256, 16_384, 4096), "seq_mean", norm=1, shapes=[])
    assert batch.tokens.shape == (64, 32 + 4 * 120)
    assert real_tokens([batch], samples) == 32 * (32 + 8 * 120)


def test_samples_of_just_over_half_a_row_get_shorter_rows():
    def lengths(reply, tolerated=0, shapes=None):
        samples = [tiny.sample(group, 100, reply, 1.0) for group in range(4)]
        packing = Packing(1, 256, 16_384, 512, tolerated_tokens=tolerated)
        batches = pack(samples, packing, "seq_mean", norm=1, shapes=shapes)
        return [batch.tokens.shape[1] for batch in batches]

    assert lengths(150) == [512] * 2
    assert lengths(210) == [384] * 4
    assert lengths(210, 300, [RowShape(512, 512)]) == [320] * 4
    assert lengths(210, 1024, [RowShape(512, 512)]) == [512] * 4


def test_a_shape_is_used_again_until_it_is_too_short_or_far_too_costly():
    shapes = []
    for length, count in ((100, 1), (90, 1), (110, 1), (300, 2), (280, 2), (4000, 3), (100, 3)):
        samples = [tiny.sample(group, 9, length, 1.0) for group in range(4) for _ in range(8)]
        pack(samples, Packing(1, 256, 16_384, 512), "seq_mean", norm=1, shapes=shapes)
        assert len(shapes) == count


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from([1, 30, 200, 700, 2500])), max_size=30),
    st.sampled_from([None, [], [RowShape(4096, 3072)], [RowShape(4096, 3072, (1, 2, 3))]]),
)
@settings(max_examples=40)
def test_no_row_holds_more_sequences_of_a_width_than_cudnn_is_given(replies, shapes):
    samples = [tiny.sample(group, 1 + 90 * group, length) for group, length in replies]
    packing = Packing(1, 256, 4096, 4096, "cudnn")
    microbatches = pack(samples, packing, "seq_mean", norm=1, shapes=copy.copy(shapes))
    assert sorted(unpack(microbatches)) == sorted((s.prompt_ids, s.token_ids, 1) for s in samples)
    for batch in microbatches:
        lengths = sorted((len(p) - 1 + len(r) for p, r, _ in unpack([batch])), reverse=True)
        widths = np.repeat(sequence_widths(batch.span), np.diff([0, *batch.sequences]))
        assert len(lengths) <= len(widths) and (lengths <= widths[: len(lengths)]).all()
