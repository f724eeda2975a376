"""Which setting of each loop does best with the budget of `two_loops_svamp`?

reef-jax run --config=two_loops_tuning:high_rate --workdir=runs/two_loops_tuning

Each loop gets three settings of one key. They are scored on validation tasks, never on SVAMP.
"""

from ml_collections import ConfigDict

from reef_jax import UserError, load_config

VALIDATION = {
    "data.eval": "mawps_asdiv",
    "data.eval_split": "validation",
    "data.eval_size": 128,
    "two_loops.rounds": 1,
    "two_loops.other": "",
    "two_loops.prompt": "",
}
GRPO = {"two_loops.arms": ("weights",)}
GEPA = {"two_loops.arms": ("harness",)}
SETTINGS: dict[str, dict[str, object]] = {
    "low_rate": {**GRPO, "optimizer.learning_rate": 1e-4},
    "middle_rate": {**GRPO, "optimizer.learning_rate": 3e-4},
    "high_rate": {**GRPO, "optimizer.learning_rate": 1e-3},
    # With fewer tasks to rank them on, the budget pays for more candidates.
    "few_tasks": {**GEPA, "search.select_size": 24},
    "some_tasks": {**GEPA, "search.select_size": 48},
    "many_tasks": {**GEPA, "search.select_size": 96},
}


def get_config(setting: str = "middle_rate") -> ConfigDict:
    if setting not in SETTINGS:
        raise UserError(f"two_loops_tuning:{setting} is not one of {', '.join(SETTINGS)}.")
    return load_config("two_loops_svamp", VALIDATION | SETTINGS[setting])
