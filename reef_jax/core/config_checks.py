"""Refuses settings that cannot work together, before anything is loaded or compiled."""

from ml_collections import ConfigDict

from reef_jax.core.config_values import (
    DISCOVERY_RECIPES,
    FILE_KINDS,
    HARNESS_RECIPES,
    NO_GATE,
    ONLINE_RECIPES,
    STEP_SCORERS,
    TRAINING_RECIPES,
    check_choice,
    check_config,
)
from reef_jax.core.errors import UserError


def check_training_config(config: ConfigDict) -> None:
    check_config(config)
    if config.recipe not in TRAINING_RECIPES or config.endpoint.url:
        named = "endpoint.url" if config.endpoint.url else f"recipe={config.recipe}"
        raise UserError(f"A config with {named} is for `reef-jax serve`.")
    if config.gate.policy not in NO_GATE:
        raise UserError("gate.policy judges the updates of `reef-jax serve`. `run` has no gate.")
    _check_update(config)
    _check_recipe(config)
    if config.recipe == "grpo" and config.rollout.group_size < 2:
        raise UserError(
            f"rollout.group_size={config.rollout.group_size}, but GRPO compares the replies to a "
            "prompt with each other. Use 2 or more."
        )
    if config.sampling.temperature == 0 and config.recipe != "distil":
        raise UserError(
            "sampling.temperature=0 makes all replies to a prompt equal, so there is nothing to "
            "compare. Use a positive temperature; eval.temperature sets greedy evaluation."
        )


def _check_recipe(config: ConfigDict) -> None:
    recipe, rollout, loss, scorer = (
        config.recipe,
        config.rollout,
        config.loss,
        config.process.scorer,
    )
    if ":" not in scorer:
        check_choice("process.scorer", scorer, STEP_SCORERS)
    is_discovery, is_supervised = recipe in DISCOVERY_RECIPES, loss.ratio == "likelihood"
    sees_lag = loss.ratio in ("window", "none") or loss.old_logp == "sampler"
    for is_wrong, message in (
        (
            is_supervised != (recipe == "distil"),
            "recipe=distil and loss.ratio=likelihood go together.",
        ),
        (
            recipe == "sao" and not sees_lag,
            "SAO's rollouts come from older weights, so its ratio must be against the sampler. "
            "Set loss.ratio=window.",
        ),
        (
            recipe == "sao" and 0 < config.sao.in_flight < rollout.prompts,
            f"sao.in_flight must hold a batch of rollout.prompts={rollout.prompts}.",
        ),
        (config.sao.gamma > 1, "sao.gamma may not exceed 1."),
        (
            is_discovery and rollout.group_size < 3,
            "The entropic advantage is unbounded for a pair. Set rollout.group_size to 3 or more.",
        ),
        (
            is_discovery and rollout.agent,
            f"recipe={recipe} samples single replies. Unset rollout.agent.",
        ),
        (
            scorer and (recipe != "grpo" or rollout.agent),
            "process.scorer splits GRPO's single replies into steps. It works with no other "
            "recipe, nor with rollout.agent.",
        ),
        (
            rollout.shuffle_rewards and (scorer or recipe != "grpo"),
            "rollout.shuffle_rewards is a control for GRPO on outcome rewards alone.",
        ),
        (
            config.agent.command and (rollout.agent or recipe == "distil"),
            "Training needs the tokens of our own agent. Unset agent.command; distil.logs can "
            "hold an outside agent's answers.",
        ),
    ):
        if is_wrong:
            raise UserError(message)


def check_search_config(config: ConfigDict) -> None:
    check_config(config)
    if config.model.lora_rank:
        raise UserError(f"recipe={config.recipe} trains no adapter. Set model.lora_rank=0.")
    needed = {"skillclaw": {"skill"}, "gepa": {"rules", "skill"}}.get(config.recipe, FILE_KINDS)
    if not set(needed) & set(config.search.kinds):
        raise UserError(f"search.kinds leaves recipe={config.recipe} no file to write.")
    if any(not request.strip() for request in config.reefine.requests):
        raise UserError("reefine.requests holds an empty request.")
    if config.gate.baseline != "head":
        raise UserError("A harness is always gated against the head. Set gate.baseline=head.")


def check_serving_config(config: ConfigDict) -> None:
    check_config(config)
    if config.recipe in HARNESS_RECIPES:
        check_search_config(config)
    if config.recipe not in ONLINE_RECIPES or config.endpoint.url:
        return
    _check_update(config)
    _check_recipe(config)
    if config.judge.url and config.judge.mode == "labels" and not config.judge.hints:
        raise UserError("A judge.url can only vote and hint. Set judge.mode=votes or judge.hints.")
    if config.train.epochs * config.train.minibatches > 1:
        raise UserError(
            "A server takes exactly one step on each batch. Set train.epochs and "
            "train.minibatches to 1."
        )
    if config.gate.policy not in NO_GATE and not config.data.eval_size:
        raise UserError(f"gate.policy={config.gate.policy} needs tasks, but data.eval_size is 0.")


def _check_update(config: ConfigDict) -> None:
    if config.loss.tis_cap and config.loss.ratio not in ("clip", "seq_clip"):
        raise UserError(
            f"loss.tis_cap has no place beside loss.ratio={config.loss.ratio}. Set it to 0."
        )
    if config.loss.tis_cap and config.loss.old_logp == "sampler":
        raise UserError(
            "loss.tis_cap and loss.old_logp=sampler both correct the gap between sampler and "
            "trainer, and together would correct it twice. Use one of them."
        )
    for key in ("optimizer.b1", "optimizer.b2"):
        if config[key] >= 1:
            raise UserError(f"{key}={config[key]} must be below 1.")
