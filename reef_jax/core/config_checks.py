"""The values that each config key may take, checked before anything is loaded or compiled."""

import datetime
import importlib.util
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from reef_jax.core import plugins
from reef_jax.core.config import flatten, with_defaults
from reef_jax.core.errors import UserError, suggestion
from reef_jax.core.mixtures import check_source_rewards

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
FILE_TOOLS = ("read_file", "write_file", "list_files", "search_files")
TOOLS = (*FILE_TOOLS, "shell", "python", "read_skill", "check_answer", "run_tests")
FILE_KINDS = ("rules", "skill", "skill file", "command", "config", "code", "loop")
OPTIMIZERS = ("adamw", "muon", "adafactor", "sgd")
CHOICES = {
    "search.trigger": ("auto", "manual", "hybrid"),
    "proposer.format": ("json", "schema", "interview"),
    "agent.tool_format": ("native", "text"),
    "sandbox.isolation": ("bubblewrap", "none"),
    "experiment": ("", "homework", "two_loops"),
    "judge.mode": ("labels", "votes"),
    "gate.policy": (
        "auto",
        "always",
        "net_win",
        "mean",
        "no_regression",
        "floor",
        "paired",
        "sequential",
    ),
    "gate.faults": ("drop", "lose"),
    "gate.baseline": ("head", "first"),
    "homework.problems": ("reference", "in_order"),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.base_dtype": ("auto", "bfloat16"),
    "model.attention": ("auto", "xla", "splash", "cudnn"),
    "model.decode_attention": ("auto", "xla", "pallas", "cudnn"),
    "model.experts": ("auto", "xla", "ragged_dot", "mosaic"),
    "sampling.unroll": ("auto", "on", "off"),
    "sampling.overlap": ("auto", "on", "off"),
    "data.thinking": ("auto", "on", "off"),
    "loss.aggregation": ("seq_mean", "token_mean", "fixed_norm", "token_sum"),
    "loss.ratio": ("clip", "seq_clip", "window", "none", "likelihood", "cispo"),
    "loss.old_logp": ("trainer", "sampler"),
}
MEMBERS = {
    "model.lora_targets": PROJECTIONS,
    "model.remat_keeps": (*PROJECTIONS, "attention"),
    "search.kinds": FILE_KINDS,
    "search.review_kinds": FILE_KINDS,
    "two_loops.arms": ("harness", "weights", "both"),
}
POSITIVE = (
    "reward_timeout",
    "data.max_prompt_tokens",
    "rollout.prompts",
    "rollout.max_turns",
    "sampling.max_new_tokens",
    "sampling.top_p",
    "sampling.slots",
    "optimizer.eps",
    "optimizer.max_skipped",
    "train.epochs",
    "train.minibatches",
    "train.microbatch_rows",
    "train.min_row_tokens",
    "train.max_row_tokens",
    "train.logit_chunk",
    "eval.samples",
    "checkpoint.keep",
    "server.slots",
    "server.prefill_tokens",
    "server.max_requests",
    "server.max_body_bytes",
    "server.max_scenarios",
    "endpoint.timeout",
    "online.batch_size",
    "online.max_tokens",
    "online.session_ttl",
    "online.max_sessions",
    "judge.votes",
    "judge.max_new_tokens",
    "judge.timeout",
    "gate.alpha",
    "homework.max_replies",
    "homework.parallel",
    "endpoint.attempts",
    "agent.max_steps",
    "agent.timeout",
    "sandbox.seconds",
    "sandbox.memory_mb",
    "sandbox.output_bytes",
    "sandbox.file_mb",
    "sandbox.processes",
    "search.batch_size",
    "search.select_size",
    "search.repeats",
    "search.parallel",
    "search.scorer_timeout",
    "proposer.timeout",
    "proposer.max_new_tokens",
    "proposer.context",
    "proposer.slots",
    "proposer.agent_steps",
    "proposer.agent_timeout",
    "two_loops.budget",
    "two_loops.rounds",
    "two_loops.other_size",
)
MAY_BE_NEGATIVE = (
    "mesh.data",
    "mesh.fsdp",
    "mesh.tensor",
    "eval.pass_reward",
    "gate.margin",
    "gate.floor",
)
# Each left side may not exceed its right side.
ORDERED = (
    ("sampling.min_new_tokens", "sampling.max_new_tokens"),
    ("rollout.overlong_buffer", "sampling.max_new_tokens"),
    ("train.minibatches", "rollout.prompts"),
    ("train.min_row_tokens", "train.max_row_tokens"),
)


def check_values(
    values: Mapping[str, Any], positive: Sequence[str], choices: Mapping[str, Sequence[str]]
) -> None:
    for key, value in values.items():
        if isinstance(value, int | float) and not math.isfinite(value):
            raise UserError(f"{key}={value} must be a finite number.")
        if key in positive and value <= 0:
            raise UserError(f"{key}={value} must be above 0.")
        if key in choices:
            check_choice(key, value, choices[key])


def check_config(config: ConfigDict) -> None:
    """Runs the checks for any use of a config. A recipe adds its own."""
    values = flatten(config)
    check_values(values, POSITIVE, CHOICES)
    for key in flatten(with_defaults({})):
        if isinstance(values[key], int | float) and values[key] < 0 and key not in MAY_BE_NEGATIVE:
            raise UserError(f"{key}={values[key]} may not be negative.")
    for tool in config.agent.tools:
        if ":" not in tool:
            check_choice("agent.tools", tool, TOOLS)
    for key, choices in MEMBERS.items():
        for member in config[key]:
            check_choice(key, member, choices)
    for low, high in ORDERED:
        if config[low] > config[high]:
            raise UserError(f"{low}={config[low]} may not exceed {high}={config[high]}.")
    for key in ("sampling.top_p", "judge.min_accuracy"):
        if config[key] > 1:
            raise UserError(f"{key}={config[key]} may not exceed 1.")
    if config.rollout.curriculum >= 1:
        raise UserError(f"rollout.curriculum={config.rollout.curriculum} must be below 1.")
    try:
        datetime.date.fromisoformat(config.data.date)
    except ValueError as error:
        raise UserError(f"data.date={config.data.date!r} must be a day as YYYY-MM-DD.") from error
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise UserError("wandb.project needs `pip install 'reef_jax[wandb]'`.")
    if "" in config.sampling.stop:
        raise UserError("sampling.stop holds an empty string, which would end every reply at once.")
    if config.model.remat_keeps and not config.model.remat:
        raise UserError("model.remat_keeps has no effect without model.remat=true.")
    if config.model.lora_rank and not config.model.lora_targets:
        raise UserError("model.lora_targets is empty, so LoRA would train nothing.")
    check_source_rewards(config)
    _check_early_stopping(config)
    if ":" not in config.optimizer.name:
        plugins.find("optimizer.name", config.optimizer.name, dict.fromkeys(OPTIMIZERS))
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError(
            f"eval.samples={config.eval.samples} at eval.temperature=0 would repeat one greedy "
            "reply. Set eval.temperature above 0."
        )


def _check_early_stopping(config: ConfigDict) -> None:
    if not config.eval.patience:
        return
    if config.experiment:
        raise UserError(f"experiment={config.experiment} never stops early. Set eval.patience=0.")
    for key in ("eval.every", "data.eval_size"):
        if not config[key]:
            raise UserError(f"eval.patience counts evaluations, and {key}=0 makes none. Set it.")


def check_choice(key: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(
            f"{key}={value!r} is not one of {', '.join(choices)}.{suggestion(str(value), choices)}"
        )


def check_update(config: ConfigDict) -> None:
    """Refuses settings of the loss and the optimizer that cannot work."""
    if config.loss.tis_cap and loss_name(config) in ("window", "none", "likelihood"):
        raise UserError(
            f"loss.tis_cap has no place beside loss.ratio={loss_name(config)}. Set it to 0."
        )
    if config.loss.tis_cap and config.loss.old_logp == "sampler":
        raise UserError(
            "loss.tis_cap and loss.old_logp=sampler both correct the gap between sampler and "
            "trainer, and together would correct it twice. Use one of them."
        )
    for key in ("optimizer.b1", "optimizer.b2", "optimizer.momentum"):
        if config[key] >= 1:
            raise UserError(f"{key}={config[key]} must be below 1.")
    if config.optimizer.momentum and config.optimizer.name == "adamw":
        raise UserError("AdamW's momentum is optimizer.b1. Set optimizer.momentum=0.")


def loss_name(config: ConfigDict) -> str:
    return config.loss.function or config.loss.ratio
