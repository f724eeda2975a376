"""The one step function: microbatching, the optimiser, the non-finite guard and donation.

It is built from a loss, and knows nothing about policies. It donates the optimiser state and the
gradients, whose buffers become the new parameters. It never donates the old parameters, so a
sampler or a reference may go on holding them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics
from reef_jax.model.cpu_heap import cpu_heap
from reef_jax.model.hosts.calls import programs
from reef_jax.model.policy import Weights
from reef_jax.model.runtime import Issue, issue_here

# (parameters, frozen weights, microbatch) -> (its share of the loss, statistics to add up)
Loss = Callable[[Weights, Weights, Any], tuple[jax.Array, dict[str, jax.Array]]]
# By default the CPU backend starts every recomputation at once, and so holds all their results.
SPARE_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class TrainState(NamedTuple):
    params: Weights  # Always float32: a small update would vanish in bfloat16.
    optimizer: optax.OptState


@dataclass(frozen=True)
class AdamW:
    """The schedule never reads `steps`, so extending a run does not rewrite its past."""

    learning_rate: float
    warmup_steps: int
    decay_steps: int
    b1: float
    b2: float
    eps: float
    weight_decay: float
    max_grad_norm: float

    def init(self, params: Weights) -> optax.OptState:
        return self._chain().init(params)

    def update(self, gradient: Weights, moments: optax.OptState, params: Weights) -> Any:
        return self._chain().update(gradient, moments, params)

    def _chain(self) -> optax.GradientTransformation:
        clip = self.max_grad_norm
        return optax.chain(
            optax.clip_by_global_norm(clip) if clip else optax.identity(),
            optax.adamw(self._rate, self.b1, self.b2, self.eps, weight_decay=self.weight_decay),
        )

    def _rate(self, count: Any) -> jax.Array:
        rate = self.learning_rate * jnp.minimum(1.0, (count + 1) / (self.warmup_steps + 1))
        return (
            rate * optax.cosine_decay_schedule(1.0, self.decay_steps)(count)
            if self.decay_steps
            else rate
        )


def make_optimizer(config: ConfigDict) -> AdamW:
    return AdamW(**{field.name: config[field.name] for field in fields(AdamW)})


class Gradients(NamedTuple):
    zeros: Any
    accumulate: Any


class Updates(NamedTuple):
    init: Any
    apply: Any


Specs = tuple[tuple[str, tuple[int, ...], NamedSharding], ...]


def _shardings(specs: Specs) -> tuple[dict[str, NamedSharding], NamedSharding]:
    return {name: sharding for name, _, sharding in specs}, NamedSharding(
        specs[0][2].mesh, PartitionSpec()
    )


@programs
def _gradients(loss: Loss, specs: Specs) -> Gradients:
    def accumulate(total: Weights, params: Weights, frozen: Weights, microbatch: Any) -> Any:
        (value, sums), gradient = jax.value_and_grad(loss, has_aux=True)(params, frozen, microbatch)
        return optax.tree.add(total, gradient), {"loss": value, **sums}

    placed, everywhere = _shardings(specs)
    options = SPARE_MEMORY if everywhere.mesh.devices.flat[0].platform == "cpu" else None
    return Gradients(
        jax.jit(optax.tree.zeros_like, out_shardings=placed),
        jax.jit(
            accumulate,
            donate_argnums=0,
            out_shardings=(placed, everywhere),
            compiler_options=options,
        ),
    )


@programs
def _updates(optimizer: AdamW, specs: Specs) -> Updates:
    def apply(gradient: Weights, moments: optax.OptState, params: Weights, loss: jax.Array) -> Any:
        norm = optax.tree.norm(gradient)
        is_finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        updates, new_moments = optimizer.update(gradient, moments, params)
        updated = (optax.apply_updates(params, updates), new_moments)
        params, moments = optax.tree.where(is_finite, updated, (params, moments))
        return params, moments, {"grad_norm": norm, "applied": is_finite}

    placed, everywhere = _shardings(specs)
    like = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape, _ in specs}
    moments = optax.tree_map_params(
        optimizer.init,
        lambda _, sharding: sharding,
        jax.eval_shape(optimizer.init, like),
        placed,
        transform_non_params=lambda _: everywhere,
    )
    return Updates(
        jax.jit(optimizer.init, out_shardings=moments),
        jax.jit(apply, donate_argnums=(0, 1), out_shardings=(placed, moments, everywhere)),
    )


class Step:
    def __init__(
        self, loss: Loss, optimizer: AdamW, like: Weights, issue: Issue = issue_here
    ) -> None:
        """`like` gives the parameters' shapes and shardings. `loss` must hash and pickle."""
        specs = tuple((name, like[name].shape, like[name].sharding) for name in sorted(like))
        self._issue = issue
        self.gradients: Gradients = _gradients(loss, specs)
        self.updates: Updates = _updates(optimizer, specs)

    def init(self, params: Weights) -> TrainState:
        return TrainState(params, self._issue(self.updates.init, params))

    def __call__(
        self, state: TrainState, frozen: Weights, microbatches: Iterable[Any]
    ) -> tuple[TrainState, Metrics]:
        """One update. Metrics are the loss's sums, `loss`, `grad_norm` and `applied` (0 or 1)."""
        gradient, parts = self._issue(self.gradients.zeros, state.params), []
        for microbatch in microbatches:
            gradient, sums = self._issue(
                self.gradients.accumulate, gradient, state.params, frozen, microbatch
            )
            cpu_heap.release_surplus(during=sums["loss"])
            parts.append(sums)
        if not parts:  # Momentum and weight decay would move the weights even with no gradient.
            return state, {"loss": 0.0, "grad_norm": 0.0, "applied": 0.0}
        parts = jax.device_get(parts)
        metrics = {name: sum(float(part[name]) for part in parts) for name in parts[0]}
        params, moments, report = self._issue(
            self.updates.apply, gradient, state.optimizer, state.params, metrics["loss"]
        )
        return TrainState(params, moments), metrics | {k: float(v) for k, v in report.items()}
