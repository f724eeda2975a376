"""Rewrites one text of a tree from a few traces and their feedback."""

import re
from collections.abc import Sequence

from reef_jax.agent.harness import kind_of
from reef_jax.agent.skills import Skill, read_skill, write_skill
from reef_jax.harness_loop.lessons import write_rule
from reef_jax.harness_loop.replies import fenced_text
from reef_jax.harness_loop.runner import Tree
from reef_jax.harness_loop.step import Step
from reef_jax.harness_loop.traces import Trace, as_data, shown

SITUATION = """An assistant works from this text, {path}:
{text}

These are some of its tasks, with its replies and the feedback on them:
{traces}"""
TASK = """Write a text to replace it whole. Work out from the examples what kind of task the \
assistant gets and what a good reply looks like, and say so. Keep every fact about the domain and \
every reusable method that the examples reveal, since the assistant will not see them. Put the new \
text, and nothing else, in one ``` block."""


def components(step: Step, tree: Tree) -> list[str]:
    """The rules and each skill. A tree with neither is given rules."""
    texts = [path for path in sorted(tree) if kind_of(path) in ("rules", "skill")]
    return list(filter(step.admit.may_write, texts)) or ["rules.md"]


def reflect(step: Step, tree: Tree, path: str, traces: Sequence[Trace]) -> str:
    old = tree.get(path, "")
    situation = SITUATION.format(path=path, text=as_data(old or "(empty)"), traces=shown(traces))
    if step.config.proposer.format == "interview":
        text = write_rule(step, situation, traces)
    else:
        text = fenced_text(step.proposer.say(f"{situation}\n\n{TASK}"))
    if path == "rules.md" or not text:
        return text
    skill = read_skill(path, old)
    if text.startswith("---"):
        return re.sub("(?im)^name:.*", f"name: {skill.name}", text, count=1)
    return write_skill(Skill(skill.name, skill.description, text), old)
