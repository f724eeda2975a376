"""Rewards and teachers' log-probs to advantages, on the host. A reward of None is unscored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from reef_jax.core import plugins
from reef_jax.core.endpoint import Scores
from reef_jax.core.records import Sample, Trajectory

STD_EPSILON = 1e-6

Advantage = float | Sequence[float] | None  # For all, each turn or each token. None trains nothing.


class TokenScores(NamedTuple):
    """What a model makes of one sample, at its temperature: a number for each of its tokens."""

    logp: np.ndarray
    entropy: np.ndarray  # Of the distribution that the token was drawn from.


def shuffled(rewards: Sequence[float | None], random: np.random.Generator) -> list[float | None]:
    """The rewards, permuted among the places that have one, for a control."""
    permuted = iter(random.permutation([each for each in rewards if each is not None]).tolist())
    return [None if reward is None else next(permuted) for reward in rewards]


def has_spread(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) > 1


def group_advantages(rewards: Sequence[float | None], *, normalize_std: bool) -> np.ndarray:
    """(r - mean) / std in one group (GRPO), or r - mean (Dr. GRPO, arXiv:2503.20783).

    Unscored members get 0 and stay out of the statistics.
    """
    # Tested exactly: dividing by a tiny deviation would amplify the mean's rounding error.
    if not has_spread(rewards):
        return np.zeros(len(rewards))
    scored = np.array([reward for reward in rewards if reward is not None], np.float64)
    centred = np.array([0.0 if reward is None else reward - scored.mean() for reward in rewards])
    return centred / (scored.std(ddof=1) + STD_EPSILON) if normalize_std else centred


def grpo(rewards: np.ndarray, config: ConfigDict) -> np.ndarray:
    return group_advantages(rewards.tolist(), normalize_std=config.rollout.normalize_std)


def rloo(rewards: np.ndarray) -> np.ndarray:
    """The leave-one-out advantage: a reward less the mean of the others (arXiv:2402.14740)."""
    count = len(rewards)
    return group_advantages(rewards.tolist(), normalize_std=False) * count / max(1, count - 1)


def reinforce(rewards: np.ndarray) -> np.ndarray:
    """The rewards themselves. With no baseline, a group may be one reply."""
    return rewards


def whitened(samples: Sequence[Sample]) -> list[Sample]:
    """Standardises advantages over a batch's trained tokens (REINFORCE++, arXiv:2501.03262)."""
    by_token = [np.broadcast_to(s.advantage, len(s.token_ids))[list(s.mask)] for s in samples]
    values = np.concatenate([[], *by_token])
    if len(set(values)) < 2:
        return [replace(sample, advantage=0.0) for sample in samples]
    mean = values.mean()
    deviation = np.sqrt(values.var(ddof=1) + 1e-8)
    return [
        replace(s, advantage=((np.array(s.advantage) - mean) / deviation).tolist()) for s in samples
    ]


ADVANTAGES = {"grpo": grpo, "rloo": rloo, "reinforce": reinforce}
OfGroup = Callable[[Sequence[float | None], Sequence[Trajectory]], list[Advantage]]


def load_advantage(config: ConfigDict) -> OfGroup:
    """The function that `rollout.advantage` names. Unscored rollouts are kept from it."""
    label = f"rollout.advantage={config.rollout.advantage}"
    found = plugins.find("rollout.advantage", config.rollout.advantage, ADVANTAGES)
    names = list(plugins.parameters_of(label, found).parameters)
    reads_trajectories = "trajectories" in names
    trajectories_come_first = names[:1] == ["trajectories"]
    arguments = [] if names == ["trajectories"] else ["rewards"]
    if reads_trajectories:
        arguments.append("trajectories")
    plugins.check_takes(label, found, *arguments)
    function = plugins.with_config(found, config)

    def of_group(
        rewards: Sequence[float | None], trajectories: Sequence[Trajectory]
    ) -> list[Advantage]:
        scored = [at for at, reward in enumerate(rewards) if reward is not None]
        if not scored:
            return [None] * len(rewards)
        given = np.array([rewards[at] for at in scored], np.float64)
        own = [trajectories[at] for at in scored]
        named: dict[str, Any] = {"trajectories": own} if reads_trajectories else {}
        if trajectories_come_first and len(names) > 1:
            named[names[1]] = given
        with plugins.blamed(label):
            result = function(**named) if trajectories_come_first else function(given, **named)
        values = _checked_advantages(result, own)
        if values is None:
            cause = (
                f"must return {len(given)} finite numbers for {given}, or for any of them a list "
                f"with one for each of its turns, not {result!r:.200}"
            )
            raise plugins.refusal(label, found, cause)
        by_place = dict(zip(scored, values, strict=True))
        return list(map(by_place.get, range(len(rewards))))

    return of_group


def _checked_advantages(result: Any, trajectories: Sequence[Trajectory]) -> list[Advantage] | None:
    """A number, or one for each turn, for each rollout. None if the result is anything else."""
    if isinstance(result, str | Mapping):
        return None
    try:
        values = [np.asarray(each, np.float64) for each in result]
    except (TypeError, ValueError):
        return None
    if len(values) != len(trajectories):
        return None
    for value, trajectory in zip(values, trajectories, strict=True):
        if value.shape not in ((), (len(trajectory.turns),)) or not np.isfinite(value).all():
            return None
    return [value.tolist() for value in values]


def overlong_penalty(length: int, *, max_len: int, buffer: int, factor: float) -> float:
    """Falls from 0 to -factor over the last `buffer` tokens (DAPO, arXiv:2503.14476)."""
    if buffer == 0:
        return 0.0
    return -factor * float(np.clip((length - (max_len - buffer)) / buffer, 0, 1))


def gae(
    values: np.ndarray, mask: np.ndarray, reward: float | np.ndarray, *, gamma: float, lam: float
) -> np.ndarray:
    """Generalised advantage estimates (arXiv:1506.02438).

    `reward` is one for each token, or a number for the last. An observation gets 0, and uses no
    discount.
    """
    sampled = np.flatnonzero(mask)
    rewards = np.zeros(len(values))
    rewards[sampled[-1:] if np.ndim(reward) == 0 else slice(None)] = reward
    advantages = np.zeros(len(values))
    next_value = 0.0
    running = 0.0
    for at in sampled[::-1]:
        running = rewards[at] + gamma * next_value - values[at] + gamma * lam * running
        advantages[at] = running
        next_value = values[at]
    return advantages


def length_lambda(length: int, alpha: float) -> float:
    """GAE's lambda. It grows with a reply's length, so the reward still reaches the first token."""
    return float(np.clip(1 - 1 / (alpha * length), 0, 1)) if length else 0.0


def process_advantages(
    step_rewards: Sequence[Sequence[float]], step_ends: Sequence[Sequence[int]], width: int
) -> np.ndarray:
    """A token's sum of step rewards from its own step on, standardised over the group's steps."""
    pooled = iter(group_advantages([r for each in step_rewards for r in each], normalize_std=True))
    advantages = np.zeros((len(step_rewards), width))
    for row, ends in zip(advantages, step_ends, strict=True):
        for end in ends:
            row[: end + 1] += next(pooled)
    return advantages


def stepwise_advantages(
    step_rewards: Sequence[Sequence[float]],
    outcomes: Sequence[float],
    step_ends: Sequence[Sequence[int]],
    width: int,
) -> np.ndarray:
    """Step j plus its outcome, standardised among the replies that have a step j (OpenClaw-RL)."""
    advantages = np.zeros((len(step_rewards), width))
    for step in range(max(map(len, step_rewards), default=0)):
        members = [at for at, rewards in enumerate(step_rewards) if step < len(rewards)]
        values = np.array([step_rewards[at][step] + outcomes[at] for at in members], np.float64)
        if len(members) > 1:
            standardised = (values - values.mean()) / (values.std() + STD_EPSILON)
            values = standardised if values.var() > 1e-12 else np.zeros_like(values)
        for at, value in zip(members, values, strict=True):
            start = step_ends[at][step - 1] + 1 if step else 0
            advantages[at, start : step_ends[at][step] + 1] = value
    return advantages


def entropic_beta(rewards: Sequence[float]) -> float:
    """The tilt at which softmax(beta * r) is ln 2 from uniform, or the cap if none is."""
    gaps = np.array(rewards, np.float64) - max(rewards)

    def is_short(beta: float) -> bool:
        log_q = beta * gaps - np.log(np.exp(beta * gaps).sum())
        return np.sum(np.exp(log_q) * (log_q + np.log(len(gaps)))) < np.log(2)

    low = 0.0
    high = 1.0
    while high < 1e6 and is_short(high):
        high *= 2
    if is_short(high):
        return high
    for _ in range(60):
        middle = (low + high) / 2
        if is_short(middle):
            low = middle
        else:
            high = middle
    return high


def entropic_advantages(rewards: Sequence[float], beta: float) -> np.ndarray:
    """A leave-one-out estimate for the gradient of log E[exp(beta * r)] (arXiv:2601.16175)."""
    tilted = np.exp(beta * (np.array(rewards, np.float64) - max(rewards)))
    return tilted / ((tilted.sum() - tilted) / (len(tilted) - 1) + 1e-12) - 1


def with_centred_kl(
    advantages: Sequence[float], gaps: Sequence[np.ndarray], kl_coef: float
) -> tuple[list[np.ndarray], float]:
    """Advantages for each token, with a centred KL penalty, and the mean of `gaps`.

    A gap is a trained token's log-prob less the reference's.
    """
    mean = float(np.concatenate(gaps).mean()) if any(map(len, gaps)) else 0.0
    return [a + kl_coef * (mean - gap) for a, gap in zip(advantages, gaps, strict=True)], mean


class Selection(NamedTuple):
    """The teacher that each position follows, and the advantages that it gives."""

    teachers: np.ndarray  # [positions]: the one that was followed.
    advantages: np.ndarray  # [positions, k], for the policy's likeliest tokens.


def select_topk(
    policy: Scores,
    teachers: Sequence[Scores],
    *,
    diff_clip: float,
    selection: str,
    subset: str,
) -> Selection:
    """a = softmax(l) · clip(l_teacher - l), from the teacher whose top K is most like the policy's.

    Each teacher's `at_ids` are its log-probs at `policy.top_ids`.
    """
    positions = np.arange(len(policy.top_ids))
    shared = np.stack(
        [(policy.top_ids[:, :, None] == t.top_ids[:, None, :]).any(axis=-1) for t in teachers]
    )
    overlap = shared.sum(axis=-1)
    chosen = {
        "sequence_optimal": np.full_like(positions, overlap.sum(axis=1).argmax()),
        "token_optimal": overlap.argmax(axis=0),
        "shortest": np.zeros_like(positions),
    }[selection]
    support = shared[chosen, positions] if subset == "overlap" else True
    mass = np.exp(policy.top_logp.astype(np.float64)) * support
    total = mass.sum(axis=-1, keepdims=True)
    gap = np.stack([teacher.at_ids for teacher in teachers])[chosen, positions] - policy.top_logp
    return Selection(chosen, mass / np.where(total > 0, total, 1) * gap.clip(-diff_clip, diff_clip))


def token_advantages(
    advantage: ArrayLike, teacher_logp: np.ndarray, old_logp: np.ndarray, *, teacher_weight: float
) -> np.ndarray:
    """The advantage plus the teacher's gain in log-prob, on the sampled token alone."""
    return np.add(advantage, teacher_weight * (teacher_logp - old_logp))


SMALLEST_REST = 1e-6  # A float32 log-prob cannot resolve less.


def divergence_advantages(
    logp: np.ndarray, teacher_logp: np.ndarray, kind: str
) -> tuple[np.ndarray, np.ndarray]:
    """A divergence at each position, over k tokens and one bucket for the rest of the vocabulary.

    Also minus its derivative in each of the k log-probs. As those tokens' advantages, these give
    the divergence's own gradient.
    """

    def with_rest(head: np.ndarray) -> np.ndarray:
        mass = np.exp(head.astype(np.float64)).clip(1e-30)
        rest = 1 - mass.sum(axis=-1, keepdims=True)
        return np.concatenate([mass, rest.clip(SMALLEST_REST)], axis=-1)

    p = with_rest(logp)
    q = with_rest(teacher_logp)
    middle = (p + q) / 2
    terms, slopes = {
        "forward": (q * np.log(q / p), -q / p),
        "reverse": (p * np.log(p / q), np.log(p / q)),
        "js": ((p * np.log(p / middle) + q * np.log(q / middle)) / 2, np.log(p / middle) / 2),
    }[kind]
    return terms.sum(axis=-1), -p[..., :-1] * (slopes[..., :-1] - slopes[..., -1:])
