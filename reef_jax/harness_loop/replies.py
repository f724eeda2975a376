"""Takes what was asked for out of a proposer's reply. Fences inside it stay as they are."""

import contextlib
import json
import re

from reef_jax.core.endpoint import ChatReply, Json
from reef_jax.harness_loop.patches import UnusableError

FENCE = "```"
LIST_MARK = re.compile(r"^\s*([-*]|\d+[.)])\s+")
SENTENCE = re.compile(r".*?[^\d\s][.!?](?=\s|$)")


def fenced_text(reply: str) -> str:
    """From the first fence to the last, less a language tag. With no fence, all of it."""
    start, end = reply.find(FENCE) + len(FENCE), reply.rfind(FENCE)
    if end >= start:
        return re.sub(r"^`*(\S*\n)?", "", reply[start:end], count=1).removesuffix("`").strip()
    if end >= 0:
        raise UnusableError("The reply opens a ``` block, and never closes it.")
    return reply.strip()


def json_object(reply: str) -> Json:
    """The object that starts a line, or else the first. Its strings may hold raw line ends."""
    openings = [re.search(pattern, reply) for pattern in (r"(?m)^\{", r"\{")]
    for opening in filter(None, openings):
        with contextlib.suppress(RecursionError, ValueError):
            return json.JSONDecoder(strict=False).raw_decode(reply, opening.start())[0]
    raise UnusableError("The reply holds no JSON object.")


def first_sentence(reply: ChatReply) -> str:
    """After any lead-in or markup. Empty if the reply was cut off before it finished one."""
    lines = [LIST_MARK.sub("", line).strip('" ') for line in reply.text.strip().splitlines()]
    for number, line in enumerate(lines, start=1):
        if line and not line.endswith(":") and not line.startswith(("<", FENCE)):
            is_whole = number < len(lines) or reply.finish_reason != "length"
            return sentence[0] if (sentence := SENTENCE.match(line)) else line * is_whole
    return ""
