"""Tool calls in plain text, for small models and for servers that parse none.

A fenced block of Python or shell is a call, since that is what a small model writes unprompted.
"""

import re
from collections.abc import Mapping

from reef_jax.agent.tools import Tool
from reef_jax.core.endpoint import Json
from reef_jax.core.tool_format import describe_tools, read_calls, tool_call

FENCE = re.compile(r"^```(python|py|sh|bash|shell)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = {"python": ("python", "code"), "shell": ("sh", "command")}


def instructions(tools: Mapping[str, Tool]) -> str:
    languages = " or ".join(f"```{FENCED[name][0]}" for name in FENCED if name in tools)
    others = [tool.schema() for name, tool in tools.items() if name not in FENCED]
    fenced = f"To run code, write it in a {languages} block. You will be shown what it prints."
    return "\n".join([fenced] * bool(languages) + ([describe_tools(others)] if others else []))


def calls_in(text: str, tools: Mapping[str, Tool]) -> list[Json]:
    if tools and (tagged := read_calls(text, [tool.schema() for tool in tools.values()])[1]):
        return tagged
    blocks = (("python" if kind[0] == "p" else "shell", code) for kind, code in FENCE.findall(text))
    return [tool_call(name, {FENCED[name][1]: code}) for name, code in blocks if name in tools]
