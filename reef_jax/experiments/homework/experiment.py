"""Runs the sessions, in order, against a real server in this process."""

import contextlib
import os
from typing import Any

from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.agent.loop import ToolAgent
from reef_jax.assembly.agents import checked_harness
from reef_jax.assembly.service import running_server
from reef_jax.checkpoints.audit import audit
from reef_jax.core.config import with_defaults
from reef_jax.core.config_checks import check_serving_config
from reef_jax.core.errors import UserError
from reef_jax.core.http_endpoint import HttpEndpoint, read_key
from reef_jax.experiments.homework import results
from reef_jax.experiments.homework.observer import Observer
from reef_jax.experiments.homework.picture import draw_picture
from reef_jax.experiments.homework.problems import load_problems
from reef_jax.experiments.homework.student import Student
from reef_jax.experiments.homework.tutoring import Tutoring
from reef_jax.serving.app import configured_tokens
from reef_jax.store.files import write_json
from reef_jax.store.metrics import Board
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.splits import fingerprint


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    config, directory = with_defaults(config), RunDirectory(workdir)
    check_serving_config(config)
    if config.endpoint.url or config.agent.command:
        raise UserError(
            "The homework experiment trains local weights through our own agent. Leave "
            "endpoint.url and agent.command empty."
        )
    if config.homework.in_file and "read_file" not in config.agent.tools:
        raise UserError("homework.in_file needs read_file in agent.tools.")
    problems, student = load_problems(config), _student(config)
    harness, token = checked_harness(config), [*configured_tokens(), ""][0]
    with (
        running_server(config, directory, {"data.train": fingerprint(problems)}) as url,
        contextlib.closing(Observer(url, token)) as observer,
    ):
        board, sessions = Board(directory.tensorboard / "sessions", resume_after=0), []
        agent = ToolAgent(config, HttpEndpoint(url, key=token, timeout=None), harness)
        tutoring = Tutoring(directory, agent, student, observer)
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


def _student(config: ConfigDict) -> Student:
    settings = config.homework
    if not settings.student_url:
        return Student()
    key, attempts = read_key(settings.student_key_variable), config.endpoint.attempts
    url, model = settings.student_url, settings.student_model
    return Student(HttpEndpoint(url, model=model, key=key, attempts=attempts))
