"""Runs hidden tests against a solution, in two sandboxes that share only a socket.

The solution gets arguments and returns Python literals. The tests compare those on their own side,
and alone report. So exiting, printing, an always-equal object and reading the caller gain nothing.
"""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from reef_jax.core.errors import RunError
from reef_jax.sandbox import bubblewrap
from reef_jax.sandbox.processes import Outcome, Sandbox, scratch_folder
from reef_jax.tasks.code.suites import Suite, parsed

WIRE = """
import ast, json, socket, sys
channel = socket.socket(fileno=int(sys.argv[1])).makefile("rw", encoding="utf-8")
given = json.load(sys.stdin)
class Floats(ast.NodeTransformer):
    def visit_Name(self, node):
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node
def plain(value):
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(plain, value))
    if type(value) not in (type(None), bool, int, float, complex, str, bytes):
        raise TypeError(f"{type(value).__name__} is not plain data")
    return value
def send(*message):
    print(ascii(plain(message)), file=channel, flush=True)
def receive():
    if not (line := channel.readline(1 << 22)):
        raise EOFError("the program ended, or ran out of time or memory")
    return ast.literal_eval(Floats().visit(ast.parse(line, mode="eval")))
"""
SOLVER = f"""{WIRE}
space, failure = {{"__name__": "solution"}}, None
try:
    exec(compile(given, "solution.py", "exec"), space)
except Exception as error:
    failure = error
while True:
    name, arguments, keywords = receive()
    try:
        if failure or name not in space:
            raise failure or NameError(f"{{name}} is not defined")
        send(True, space[name](*arguments, **keywords))
    except Exception as error:
        send(False, f"{{type(error).__name__}}: {{error}}")
"""
TESTER = f"""{WIRE}
report, sys.stdout = sys.stdout, sys.stderr
class Failed(BaseException):
    pass  # A test that expects an exception must not take a dead solution for one.
def remote(name):
    def call(*arguments, **keywords):
        global last
        last = name + "(" + ", ".join(map(repr, arguments))[:200] + ")"
        try:
            send(name, arguments, keywords)
            has_returned, value = receive()
        except Exception as error:
            last += " failed: " + str(error)[:200]
            raise Failed from None
        last += (" returned " + repr(value) if has_returned else " raised " + str(value))[:200]
        if not has_returned:
            kind = getattr(__builtins__, str(value).partition(":")[0], None)
            raise kind() if isinstance(kind, type) and issubclass(kind, Exception) else Failed
        return value
    return call
space = {{"__name__": "tests"}}
exec(given["setup"], space)
space.update((name, remote(name)) for name in given["functions"])
print("null", file=report)
for test in given["tests"]:
    last = ""
    try:
        exec(test, space)
        print("true", file=report)
    except BaseException as error:
        print(json.dumps([last or repr(error), not last]), file=report)
"""


class Tested(NamedTuple):
    passed: int
    total: int
    first_failure: str = ""  # The call and its result, never what was expected.


def run_tests(sandbox: Sandbox, suite: Suite, program: str) -> Tested:
    """The solution's faults fail tests. Those of the sandbox or of the tests are a RunError."""
    if not parsed(program):
        return Tested(0, len(suite.tests), "The code is not valid Python.")
    ends, seconds = socket.socketpair(), sandbox.settings.seconds

    def run(source: str, given: object, end: socket.socket, seconds: float) -> Outcome:
        argv = [str(bubblewrap.interpreter()), "-c", source, str(end.fileno())]
        with end, scratch_folder() as empty:
            stdin = json.dumps(given)
            return sandbox.run(argv, empty, stdin=stdin, seconds=seconds, channels=[end.fileno()])

    with ThreadPoolExecutor(1) as pool:
        solving = pool.submit(run, SOLVER, program, ends[0], seconds)
        testing = run(TESTER, vars(suite), ends[1], 2 * seconds + 10)
    solving.result()
    lines = [json.loads(line) for line in testing.output.split("\n")[:-1]]
    if not lines:
        raise RunError(f"The tests' setup failed: {testing.limit or testing.errors.strip()[-300:]}")
    failures = [line for line in lines[1:] if line is not True]
    if blameless := [message for message, is_before_any_call in failures if is_before_any_call]:
        raise RunError(f"A test failed before it called the solution: {blameless[0]}")
    return Tested(lines.count(True), len(suite.tests), failures[0][0] if failures else "")
