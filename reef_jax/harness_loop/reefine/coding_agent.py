"""Reefine's agent form: the proposer edits a copy of the tree, and may try it as it goes."""

from reef_jax.agent.tools import Tool, ToolError
from reef_jax.core.records import Task
from reef_jax.harness_loop.patches import UnusableError, patch_between, read_written
from reef_jax.harness_loop.runner import Job, Tree
from reef_jax.harness_loop.step import Step
from reef_jax.sandbox.processes import scratch_folder
from reef_jax.store.trees import write_folder

FOLDER = "harness"
HOW = f"""The files are in {FOLDER}/. Edit them there. check_harness says whether they would be \
admitted, and try_harness runs the changed assistant on a prompt. Finish with your design: the \
request in your words, what triggers it, what state it needs, and how to use it."""


def edit_as_agent(step: Step, brief: str) -> tuple[Tree, str]:
    """The admitted tree, and its design."""
    with scratch_folder() as workspace:
        write_folder(workspace / FOLDER, step.head)

        def edited() -> Tree:
            return step.admit(step.head, patch_between(step.head, read_written(workspace, FOLDER)))

        def check(prompt: str | None = None) -> str:
            try:
                tree = edited()
            except UnusableError as error:
                raise ToolError(str(error)) from error
            if prompt is None:
                return "The files would be admitted."
            job = Job(tree, Task(prompt), "trial")
            [trace] = step.run([job], lambda task, episode, folder: (None, episode.end_reason))
            return trace.digest()

        tools = [
            Tool("check_harness", "Checks the edited files.", {}, [], check),
            Tool("try_harness", "Runs the assistant.", {"prompt": "string"}, ["prompt"], check),
        ]
        design = step.proposer.work(f"{brief}\n\n{HOW}", workspace, extra_tools=tools)
        return edited(), design
