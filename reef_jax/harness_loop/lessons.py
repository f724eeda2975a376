"""A file's text from a small proposer: one rule, and worked examples from the traces it was shown.

The proposer writes the rule and corrects failed replies. Only the layout is ours.
"""

import contextlib
from collections.abc import Sequence

from reef_jax.harness_loop.patches import UnusableError
from reef_jax.harness_loop.replies import first_sentence
from reef_jax.harness_loop.step import Step
from reef_jax.harness_loop.traces import Trace

RULE = "Write one short rule that would make the assistant's replies right."
# Put as the task itself, without data marks, which a small model would only repeat.
CORRECT = """{task}

An earlier reply got this feedback: {feedback}
Write a better reply, in one sentence."""
RULE_TOKENS, MOST_CORRECTED, EXAMPLES = 48, 3, 2


def write_rule(step: Step, situation: str, traces: Sequence[Trace]) -> str:
    rule = first_sentence(step.proposer.reply(situation, RULE, max_tokens=RULE_TOKENS))
    bar = step.config.eval.pass_reward
    failed = [trace for trace in traces if trace.fails(bar)][:MOST_CORRECTED]
    corrections = step.proposer.each(lambda trace: _correction(step, trace), failed)
    pairs = [
        (trace.prompt, reply) for trace, reply in zip(failed, corrections, strict=True) if reply
    ]
    pairs += [
        (trace.prompt, trace.answer.strip())
        for trace in traces
        if trace.score is not None and trace.score >= bar and trace.end_reason == "answer"
    ]
    examples = [f"Q: {prompt}\nA: {reply}" for prompt, reply in pairs[:EXAMPLES]]
    return "\n".join([rule, "", "Examples:", *examples]).strip() if examples else rule


def _correction(step: Step, trace: Trace) -> str:
    """Empty unless it fits the policy's limit and, where the task has a verifier, passes it."""
    with contextlib.suppress(UnusableError):
        limit, task = step.config.sampling.max_new_tokens, trace.task
        asked = CORRECT.format(task=trace.prompt, feedback=trace.feedback)
        reply = step.proposer.reply(asked, max_tokens=limit)
        if reply.finish_reason == "length":
            return ""
        if task is None or task.columns.get("checker"):
            return reply.text.strip()
        score = step.runner.grader.verify(task, reply.text).score
        if score is not None and score >= step.config.eval.pass_reward:
            return reply.text.strip()
    return ""
