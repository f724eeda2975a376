"""Puts a finished run's summary into words."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from reef_jax.cli.evaluate import with_interval


def lines_about(summary: dict[str, Any], workdir: str) -> Iterator[str]:
    if "list_rate_last_20" in summary:
        yield (_homework(summary))
    elif "evals" in summary:
        for label, own in summary["evals"].items():
            yield from _scores({f"eval_{name}": value for name, value in own.items()} | own, label)
    elif summary["eval_size"]:
        yield from _scores(summary)
    if "proposals" in summary:
        yield (_search(summary, workdir))
    if "best_score" in summary:
        yield (_discovery(summary, workdir))
    if scorer := summary.get("step_scorer"):
        yield (
            f"The step scorer on {scorer['steps']} held-out steps: "
            f"{with_interval(scorer, 'accuracy')}; one label alone gets {scorer['majority']:.3f}."
        )
    if counts := summary.get("trajectories"):
        yield (f"Episodes: {', '.join(f'{n} {fate}' for fate, n in counts.items())}.")
    yield (summary["audit"])
    yield (f"Curves: tensorboard --logdir {shlex.quote(os.path.join(workdir, 'tensorboard'))}")


def _scores(summary: dict[str, Any], label: str = "") -> Iterator[str]:
    yield f"On {summary['eval_size']} held-out tasks{label and ' of '}{label}, with 95% intervals:"
    yield _before_and_after("Accuracy", "eval", summary)
    if "anywhere_before" in summary:
        yield _before_and_after("Right number anywhere", "anywhere", summary)
    if None not in (summary["reward_before"], summary["reward_after"]):
        yield _plain_change("Mean reward", "reward", summary)
    yield _plain_change("Share of replies cut off", "truncated", summary)
    if dropped := summary.get("eval_dropped"):
        yield f"  {dropped} pair(s) of episodes lack a score, and are left out of all these."


def _discovery(summary: dict[str, Any], workdir: str) -> str:
    again = summary["best_score_again"]
    return (
        "Best of {rollouts} rollouts: {best_score:.9g}, from the seed's {seed_score:.9g}. ".format(
            **summary
        )
        + ("It FAILED when verified again." if again is None else f"Verified again: {again:.9g}.")
        + f" It is in {os.path.join(workdir, summary['best_file'])}"
    )


def _search(summary: dict[str, Any], workdir: str) -> str:
    lines, counts, spent = [], summary["proposals"], summary["spent"]
    if summary["eval_size"]:
        test = "{eval_wins} won, {eval_losses} lost, {eval_ties} tied, p = {eval_p:.2g}"
        lines.append(f"  {'Against the seed tree':<26}{test.format(**summary)}")
    lines.append(
        f"{sum(counts.values())} proposals in {summary['steps']} steps: "
        + ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        + f". They took {spent['episodes']} episodes and {spent['proposer_calls']} proposer calls."
    )
    if quoted := summary["quoted_tasks"]["select"] + summary["quoted_tasks"]["sealed"]:
        lines.append(f"Warning: the final tree quotes {quoted} selection or sealed tasks.")
    command = f"reef-jax releases {shlex.quote(workdir)}"
    lines.append(f"The changes: {command} --diff first {summary['release']}")
    if summary["pending"]:
        lines.append(f"They wait for your review. Then: {command} --promote {summary['release']}")
    return "\n".join(lines)


def _homework(summary: dict[str, Any]) -> str:
    lines = [f"{'Of ' + str(summary['sessions']) + ' first replies':<26}first 20  last 20"]
    for name in (key.removesuffix("_last_20") for key in summary if key.endswith("_last_20")):
        first, last = summary[f"{name}_first_20"], summary[f"{name}_last_20"]
        lines.append(f"  {name:<24}{first:<10.3g}{last:.3g}")
    names = ("adaptation_session", "judge_agreement")
    return "\n".join([*lines, *(f"  {name:<24}{summary[name]}" for name in names)])


def _before_and_after(label: str, prefix: str, summary: dict[str, Any]) -> str:
    parts = (f"{w} {with_interval(summary, f'{prefix}_{w}')}" for w in ("before", "after", "gain"))
    return f"  {label:<26}{'   '.join(parts)}"


def _plain_change(label: str, prefix: str, summary: dict[str, Any]) -> str:
    before, after = summary[f"{prefix}_before"], summary[f"{prefix}_after"]
    return f"  {label:<26}before {before:<23.3f}after {after:.3f}"
