"""From stored sessions to curves and the summary. Only a session's first reply is graded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.config import differences, load_config
from reef_jax.core.endpoint import Json
from reef_jax.core.records import Task
from reef_jax.experiments.homework.grading import adaptation_session, grade, rolling_rate
from reef_jax.experiments.homework.student import PLEASED
from reef_jax.store.files import read_json
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.rewards import math_reward

RATES = ("list", "bold", "style_pass", "pass", "lenient_pass", "gold_present", "cut_off", "empty")
ENDS = 20


def session_file(run: RunDirectory, number: int) -> Path:
    return run.path / "sessions" / f"{number:04d}.json"


def stored_sessions(run: RunDirectory) -> list[Json]:
    sessions = map(read_json, sorted(session_file(run, 0).parent.glob("[0-9]*.json")))
    return [session for session in sessions if session.get("is_over")]


def describe(reply: str, gold: str) -> Json:
    graded = grade(reply, gold)
    return {
        "markers": graded.markers,
        "work_steps": graded.work_steps,
        "list": graded.has_list,
        "bold": "bold" in graded.markers,
        "style_pass": graded.style_passed,
        "pass": graded.passed,
        "lenient_pass": graded.passed_lenient,
        "gold_present": graded.gold_present_lenient,
        "correct": bool(math_reward(Task("", gold), reply)),
        "empty": not reply.strip(),
    }


def _columns(sessions: Sequence[Json]) -> dict[str, list[Any]]:
    rows = [s | {"cut_off": s["turns"][0]["finish_reason"] == "length"} for s in sessions]
    return {f"{name}_rate": [row[name] for row in rows] for name in RATES} | {
        "accuracy": [row["correct"] for row in rows],
        "reply_tokens": [row["turns"][0]["tokens"] for row in rows],
    }


def curves(sessions: Sequence[Json]) -> dict[str, list[float]]:
    """Means over the last ten sessions."""
    return {name: rolling_rate(values) for name, values in _columns(sessions).items()}


def transcript(session: Json) -> str:
    said = (
        f"[release {turn['release']}] {turn['text']}\n\n[student] {turn['reaction']}\n"
        f"[reward {turn['reward']}]"
        for turn in session["turns"]
    )
    return "\n\n".join(said)


def summarise(sessions: Sequence[Json], config: ConfigDict) -> Json:
    summary: Json = {
        "sessions": len(sessions),
        "eval_size": 0,
        "eval_before": None,
        "eval_after": None,
    }
    for name, values in _columns(sessions).items():
        parts = {name: values, f"{name}_first_20": values[:ENDS], f"{name}_last_20": values[-ENDS:]}
        summary |= {key: float(np.mean(part)) for key, part in parts.items()}
    passed = [session["pass"] for session in sessions]
    adapted = adaptation_session(passed)
    turns = [turn for session in sessions for turn in session["turns"]]
    judged = [turn for turn in turns if turn["reward"] is not None]
    # Only of the script do we know what it meant. A neutral verdict counts as a miss.
    agreed = [
        turn["reward"] == (1 if turn["reaction"].startswith(PLEASED[0]) else -1)
        for turn in judged
        if turn["scripted"]
    ]
    return summary | {
        "adaptation_session": adapted,
        "passes_after_adaptation": None if adapted is None else sum(passed[adapted:]),
        "style_adaptation_session": adaptation_session([s["style_pass"] for s in sessions]),
        "judged_turns": sum(turn["judged"] for turn in turns),
        "judge_agreement": float(np.mean(agreed)) if agreed else None,
        "scripted_share": float(np.mean([turn["scripted"] for turn in turns])),
        "substitutions": substitutions(config),
    }


def substitutions(config: ConfigDict) -> list[str]:
    """With any of these, the result is not comparable with reef's."""
    reference = load_config("homework_qwen3_4b")
    ignored = (
        "seed",
        "model.remat",
        "mesh.",
        "server.",
        "train.",
        "release.",
        "checkpoint.",
        "data.train",
    )
    changed = differences(reference, config)
    named = [f"{key}={new!r}" for key, (_, new) in changed.items() if not key.startswith(ignored)]
    return ["our own agent and prompts", *named]
