"""A turn of the weight loop, under the harness of the arm's newest release."""

import contextlib
import dataclasses
import logging
from collections import Counter
from typing import Any

from ml_collections import ConfigDict

from reef_jax.agent.harness import read_harness
from reef_jax.assembly.models import make_learner
from reef_jax.assembly.parts import Parts
from reef_jax.checkpoints.training import Checkpoints
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Metrics
from reef_jax.experiments.two_loops.arm import Arm
from reef_jax.experiments.two_loops.meter import Meter, MeteredEndpoint
from reef_jax.experiments.two_loops.schedule import rollouts_for_step
from reef_jax.harness_loop.runner import Tree
from reef_jax.model.decoder import Costs, costs_of
from reef_jax.weight_loop.engine_rollouts import EngineRollouts
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.loop import non_finite_streak, take_step
from reef_jax.weight_loop.recipe import Recipe
from reef_jax.weight_loop.sao.critic import make_critic
from reef_jax.weight_loop.sao.recipe import Sao
from reef_jax.weight_loop.saving import restore_training, save_training

logger = logging.getLogger(__name__)


def take_turn(arm: Arm, until: int) -> None:
    """The optimiser, the place in the tasks, and SAO's critic and queue last from turn to turn."""
    parts, config, meter = arm.parts, arm.parts.config, Meter()
    head, policy = arm.search.history.newest(), parts.model.policy
    learner, params = make_learner(config, policy, parts.base, parts.issue)
    state, saves = (
        learner.init(params),
        Checkpoints(arm.run.checkpoints, keep=config.checkpoint.keep),
    )
    recipe = _recipe(parts, arm.search.tree(head), meter)

    def has_room(steps: int = 0, rollouts: int = 0) -> bool:
        steps, rollouts = steps + arm.trained["step"], rollouts + arm.spent["rollouts"]
        needed = rollouts_for_step(config, is_first=not steps)
        return steps < config.steps and rollouts + needed <= until

    with contextlib.closing(saves), contextlib.closing(recipe):
        if (saved := saves.latest_step()) is not None:
            state, arm.trained = restore_training(saves, saved, state, recipe)
        log, streak, group = arm.open_log(), 0, config.rollout.group_size
        meter.read()
        while has_room():
            cursor, step = arm.trained.get("cursor", 0), arm.trained["step"] + 1
            try:
                state, gathered, metrics = take_step(recipe, learner, state, cursor)
            except (RunError, UserError):  # SIGTERM, or a broken verifier, costs no finished step.
                if step - 1 > (saves.latest_step() or 0):
                    save_training(saves, step - 1, state, recipe, arm.trained)
                raise
            streak = non_finite_streak(streak, metrics, step, config.optimizer.max_skipped)
            rollouts = (gathered.cursor - cursor) * (group if config.recipe == "grpo" else 1)
            if is_last := not has_room(steps=1, rollouts=rollouts):
                recipe.settle()  # What still runs is paid for now, and waits for the next turn.
            cost = Counter[Any](meter.read())
            cost.update(_training_cost(config, costs_of(policy), metrics), rollouts=rollouts)
            arm.log_step(log, "weights", metrics, cost)
            cost.update(arm.trained["spent"])
            arm.trained = {"step": step, "cursor": gathered.cursor, "spent": dict(cost)}
            every = config.checkpoint.every
            if is_last or (every and step % every == 0):
                save_training(saves, step, state, recipe, arm.trained)
            reward, budget = metrics.get("reward/mean"), config.two_loops.budget
            logger.info("%d of %d rollouts: reward %s", arm.spent["rollouts"], budget, reward)
    if arm.publisher.store(state.params) != head.weights and arm.trained["step"]:
        arm.publisher.publish(arm.step, state.params, recipe.companions(), {}, after=head.id)


def _recipe(parts: Parts, tree: Tree, meter: Meter) -> Recipe:
    config, prompts, harness = parts.config, parts.prompts[0], read_harness(tree)
    # A harness may ask for greedy replies, from which a policy gradient learns nothing.
    exploring = harness.preferences.model_copy(update={"temperature": None})
    endpoint: Any = MeteredEndpoint(parts.engine, meter, "policy")
    rollouts = EngineRollouts(
        config, endpoint, parts.reward, dataclasses.replace(harness, preferences=exploring)
    )
    if config.recipe == "grpo":
        return Grpo(config, prompts, rollouts)
    critic = make_critic(config, parts.model.policy, parts.base, parts.issue)
    return Sao(config, prompts, rollouts, critic)


def _training_cost(config: ConfigDict, costs: Costs, metrics: Metrics) -> dict[str, float]:
    packed, scored = int(metrics["tokens/packed"]), int(metrics["tokens/trained"])
    train, loss = config.train, config.loss
    passes = train.epochs * costs.training_passes + (train.epochs * train.minibatches > 1)
    passes += bool(loss.kl_coef or loss.log_kl)
    critic = (1 + config.sao.critic_updates * costs.training_passes) * metrics.get(
        "critic/tokens", 0
    )
    flops = passes * costs.forward_flops(packed - scored, scored) + costs.forward_flops(
        int(critic), 0
    )
    return {"trained_tokens": packed, "flops": flops}
