"""The accelerator paths against the plain one: kernels, stacked layers and resting weights."""

import contextlib
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import served
import tiny
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import reef_jax
from reef_jax.core.endpoint import ChatRequest
from reef_jax.learning.batches import Packing, pack
from reef_jax.loop import models
from reef_jax.model.attention import row_attention

pytestmark = pytest.mark.pods

SAMPLES = [
    tiny.sample(group, 20 + 30 * group, 9 + 7 * n, n) for group in range(3) for n in range(4)
]


def attention_and_gradients(settings, batch, dtype=jnp.float32):
    random, is_real = np.random.default_rng(0), (batch.layout.segments > 0)[..., None, None]
    q, k, v, slope = (
        random.normal(size=(*batch.tokens.shape, n, 16)).astype(dtype) for n in (4, 2, 2, 4)
    )

    def compute(*inputs):
        attend = row_attention(settings, batch.layout, batch.span)
        output, backward = jax.vjp(lambda *each: attend(*each, None, None)[0] * is_real, *inputs)
        return output, *backward(slope)

    return jax.jit(compute), (q, k, v)


def test_splash_matches_xla_on_shared_prompts_and_a_mesh_with_gradients(folder, use_devices):
    use_devices(4)
    policy = models.open_model(tiny.config_for(folder, {"mesh.tensor": 2}), None).policy
    [batch] = pack(SAMPLES, Packing(2, 320, 320), "seq_mean", norm=1)
    assert batch.layout.prefixes.max() > 1 and not batch.layout.segments.all()
    got, expected = (
        compute(*inputs)
        for compute, inputs in (
            attention_and_gradients(policy.changed(attention=a).settings, batch)
            for a in ("splash", "xla")
        )
    )
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)


@pytest.mark.parametrize("length", [192, 1024])
def test_the_gpu_path_lowers_to_cudnn_and_masks_as_xla_does(opened, monkeypatch, length):
    batch = pack(SAMPLES, Packing(2, length, length), "seq_mean", norm=1)[0]
    settings = opened[0].policy.changed(attention="cudnn").settings
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    compute, inputs = attention_and_gradients(settings, batch, jnp.bfloat16)
    text = compute.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaScaleBiasSoftmax" in text and "SoftmaxBackward" in text
    # The gradients of the queries, keys and values, and a workspace. None for the mask.
    assert re.search(r"%\d+:(\d) = [^\n]*SoftmaxBackward", text)[1] == "4"

    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, mask, implementation: real(*a, mask=mask)
    )
    got, expected = (
        f(*x)
        for f, x in (
            attention_and_gradients(s, batch) for s in (settings, opened[0].policy.settings)
        )
    )
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)


def test_stacked_layers_on_a_mesh_train_and_store_what_unrolled_ones_do(
    folder, tmp_path, use_devices, cli
):
    settings = {"model.lora_rank": 4, "optimizer.eps": 1e-3}
    reef_jax.run(tiny.config_for(folder, settings), tmp_path / "plain")
    use_devices(4)
    settings |= {"model.scan_layers": True, "model.remat": True, "mesh.fsdp": 2, "mesh.tensor": 2}
    reef_jax.run(tiny.config_for(folder, settings), tmp_path / "stacked")
    runs = tmp_path / "plain", tmp_path / "stacked"
    for plain, stacked in zip(*map(tiny.metrics_of, runs), strict=True):
        assert stacked == pytest.approx(plain, abs=1e-4)
    plain, stacked = (
        {
            t["name"]: t["change_norm"]
            for t in json.loads(cli("audit", run, "--json").out)["tensors"]
        }
        for run in runs
    )
    assert stacked == pytest.approx(plain, abs=1e-4)


def test_a_stacked_and_sharded_server_cache_continues_conversations(folder, opened, use_devices):
    use_devices(4)
    config = served.config_for(
        folder, {"model.scan_layers": True, "mesh.fsdp": 2, "mesh.tensor": 2}
    )
    with contextlib.ExitStack() as stack:
        endpoint = models.start_engine(*models.open_for_sampling(config), stack)
        asked = [
            ChatRequest([served.user("x" * 80 + end)], temperature=1.0, seed=0) for end in "abcde"
        ]
        replies = [future.result() for future in list(map(endpoint.submit, asked))]
    assert replies[-1].cached_tokens >= 80
    for drawn in (reply.sampled for reply in replies):
        expected = tiny.plain_logprobs(
            opened[0].policy, opened[1], drawn.prompt_ids, drawn.token_ids
        )
        np.testing.assert_allclose(drawn.logprobs, expected, atol=1e-4)
