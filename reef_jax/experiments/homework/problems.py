"""The homework: rows of GSM8K's test split, in the order of OpenClaw-RL's student setting."""

from ml_collections import ConfigDict

from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.tasks.columns import Columns
from reef_jax.tasks.rewards import load_reward
from reef_jax.tasks.sources import Source, read_tasks

GSM8K_TEST_SIZE = 1319
# fmt: off
ROWS = (
    677, 1046, 610, 49, 1284, 486, 548, 939, 78, 506, 210, 184, 485, 451, 1158, 886, 889, 1149,
    1274, 286, 764, 704, 1004, 1096, 1221, 1089, 852, 1237, 221, 420, 1128, 584, 888, 453, 76, 261,
    101, 1115, 493, 554, 1052, 1171, 666, 247, 44, 497, 63, 1036, 51, 422, 428, 1211, 1277, 462,
    1118, 231, 265, 365, 792, 342, 668, 895, 1033, 781, 1122, 762, 309, 1192, 1303, 344, 802, 631,
)
# fmt: on


def load_problems(config: ConfigDict) -> list[Task]:
    """One for each of `steps` sessions. With `homework.problems=in_order`, any tasks will do."""
    data = config.data
    columns = Columns(data.question_column, data.answer_column)
    tasks = read_tasks(Source(data.train, data.train_split, data.subset, columns))
    if config.homework.problems == "reference":
        if len(tasks) != GSM8K_TEST_SIZE:
            raise UserError(
                f"The reference problems are rows of GSM8K's {GSM8K_TEST_SIZE} test problems, but "
                f"{data.train} has {len(tasks)}. Give data.train the test split, or set "
                "homework.problems=in_order to use these."
            )
        tasks = [tasks[row] for row in ROWS]
    if not 0 < config.steps <= len(tasks):
        raise UserError(f"steps={config.steps} counts sessions, and must be 1 to {len(tasks)}.")
    load_reward("math").check_golds(tasks)
    return tasks
