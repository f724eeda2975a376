import pytest
from hypothesis import given
from hypothesis import strategies as st

from reef_jax.experiments.two_loops.shares import shares


def apart(start, harness, weights, together):
    crossed = {
        "frozen": {"frozen": start, "weights": weights},
        "harness": {"frozen": harness, "weights": together},
    }
    return shares(crossed)["apart"]


@pytest.mark.parametrize(
    ("harness", "weights", "gains"),
    [
        ([1, 1, 0, 0], [1, 1, 0, 0], [0.5, 0.5, 0.5, 0.5]),  # Both mend the same tasks.
        ([1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0.25, 0.25, 0]),  # Each mends its own.
        ([0, 0, 0, 0], [0, 0, 0, 0], [0.5, 0, 0, -0.5]),  # Neither helps alone.
    ],
)
def test_the_overlap_is_what_both_loops_taught(harness, weights, gains):
    figures = apart([0, 0, 0, 0], harness, weights, [1, 1, 0, 0])
    assert list(figures) == ["together", "harness", "weights", "overlap"]
    assert [each["gain"] for each in figures.values()] == gains


SCORE = st.sampled_from([0.0, 0.5, 1.0, None])


@given(st.lists(st.tuples(SCORE, SCORE, SCORE, SCORE), max_size=8))
def test_the_shares_add_up_whichever_tasks_went_unscored(tasks):
    figures = apart(*zip((0.0, 1.0, 0.0, 1.0), *tasks, strict=True))
    together, harness, weights, overlap = (each["gain"] for each in figures.values())
    assert harness + weights - overlap == pytest.approx(together)
    for each in figures.values():
        low, high = each["gain_interval"]
        assert low < high
