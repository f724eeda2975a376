"""A config's real programs at their largest shapes, and what is held in memory while each runs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.records import Request, Sample, SamplingSettings
from reef_jax.learning.batches import Microbatch, pack
from reef_jax.learning.learner import (
    TrainStep,
    logp_of,
    make_optimizer,
    objective_for,
    packing_for,
    row_sharding,
)
from reef_jax.loop.models import base_dtype
from reef_jax.model.policy import Policy
from reef_jax.model.sharding import shards
from reef_jax.model.weights import adapter_names, base_names, specs_of
from reef_jax.recipes import find_recipe
from reef_jax.rollouts.rollout import needs_engine
from reef_jax.sampling.cache import CacheShape, cache_spec
from reef_jax.sampling.decode import programs_for
from reef_jax.sampling.engine import conversation_cache
from reef_jax.sampling.sampler import Sampler, SlotTable, empty_prefix_map


class Compile(NamedTuple):
    lower: Callable[[], jax.stages.Lowered]
    held: tuple[str, ...]  # Besides those that are always there.


class Workload:
    def __init__(self, config: ConfigDict, policy: Policy) -> None:
        self.config, self.policy, self.phases = config, policy, dict[str, Compile]()
        self.recipe = recipe = find_recipe(config)
        self.trains = recipe.changes == "weights"
        self.is_served = not (self.trains and recipe.learns_under_run())
        has_episodes = needs_engine(config) or (
            self.trains and recipe.uses_harness and config.harness.folder
        )
        self.uses_engine = self.is_served or recipe.is_asynchronous or bool(has_episodes)
        self.held: dict[str, Any] = {}
        dtype, trained = policy.settings.dtype, adapter_names(policy) or base_names(policy)
        base = specs_of(
            policy,
            base_names(policy),
            base_dtype(policy) if self.trains else policy.settings.frozen_dtype,
        )
        self._params = specs_of(policy, trained, jnp.float32) if self.trains else {}
        self._frozen = {name: spec for name, spec in base.items() if name not in self._params}
        self._narrow = specs_of(policy, policy.tensors, dtype) | self._frozen
        self.held |= {"parameters": self._params, "frozen base": self._frozen}
        self.held["sampler's weights"] = {
            n: self._narrow[n] for n in self._params if dtype != jnp.float32
        }
        self._add_sampling()
        if self.trains:
            self._add_training()
        passing = {"gradient"} | (set() if self.uses_engine else {"cache", "sampler's weights"})
        self.always = [name for name in self.held if name not in passing]

    def disk_bytes(self) -> dict[str, int]:
        """A run directory at a URL takes no host's disk."""
        config = self.config

        def size(*names: str) -> int:
            leaves = jax.tree.leaves([self.held.get(name) for name in names])
            return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)

        base = sum(math.prod(spec.shape) for spec in self.policy.without_adapter().tensors.values())
        trained = size("parameters") * (1 + ("critic or reward model" in self.held))
        state = size("parameters", "optimizer", "critic or reward model")
        every = 1 if self.is_served else config.release.every or config.steps or 1
        releases = (self.is_served and config.release.keep) or -(-config.steps // every)
        return {
            "each host: base model": 2 * base,  # Published weights are in bfloat16.
            # An old checkpoint goes only when the new one is whole.
            "run: checkpoints": state * (config.checkpoint.keep + 1),
            "run: releases": trained * (releases + bool(config.model.lora_rank)),
        }

    def _add_sampling(self) -> None:
        config, policy, weights = self.config, self.policy, self._narrow
        shape, index = self._cache_shape(), np.int32(0)
        programs, cache = programs_for(policy, (0,), shape), cache_spec(policy.settings, shape)
        slots, during = SlotTable(shape.slots, (), str).state, ("cache", "sampler's weights")
        self.held["cache"], self.slots, prefix_map = cache, shape.slots, None
        if self.uses_engine:
            piece = np.zeros(config.server.prefill_tokens, np.int32)
            self._add("prefill", programs.extend, (weights, cache, index, index, piece), during)
            self._add("cache", programs.take_block, (cache, index, index), during)
        else:
            rows = np.zeros((shards(policy.settings.mesh, "batch"), shape.prefix_tokens), np.int32)
            prefix_map = empty_prefix_map(shape)
            self._add("prefill", programs.prefill, (weights, rows), during)
        self._add(
            "decode", programs.decode_chunk, (weights, cache, slots, prefix_map, index), during
        )

    def _cache_shape(self) -> CacheShape:
        config, policy = self.config, self.policy
        if self.uses_engine:
            context = min(config.server.context, policy.settings.architecture.context)
            return conversation_cache(policy, config.server.slots, context)
        settings = SamplingSettings(config.sampling.max_new_tokens)
        sampler, longest = (
            Sampler(policy, (), str, config.sampling.slots),
            config.data.max_prompt_tokens,
        )
        batches = [(config.rollout.prompts, config.rollout.group_size)]
        if config.data.eval_size and self.recipe.runs_tasks:
            batches.append((config.data.eval_size, config.eval.samples))
        shapes = (
            sampler.cache_shape(
                [Request((n,) * longest, settings, ()) for n in range(count)] * size
            )
            for count, size in batches
        )
        return max(shapes, key=lambda s: s.prefixes * s.prefix_tokens + s.slots * s.new_tokens)

    def _add_training(self) -> None:
        config, policy, params, frozen = self.config, self.policy, self._params, self._frozen
        step = TrainStep(objective_for(config, policy), make_optimizer(config.optimizer), params)
        moments, batch = step.updates.init.eval_shape(params), self._microbatch()
        self.held |= {"optimizer": moments, "gradient": params}
        is_full, base = not policy.settings.lora, {n: self._narrow[n] for n in base_names(policy)}
        if has_reference := config.loss.kl_coef or config.loss.log_kl:
            self.held["reference"] = base if is_full else {}
            arguments = policy.without_adapter(), config.train.logit_chunk, base, batch
            self._add("reference", logp_of, arguments, ())
        if is_full and (self.uses_engine or not self.recipe.runs_tasks):
            self.held["starting weights"] = params, base
        if (
            self.is_served or self.recipe.is_asynchronous
        ):  # The last weights, until their requests end.
            self.held["earlier weights"] = self.held["sampler's weights"]
        if self.recipe.has_auxiliary_model(config):
            self.held["critic or reward model"] = params, moments
        batch = batch.replace(
            ref_logp=batch.advantages if has_reference else None,
            old_logp=batch.advantages
            if config.train.epochs * config.train.minibatches > 1
            else None,
        )
        self._add(
            "gradient", step.gradients.accumulate, (params, params, frozen, batch), ("gradient",)
        )
        self._add("optimizer", step.updates.apply, (params, moments, params, 0.0), ("gradient",))

    def _microbatch(self) -> Microbatch:
        config, reply = self.config, self.config.sampling.max_new_tokens
        prompt, group = config.data.max_prompt_tokens, config.rollout.group_size
        self.replies = config.rollout.prompts * group
        if self.uses_engine or self.recipe.is_supervised:
            longest = config.online.max_tokens if self.is_served else config.server.context
            reply, group = min(reply, longest - 1), 1
            prompt = longest - reply
            self.replies = config.online.batch_size if self.is_served else config.rollout.prompts
        sample = Sample(0, (0,) * prompt, (0,) * reply, (0.0,) * reply, 1.0, 1.0)
        if self.is_served and config.openclaw.teacher_weight and config.openclaw.teaching == "topk":
            ids = np.zeros((reply, config.openclaw.top_k), np.int32)
            sample = dataclasses.replace(sample, topk_ids=ids, topk_advantages=ids)
        batch = pack([sample] * group, packing_for(config.train, self.policy), "token_sum", norm=1)[
            0
        ]
        self.trained_tokens = self.replies * (reply + prompt // group)
        rows = row_sharding(self.policy, batch)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), batch)

    def _add(self, name: str, program: Any, arguments: tuple, held: tuple[str, ...]) -> None:
        self.phases[name] = Compile(lambda: program.lower(*arguments), held)
