"""Every random draw comes from (seed, stream, position), so a resumed run needs no saved key."""

import enum


class Stream(enum.IntEnum):
    """Keeps the uses of one seed apart. Changing a value changes every stored run's future."""

    TASK_ORDER = 1
    ROLLOUT = 2
    EVALUATION = 3
    REWARD_SHUFFLE = 4
    SAMPLE_COMMAND = 5
    SERVED = 6
    HOMEWORK = 7
