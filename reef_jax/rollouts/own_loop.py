"""Runs a harness's `loop.py`, whose `run(messages, ask, tool)` replaces the agent's own loop.

The code runs in the sandbox, and asks for each call over a socket, so it holds no key and passes no
limit. It gets an empty folder: beside the file tools, it could swap a checked path for a link.
"""

import contextlib
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic

from reef_jax import sandbox as bubblewrap
from reef_jax.core.errors import EndpointError, UserError
from reef_jax.core.reply_format import tool_call
from reef_jax.rollouts.episodes import Ending
from reef_jax.sandbox import Finished, Sandbox, scratch_folder

if TYPE_CHECKING:
    from reef_jax.rollouts.agent import Transcript

LONGEST_LINE, MOST_TOOL_CALLS = 4 << 20, 1000
INSIDE = """
import json, os, socket, sys
channel = socket.socket(fileno=int(sys.argv[1])).makefile("rw", encoding="utf-8")
def send(**request):
    print(json.dumps(request), file=channel, flush=True)
    return json.loads(channel.readline() or os._exit(0))
def ask(messages, max_tokens=None, temperature=None):
    return send(kind="ask", messages=messages, max_tokens=max_tokens, temperature=temperature)
def tool(name, /, **arguments):
    return send(kind="tool", name=name, arguments=arguments)
given, space = json.load(sys.stdin), {"__name__": "loop"}
exec(compile(given["source"], "loop.py", "exec"), space)
send(kind="answer", text=space["run"](given["messages"], ask, tool))
"""


class _Turn(pydantic.BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class _Ask(pydantic.BaseModel):
    kind: Literal["ask"]
    messages: Annotated[list[_Turn], pydantic.Field(min_length=1)]
    max_tokens: pydantic.PositiveInt | None
    temperature: Annotated[float, pydantic.Field(ge=0, le=100)] | None


class _Tool(pydantic.BaseModel):
    kind: Literal["tool"]
    name: str
    arguments: dict[str, Any]


class _Answer(pydantic.BaseModel):
    kind: Literal["answer"]
    text: str


REQUEST: pydantic.TypeAdapter[_Ask | _Tool | _Answer] = pydantic.TypeAdapter(
    Annotated[_Ask | _Tool | _Answer, pydantic.Field(discriminator="kind")]
)


def drive(source: str, transcript: "Transcript", sandbox: Sandbox) -> Ending:
    ours, theirs = socket.socketpair()
    given = json.dumps({"source": source, "messages": transcript.messages})

    def run() -> Finished:
        argv = [str(bubblewrap.interpreter()), "-c", INSIDE, str(theirs.fileno())]
        seconds = max(0.001, transcript.deadline - time.monotonic())
        with theirs, scratch_folder() as empty:
            return sandbox.run(
                argv, empty, stdin=given, seconds=seconds, channels=[theirs.fileno()]
            )

    with ThreadPoolExecutor(1) as pool:
        running, ending = pool.submit(run), None
        with contextlib.suppress(ConnectionError), ours, ours.makefile("rwb") as channel:
            ending = _serve(channel, transcript)
    outcome = running.result()
    died = Ending("timeout" if outcome.limit == "time" else "crash", "", outcome.errors[-2000:])
    return ending or died


def _serve(channel: io.BufferedRWPair, transcript: "Transcript") -> Ending | None:
    for _ in range(MOST_TOOL_CALLS):
        if not (line := channel.readline(LONGEST_LINE)):
            return None
        try:
            request = REQUEST.validate_json(line)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            return Ending("crash", "", f"loop.py sent a bad {place}: {problem['msg']}.")
        if isinstance(request, _Answer):
            return Ending("answer", request.text)
        result = (
            _ask(request, transcript) if isinstance(request, _Ask) else _call(request, transcript)
        )
        channel.write(json.dumps(result).encode() + b"\n")
        channel.flush()
    return Ending("step_limit")


def _ask(request: _Ask, transcript: "Transcript") -> str:
    messages = [turn.model_dump() for turn in request.messages]
    transcript.log({"event": "ask", "messages": messages})
    try:
        reply = transcript.ask(
            messages, max_tokens=request.max_tokens, temperature=request.temperature
        )
    except (EndpointError, UserError) as error:
        if isinstance(error, EndpointError) and error.status != 400:
            raise
        raise Ending("crash", "", f"The model refused loop.py's messages: {error}") from error
    transcript.add(reply.message())
    return reply.text


def _call(request: _Tool, transcript: "Transcript") -> str:
    call = tool_call(request.name, request.arguments)
    transcript.add({"role": "assistant", "content": "", "tool_calls": [call]})
    return transcript.call(call)
