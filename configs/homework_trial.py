"""Which way of learning lets the homework's student be pleased with no loss of accuracy?

reef-jax run --config=homework_trial:teacher --workdir=runs/homework_trial

The problems are from GSM8K's training split, so the choice is not made on the graded ones.
"""

from ml_collections import ConfigDict

from reef_jax import UserError, load_config

REWARDS_ALONE = {
    "steps": 32,
    "model.dtype": "auto",
    "data.train_split": "train",
    "homework.problems": "in_order",
    "homework.max_replies": 1,
    "judge.quote": False,
    "openclaw.teacher_weight": 0.0,
    "openclaw.approved_weight": 1.0,
    "openclaw.rejected_weight": 1.0,
    "optimizer.learning_rate": 4e-4,
    "optimizer.b1": 0.9,
    "gate.policy": "always",
}
REJECTIONS_ALONE: dict[str, object] = {
    "openclaw.approved_weight": 0.0,
    "optimizer.learning_rate": 2e-4,
}
CHANGES: dict[str, dict[str, object]] = {
    "rewards": {},
    "rewrite": {"homework.max_replies": 2},
    "anchor": {"openclaw.teacher_weight": 1.0},  # With no hints, the teacher is the plain base.
    "teacher": {"judge.quote": True, "openclaw.teacher_weight": 1.0},
    "light_teacher": {
        "judge.quote": True,
        "openclaw.teacher_weight": 0.3,
        "optimizer.learning_rate": 2e-4,
    },
    "small_steps": {
        "judge.quote": True,
        "openclaw.teacher_weight": 0.3,
        "optimizer.learning_rate": 1e-4,
        "optimizer.b1": 0.0,
    },
    "approvals": {
        "judge.quote": True,
        "openclaw.teacher_weight": 0.3,
        "openclaw.rejected_weight": 0.0,
    },
    "rejections": REJECTIONS_ALONE,
    # With no momentum, the weights stand still for as long as the student is pleased.
    "no_momentum": REJECTIONS_ALONE | {"optimizer.b1": 0.0},
    # An update is held back if it gets two more of 16 tasks wrong than the base does.
    "gate": {
        "gate.policy": "mean",
        "gate.margin": -0.1,
        "gate.baseline": "first",
        "data.eval_size": 16,
    },
}


def get_config(change: str = "rewards") -> ConfigDict:
    if change not in CHANGES:
        raise UserError(f"homework_trial:{change} is not one of {', '.join(CHANGES)}.")
    return load_config("homework_olmo", REWARDS_ALONE | CHANGES[change])
