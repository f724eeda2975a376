"""Builds each weight recipe. A builder checks its inputs before it asks for any weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import optax

from reef_jax.agent.harness import Harness
from reef_jax.agent.logs import read_log
from reef_jax.agent.loop import ToolAgent
from reef_jax.assembly.models import Model
from reef_jax.assembly.parts import FrozenModel, Parts
from reef_jax.core import plugins
from reef_jax.core.errors import UserError
from reef_jax.core.records import Prompt, Task
from reef_jax.judging.labels import Example, LabelJudge
from reef_jax.learning.scalar_model import ScalarLearner
from reef_jax.sandbox.processes import Sandbox
from reef_jax.store.files import write_text
from reef_jax.tasks.labelled_steps import Labelled, load_labelled
from reef_jax.tasks.prompts import shuffled_slice
from reef_jax.weight_loop import distil
from reef_jax.weight_loop.discover.archive import Archive
from reef_jax.weight_loop.discover.authors import Author, Direct, Guided
from reef_jax.weight_loop.discover.problem import load_problem
from reef_jax.weight_loop.discover.recipe import Discover, as_state
from reef_jax.weight_loop.engine_rollouts import EngineRollouts
from reef_jax.weight_loop.evaluation import Evaluator
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.process import scorers
from reef_jax.weight_loop.process.recipe import ProcessRewards
from reef_jax.weight_loop.process.reward_model import RewardModel
from reef_jax.weight_loop.process.steps import Process, Solution, StepScorer
from reef_jax.weight_loop.recipe import Recipe
from reef_jax.weight_loop.rollouts import Rollouts
from reef_jax.weight_loop.sao.critic import make_critic
from reef_jax.weight_loop.sao.recipe import Sao

JUDGE_EXAMPLES = 48


class Built(NamedTuple):
    recipe: Recipe
    evaluator: Evaluator | None = None


def _grpo(parts: Parts) -> Built:
    config, train = parts.config, parts.prompts[0]
    if not config.process.scorer:
        rollouts = parts.rollouts()
        return Built(Grpo(config, train, rollouts), parts.evaluator(rollouts))
    labelled, measured = load_labelled(config.prm.data, config.prm.eval_size)
    parts.note_input("prm.data", repr([(e.task.question, e.steps, e.labels) for e in labelled]))
    process = Process(config, _step_scorer(parts, labelled), parts.model.chat.decode)
    rollouts = parts.rollouts()
    recipe = ProcessRewards(
        config, train, rollouts, process, run=parts.run, training=labelled, held_out=measured
    )
    return Built(recipe, parts.evaluator(rollouts))


def _step_scorer(parts: Parts, labelled: Sequence[Labelled]) -> StepScorer:
    config, model, name = parts.config, parts.model, parts.config.process.scorer
    if name == "arithmetic":
        return scorers.by_program(name, scorers.arithmetic)
    if name == "prm":
        loss, rate = optax.sigmoid_binary_cross_entropy, config.prm.learning_rate
        learner = ScalarLearner(config, model.policy, parts.base, loss, rate)
        return RewardModel(config, model.chat, learner, learner.first)
    if name != "judge":
        function = plugins.load_function("process.scorer", name, ("task", "steps"))
        return scorers.by_program(name, function, config.reward_timeout)
    if config.judge.mode == "votes":
        return scorers.by_votes(parts.frozen_endpoint("judge"), config.judge)
    cases = [
        Example(scorers.as_case(Solution(each.task, each.steps[: at + 1])), label)
        for each in labelled[: 8 * JUDGE_EXAMPLES]
        for at, label in enumerate(each.labels)
    ]
    sides = ([case for case in cases if case.is_good == label] for label in (True, False))
    examples = [case for pair in zip(*sides, strict=False) for case in pair][:JUDGE_EXAMPLES]
    shown, margin = config.judge.shown, config.judge.margin
    if len(examples) < shown + 2:
        raise UserError(
            f"prm.data needs {shown // 2 + 2} right and as many wrong steps, to show the judge."
        )
    parts.frozen["judge"] = FrozenModel(parts.identity, parts.base)
    encode = model.chat.encode_text
    return scorers.by_labels(
        LabelJudge(parts.reference, encode, examples, shown, margin, scorers.LABELS)
    )


def _sao(parts: Parts) -> Built:
    config, train, rollouts = parts.config, parts.prompts[0], parts.engine_rollouts()
    recipe = Sao(
        config, train, rollouts, make_critic(config, parts.model.policy, parts.base, parts.issue)
    )
    parts.stack.callback(recipe.close)
    return Built(recipe, parts.evaluator(rollouts))


def _discover(parts: Parts) -> Built:
    config, model = parts.config, parts.model
    sandbox = Sandbox(config.sandbox)
    problem, seed = load_problem(config.discover.problem, sandbox, config.reward_timeout)
    # Not its whole file: a broken verifier must be mendable without losing the archive.
    parts.note_input("data.train", problem.module.STATEMENT + problem.module.SEED)
    summary = getattr(problem.module, "SUMMARY", "")
    roots = [
        as_state(problem, f"seed {n}", seed, None, summary) for n in range(config.rollout.prompts)
    ]
    author: Author = Direct(problem)
    if config.recipe == "guidance_ttt":
        author = Guided(config, problem, parts.frozen_endpoint("executor"))
    render = functools.partial(_render, model)
    return Built(
        Discover(
            config,
            problem,
            author,
            Archive(roots),
            render,
            model.sampler,
            parts.reference,
            parts.run.path,
        )
    )


def _render(model: Model, task: Task) -> Prompt:
    return model.prompts([task])[0]


def _distil(parts: Parts) -> Built:
    config, logs = parts.config, parts.config.distil.logs
    # Before anything is recorded, since the held-out tasks are among the run's inputs.
    evaluator = parts.evaluator(Rollouts(parts.model.sampler, parts.reward))
    if not logs:
        harness, logs = parts.harness, [str(parts.run.episodes_file)]
        parts.run.record(config, parts.inputs | {"model.name": parts.identity.fingerprint})
        if not parts.run.episodes_file.exists():
            tasks = shuffled_slice(parts.splits.train, config.seed, 0, config.distil.episodes)
            teacher = ToolAgent(config, parts.engine, harness)
            write_text(
                parts.run.episodes_file, distil.collect(teacher, parts.reward, tasks, config)
            )
    logged = [episode for path in logs for episode in read_log(str(Path(path).expanduser()))]
    if config.distil.logs:
        parts.note_input("distil.logs", repr(logged))
    student = ToolAgent(config, parts.engine, Harness()) if config.rollout.agent else None
    if student:
        episodes = EngineRollouts(config, parts.engine, parts.reward, Harness())
        evaluator = dataclasses.replace(evaluator, rollouts=episodes)
    others = (prompt.task for prompts in evaluator.other_sets.values() for prompt in prompts)
    held_out = [*parts.splits.held_out, *others]
    return Built(distil.lessons(config, parts.model.chat, logged, held_out, student), evaluator)


BUILDERS: dict[str, Callable[[Parts], Built]] = {
    "grpo": _grpo,
    "sao": _sao,
    "ttt_discover": _discover,
    "guidance_ttt": _discover,
    "distil": _distil,
}
