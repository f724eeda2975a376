"""Supervised training on an agent's verified episodes, as if it had had no harness."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.agent.episodes import Agent
from reef_jax.agent.logs import Logged, as_line
from reef_jax.agent.loop import ToolAgent
from reef_jax.core.chat import Chat
from reef_jax.core.endpoint import Json, Sampled
from reef_jax.core.errors import UserError
from reef_jax.core.records import Message, Prompt, Sample, Stream, Task, seed_for
from reef_jax.core.reply_format import as_plain_chat, with_calls_as_text
from reef_jax.learning.turns import join_turns
from reef_jax.model.decoder import Weights
from reef_jax.sandbox.processes import scratch_folder
from reef_jax.tasks.prompts import conversation, shuffled_slice
from reef_jax.tasks.rewards import Reward
from reef_jax.weight_loop.recipe import Gathered, Recipe


@dataclass(frozen=True)
class Distil(Recipe):
    config: ConfigDict
    episodes: Sequence[Sequence[Sample]]
    counts: Json  # Of the logged episodes, by what became of them.
    reward: float  # The mean of those that were kept.

    def gather(self, weights: Weights, cursor: int) -> Gathered:
        batch = shuffled_slice(self.episodes, self.config.seed, cursor, self.config.rollout.prompts)
        samples = [replace(s, group=n, advantage=1.0) for n, each in enumerate(batch) for s in each]
        lengths = [sum(sum(sample.mask) for sample in episode) for episode in batch]
        metrics = {"length/mean": float(np.mean(lengths)), "tokens/sampled": 0.0}
        return Gathered(samples, [], cursor + len(batch), metrics | {"reward/mean": self.reward})

    def summary(self) -> Json:
        return {"trajectories": self.counts}


def collect(agent: Agent, reward: Reward, tasks: Sequence[Task], config: ConfigDict) -> str:
    """The log of one scored episode for each task."""

    def run(place: int, task: Task) -> str:
        events: list[Json] = []
        verifier = functools.partial(reward.check, Prompt(task, ()))
        seed = seed_for(config.seed, Stream.EPISODE, str(place))
        with scratch_folder() as workspace:
            asked = task.messages()
            episode = agent.run(asked, workspace, seed=seed, log=events.append, verifier=verifier)
        events.append({"event": "score", "reward": verifier(episode.answer).score})
        return "".join(map(as_line, events))

    with ThreadPoolExecutor(config.search.parallel, "episode") as pool:
        return "".join(tqdm(pool.map(run, range(len(tasks)), tasks), "Episodes", len(tasks)))


def lessons(
    config: ConfigDict,
    chat: Chat,
    logged: Iterable[Logged],
    held_out: Sequence[Task],
    student: ToolAgent | None,
) -> Distil:
    """`student` is the agent with no harness. Without one, the model will have no tools."""
    system, schemas = (
        student.opening() if student else (conversation("", config.data.system_prompt)[:-1], [])
    )
    sealed, counts = {task.identity for task in held_out}, Counter[str]()
    episodes, rewards = [], []
    for episode in logged:
        turns = without_skills(episode.messages)
        flaws = {
            "held_out": Task(episode.question).identity in sealed,
            "unscored": episode.reward is None,
            "unfinished": episode.end_reason != "answer",
            "wrong": (episode.reward or 0.0) < config.eval.pass_reward,
            "own_loop": episode.has_own_loop,
            "used_tools": not student and any(turn["role"] == "tool" for turn in turns),
        }
        counts[status := next((name for name, holds in flaws.items() if holds), "kept")] += 1
        if status == "kept":
            is_text = config.agent.tool_format == "text"
            episodes.append(as_samples(chat, [*system, *turns], schemas, is_text))
            rewards.append(episode.reward or 0.0)
    if not episodes:
        raise UserError(
            f"No episode can be trained on: {dict(counts)}. One must have finished, and have a "
            "score of at least eval.pass_reward: give `reef-jax agent` --gold or --test. Episodes "
            "that used tools need rollout.agent=true."
        )
    return Distil(config, episodes, dict(counts), float(np.mean(rewards)))


def without_skills(messages: Sequence[Message]) -> list[Message]:
    """Without the turns that only opened skills, and their results."""
    kept, is_dropping = [], False
    for message in messages:
        if message["role"] != "tool":
            text, calls = with_calls_as_text(message), message.get("tool_calls")
            names = {call["function"]["name"] for call in calls or ()}
            is_dropping = names == {"read_skill"} or (
                not calls and "<tool_call>" in text and '"read_skill"' in text
            )
        kept += [message] * (not is_dropping)
    return kept


def as_samples(
    chat: Chat, messages: Sequence[Message], schemas: Sequence[Json], is_text: bool
) -> list[Sample]:
    """A log holds text, so this is the one place where a reply is tokenised again."""
    turns = []
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            earlier = as_plain_chat(messages[:at], ()) if is_text else messages[:at]
            prompt = chat.encode(earlier, schemas)
            text = with_calls_as_text(message)
            reply = chat.encode_reply(prompt, text, message.get("reasoning_content", ""))
            turns.append(Sampled(prompt, reply, [0.0] * len(reply), 1.0, 1.0, 0))
    return join_turns(turns)
