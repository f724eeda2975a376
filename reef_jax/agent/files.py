"""The file tools. They run outside the sandbox, so every path is resolved and then confined."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reef_jax.agent.tools import Tool, ToolError
from reef_jax.sandbox.bubblewrap import WORKSPACE

LARGEST_READ = 4 << 20
MOST_FILES, MOST_MATCHES = 2000, 200


@dataclass(frozen=True)
class Workspace:
    root: Path  # Resolved.
    read_only: Sequence[str] = ()  # Folders in it.

    def tools(self) -> list[Tool]:
        path = {"path": "string"}
        written = path | {"content": "string", "append": "boolean"}
        return [
            Tool("read_file", "Returns a file's text.", path, ["path"], self.read),
            Tool(
                "write_file",
                "Replaces a file's text, or appends.",
                written,
                ["path", "content"],
                self.write,
            ),
            Tool(
                "list_files", "Lists the files in a folder and below it.", path, [], self.list_files
            ),
            Tool(
                "search_files",
                "Finds the lines that contain a text.",
                {"text": "string"} | path,
                ["text"],
                self.search,
            ),
        ]

    def read(self, path: str) -> str:
        with self._confined(path) as file:
            if not file.is_file():  # Opening a named pipe would wait for ever.
                raise ToolError(f"There is no file {path}.")
            with file.open("rb") as opened:
                if len(content := opened.read(LARGEST_READ + 1)) > LARGEST_READ:
                    raise ToolError(f"{path} is over {LARGEST_READ} bytes.")
            return content.decode(errors="replace")

    def write(self, path: str, content: str, append: bool = False) -> str:
        with self._confined(path) as file:
            if any(file.is_relative_to(self.root / folder) for folder in self.read_only):
                raise ToolError(f"{path} is read-only.")
            if file.exists() and not file.is_file():
                raise ToolError(f"{path} is not a regular file.")
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab" if append else "wb") as opened:
                opened.write(content.encode(errors="replace"))
        return f"Wrote {len(content)} characters to {path}."

    def list_files(self, path: str = ".") -> str:
        return _listing(self._files(path), MOST_FILES) or "There are no files."

    def search(self, text: str, path: str = ".") -> str:
        matches: list[str] = []
        for name in self._files(path):
            with contextlib.suppress(ToolError):
                lines = enumerate(self.read(name).split("\n"), start=1)
                matches += (f"{name}:{at}: {line[:300]}" for at, line in lines if text in line)
            if len(matches) > MOST_MATCHES:
                break
        return _listing(matches, MOST_MATCHES) or "No line contains that."

    def _files(self, path: str) -> list[str]:
        with self._confined(path) as top:
            if not top.exists():
                raise ToolError(f"There is no folder {path}.")
            found = [top] if top.is_file() else []
            for folder, folders, names in os.walk(top):
                folders.sort()
                found += (Path(folder, name) for name in sorted(names))
                if len(found) > MOST_FILES:
                    break
            return [str(file.relative_to(self.root)) for file in found]

    @contextlib.contextmanager
    def _confined(self, path: str) -> Iterator[Path]:
        try:
            asked = Path(path)
            asked = asked.relative_to(WORKSPACE) if asked.is_relative_to(WORKSPACE) else asked
            yield self._resolved(self.root / asked, path)
        except (OSError, RuntimeError, ValueError) as error:  # A loop of links, a NUL, and so on.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
            raise ToolError(
                f"Cannot use {path}: {getattr(error, 'strerror', 'bad path')}."
            ) from error

    def _resolved(self, path: Path, shown: str) -> Path:
        # Strictly, as far as it exists: a lenient resolve passes over links that it cannot follow.
        existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
        new_parts = path.relative_to(existing).parts
        resolved = existing.resolve(strict=True).joinpath(*new_parts)
        is_direct = not any(map(os.path.islink, (resolved, *resolved.parents)))
        if ".." in new_parts or not resolved.is_relative_to(self.root) or not is_direct:
            raise ToolError(f"{shown} is outside the workspace.")
        return resolved


def _listing(lines: list[str], most: int) -> str:
    return "\n".join(lines[:most] + ["[and more]"] * (len(lines) > most))
