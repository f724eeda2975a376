"""One session: the agent answers through the server, and the student reacts.

A session is saved after each reply. A restart sends the next message again, which the server takes
for a retry, so no reply is judged twice.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reef_jax.agent.loop import ToolAgent
from reef_jax.core.config import with_overrides
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError
from reef_jax.core.records import Message, Task
from reef_jax.core.seeds import Stream
from reef_jax.experiments.homework import results
from reef_jax.experiments.homework.observer import Observer
from reef_jax.experiments.homework.student import END, OPENING, OPENING_WITH_FILE, Student
from reef_jax.store.files import read_json, write_json, write_text
from reef_jax.store.run_directory import RunDirectory

ONE_TOKEN = {"sampling.max_new_tokens": 1, "sampling.min_new_tokens": 0, "agent.max_steps": 1}


@dataclass(frozen=True)
class Tutoring:
    run: RunDirectory
    agent: ToolAgent
    student: Student
    observer: Observer

    def session(self, number: int, task: Task) -> Json:
        config, path = self.agent.config, results.session_file(self.run, number)
        session: Json = read_json(path) if path.exists() else {"gold": task.answer, "turns": []}
        if session.get("is_over"):
            return session
        turns, workspace = session["turns"], path.with_suffix("")
        opening = OPENING.format(problem=task.question)
        if config.homework.in_file:
            name = f"homework/{number}.txt"
            opening = OPENING_WITH_FILE.format(file=name)
            if not turns:
                write_text(workspace / name, f"{task.question}\n")
        while len(turns) < config.homework.max_replies and END not in _reactions(turns):
            self.observer.wait_for_learner()
            seed = (config.seed, Stream.HOMEWORK, number, len(turns))
            turn = _reply(self.agent, _transcript(opening, turns), workspace, seed)
            seen = _seen_by_student(opening, [*turns, turn])
            turn["reaction"], turn["scripted"] = self.student.react(seen, task.answer, seed)
            turns.append(turn)
            write_json(path, session)
        if END not in _reactions(turns):  # The server must hear the last one, but need not answer.
            brief = dataclasses.replace(self.agent, config=with_overrides(config, ONE_TOKEN))
            _reply(brief, _transcript(opening, turns), workspace, (0,))
        self.observer.wait_for_learner()
        for turn in turns:
            fates = list(map(self.observer.fate, turn["receipts"]))
            turn |= {name: fates[-1].get(name) if fates else None for name in ("reward", "judge")}
            turn["judged"] = sum(fate.get("reward") is not None for fate in fates)
        session |= results.describe(turns[0]["text"], task.answer) | {"is_over": True}
        write_json(path, session)
        return session


def _reply(
    agent: ToolAgent, messages: list[Message], workspace: Path, seed: tuple[int, ...]
) -> Json:
    """One visible reply, and the tool calls before it. Each model call is a turn to judge."""
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    episode = agent.run(messages, workspace, seed=number, log=lambda event: None)
    if not all(reply.receipt for reply in episode.replies):
        raise RunError("The server could not record a turn. Its log says why.")
    return {
        "text": episode.answer,
        "messages": episode.messages,
        "tokens": sum(reply.completion_tokens for reply in episode.replies),
        "finish_reason": episode.end_reason,
        "receipts": [reply.receipt for reply in episode.replies],
        "release": episode.replies[-1].release if episode.replies else None,
    }


def _reactions(turns: list[Json]) -> list[str]:
    return [turn["reaction"] for turn in turns]


def _transcript(opening: str, turns: list[Json]) -> list[Message]:
    messages: list[Message] = [{"role": "user", "content": opening}]
    for turn in turns:
        messages += [*turn["messages"], {"role": "user", "content": turn["reaction"]}]
    return messages


def _seen_by_student(opening: str, turns: list[Json]) -> list[Message]:
    """Up to the last reply, without reasoning or tools."""
    visible = [
        {
            "messages": [{"role": "assistant", "content": turn["text"]}],
            "reaction": turn.get("reaction"),
        }
        for turn in turns
    ]
    return _transcript(opening, visible)[:-1]
