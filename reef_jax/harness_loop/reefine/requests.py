"""Turns a request in plain words into a change: plan, answer, review, and answer again."""

import json
from typing import Literal, NamedTuple

from pydantic import Field

from reef_jax.agent.harness import kind_of
from reef_jax.core.endpoint import Json
from reef_jax.harness_loop.forms import Files, Form, fill
from reef_jax.harness_loop.patches import UnusableError, patch_between
from reef_jax.harness_loop.proposer import EmptyReplyError, NoReplyError
from reef_jax.harness_loop.reefine.coding_agent import edit_as_agent
from reef_jax.harness_loop.runner import Tree
from reef_jax.harness_loop.step import Step
from reef_jax.harness_loop.traces import as_data, clipped, shown

WHOLE, GLIMPSE = 8000, 240

PLAN = """A user wants this of their assistant:
{request}

Its tools are: {tools}. Break the request into steps."""
BRIEF = """A user wants this of their assistant:
{request}

Change the assistant's files so that it really does so. Describing or imitating it is not enough. \
Never write a secret into a file: have it read from the environment.

{layout}

"""
REVIEW = """A user asked for this:
{request}

This is the design that answers it, and its files:
{change}

Review it against the request, point by point."""


class PlannedStep(Form):
    step: str
    needs_tool: bool


class RequestPlan(Form):
    steps: list[PlannedStep] = Field(
        description='a list of {"step": text, "needs_tool": true if no present tool or shell '
        "command can do it}"
    )


class Requirement(Form):
    name: str
    kind: str
    check: str = ""
    prompt: str = Field("", max_length=200)


class Answer(Form):
    design: str = Field(
        description="the request in your words, its trigger, the state it needs, how to use it"
    )
    files: Files
    requires: list[Requirement] = Field(
        [],
        max_length=8,
        description='what only the user can supply: a list of {"name", "kind": env, permission or '
        'service, "check", "prompt"}',
    )


class Review(Form):
    result: Literal["complete", "partial"] = Field(description="how much of the request it meets")
    delivers: bool = Field(
        description="whether the files do it, and do not just describe or fake it"
    )
    covered: list[str] = Field([], description="the points that it meets")
    uncovered: list[str] = Field([], description="the points that it misses")
    limits: list[str] = Field(
        [], description="the points that this assistant cannot support at all"
    )

    @property
    def open_points(self) -> list[str]:
        return [point for point in self.uncovered if point not in self.limits]

    @property
    def is_final(self) -> bool:
        is_explained = self.result == "complete" or bool(self.limits)
        return self.delivers and not self.open_points and is_explained


class Change(NamedTuple):
    tree: Tree
    notes: Json  # For the release's evidence.


def carry_out(step: Step) -> Change:
    """The delivering answer that leaves the fewest points uncovered, and the earliest of equals."""
    request, is_agent = as_data(step.request), step.config.reefine.form == "agent"
    brief = BRIEF.format(request=request, layout=step.admit.layout())
    brief += _failures(step) + ("" if is_agent else _plan(step, request) + _files(step.head))
    kept: list[tuple[int, Change]] = []
    findings = ""
    for _ in range(step.config.reefine.answers):
        try:
            attempt = (_as_agent if is_agent else _answer)(step, f"{brief}\n\n{findings}".strip())
            review = _review(step, request, attempt)
        except NoReplyError as error:
            findings = str(error)
            break
        except UnusableError as error:
            findings = f"The last answer could not be used: {error}"
            continue
        if review is None:
            return Change(attempt.tree, attempt.notes | {"review": "unreviewed"})
        if review.delivers:
            notes = attempt.notes | {"review": review.model_dump()}
            kept.append((len(review.uncovered), Change(attempt.tree, notes)))
        if review.is_final:
            break
        told = f"{_change(step, attempt)}\n{review.model_dump_json(exclude={'covered'})}"
        findings = f"The last answer fell short. Here it is, with its review:\n{as_data(told)}"
    if not kept:
        raise UnusableError(f"No answer delivers the request. {findings}")
    return min(kept, key=lambda each: each[0])[1]


def _plan(step: Step, request: str) -> str:
    tools = ", ".join(step.config.agent.tools) or "none"
    try:
        plan = fill(step, RequestPlan, PLAN.format(request=request, tools=tools))
    except NoReplyError:
        raise
    except UnusableError:
        return ""
    lacking = "\n".join(each.step for each in plan.steps if each.needs_tool)
    return lacking and f"No tool can do these steps, so they need code:\n{as_data(lacking)}\n\n"


def _failures(step: Step) -> str:
    failures = [t for t in step.reported or () if t.fails(step.config.eval.pass_reward)]
    return f"It failed at these tasks:\n{shown(failures)}\n\n" if failures else ""


def _files(tree: Tree) -> str:
    texts = [
        f"## {path}\n{clipped(text, WHOLE if kind_of(path) in ('rules', 'config') else GLIMPSE)}"
        for path, text in tree.items()
    ]
    return (
        f"Its files are now:\n{as_data(chr(10).join(texts))}" if texts else "It has no files yet."
    )


def _answer(step: Step, prompt: str) -> Change:
    answer = fill(step, Answer, prompt)
    patch = {path: text for path, text in answer.files.items() if step.admit.may_write(path)}
    if not patch:
        raise UnusableError("It has no file at a path that may be written.")
    notes = answer.model_dump(include={"design", "requires"})
    dropped = sorted(answer.files.keys() - patch.keys())
    return Change(step.admit(step.head, patch), notes | {"dropped_paths": dropped})


def _as_agent(step: Step, prompt: str) -> Change:
    tree, design = edit_as_agent(step, prompt)
    return Change(tree, {"design": design})


def _change(step: Step, attempt: Change) -> str:
    files = patch_between(step.head, attempt.tree)
    return json.dumps({"design": attempt.notes["design"], "files": files}, ensure_ascii=False)


def _review(step: Step, request: str, attempt: Change) -> Review | None:
    prompt = REVIEW.format(request=request, change=as_data(_change(step, attempt)))
    for _ in range(2):
        try:
            return fill(step, Review, prompt)
        except UnusableError as error:
            if isinstance(error, NoReplyError) and not isinstance(error, EmptyReplyError):
                raise
    return None
