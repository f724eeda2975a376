"""The one step function: microbatching, the optimiser, the non-finite guard and donation.

It is built from a loss, and knows nothing about policies. It donates the optimiser state and the
gradients, whose buffers become the new parameters. It never donates the old parameters, so a
sampler or a reference may go on holding them.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics
from reef_jax.model.cpu_heap import cpu_heap
from reef_jax.model.policy import Weights
from reef_jax.model.runtime import Issue, issue_here

# (parameters, frozen weights, microbatch) -> (its share of the loss, statistics to add up)
Loss = Callable[[Weights, Weights, Any], tuple[jax.Array, dict[str, jax.Array]]]


class TrainState(NamedTuple):
    params: Weights  # Always float32: a small update would vanish in bfloat16.
    optimizer: optax.OptState


def make_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    """The schedule never reads `steps`, so extending a run does not rewrite its past."""

    def learning_rate(count: Any) -> jax.Array:
        rate = config.learning_rate * jnp.minimum(1.0, (count + 1) / (config.warmup_steps + 1))
        if config.decay_steps:
            rate *= optax.cosine_decay_schedule(1.0, config.decay_steps)(count)
        return rate

    clip = config.max_grad_norm
    return optax.chain(
        optax.clip_by_global_norm(clip) if clip else optax.identity(),
        optax.adamw(
            learning_rate, config.b1, config.b2, config.eps, weight_decay=config.weight_decay
        ),
    )


class Step:
    def __init__(
        self,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        like: Weights,
        issue: Issue = issue_here,
    ) -> None:
        """`like` gives the parameters' shapes and shardings."""
        self._loss, self._optimizer, self._issue = loss, optimizer, issue
        placed = {name: tensor.sharding for name, tensor in like.items()}
        mesh = next(iter(placed.values())).mesh  # type: ignore[attr-defined]
        everywhere = NamedSharding(mesh, PartitionSpec())
        moments = optax.tree_map_params(
            optimizer,
            lambda _, sharding: sharding,
            jax.eval_shape(optimizer.init, like),
            placed,
            transform_non_params=lambda _: everywhere,
        )
        self._init = jax.jit(optimizer.init, out_shardings=moments)
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=placed)
        self._accumulate = jax.jit(
            self._add_gradient, donate_argnums=0, out_shardings=(placed, everywhere)
        )
        self._apply = jax.jit(
            self._apply_gradient,
            donate_argnums=(0, 1),
            out_shardings=(placed, moments, everywhere),
        )

    def init(self, params: Weights) -> TrainState:
        return TrainState(params, self._issue(self._init, params))

    def __call__(
        self, state: TrainState, frozen: Weights, microbatches: Iterable[Any]
    ) -> tuple[TrainState, Metrics]:
        """One update. Metrics are the loss's sums, `loss`, `grad_norm` and `applied` (0 or 1)."""
        gradient, parts = self._issue(self._zeros, state.params), []
        for microbatch in microbatches:
            gradient, sums = self._issue(
                self._accumulate, gradient, state.params, frozen, microbatch
            )
            cpu_heap.release_surplus(after=sums)
            parts.append(sums)
        if not parts:  # Momentum and weight decay would move the weights even with no gradient.
            return state, {"loss": 0.0, "grad_norm": 0.0, "applied": 0.0}
        parts = jax.device_get(parts)
        metrics = {name: sum(float(part[name]) for part in parts) for name in parts[0]}
        params, moments, report = self._issue(
            self._apply, gradient, state.optimizer, state.params, metrics["loss"]
        )
        return TrainState(params, moments), metrics | {k: float(v) for k, v in report.items()}

    def _add_gradient(
        self, total: Weights, params: Weights, frozen: Weights, microbatch: Any
    ) -> tuple[Weights, dict[str, jax.Array]]:
        differentiate = jax.value_and_grad(self._loss, has_aux=True)
        (loss, sums), gradient = differentiate(params, frozen, microbatch)
        return optax.tree.add(total, gradient), {"loss": loss, **sums}

    def _apply_gradient(
        self, gradient: Weights, moments: optax.OptState, params: Weights, loss: jax.Array
    ) -> tuple[Weights, optax.OptState, dict[str, jax.Array]]:
        norm = optax.tree.norm(gradient)
        is_finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        updates, new_moments = self._optimizer.update(gradient, moments, params)
        updated = (optax.apply_updates(params, updates), new_moments)
        params, moments = optax.tree.where(is_finite, updated, (params, moments))
        return params, moments, {"grad_norm": norm, "applied": is_finite}
