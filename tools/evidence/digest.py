"""A file's digest, which changes only when what the file does can change."""

import ast
import hashlib
import re
import tomllib
import warnings
from contextlib import suppress


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_filler(node: object, parent: ast.AST) -> bool:
    """A docstring, or the empty text that some versions of Python leave in an f-string."""
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
        case ast.Constant(""):
            return isinstance(parent, ast.JoinedStr)
    return False


def _spell(node: object) -> str:
    """Like `ast.dump`, but the same in every version of Python: fields that are empty, or new and unused, drop out."""
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name, value in sorted(ast.iter_fields(node)):
        items = value if isinstance(value, list) else [] if value is None else [value]
        if spelt := [_spell(item) for item in items if not _is_filler(item, node)]:
            fields.append(f"{name}=[{','.join(spelt)}]")
    return f"{type(node).__name__}({','.join(fields)})"


def _gpu_requirements(pyproject: bytes) -> list[str]:
    requirements = tomllib.loads(pyproject.decode())["project"]["dependencies"]
    return [text for text in requirements if re.match(r"(torch|triton)\b", text)]


def of_code(path: str, data: bytes) -> str:
    """Comments, docstrings and formatting do not count. A file that does not parse counts byte for byte."""
    with suppress(SyntaxError, ValueError, LookupError, TypeError, RecursionError, MemoryError):
        if path == "pyproject.toml":
            return of_bytes(ascii(_gpu_requirements(data)).encode())
        if path.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):  # a warning would quote the file in a workflow's log
                return of_bytes(_spell(ast.parse(data)).encode())
    return of_bytes(data)
