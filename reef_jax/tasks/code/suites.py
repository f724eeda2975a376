"""A task's hidden tests, from our own columns or from those of HumanEval or MBPP."""

import ast
import builtins
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.tasks.cells import as_list, named

BLOCK = re.compile(r"^[ \t]*```[\w+-]*[ \t]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Suite:
    functions: tuple[str, ...]  # Those of the solution that the tests may call.
    tests: tuple[str, ...]  # Statements, each of which passes by not raising.
    setup: str = ""  # Runs before the tests, on their side.
    preamble: str = ""  # Runs before the solution, on its side.

    def program(self, reply: str) -> str:
        """The last block that defines a tested function, or the last block, or the whole reply."""
        blocks = BLOCK.findall(reply) or [reply]
        defining = [b for b in blocks if any(re.search(rf"\bdef {f}\b", b) for f in self.functions)]
        return f"{self.preamble}\n{(defining or blocks)[-1]}"


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def suite_of(task: Task) -> Suite:
    columns = named(task.columns)
    if columns.get("test") and (name := columns.get("entry_point")):  # HumanEval.
        # Its prompt holds the imports, any helpers, and the head of the function.
        head = task.question if parsed(task.question) else ""
        suite = Suite((name,), (f"check({name})",), f"{head}\n{columns['test']}", head)
    else:
        tests = _lines(task, "tests") or _lines(task, "test_list")
        setup = [
            *_lines(task, "test_imports"),
            columns.get("test_setup_code"),
            columns.get("setup"),
        ]
        shared = "\n".join(filter(None, setup))
        suite = Suite(_functions(columns, tests, shared), tests, shared)
    if not suite.tests or not suite.functions:
        raise UserError(
            f"{task.origin}: a programming task needs `tests`: a list of assert statements that "
            "call its function. HumanEval's and MBPP's columns work too."
        )
    if broken := [code for code in (suite.setup, *suite.tests) if not parsed(code)]:
        raise UserError(f"{task.origin}: this test is not Python: {broken[0]!r:.80}.")
    return suite


def _lines(task: Task, name: str) -> tuple[str, ...]:
    """A table's cell holds a list as JSON, or as Python prints it, or one statement a line."""
    value = named(task.columns).get(name) or ()
    if isinstance(value, str):
        is_list = value.lstrip().startswith("[")
        try:
            value = as_list(value) if is_list else _statements(value)
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{task.origin}: cannot read `{name}`: {error}.") from error
    if not isinstance(value, list | tuple) or not all(isinstance(line, str) for line in value):
        raise UserError(f"{task.origin}: `{name}` must be a list of Python statements.")
    return tuple(line.strip() for line in value if line.strip())


def _statements(text: str) -> list[str]:
    return [ast.unparse(statement) for statement in ast.parse(text.strip()).body]


def _functions(columns: Mapping[str, Any], tests: tuple[str, ...], setup: str) -> tuple[str, ...]:
    if name := columns.get("entry_point"):
        return (name,)
    nodes = [node for code in (setup, *tests) if (tree := parsed(code)) for node in ast.walk(tree)]
    calls = (node.func for node in nodes if isinstance(node, ast.Call))
    called = dict.fromkeys(call.id for call in calls if isinstance(call, ast.Name))
    if reference := definitions(columns):  # Some of MBPP's functions have a built-in's name.
        return tuple(name for name in called if name in reference)
    own = {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    return tuple(name for name in called if name not in own and not hasattr(builtins, name))


def definitions(columns: Mapping[str, Any]) -> dict[str, str]:
    """The signatures in MBPP's reference solution, by name."""
    tree = parsed(code) if isinstance(code := columns.get("code"), str) else None
    functions = [node for node in (tree.body if tree else ()) if isinstance(node, ast.FunctionDef)]
    return {each.name: f"{each.name}({ast.unparse(each.args)})" for each in functions}


def with_signature(question: str, columns: Mapping[str, Any]) -> str:
    """MBPP's wording never names the function, and the tests that do must stay hidden."""
    tests, known = str(columns.get("test_list")), definitions(columns)
    named = [f"`{known[name]}`" for name in known if re.search(rf"\b{name} *\(", tests)]
    return f"{question} Define {' and '.join(named)}." if named and question else question
