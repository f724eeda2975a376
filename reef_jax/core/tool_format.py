"""Tool calls as text: reading those that a model writes, and writing them for a plain template."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from reef_jax.core.endpoint import Json
from reef_jax.core.records import Message

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
INSTRUCTIONS = (
    "These tools are available:\n{tools}\nTo use one, write "
    f'{CALL_START}{{{{"name": "its name", "arguments": {{{{...}}}}}}}}{CALL_END} and wait.'
)


def read_calls(text: str, tools: Sequence[Json]) -> tuple[str, list[Json]]:
    """The text outside the calls, and the calls. If one cannot be read, all of it is text."""
    before, *blocks = text.split(CALL_START)
    if not blocks:  # Llama 3 replies with one bare object.
        call = _read_call(text, tools)
        offered = {tool["function"]["name"] for tool in tools}
        return ("", [call]) if call and call["function"]["name"] in offered else (text, [])
    parts = [block.partition(CALL_END) for block in blocks]
    calls = [call for inside, end, _ in parts if end and (call := _read_call(inside, tools))]
    if len(calls) < len(blocks):
        return text, []
    return (before + "".join(after for _, _, after in parts)).rstrip(), calls


def _read_call(text: str, tools: Sequence[Json]) -> Json | None:
    if tagged := FUNCTION.fullmatch(text.strip()):  # Qwen3-Coder and Qwen3.5.
        name, pairs = tagged[1], PARAMETER.findall(tagged[2])
        return tool_call(name, {key: _typed(tools, name, key, value) for key, value in pairs})
    with contextlib.suppress(RecursionError, ValueError):
        match json.loads(text):
            case {"name": str(name), **rest} if name.isprintable():
                arguments = rest.get("arguments", rest.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                return tool_call(name, arguments) if isinstance(arguments, dict) else None
    return None


def _typed(tools: Sequence[Json], name: str, key: str, value: str) -> Any:
    """Tags hold only text, so the tool's schema says whether `12` is a number."""
    with contextlib.suppress(LookupError, RecursionError, TypeError, ValueError):
        schemas = {tool["function"]["name"]: tool["function"] for tool in tools}
        if schemas[name]["parameters"]["properties"][key]["type"] != "string":
            return json.loads(value)
    return value


def tool_call(name: str, arguments: Json, call_id: str | None = None) -> Json:
    text = json.dumps(arguments, ensure_ascii=False).encode(errors="replace").decode()
    call_id = call_id or f"call_{uuid.uuid4().hex[:24]}"
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def arguments_of(call: Json) -> Any:
    """The parsed arguments, or their text if that is not JSON."""
    text = call["function"]["arguments"]
    try:
        return json.loads(text or "{}")
    except (RecursionError, ValueError):
        return text


def with_calls_as_text(message: Message) -> str:
    calls = [
        {"name": call["function"]["name"], "arguments": arguments_of(call)}
        for call in message.get("tool_calls") or ()
    ]
    written = [CALL_START + json.dumps(call, ensure_ascii=False) + CALL_END for call in calls]
    return "\n".join(filter(None, [message["content"], *written]))


def describe_tools(tools: Sequence[Json]) -> str:
    listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return INSTRUCTIONS.format(tools="\n".join(listed))


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """For a template that knows nothing of tools, and would drop them without a word."""
    plain: list[Message] = [
        {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
        if turn["role"] == "tool"
        else {**turn, "content": with_calls_as_text(turn), "tool_calls": ()}
        if turn.get("tool_calls")
        else turn
        for turn in messages
    ]
    if not tools:
        return plain
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    content = "\n\n".join([*system, describe_tools(tools)])
    return [{"role": "system", "content": content}, *plain]
