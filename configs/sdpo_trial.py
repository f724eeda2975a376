"""Does SDPO help a small model whose replies have room to finish?

reef-jax run --config=sdpo_trial:frozen_teacher --workdir=runs/sdpo_trial

Every arm has the word problems, the steps and the rate of `forgetting`.
"""

from ml_collections import ConfigDict

from reef_jax import UserError, load_config

ROOM_TO_FINISH = {
    "model.dtype": "bfloat16",
    "data.eval": "word_problems_easy",
    "sampling.max_new_tokens": 96,
    "eval.max_new_tokens": 128,
}
ARMS: dict[str, tuple[str, dict[str, object]]] = {
    "sdpo": ("sdpo:forgetting", {}),
    "frozen_teacher": ("sdpo:forgetting", {"teacher.follow": 0.0}),
    "shuffled": ("sdpo:forgetting", {"rollout.shuffle_rewards": True}),
    "grpo": ("forgetting", {}),
}


def get_config(arm: str = "sdpo") -> ConfigDict:
    if arm not in ARMS:
        raise UserError(f"sdpo_trial:{arm} is not one of {', '.join(ARMS)}.")
    parent, changes = ARMS[arm]
    return load_config(parent, ROOM_TO_FINISH | changes)
