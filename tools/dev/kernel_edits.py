"""Small edits to the kernels' source, made with no knowledge of what the gates look for."""

import ast
import copy
import inspect
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tapgate.gates.mutants.kernel_edit import kernel_functions, python_function, source_of
from tapgate.kernels.formats.registry import FORMATS

COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv, ast.LShift: ast.RShift, ast.RShift: ast.LShift, ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd, ast.BitXor: ast.BitOr,
}  # fmt: skip
OPPOSITES = {"minimum": "maximum", "maximum": "minimum", "min": "max", "max": "min", "cos": "sin", "sin": "cos"}
# An edit to the arguments of these, from the one given on, would only fail to compile.
SHAPES = {"arange": 0, "zeros": 0, "static_range": 0, "len": 0, "full": 0, "inline_asm_elementwise": 0}
SHAPES |= dict.fromkeys(("reshape", "permute", "broadcast_to", "sum", "max", "min", "cumsum"), 1)
HINTS = ("prefetch", "prefetch_each", "_fetch_block", "pdl_wait")  # they bear on speed and ordering, not on values
NOT_RUN = {"assign_entries_kernel", "copy_missing_kernel"}  # only the placement gate runs these, and edits skip it


@dataclass(frozen=True)
class Edit:
    function: str
    where: str  # file:line
    kind: str  # bound, mask, operator, constant or cast
    old: str
    new: str
    source: str  # of the whole function, once edited


def edits(types: Iterable[str], on_gpu: bool, seed: int) -> list[Edit]:
    """Every edit, in a seeded order, to the kernels and to the decoders of these weight types."""
    roots = [name for name in kernel_functions() if name.endswith("_kernel") and name not in NOT_RUN]
    trees = {name: _tree(name) for name in _reached([*roots, *(_name(FORMATS[kind].decode) for kind in types)], on_gpu)}
    ends_loops = {name for tree in trees.values() for node in _loop_control(tree) for name in _names(node)}
    fixed = _reached(ends_loops & trees.keys(), on_gpu)
    found = [edit for name in sorted(trees.keys() - fixed) for edit in _edits_of(name, trees[name], on_gpu)]
    random.Random(seed).shuffle(found)
    return found


def _name(function: object) -> str:
    return str(python_function(function).__name__)


def _tree(name: str) -> ast.FunctionDef:
    (tree,) = ast.parse(source_of(name)).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _reached(roots: Iterable[str], on_gpu: bool) -> set[str]:
    """These functions, and all that they call on this device."""
    seen: set[str] = set()
    waiting = set(roots)
    while waiting:
        seen |= waiting
        calls = (node for name in waiting for line in _tree(name).body for node in _live_nodes(line, on_gpu))
        waiting = {node.func.id for node in calls if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
        waiting = waiting & kernel_functions().keys() - seen
    return seen


def _loop_control(tree: ast.FunctionDef) -> list[ast.AST]:
    """Each `while` loop's test, and the statements in it that lead to that test. An edit there might never end."""
    control: list[ast.AST] = []
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.While)):
        assignments = [node for node in ast.walk(loop) if isinstance(node, ast.Assign | ast.AugAssign)]
        found: list[ast.AST] = [loop.test]
        for node in found:
            found += [each for each in assignments if each not in found and _assigned(each) & _names(node)]
        control += found
    return control


def _assigned(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _is_hint(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return _is_hint(node.body[-1]) and not node.orelse
    return isinstance(node, ast.Expr) and _called(node.value) in HINTS


def _live_nodes(node: ast.AST, on_gpu: bool, spared: Iterable[ast.AST] = ()) -> Iterator[ast.AST]:
    """The nodes that bear on values, on this device."""
    if node in spared or _is_hint(node):
        return
    yield node
    children: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If | ast.IfExp) and ast.unparse(node.test) == "ON_GPU":
        taken = node.body if on_gpu else node.orelse
        children = list(taken) if isinstance(taken, list) else [taken]
    elif isinstance(node, ast.Subscript):
        children = [node.value]
    elif isinstance(node, ast.Call) and _called(node) in SHAPES:
        children = list(node.args[: SHAPES[_called(node)]])
    for child in children:
        yield from _live_nodes(child, on_gpu, spared)


def _changes(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each kind of edit that suits a node, with the node's new text."""
    text = ast.unparse(node)
    if isinstance(node, ast.Compare) and type(node.ops[0]) in COMPARISONS:
        yield "bound", _with(node, ops=[COMPARISONS[type(node.ops[0])]()])
        if isinstance(node.ops[0], ast.Lt):
            yield "mask", f"{ast.unparse(node.left)} < ({ast.unparse(node.comparators[0])}) - 1"
    elif isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in OPERATORS:
        if not isinstance(node.value if isinstance(node, ast.AugAssign) else node.right, ast.Tuple):
            yield "operator", _with(node, op=OPERATORS[type(node.op)]())
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield "operator", ast.unparse(node.operand)
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield "constant", repr(ast.literal_eval(text) + 1)
    elif _called(node) in OPPOSITES:
        yield "operator", text.replace(_called(node), OPPOSITES[_called(node)], 1)
    elif isinstance(node, ast.Call) and _called(node) == "store":
        rounded = ast.parse(f"({ast.unparse(node.args[1])}).to(tl.float16)", mode="eval").body
        yield "cast", _with(node, args=[node.args[0], rounded, *node.args[2:]])


def _with(node: ast.AST, **fields: object) -> str:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return ast.unparse(changed)


def _edits_of(name: str, tree: ast.FunctionDef, on_gpu: bool) -> Iterator[Edit]:
    function, lines = python_function(kernel_functions()[name]), source_of(name).splitlines(keepends=True)
    file, first = function.__module__.removeprefix("tapgate.").replace(".", "/"), inspect.getsourcelines(function)[1]
    spared = _loop_control(tree)
    for node in (node for line in tree.body for node in _live_nodes(line, on_gpu, spared)):
        if not isinstance(node, ast.expr | ast.AugAssign):
            continue
        assert node.end_lineno
        before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
        for kind, new in _changes(node):
            source = before + (f"({new})" if isinstance(node, ast.expr) else new) + after
            yield Edit(name, f"{file}.py:{first + node.lineno - 1}", kind, ast.unparse(node), new, source)
