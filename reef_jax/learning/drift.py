"""How far trained weights are from the base model, in the weights and in what they predict."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from reef_jax.core.endpoint import Scorer
from reef_jax.core.records import Metrics, Sample
from reef_jax.learning.losses import topk_reverse_kl
from reef_jax.learning.scorer import FEWEST_IDS, query_for
from reef_jax.model.hosts.calls import program
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.runtime import Issue


@program(static_argnums=0)
def relative_change(policy: Policy, base: Weights, params: Weights) -> jax.Array:
    """|W - W_base| / |W_base| over all parameters, with an adapter counted as merged."""

    def squared(tensor: jax.Array) -> jax.Array:
        return jnp.sum(jnp.square(tensor.astype(jnp.float32)))

    def squared_product(down: jax.Array, up: jax.Array) -> jax.Array:
        return jnp.sum((down.mT @ down) * (up @ up.mT))  # Without forming the product.

    if lora := policy.settings.lora:
        downs = [name for name in params if ".lora_A." in name]
        pairs = ((params[name], params[name.replace(".lora_A.", ".lora_B.")]) for name in downs)
        change = sum(squared_product(*pair) for pair in pairs) * (lora.alpha / lora.rank) ** 2
    else:
        change = sum(squared(params[name] - base[name]) for name in params)
    return jnp.sqrt(change / sum(map(squared, base.values())))


@program()
def _mean_kl(logp: jax.Array, base_logp: jax.Array, mask: jax.Array) -> jax.Array:
    return topk_reverse_kl(logp, base_logp).mean(where=mask)


@dataclass(frozen=True)
class Drift:
    policy: Policy
    base: Weights
    frozen: Scorer
    issue: Issue

    def __call__(self, params: Weights, trained: Scorer, probe: Sample) -> Metrics:
        """The KL is along one reply, and over a few tokens and the rest, so it is a lower bound."""
        [before] = self.frozen([query_for(probe)], FEWEST_IDS)
        [after] = trained([query_for(probe, ids=before.top_ids)])
        count = len(probe.token_ids)
        rows = np.arange(1 << count.bit_length())  # Padded, to keep the compiles few.
        padded = (logp.take(rows, axis=0, mode="clip") for logp in (after.at_ids, before.top_logp))
        return {
            "drift/weights": float(self.issue(relative_change, self.policy, self.base, params)),
            "drift/kl": float(self.issue(_mean_kl, *padded, rows < count)),
        }
