"""A task's hidden tests, from our own columns or from those of HumanEval or MBPP."""

import ast
import builtins
import re
import sys
import textwrap
import warnings
from collections.abc import Iterable, Mapping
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
        code = (defining or blocks)[-1]
        # A function's body may have lost the indent of its first line, or of all its lines.
        forms = (
            [code] if defining else [code, f"    {code.lstrip()}", textwrap.indent(code, "    ")]
        )
        programs = [f"{self.preamble}\n{form}" for form in forms]
        return next(filter(_compiles, programs), programs[0])


def _compiles(source: str) -> bool:
    """Parsing alone would pass a `return` outside a function."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(compile(source, "solution.py", "exec", dont_inherit=True))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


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
        suite = _with_solutions_names(
            task, Suite(_functions(columns, tests, shared), tests, shared)
        )
    if not suite.tests or not suite.functions:
        raise UserError(
            f"{task.origin}: a programming task needs `tests`: a list of assert statements that "
            "call its function. HumanEval's and MBPP's columns work too."
        )
    if broken := [code for code in (suite.setup, *suite.tests) if not parsed(code)]:
        raise UserError(f"{task.origin}: this test is not Python: {broken[0]!r:.80}.")
    return suite


def _with_solutions_names(task: Task, suite: Suite) -> Suite:
    """MBPP's tests use the classes and the imports of its reference solution.

    The tests import for themselves, since a solution's `math.isclose` could say anything.
    """
    nodes = _nodes(suite.setup, *suite.tests)
    used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    missing = used - _bound(nodes) - set(suite.functions) - set(dir(builtins))
    if not (missing and suite.functions) or "*" in _bound(nodes):
        return suite
    reference = _reference(named(task.columns))
    classes = [n for n in reference if isinstance(n, ast.ClassDef) and n.name in missing]
    imports = [n for n in reference if isinstance(n, ast.Import | ast.ImportFrom)]
    imports = [n for n in imports if _bound(ast.walk(n)) & (missing | {"*"})]
    imported = _bound(part for node in imports for part in ast.walk(node))
    missing -= {node.name for node in classes} | imported
    if (unknown := missing - sys.stdlib_module_names) and "*" not in imported:
        raise UserError(
            f"{task.origin}: its tests use {', '.join(sorted(unknown))}, which nothing defines. "
            "Define or import that in `setup`."
        )
    modules = (f"import {name}" for name in sorted(missing - unknown))
    # The question never mentions them. One with no method but __init__ gives nothing away.
    records = [
        c for c in classes if {getattr(n, "name", "__init__") for n in c.body} == {"__init__"}
    ]
    return Suite(
        (*suite.functions, *(node.name for node in classes)),
        suite.tests,
        "\n".join([*map(ast.unparse, imports), *modules, suite.setup]),
        "\n".join(ast.unparse(node) for node in records if not node.bases + node.decorator_list),
    )


def _nodes(*sources: str) -> list[ast.AST]:
    return [node for source in sources if (tree := parsed(source)) for node in ast.walk(tree)]


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these nodes define, in any scope."""
    names = set()
    for node in nodes:
        match node:
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case _ if name := getattr(node, "name", ""):  # A function, a class, an exception.
                names.add(name)
    return names


def _reference(columns: Mapping[str, Any]) -> list[ast.stmt]:
    tree = parsed(code) if isinstance(code := columns.get("code"), str) else None
    return tree.body if tree else []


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
    nodes = _nodes(setup, *tests)
    calls = (node.func for node in nodes if isinstance(node, ast.Call))
    called = dict.fromkeys(call.id for call in calls if isinstance(call, ast.Name))
    if reference := definitions(columns):  # Some of MBPP's functions have a built-in's name.
        names = [name for name in called if name in reference]
    else:
        own = _bound(nodes)
        names = [name for name in called if name not in own and not hasattr(builtins, name)]
    return tuple(names)


def definitions(columns: Mapping[str, Any]) -> dict[str, str]:
    """The signatures in MBPP's reference solution, by name."""
    functions = [node for node in _reference(columns) if isinstance(node, ast.FunctionDef)]
    return {each.name: f"{each.name}({ast.unparse(each.args)})" for each in functions}


def with_signature(question: str, columns: Mapping[str, Any]) -> str:
    """MBPP's wording never names the function, and the tests that do must stay hidden."""
    tests, known = str(columns.get("test_list")), definitions(columns)
    named = [f"`{known[name]}`" for name in known if re.search(rf"\b{name} *\(", tests)]
    return f"{question} Define {' and '.join(named)}." if named and question else question
