"""A Reefine step: carry out a person's request, or else learn one skill from failures."""

from pathlib import Path

from pydantic import Field

from reef_jax.agent.episodes import Episode
from reef_jax.agent.harness import kind_of
from reef_jax.agent.skills import Skill, skill_path, slug, write_skill
from reef_jax.core.records import Task
from reef_jax.harness_loop.forms import FileText, Form, fill
from reef_jax.harness_loop.patches import UnusableError
from reef_jax.harness_loop.reefine.requests import carry_out
from reef_jax.harness_loop.runner import Job
from reef_jax.harness_loop.step import Recipe, Step
from reef_jax.harness_loop.traces import as_data, shown
from reef_jax.judging.gate import Gate

WORD = "seaworthy"
WITH_SHELL = Task(f"Run `echo {WORD}` with the shell tool, then reply with what it printed, alone.")
WITHOUT_SHELL = Task(f"Reply with this word alone: {WORD}")
LEARN = """An assistant has these skills:
{skills}

It failed at these tasks:
{failures}

{rejected}Write the one skill that would most help it with such tasks. To rewrite a skill that it \
has, use that skill's name."""


class NewSkill(Form):
    name: str = Field(description="a short name for the skill")
    description: str = Field(description="when to use the skill")
    content: FileText = Field(min_length=1, description="the skill's whole body, in Markdown")


def take_step(step: Step) -> None:
    try:
        if step.request:
            _grant(step)
        else:
            _learn(step)
    except UnusableError as error:
        step.skip(error)


def _grant(step: Step) -> None:
    tree, notes = carry_out(step)
    config = step.config
    if config.gate.policy != "auto":
        step.gate(tree, Gate.from_config(config.gate), **notes)
        return
    # This shows that the harness still works, and not that it works better.
    task = WITH_SHELL if "shell" in config.agent.tools or config.agent.command else WITHOUT_SHELL
    must_see_tool = task is WITH_SHELL and not config.agent.command

    def is_healthy(task: Task, episode: Episode, workspace: Path) -> tuple[float, str]:
        # The word is in the prompt, so a model could repeat it over a broken tool.
        results = [m["content"] for m in episode.messages if m["role"] == "tool"]
        has_run = not must_see_tool or any(WORD in result.split("\n") for result in results)
        return float(has_run and episode.answer.strip().rpartition("\n")[2].strip() == WORD), ""

    [trace] = step.run([Job(tree, task, "health")], is_healthy)
    step.decide(tree, step.head, Gate("floor"), [[trace.score]], [], **notes, health=trace.answer)


def _learn(step: Step) -> None:
    bar = step.config.eval.pass_reward
    failures = [trace for trace in step.training_traces() if trace.fails(bar)]
    if not failures:
        raise UnusableError("Nothing failed.")
    skills = [text for path, text in step.head.items() if kind_of(path) == "skill"]
    prompt = LEARN.format(
        skills=as_data("\n".join(skills)) if skills else "(none)",
        failures=shown(failures),
        rejected=step.rejected_before(),
    )
    written = fill(step, NewSkill, prompt, traces=failures)
    skill = Skill(slug(written.name), written.description, written.content.strip())
    path = skill_path(skill.name)
    tree = step.admit(step.head, {path: write_skill(skill, step.head.get(path, ""))})
    step.gate(tree, Gate.from_config(step.config.gate))


RECIPE = Recipe(
    take_step,
    lambda config, selection: (
        1 if config.reefine.requests else config.search.batch_size + 2 * selection
    ),
)
