"""Tool calls in plain text, for small models and for servers that parse none.

A fenced block of Python or shell is a call, since that is what a small model writes unprompted.
"""

import re
from collections.abc import Mapping

from reef_jax.agent.tools import Tool
from reef_jax.core.endpoint import Json
from reef_jax.core.reply_format import describe_tools, read_calls, tool_call

FENCE = re.compile(r"^```(python|py|sh|bash|shell)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = {"python": "python", "shell": "sh"}


def _python_tool(tools: Mapping[str, Tool]) -> str:
    return "run_tests" if "run_tests" in tools and "python" not in tools else "python"


def instructions(tools: Mapping[str, Tool]) -> str:
    languages = " or ".join(f"```{FENCED[name]}" for name in FENCED if name in tools)
    others = [tool.schema() for name, tool in tools.items() if name not in FENCED]
    fenced = f"To run code, write it in a {languages} block. You will be shown what it prints."
    if _python_tool(tools) == "run_tests":
        others = [schema for schema in others if schema["function"]["name"] != "run_tests"]
        languages, fenced = (
            "python",
            f"{fenced * bool(languages)} A ```python block gets tested.".strip(),
        )
    return "\n".join([fenced] * bool(languages) + ([describe_tools(others)] if others else []))


def read_text_calls(text: str, tools: Mapping[str, Tool]) -> tuple[str, list[Json]]:
    """The text to keep, and its calls.

    After a block, a small model invents its output, and later believes that over the real one. So
    the text ends with the first block that runs.
    """
    if tools and (tagged := read_calls(text, [tool.schema() for tool in tools.values()])[1]):
        return text, tagged
    for block in FENCE.finditer(text):
        if (name := _python_tool(tools) if block[1].startswith("py") else "shell") in tools:
            return text[: block.end()], [
                tool_call(name, {"command" if name == "shell" else "code": block[2]})
            ]
    return text, []
