"""The faster ways of decoding, against the plain one: a chunk ahead, and unrolled."""

import dataclasses
import gc
import weakref
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reef_jax
from reef_jax.core.releases import Lora
from reef_jax.model import weights as model_weights
from reef_jax.resources import models
from reef_jax.sampling.held_weights import DecodingWeights, HeldWeights, should_unroll
from support import tiny
from support.families import MESH, write_family
from support.schedulers import conversations_for, drain, submit


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 7, 33, 60]), st.integers(1, 40), st.booleans()),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([144, 4096]),
)
@settings(max_examples=15)
def test_overlap_changes_no_reply_through_stops_refills_and_preemption(opened, rows, cache_tokens):
    requests = [
        tiny.request(tiny.ids(length), seed, limit, stop=tuple("aeiouAEIOU") * stops)
        for seed, (length, limit, stops) in enumerate(rows)
    ]
    own = {"max_slots": 4, "cache_tokens": cache_tokens, "largest": Counter(), "usage": Counter()}
    plain, ahead = (
        dataclasses.replace(opened[0].sampler, overlaps=each, **own).generate(opened[1], requests)
        for each in (False, True)
    )
    for one, other in zip(plain, ahead, strict=True):
        assert (one.token_ids, one.text) == (other.token_ids, other.text)
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=2e-5)


def test_overlap_changes_no_chat_beside_other_weights_a_steered_one_and_a_cancelled_one(opened):
    first = HeldWeights(opened[1])
    second = HeldWeights({name: 1.2 * each for name, each in opened[1].items()})

    def replies(overlaps):
        chats = conversations_for(opened[0], overlaps=overlaps)
        jobs = [submit(chats, held, tiny.ids(9), 50) for held in (first, second, first)]
        chats.advance()
        chats.advance()
        jobs.pop().future.cancel()
        jobs.append(submit(chats, first, tiny.ids(20), 9, frequency_penalty=5.0))
        jobs.append(submit(chats, second, tiny.ids(40), 30))
        drain(chats)
        return [job.future.result(0).token_ids for job in jobs]

    assert replies(True) == replies(False)


@pytest.mark.slow
def test_a_stale_run_that_overlaps_trains_every_step(folder, tmp_path):
    own = {"sampling.overlap": "on", "rollout.max_staleness": 1, "sampling.max_new_tokens": 40}
    reef_jax.run(tiny.config_for(folder, own | {"steps": 3, "sampling.slots": 12}), tmp_path)
    assert [line["updates/applied"] for line in tiny.metrics_of(tmp_path)] == [1, 1, 1]


def with_adapter(folder, settings, targets):
    model = models.open_model(tiny.config_for(folder, settings), Lora(2, 3.0, targets))
    random = np.random.default_rng(0)
    adapter = {
        name: each + jnp.array(random.normal(0, 0.2, each.shape), each.dtype)
        for name, each in model_weights.new_adapter(model.policy, 0).items()
    }
    return model, model.load_base(jnp.float32), adapter


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "devices", "targets"),
    [
        ("qwen2", 4, ("q_proj", "v_proj", "up_proj", "down_proj")),
        ("olmo2", 1, ("k_proj", "gate_proj", "up_proj")),
        pytest.param("qwen3_moe", 4, ("o_proj", "gate_proj"), marks=pytest.mark.pods),
    ],
)
def test_unrolled_weights_draw_what_the_stored_ones_do(
    tmp_path, use_devices, family, devices, targets
):
    folder = write_family(tmp_path / family, family)
    use_devices(devices)
    model, base, adapter = with_adapter(folder, MESH if devices > 1 else {}, targets)
    requests = [tiny.request(tiny.ids(40), seed, 8) for seed in range(4)]
    sampler = dataclasses.replace(model.sampler, unrolls=True)
    for reply in sampler.generate(base | adapter, requests):
        drawn = requests[0].prompt_ids, reply.token_ids
        expected = tiny.plain_logprobs(model.policy, base | adapter, *drawn)
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("key", ["model.dtype", "model.base_dtype"])
def test_unrolled_weights_in_bfloat16_draw_what_the_stored_ones_do(folder, key):
    model, base, adapter = with_adapter(folder, {key: "bfloat16"}, ("q_proj", "up_proj"))
    weights = {name: each.astype(jnp.bfloat16) for name, each in base.items()} | adapter
    request = tiny.request(tiny.ids(40), 0, 8)
    [reply] = dataclasses.replace(model.sampler, unrolls=True).generate(weights, [request])
    expected = tiny.plain_logprobs(model.policy, weights, request.prompt_ids, reply.token_ids)
    tolerance = 0.05 if key == "model.dtype" else 1e-3
    np.testing.assert_allclose(reply.logprobs, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("mlp_width", "settings", "device_bytes", "unrolls"),
    [
        (48, {}, 1 << 34, False),
        (1 << 17, {}, 1 << 34, True),  # Its layers take 101 MB.
        (1 << 17, {}, 1 << 28, False),
        (1 << 18, {"dtype": jnp.dtype("bfloat16")}, 1 << 34, True),
        (1 << 18, {"is_base_narrow": True}, 1 << 34, False),
    ],
)
def test_a_cpu_decodes_from_a_copy_only_where_that_is_faster_and_fits(
    folder, mlp_width, settings, device_bytes, unrolls
):
    policy = tiny.open_model(folder)[0].policy
    wide = dataclasses.replace(policy.settings.architecture, mlp_width=mlp_width)
    assert should_unroll(policy.changed(architecture=wide, **settings), device_bytes) == unrolls


def test_adapters_share_one_unrolled_base_which_goes_with_the_last_of_them(folder):
    model, base, adapter = with_adapter(folder, {"model.scan_layers": True}, ("q_proj",))
    decoding = DecodingWeights(model.policy, unrolls=True)
    first = HeldWeights(base | adapter)
    second = HeldWeights(base | {name: 2 * each for name, each in adapter.items()})
    joined, down = (f"model.layers.1.self_attn.qkv_proj.{n}" for n in ("weight", "lora_A.weight"))
    assert decoding.of(first)[joined] is decoding.of(second)[joined]
    np.testing.assert_array_equal(2 * decoding.of(first)[down], decoding.of(second)[down])
    copy = weakref.ref(decoding.of(first)[joined])
    del first, second
    gc.collect()
    assert copy() is None
