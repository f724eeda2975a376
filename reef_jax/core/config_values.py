"""The values that each config key may take, whatever the config is used for."""

import datetime
import math

from ml_collections import ConfigDict

from reef_jax.core.config import flatten
from reef_jax.core.errors import UserError, suggestion

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
FILE_TOOLS = ("read_file", "write_file", "list_files", "search_files")
TOOLS = (*FILE_TOOLS, "shell", "python", "read_skill", "check_answer", "run_tests")
DISCOVERY_RECIPES = ("ttt_discover", "guidance_ttt")
TRAINING_RECIPES = ("grpo", "sao", *DISCOVERY_RECIPES, "distil")
ONLINE_RECIPES = ("openclaw", "sao")
STEP_SCORERS = ("", "prm", "judge", "arithmetic")
HARNESS_RECIPES = ("reefine", "skillclaw", "gepa", "meta_harness")
FILE_KINDS = ("rules", "skill", "skill file", "command", "config", "code", "loop")
NO_GATE = ("auto", "always")  # For a weight recipe.
CHOICES = {
    "search.trigger": ("auto", "manual", "hybrid"),
    "proposer.format": ("json", "interview"),
    "reefine.form": ("calls", "agent"),
    "gepa.parent": ("pareto", "best", "epsilon_greedy", "top_pareto"),
    "gepa.components": ("round_robin", "all"),
    "meta_harness.form": ("browse", "inline"),
    "meta_harness.history": ("scores", "summaries", "traces"),
    "agent.tool_format": ("native", "text"),
    "sandbox.isolation": ("bubblewrap", "none"),
    "recipe": (*TRAINING_RECIPES, "openclaw", "none", *HARNESS_RECIPES),
    "experiment": ("", "homework", "two_loops"),
    "two_loops.harness_recipe": HARNESS_RECIPES,
    "judge.mode": ("labels", "votes"),
    "openclaw.teaching": ("topk", "token"),
    "openclaw.selection": ("sequence_optimal", "token_optimal", "shortest"),
    "openclaw.subset": ("student", "overlap"),
    "gate.policy": (*NO_GATE, "net_win", "mean", "no_regression", "floor", "paired", "sequential"),
    "gate.faults": ("drop", "lose"),
    "gate.baseline": ("head", "first"),
    "homework.problems": ("reference", "in_order"),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.attention": ("auto", "xla", "splash", "cudnn"),
    "data.thinking": ("auto", "on", "off"),
    "loss.aggregation": ("seq_mean", "token_mean", "fixed_norm", "token_sum"),
    "loss.ratio": ("clip", "seq_clip", "window", "none", "likelihood"),
    "process.mode": ("process", "stepwise", "blended", "outcome"),
    "loss.old_logp": ("trainer", "sampler"),
}
MEMBERS = {
    "model.lora_targets": PROJECTIONS,
    "agent.tools": TOOLS,
    "search.kinds": FILE_KINDS,
    "search.review_kinds": FILE_KINDS,
}
POSITIVE = (
    "reward_timeout",
    "data.max_prompt_tokens",
    "rollout.prompts",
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
    "server.context",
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
    "openclaw.top_k",
    "gate.alpha",
    "homework.max_replies",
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
    "reefine.answers",
    "skillclaw.group_size",
    "gepa.minibatch",
    "meta_harness.candidates",
    "prm.batch_size",
    "sao.critic_updates",
    "sao.alpha",
    "discover.children",
    "discover.capacity",
    "executor.timeout",
    "executor.max_new_tokens",
    "distil.episodes",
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


def check_config(config: ConfigDict) -> None:
    """The checks for any use of a config."""
    for key, value in flatten(config).items():
        if isinstance(value, int | float):
            _check_number(key, value)
    for key, choices in CHOICES.items():
        check_choice(key, config[key], choices)
    for key, choices in MEMBERS.items():
        for member in config[key]:
            check_choice(key, member, choices)
    for low, high in ORDERED:
        if config[low] > config[high]:
            raise UserError(f"{low}={config[low]} may not exceed {high}={config[high]}.")
    if config.sampling.top_p > 1:
        raise UserError(f"sampling.top_p={config.sampling.top_p} may not exceed 1.")
    try:
        datetime.date.fromisoformat(config.data.date)
    except ValueError as error:
        raise UserError(f"data.date={config.data.date!r} must be a day as YYYY-MM-DD.") from error
    if "" in config.sampling.stop:
        raise UserError("sampling.stop holds an empty string, which would end every reply at once.")
    if config.model.lora_rank and not config.model.lora_targets:
        raise UserError("model.lora_targets is empty, so LoRA would train nothing.")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError(
            f"eval.samples={config.eval.samples} at eval.temperature=0 would repeat one greedy "
            "reply. Set eval.temperature above 0."
        )


def _check_number(key: str, value: float) -> None:
    if not math.isfinite(value):
        raise UserError(f"{key}={value} must be a finite number.")
    if key in POSITIVE and value <= 0:
        raise UserError(f"{key}={value} must be above 0.")
    if key not in MAY_BE_NEGATIVE and value < 0:
        raise UserError(f"{key}={value} may not be negative.")


def check_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(
            f"{key}={value!r} is not one of {', '.join(choices)}.{suggestion(str(value), choices)}"
        )
