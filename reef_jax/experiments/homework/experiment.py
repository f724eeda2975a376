"""Runs the sessions, in order, against a real server in this process.

A session is saved after each reply. A restart sends the next message again, which the server takes
for a retry, so no reply is judged twice.
"""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.assembly.service import running_server
from reef_jax.checkpoints.audit import audit
from reef_jax.core.config import with_defaults
from reef_jax.core.config_checks import check_serving_config
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.records import Task
from reef_jax.core.seeds import Stream
from reef_jax.experiments.homework import results
from reef_jax.experiments.homework.client import Client
from reef_jax.experiments.homework.picture import draw_picture
from reef_jax.experiments.homework.problems import load_problems
from reef_jax.experiments.homework.student import END, OPENING, Student
from reef_jax.store.files import read_json, write_json
from reef_jax.store.metrics import Board
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.prompts import conversation
from reef_jax.tasks.splits import fingerprint


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    config, directory = with_defaults(config), RunDirectory(workdir)
    check_serving_config(config)
    if config.endpoint.url:
        raise UserError("The homework experiment trains local weights. Leave endpoint.url empty.")
    problems, student = load_problems(config), _student(config.homework)
    with (
        running_server(config, directory, {"data.train": fingerprint(problems)}) as url,
        contextlib.closing(Client(url)) as client,
    ):
        board, sessions = Board(directory.tensorboard / "sessions", resume_after=0), []
        tutoring = Tutoring(config, directory, client, student)
        for number in (bar := tqdm(range(config.steps), unit="session", desc="Homework")):
            sessions.append(tutoring.session(number, problems[number]))
            curves = results.curves(sessions)
            board.draw(number, {f"homework/{name}": curve[-1] for name, curve in curves.items()})
            board.show_text(number, "homework/session", results.transcript(sessions[-1]))
            bar.set_postfix({name: curves[name][-1] for name in ("list_rate", "style_pass_rate")})
        picture = draw_picture([directory])
        (directory.path / "homework.png").write_bytes(picture)
        board.show_picture(config.steps - 1, "homework/curves", picture)
        history = directory.releases()
        head = history.find("head")
        moved = audit(directory.weights, history.find("first"), head)
        summary = results.summarise(sessions, config) | {"updates": head.step, "release": head.id}
        write_json(directory.summary_file, summary := summary | moved.summary())
    return summary


def _student(settings: ConfigDict) -> Student:
    if not settings.student_url:
        return Student()
    names = {"model": settings.student_model, "key_variable": settings.student_key_variable}
    return Student(HttpEndpoint(settings.student_url, **names))


@dataclass(frozen=True)
class Tutoring:
    config: ConfigDict
    run: RunDirectory
    client: Client
    student: Student

    def session(self, number: int, task: Task) -> Json:
        path = results.session_file(self.run, number)
        session: Json = read_json(path) if path.exists() else {"gold": task.answer, "turns": []}
        if session.get("is_over"):
            return session
        turns, limit = session["turns"], self.config.homework.max_replies
        while not (turns and turns[-1]["reaction"] == END) and len(turns) < limit:
            self.client.wait_for_learner()
            seed = (self.config.seed, Stream.HOMEWORK, number, len(turns))
            messages = self._messages(task, turns)
            turn = self.client.chat(
                messages, int(np.random.SeedSequence(seed).generate_state(1)[0])
            )
            messages.append({"role": "assistant", "content": turn["text"]})
            turn["reaction"], turn["scripted"] = self.student.react(messages, task.answer, seed)
            turns.append(turn)
            write_json(path, session)
        if turns[-1]["reaction"] != END:  # The server must hear it, but need not answer at length.
            self.client.chat(self._messages(task, turns), 0, max_tokens=1)
        self.client.wait_for_learner()
        for turn in turns:
            fate = self.client.fate(turn["receipt"])
            turn |= {name: fate.get(name) for name in ("reward", "judge")}
        session |= results.describe(turns[0]["text"], task.answer) | {"is_over": True}
        write_json(path, session)
        return session

    def _messages(self, task: Task, turns: list[Json]) -> list[Any]:
        opening = OPENING.format(problem=task.question)
        messages = conversation(opening, self.config.data.system_prompt)
        for turn in turns:
            messages.append({"role": "assistant", "content": turn["text"]})
            messages.append({"role": "user", "content": turn["reaction"]})
        return messages
