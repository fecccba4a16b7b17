"""No constant in the pins file is loosened without a new `PIN(YYYY-MM-DD): reason`. The file is parsed, never run."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from tapgate.model.errors import BadInput

PINS = "gates/pins.py"
SMALLER_IS_LOOSER = "looser: smaller"
_STAMP = re.compile(r"PIN\((\d{4}-\d\d-\d\d)\):?(.*?)(?=PIN\(|$)")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}

Value = float | str  # a number, or the source of what is not one


@dataclass(frozen=True)
class Pin:
    values: dict[str, Value]  # by name, or by name[key] for a table
    stamps: tuple[tuple[date, str], ...]  # those with a real date and a reason
    smaller_is_looser: bool


def _number(node: ast.expr, known: dict[str, Value]) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=name):
            return float(known[name])
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_number(operand, known))
        case ast.BinOp(left=left, op=op, right=right):
            return float(_OPERATORS[type(op)](_number(left, known), _number(right, known)))
    raise ValueError


def _values(name: str, node: ast.expr, known: dict[str, Value]) -> Iterator[tuple[str, Value]]:
    if isinstance(node, ast.Dict):
        for key, item in zip(node.keys, node.values, strict=True):
            yield from _values(f"{name}[{ast.unparse(key or item)}]", item, known)
        return
    try:
        yield name, _number(node, known)
    except (ValueError, KeyError, TypeError, ArithmeticError):
        yield name, ast.unparse(node)


def _stamps(comment: str) -> Iterator[tuple[date, str]]:
    for day, text in _STAMP.findall(comment):
        reason = " ".join(re.findall(r"\w+", text.lower().replace(SMALLER_IS_LOOSER, "")))
        try:
            if reason:
                yield date.fromisoformat(day), reason
        except ValueError:
            continue


def read_pins(source: bytes) -> dict[str, Pin]:
    """Each assignment, with the comment lines directly above it and beside it."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{PINS} does not parse: {error}") from error
    lines = [line.decode("utf-8-sig", "replace") for line in source.splitlines()]
    pins: dict[str, Pin] = {}
    known: dict[str, Value] = {}
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                first = statement.lineno - 1
            case ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
                continue
            case _:
                raise BadInput(f"{PINS} line {statement.lineno}: only `NAME = value` can be checked")
        while first and lines[first - 1].startswith("#"):
            first -= 1
        comment = " ".join(line.partition("#")[2] for line in lines[first : statement.end_lineno])
        values = dict(_values(name, value, known))
        known |= values
        pins[name] = Pin(values, tuple(_stamps(comment)), SMALLER_IS_LOOSER in comment.lower())
    return pins


def _loosenings(old: Pin, new: Pin) -> Iterator[str]:
    if old.smaller_is_looser != new.smaller_is_looser:
        yield "its direction changed"
    # Keys lose the pin's own name, so that a renamed pin still lines up.
    before = {name.partition("[")[2]: value for name, value in old.values.items()}
    for name, value in new.values.items():
        was = before.get(name.partition("[")[2])
        if isinstance(was, float) and isinstance(value, float):
            if not (value >= was if old.smaller_is_looser else value <= was):
                yield f"{name} went from {was:g} to {value:g}"
        elif value != was:
            yield f"{name} is new" if was is None else f"{name} went from {was} to {value}"


def _is_restamped(old: Pin, new: Pin, today: date) -> bool:
    """A later date with its own reason, or on the same day one more stamp: rewording the old one is not enough."""
    latest = max((day for day, _ in old.stamps), default=date.min)
    reasons = {reason for _, reason in old.stamps}
    fresh = [day for day, reason in new.stamps if reason not in reasons and day <= today + timedelta(days=1)]
    return any(day > latest or (day == latest and len(new.stamps) > len(old.stamps)) for day in fresh)


def check_pins(before: bytes, after: bytes, today: date) -> list[str]:
    """What is wrong with a change to the pins file."""
    old_pins, new_pins = read_pins(before), read_pins(after)
    renamed = {pin.stamps: pin for name, pin in old_pins.items() if name not in new_pins and pin.stamps}
    wanted = f"add `PIN({today}): reason` to its comment"
    problems = []
    for name, new in new_pins.items():
        old = old_pins.get(name) or renamed.get(new.stamps)
        if not new.stamps:
            problems.append(f"{name} has no PIN with a date and a reason: {wanted}")
        elif old and (loosened := list(_loosenings(old, new))) and not _is_restamped(old, new, today):
            problems.append(f"{name} is loosened with no new PIN and reason ({'; '.join(loosened)}): {wanted}")
    return problems
