"""Supervised fine-tuning on rows of `messages`, or of `prompt` and `completion`.

reef-jax run --config=sft --config.data.train=chats.jsonl --workdir=runs/sft

The held-out figure is the loss. With a `reward` it is the accuracy on the held-out tasks instead.
--config=sft:quickstart takes that config's model, tasks, reward and number of replies in a step.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "") -> ConfigDict:
    own = {"reward": "", "model.lora_rank": 16, "optimizer.learning_rate": 2e-4}
    config = load_config(parent) if parent else load_config("base", own | {"rollout.prompts": 1})
    config.recipe = "sft"
    config.rollout.prompts *= config.rollout.group_size  # Rows in a step.
    config.loss.ratio = "likelihood"
    config.loss.aggregation = "token_mean"
    config.loss.kl_coef = 0.0
    config.loss.log_kl = False
    return config
