"""Runs the homework sessions, in order, against a real server in this process.

A session is saved after each reply. A restart sends the next message again, which the server takes
for a retry, so no reply is judged twice.
"""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from ml_collections import ConfigDict

from reef_jax.agent.building import checked_harness
from reef_jax.agent.episodes import Situation
from reef_jax.agent.harness import Harness
from reef_jax.agent.tool_agent import ToolAgent
from reef_jax.checkpoints.audit import audit
from reef_jax.core import hosts, preemption
from reef_jax.core.concurrency import wait_for
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.http_endpoint import HttpEndpoint, read_key
from reef_jax.core.progress import MAIN, Bar
from reef_jax.core.records import Message, Stream, Task
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.experiments.homework import results
from reef_jax.experiments.homework.student import END, OPENING_WITH_FILE, Student, is_approval
from reef_jax.loop.serve import running_server
from reef_jax.recipes import checked_recipe
from reef_jax.recipes.checks import NO_GATE
from reef_jax.serving.server import configured_tokens
from reef_jax.store.files import read_json, write_json, write_text
from reef_jax.store.metrics import Board
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.rewards import load_reward
from reef_jax.tasks.sources import read_tasks
from reef_jax.tasks.splits import fingerprint, load_held_out, source_of

GSM8K_TEST_SIZE = 1319
# fmt: off
ROWS = (
    677, 1046, 610, 49, 1284, 486, 548, 939, 78, 506, 210, 184, 485, 451, 1158, 886, 889, 1149,
    1274, 286, 764, 704, 1004, 1096, 1221, 1089, 852, 1237, 221, 420, 1128, 584, 888, 453, 76, 261,
    101, 1115, 493, 554, 1052, 1171, 666, 247, 44, 497, 63, 1036, 51, 422, 428, 1211, 1277, 462,
    1118, 231, 265, 365, 792, 342, 668, 895, 1033, 781, 1122, 762, 309, 1192, 1303, 344, 802, 631,
)
# fmt: on


def load_problems(config: ConfigDict) -> list[Task]:
    """Reads a problem for each session. With `homework.problems=in_order`, any tasks will do."""
    data = config.data
    tasks = read_tasks(source_of(data, data.train, data.train_split))
    if config.homework.problems == "reference":
        if len(tasks) != GSM8K_TEST_SIZE:
            raise UserError(
                f"The reference problems are rows of GSM8K's {GSM8K_TEST_SIZE} test problems, but "
                f"{data.train} has {len(tasks)}. Give data.train the test split, or set "
                "homework.problems=in_order to use these."
            )
        tasks = [tasks[row] for row in ROWS]
    if not 0 < config.steps <= len(tasks):
        raise UserError(f"steps={config.steps} counts sessions, and must be 1 to {len(tasks)}.")
    load_reward("math").check_golds(tasks)
    return tasks


def _gate_tasks(config: ConfigDict, problems: Sequence[Task]) -> list[Task]:
    """Reads the gate's tasks, and words them as the student does.

    Asked in another way, they would not show what the student's habits cost.
    """
    if config.gate.policy in NO_GATE:
        return []
    tasks = load_held_out(config.data)
    questions = {task.question for task in problems}
    if shared := sum(task.question in questions for task in tasks):
        raise UserError(
            f"{shared} of the gate's tasks are also the sessions' problems, so it would choose the "
            "weights by what they are graded on. Give data.eval other tasks."
        )
    return [dataclasses.replace(task, question=_as_asked(config, task)) for task in tasks]


def _as_asked(config: ConfigDict, task: Task) -> str:
    return f"{config.homework.opening}\n\n{task.question}"


POLL_SECONDS = 0.1


class Observer:
    """Asks the server about its learning. The agent itself chats as a stock client."""

    def __init__(self, url: str, token: str) -> None:
        headers = {"x-api-key": token}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False)

    def explain(self, receipt: str) -> Json:
        return self._get(f"/reef/receipts/{receipt}")

    def wait_for_learner(self) -> None:
        """Waits until it is idle, so that the machine's speed does not decide who answers."""
        while True:
            preemption.check()
            status = self._get("/reef/status")
            if status["error"]:
                raise RunError(status["error"])
            if status["scenarios"][DEFAULT_SCENARIO]["processor"]["idle"]:
                return
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        self._http.close()

    def _get(self, path: str) -> Json:
        response = self._http.get(path)
        if not response.is_success:
            raise RunError(f"The server answered {response.status_code}: {response.text}")
        return response.json()


@dataclass(frozen=True)
class Session:
    """One problem's conversation, with the record of it that is stored after each reply."""

    number: int
    task: Task
    opening: str
    path: Path
    record: Json

    @property
    def turns(self) -> list[Json]:
        return self.record["turns"]

    @property
    def workspace(self) -> Path:
        return self.path.with_suffix("")

    @property
    def has_student_left(self) -> bool:
        return any(turn["reaction"] == END for turn in self.turns)


@dataclass(frozen=True)
class Tutoring:
    """The sessions between our agent and the student."""

    config: ConfigDict
    run: RunDirectory
    agent: ToolAgent
    student: Student
    observer: Observer

    def hold(self, problems: Mapping[int, Task]) -> list[Json]:
        """Runs or resumes these sessions side by side, and returns their records."""
        sessions = [self._open(number, task) for number, task in problems.items()]
        running = [session for session in sessions if not session.record.get("is_over")]
        while waiting := list(filter(self._needs_reply, running)):
            self.observer.wait_for_learner()
            self._take_turns(waiting)
        if self.config.recipe != "none":  # Or nothing would be judged.
            self._send_last_reactions([each for each in running if not each.has_student_left])
        self.observer.wait_for_learner()
        for session in running:
            self._close(session)
        return [session.record for session in sessions]

    def _open(self, number: int, task: Task) -> Session:
        path = results.session_file(self.run, number)
        record = read_json(path) if path.exists() else {"gold": task.answer, "turns": []}
        if not self.config.homework.in_file:
            return Session(number, task, _as_asked(self.config, task), path, record)
        name = f"homework/{number}.txt"
        session = Session(number, task, OPENING_WITH_FILE.format(file=name), path, record)
        if not session.turns:
            write_text(session.workspace / name, f"{task.question}\n")
        return session

    def _needs_reply(self, session: Session) -> bool:
        turns = session.turns
        if session.has_student_left or len(turns) >= self.config.homework.max_replies:
            return False
        # Without tools, the reply to an approval could do nothing, and nothing would follow it.
        is_approved = bool(turns) and turns[-1]["scripted"] and is_approval(turns[-1]["reaction"])
        return bool(self.config.agent.tools) or not is_approved

    def _take_turns(self, sessions: Sequence[Session]) -> None:
        """Gets the next reply of each session, and the student's reaction to it."""
        seeds = [(self.config.seed, Stream.HOMEWORK, s.number, len(s.turns)) for s in sessions]
        turns = wait_for(_replies(self.agent, sessions, seeds))
        for session, seed, turn in zip(sessions, seeds, turns, strict=True):
            seen = _seen_by_student(session.opening, [*session.turns, turn])
            turn["reaction"], turn["scripted"] = self.student.react(seen, session.task.answer, seed)
            session.turns.append(turn)
            write_json(session.path, session.record)

    def _send_last_reactions(self, sessions: Sequence[Session]) -> None:
        """Asks for replies of one token, since the server judges a turn by what follows it."""
        one_token = dataclasses.replace(self.agent.sampling, max_new_tokens=1, min_new_tokens=0)
        brief = dataclasses.replace(self.agent, sampling=one_token, max_steps=1)
        wait_for(_replies(brief, sessions, repeat((0,))))

    def _close(self, session: Session) -> None:
        for turn in session.turns:
            statuses = list(map(self.observer.explain, turn["receipts"]))
            last = statuses[-1] if statuses else {}
            turn["reward"] = last.get("reward")
            turn["judge"] = last.get("judge")
            turn["judged"] = sum(status.get("reward") is not None for status in statuses)
        grades = results.describe(session.turns[0]["text"], session.task.answer)
        session.record.update(grades, is_over=True)
        write_json(session.path, session.record)


async def _replies(
    agent: ToolAgent, sessions: Sequence[Session], seeds: Iterable[tuple[int, ...]]
) -> list[Json]:
    return await asyncio.gather(*map(_reply, repeat(agent), sessions, seeds))


async def _reply(agent: ToolAgent, session: Session, seed: tuple[int, ...]) -> Json:
    """Gets one visible reply, with the tool calls before it. Each model call is judged."""
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    messages = _transcript(session.opening, session.turns)
    episode = await agent.run(messages, Situation(session.workspace, number))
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


def _transcript(opening: str, turns: list[Json]) -> list[Message]:
    messages: list[Message] = [{"role": "user", "content": opening}]
    for turn in turns:
        messages += [*turn["messages"], {"role": "user", "content": turn["reaction"]}]
    return messages


def _seen_by_student(opening: str, turns: list[Json]) -> list[Message]:
    """Returns the messages up to the last reply, without reasoning or tools."""
    visible = [
        {
            "messages": [{"role": "assistant", "content": turn["text"]}],
            "reaction": turn.get("reaction"),
        }
        for turn in turns
    ]
    return _transcript(opening, visible)[:-1]


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Runs or resumes the experiment, and returns its `summary.json`."""
    directory = RunDirectory(workdir)
    checked_recipe(config, is_served=True)
    if config.endpoint.url or config.agent.command:
        raise UserError(
            "The homework experiment trains local weights through our own agent. Leave "
            "endpoint.url and agent.command empty."
        )
    if config.homework.in_file and "read_file" not in config.agent.tools:
        raise UserError("homework.in_file needs read_file in agent.tools.")
    problems = load_problems(config)
    gate_tasks = _gate_tasks(config, problems[: config.steps])
    student = _student(config)
    harness = checked_harness(config)
    inputs = {"data.train": fingerprint(problems)}
    with running_server(config, directory, inputs, gate_tasks) as url:
        if hosts.is_leader():
            with preemption.listening():  # So that the server closes, and saves its optimiser.
                _tutor(config, directory, url, harness, problems, student)
    return read_json(directory.summary_file)


def _tutor(
    config: ConfigDict,
    directory: RunDirectory,
    url: str,
    harness: Harness,
    problems: Sequence[Task],
    student: Student,
) -> None:
    token = next(iter(configured_tokens()), "")
    with contextlib.closing(Observer(url, token)) as observer:
        board = Board(directory.tensorboard / "sessions", resume_after=0)
        sessions: list[Json] = []
        agent = ToolAgent.from_config(config, HttpEndpoint(url, key=token, timeout=None), harness)
        tutoring = Tutoring(config, directory, agent, student, observer)
        done = len(results.stored_sessions(directory))
        with Bar("Homework", config.steps, "session", kind=MAIN, done=done) as bar:
            for start in range(0, config.steps, config.homework.parallel):
                numbers = range(start, min(start + config.homework.parallel, config.steps))
                for session in tutoring.hold({number: problems[number] for number in numbers}):
                    sessions.append(session)
                    rates = _show(board, sessions)
                    if len(sessions) > done:
                        bar.advance(rates)
        picture = results.draw_picture(results.read_groups([directory]))
        (directory.path / "homework.png").write_bytes(picture)
        board.show_picture(config.steps - 1, "homework/curves", picture)
        history = directory.releases()
        head = history.find("head")
        moved = audit(directory.weights, history.find("first"), head)
        summary = results.summarise(sessions, config) | {"updates": head.step, "release": head.id}
        write_json(directory.summary_file, summary | moved.summary())


def _show(board: Board, sessions: Sequence[Json]) -> dict[str, float]:
    """Draws the newest session in TensorBoard, and returns the rates that the bar shows."""
    number = len(sessions) - 1
    rates = {name: curve[-1] for name, curve in results.curves(sessions).items()}
    board.draw(number, {f"homework/{name}": rate for name, rate in rates.items()})
    board.show_text(number, "homework/session", results.transcript(sessions[-1]))
    return {name: rates[name] for name in ("list_rate", "style_pass_rate")}


def _student(config: ConfigDict) -> Student:
    settings = config.homework
    if not settings.student_url:
        return Student()
    endpoint = HttpEndpoint(
        settings.student_url,
        model=settings.student_model,
        key=read_key(settings.student_key_variable),
        attempts=config.endpoint.attempts,
        extra_body=settings.student_extra_body,
    )
    return Student(endpoint)
