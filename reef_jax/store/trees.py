"""A release's harness files, each stored once under the hash of its content.

A release maps each path to that hash, followed by `BINARY` and `EXECUTABLE` where they apply.
"""

import difflib
import hashlib
import json
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from reef_jax.core import hosts
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.text_files import decode
from reef_jax.store.files import write_bytes

# Hidden files often hold secrets. The others are left behind by Python, editors and file managers.
UNREAD = re.compile(r"\..*|__pycache__|__MACOSX|.*~|#.*#|.*\.pyc|(?i:thumbs\.db|desktop\.ini)")
MUST_BE_TEXT = (".md", ".py", ".json")
BINARY = ":binary"
EXECUTABLE = ":executable"


class Files(dict[str, str]):
    """A tree's texts by path, with what a search cannot edit: binary files and executable bits."""

    def __init__(
        self,
        texts: Mapping[str, str],
        binaries: Mapping[str, bytes] | None = None,
        executables: Iterable[str] = (),
    ) -> None:
        super().__init__(texts)
        self.binaries = {path: data for path, data in (binaries or {}).items() if path not in self}
        self.executables = frozenset(executables) & {*self, *self.binaries}

    @classmethod
    def of(cls, texts: Mapping[str, str]) -> "Files":
        """The tree itself, or for a plain mapping one that holds only its texts."""
        return texts if isinstance(texts, Files) else cls(texts)

    def contents(self) -> dict[str, bytes]:
        """The bytes of every file, text or not."""
        return {path: text.encode() for path, text in self.items()} | self.binaries

    def hashes(self) -> dict[str, str]:
        """What a release lists for each path."""
        hashes = {path: hashlib.sha256(data).hexdigest() for path, data in self.contents().items()}
        for path in self.binaries:
            hashes[path] += BINARY
        for path in self.executables:
            hashes[path] += EXECUTABLE
        return hashes


def read_folder(folder: str) -> Files:
    """The files under a folder, by relative path."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"harness.folder={folder} is not a folder.")
    texts = {}
    binaries = {}
    executables = []
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if not path.is_file() or any(map(UNREAD.fullmatch, relative.parts)):
            continue
        if not path.resolve().is_relative_to(root.resolve()):
            raise UserError(f"{path} links to a file outside harness.folder. Copy it in.")
        name = relative.as_posix()
        content = path.read_bytes()
        if path.stat().st_mode & stat.S_IXUSR:
            executables.append(name)
        try:
            texts[name] = decode(content, str(path))
        except UserError:
            if path.suffix.lower() in MUST_BE_TEXT:
                raise
            binaries[name] = content
    return Files(texts, binaries, executables)


def write_folder(folder: Path, texts: Mapping[str, str]) -> None:
    """Writes only the texts, as for a proposer to edit."""
    write_tree(folder, dict(texts))


def write_tree(folder: Path, tree: Mapping[str, str]) -> None:
    """Writes the texts and the binary files, with their executable bits."""
    files = Files.of(tree)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.contents().items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if name in files.executables:
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.


def export_tree(out: str, texts: Mapping[str, str]) -> None:
    folder = Path(out).expanduser()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{out} exists, and is not an empty folder. Choose another.")
    write_tree(folder, texts)


def tree_id(texts: Mapping[str, str]) -> str:
    """A hash of the texts, which are all that differs between the trees of one search."""
    return hashlib.sha256(json.dumps(sorted(texts.items())).encode()).hexdigest()


def changed_paths(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted({path for path, _ in old.items() ^ new.items()})


def diff(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The difference between two trees, in the unified format that `git diff` prints."""
    lines: list[str] = []
    for path in changed_paths(old, new):
        old_name = f"a/{path}" if path in old else "/dev/null"
        new_name = f"b/{path}" if path in new else "/dev/null"
        before = re.findall(r".*\n|.+", old.get(path, ""))
        after = re.findall(r".*\n|.+", new.get(path, ""))
        lines += difflib.unified_diff(before, after, old_name, new_name)
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines)


@hosts.on_leader
def store_tree(root: Path, texts: Mapping[str, str]) -> dict[str, str]:
    """Stores the files by their content, and returns their hashes.

    Only the leader looks for what is stored. Another host might find a file that the leader has
    just written, skip the shared write, and so fall out of step.
    """
    files = Files.of(texts)
    for content in files.contents().values():
        path = root / hashlib.sha256(content).hexdigest()
        if not path.exists():
            write_bytes(path, content)
    return files.hashes()


def open_tree(root: Path, hashes: Mapping[str, str]) -> dict[str, str]:
    """The `Files` that `store_tree` stored. The type is the plain one that hosts can exchange."""
    texts = {}
    binaries = {}
    for path, entry in hashes.items():
        content_hash = entry.partition(":")[0]
        content = (root / content_hash).read_bytes()
        if hashlib.sha256(content).hexdigest() != content_hash:
            raise RunError(f"The stored copy of {path} was changed or damaged.")
        if BINARY in entry:
            binaries[path] = content
        else:
            texts[path] = content.decode()
    executables = (path for path, entry in hashes.items() if EXECUTABLE in entry)
    return Files(texts, binaries, executables)
