"""The multipliers of the oracle's bands are in the pins file."""

import ast
from pathlib import Path

import pytest

from tapgate.gates import oracle

FOLDER = Path(oracle.__file__).parent
MULTIPLIERS = ("times", "f32_units", "ggml")


def literal_multipliers(source):
    """Numbers that count roundings, and factors that are floats. The formulas have only whole ones, as in u² / 3."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.keyword(arg, ast.Constant(value)) if arg in MULTIPLIERS and value:
                yield node.lineno
            case ast.BinOp(ast.Constant(float()), ast.Mult()) | ast.BinOp(
                _, ast.Mult() | ast.Div(), ast.Constant(float())
            ):
                yield node.lineno


@pytest.mark.parametrize("line", ["rounding(x, t, times=2)", "p.result(x, f32_units=1)", "1.5 * variance", "v / 0.5"])
def test_a_literal_multiplier_is_found(line):
    assert list(literal_multipliers(line)) == [1]


def test_no_error_model_has_a_literal_multiplier():
    files = [*FOLDER.glob("error/*.py"), FOLDER / "arithmetic" / "estimated.py"]
    assert len(files) > 5
    assert [(file.name, line) for file in files for line in literal_multipliers(file.read_bytes())] == []
