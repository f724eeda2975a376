"""Rounds sizes up to a few values, so that the number of compiled shapes stays small."""


def bucket(size: int, *, smallest: int = 1, per_doubling: int = 2) -> int:
    """The first bucket that holds `size`: 1, 2, 3, 4, 6, 8, 12, 16, ... with two per doubling."""
    size = max(size, smallest)
    power_below = 1 << (size.bit_length() - 1)
    return round_up(size, max(1, power_below // per_doubling))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
