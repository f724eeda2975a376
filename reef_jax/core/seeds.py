"""Every random draw comes from (seed, stream, position), so a resumed run needs no saved key."""

import enum
import hashlib
import json


class Stream(enum.IntEnum):
    """Keeps the uses of one seed apart. Changing a value changes every stored run's future."""

    TASK_ORDER = 1
    ROLLOUT = 2
    EVALUATION = 3
    REWARD_SHUFFLE = 4
    SAMPLE_COMMAND = 5
    SERVED = 6
    HOMEWORK = 7
    EPISODE = 8
    PROPOSER = 9
    EXECUTOR = 10


def seed_for(seed: int, stream: Stream, *place: str) -> int:
    """For a draw that is named by text. It is small enough for every provider's `seed`."""
    digest = hashlib.sha256(json.dumps([seed, stream, place]).encode()).digest()
    return int.from_bytes(digest[:4]) >> 2
