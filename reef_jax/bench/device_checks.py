"""Checks of the code that only an accelerator runs, on random weights. `make gpu-check` calls them.

    python -m reef_jax.bench.device_checks machine|attention|serve_and_learn SHAPE

Each prints one JSON object, with `passed`.
"""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from reef_jax.core.config import load_config
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError
from reef_jax.core.records import Sample
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.learning.batches import Microbatch, Packing, pack
from reef_jax.learning.losses import score
from reef_jax.loop import models
from reef_jax.model.architecture import FAMILIES, KNOWN_SHAPES, Architecture, known_shape
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.tensor_files import write_tensors
from reef_jax.model.weights import random_base, stored_form

MOST_LAYERS = 4  # More would only take longer to compile.
ROW_TOKENS = (192, 768)  # Attention takes the first whole, and the second in blocks.
# A kernel may be this many times as far from float32 as XLA is in bfloat16.
ALLOWED_ERROR = 2.0
LARGEST_LOGP_GAP = 0.05
LEARNING_SECONDS = 300


def machine(_: Architecture) -> Json:
    device = jax.devices()[0]
    return {
        "passed": True,
        "device": device.device_kind,
        "platform": device.platform,
        "devices": jax.device_count(),
        "jax": jax.__version__,
        "shapes": {
            name: _config_json(s)
            for name, s in KNOWN_SHAPES.items()
            if s.family == FAMILIES["qwen3"]
        },
    }


def attention(shape: Architecture) -> Json:
    """The kernel's log-probs and gradients against XLA's. Without a GPU, the kernel is Splash."""
    kernel = "cudnn" if jax.devices()[0].platform == "gpu" else "splash"
    exact = _policy(shape)
    weights = random_base(exact, 0, jnp.float32)
    rows: list[Json] = []
    for length in ROW_TOKENS:
        batch = pack(_groups(shape), Packing(1, length, length), "token_sum", norm=1)[0]
        reference, xla, own = (
            _logp_and_gradient(
                exact.changed(dtype=jnp.dtype(dtype), attention=name), weights, batch
            )
            for dtype, name in (("float32", "xla"), ("bfloat16", "xla"), ("bfloat16", kernel))
        )
        for at, quantity in enumerate(("logp", "gradient")):
            errors = {
                "kernel_from_xla": _relative_error(own[at], xla[at]),
                "kernel_from_float32": _relative_error(own[at], reference[at]),
                "xla_from_float32": _relative_error(xla[at], reference[at]),
            }
            rows.append({"row_tokens": length, "quantity": quantity, **errors})
    passed = all(r["kernel_from_float32"] <= ALLOWED_ERROR * r["xla_from_float32"] for r in rows)
    return {"passed": passed, "kernel": kernel, "relative_errors": rows}


def _policy(shape: Architecture) -> Policy:
    """In float32, with XLA's attention, on one device."""
    plain = {"model.dtype": "float32", "model.attention": "xla", "model.scan_layers": True}
    config = load_config("base", plain)
    return models.make_policy(config, shape, shape.vocabulary, None, jax.devices()[:1])


def _groups(shape: Architecture) -> list[Sample]:
    """Uneven replies that share prompts, so the mask has every kind of edge, and padding."""
    random = np.random.default_rng(0)

    def ids(count: int) -> tuple[int, ...]:
        return tuple(random.integers(shape.vocabulary, size=count).tolist())

    prompts = [ids(20 + 15 * group) for group in range(4)]
    return [
        Sample(group, prompt, ids(length), (0.0,) * length, 1.0, random.normal())
        for group, prompt in enumerate(prompts)
        for length in (9, 16, 31, 44)
    ]


@jax.jit(static_argnums=0)
def _logp_and_gradient(policy: Policy, weights: Weights, batch: Microbatch) -> tuple[Any, Any]:
    def objective(weights: Weights) -> tuple[jax.Array, jax.Array]:
        logp = score(policy, weights, batch, chunk=256).logp
        return jnp.sum(logp * batch.advantages), logp

    gradient, logp = jax.grad(objective, has_aux=True)(weights)
    # The other tensors' gradients are far larger, and would hide a fault of attention.
    return logp, {name: each for name, each in gradient.items() if ".self_attn." in name}


def _relative_error(got: Any, expected: Any) -> float:
    return float(optax.tree.norm(optax.tree.sub(got, expected)) / optax.tree.norm(expected))


def serve_and_learn(shape: Architecture) -> Json:
    """A real server takes chats and their scores, trains by SAO, and serves the new release."""
    import httpx

    from reef_jax.checkpoints.audit import audit
    from reef_jax.loop.serve import running_server
    from reef_jax.serving.server import configured_tokens
    from reef_jax.store.metrics import read_metrics
    from reef_jax.store.run_directory import RunDirectory

    with tempfile.TemporaryDirectory() as home:
        _write_model(Path(home), shape)
        settings = {"model.name": home, "model.scan_layers": True, "sampling.max_new_tokens": 16}
        settings |= {"rollout.prompts": 4, "sao.critic_warmup": 0, "sampling.temperature": 1.0}
        settings |= {"server.host": "127.0.0.1", "server.port": 0, "server.slots": 4}
        config, run = load_config("sao", settings), RunDirectory(Path(home, "run"))
        headers = [("authorization", f"Bearer {token}") for token in configured_tokens()[:1]]
        headers.append(("x-reef-scenario", DEFAULT_SCENARIO))
        with (
            running_server(config, run) as url,
            httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http,
        ):

            def chat(seed: int) -> httpx.Headers:
                body = {"messages": [{"role": "user", "content": f"Task {seed}."}], "seed": seed}
                return http.post("/v1/chat/completions", json=body).raise_for_status().headers

            for seed in range(config.rollout.prompts):
                report = {"references": [chat(seed)["x-reef-agent-record-id"]], "score": seed % 2}
                http.post("/reef/report", json=report).raise_for_status()
            deadline = time.monotonic() + LEARNING_SECONDS
            while not (logged := read_metrics(run.metrics_file)):
                error = http.get("/reef/status").json()["error"]
                if error or time.monotonic() > deadline:
                    raise RunError(f"The server learned nothing: {error or 'it took too long'}")
                time.sleep(0.1)
            served = chat(0)["x-reef-release-id"]
        first, head = map(run.releases().find, ("first", "head"))
        moved, gap = audit(run.weights, first, head).parameters_moved, logged[0]["logp_gap/mean"]
    return {
        "passed": bool(moved) and served == head.id and gap < LARGEST_LOGP_GAP,
        "release_served": served,
        "parameters_moved": moved,
        "logp_gap": gap,
    }


def _config_json(shape: Architecture) -> Json:
    return {
        "model_type": "qwen3",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tied,
        "rope_theta": shape.pattern[0].rope and shape.pattern[0].rope.base,
    }


def _write_model(folder: Path, shape: Architecture) -> None:
    """With a vocabulary of single bytes, which needs no download."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE

    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": pieces[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shape = dataclasses.replace(shape, vocabulary=512)
    (folder / "config.json").write_text(json.dumps(_config_json(shape)))
    write_tensors(folder, stored_form(random_base(_policy(shape), 0, jnp.float32)))


CHECKS: dict[str, Callable[[Architecture], Json]] = {
    check.__name__: check for check in (machine, attention, serve_and_learn)
}

if __name__ == "__main__":
    prepare_runtime()
    chosen = known_shape(sys.argv[2])
    chosen = dataclasses.replace(chosen, layers=min(chosen.layers, MOST_LAYERS))
    print(json.dumps(CHECKS[sys.argv[1]](chosen)))
