"""A harness's own tools: `extensions/NAME.py` with a function `run`.

The schema comes from the syntax tree, so the code itself runs nowhere but in the sandbox.
"""

import ast
import json
from dataclasses import dataclass

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError

JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


@dataclass(frozen=True)
class Extension:
    name: str
    description: str
    parameters: dict[str, str | None]  # JSON types; None takes any.
    required: tuple[str, ...]
    source: str

    def program(self, arguments: Json) -> str:
        """Python that calls `run` and prints its result."""
        return (
            "import json\n"
            "space = {'__name__': 'extension'}\n"
            f"exec(compile({self.source!r}, {self.name + '.py'!r}, 'exec'), space)\n"
            f"result = space['run'](**json.loads({json.dumps(arguments)!r}))\n"
            "if result is not None:\n"
            "    print(result)\n"
        )


def find_run(path: str, source: str) -> ast.FunctionDef:
    try:
        module = ast.parse(source, path)
        compile(module, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, cause = (
            getattr(error, "lineno", None) or 1,
            getattr(error, "msg", "it does not compile"),
        )
        raise UserError(f"{path}, line {line}: {cause}.") from error
    functions = [n for n in module.body if isinstance(n, ast.FunctionDef) and n.name == "run"]
    if not functions:
        raise UserError(f"{path} needs a function `run`.")
    return functions[-1]


def read_extension(path: str, source: str) -> Extension:
    function = find_run(path, source)
    if not (description := ast.get_docstring(function)):
        raise UserError(f"{path} needs a function `run`, with a docstring that tells its use.")
    given = function.args
    required = given.args[: len(given.args) - len(given.defaults)]
    required += [a for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if d is None]
    parameters = {each.arg: _json_type(each) for each in (*given.args, *given.kwonlyargs)}
    name = path.removeprefix("extensions/").removesuffix(".py")
    return Extension(name, description, parameters, tuple(each.arg for each in required), source)


def _json_type(argument: ast.arg) -> str | None:
    written = ast.unparse(argument.annotation) if argument.annotation else ""
    return None if "|" in written else JSON_TYPES.get(written.partition("[")[0])
