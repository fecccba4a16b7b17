"""Laying taps out by layer and op."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tapgate.gates.report.html.charts import is_draft, number
from tapgate.gates.verdict import GateResult

# A shade's name, and the most error over band that it stands for.
LEGEND = (("h0", 0.0), ("h1", 0.01), ("h2", 0.03), ("h3", 0.1), ("h4", 0.3), ("h5", 1.0), ("h6", 10.0))
_WORST = "h7"
_ATTENTION = ("Qcur", "Kcur", "Vcur", "attn_pregate", "attn_gated")


@dataclass(frozen=True)
class Cell:
    ratio: float
    tip: str
    first: bool  # the gate's first failure

    @property
    def shade(self) -> str:
        return next((name for name, most in LEGEND if self.ratio <= most), _WORST)


@dataclass(frozen=True)
class HeatMap:
    title: str
    layers: range
    rows: dict[str, dict[int, Cell]]  # the trunk: op -> layer -> cell
    ends: dict[str, Cell]  # taps of no layer
    draft: dict[str, Cell]
    taps: int
    over: int
    worst: float


def _cell(entry: Mapping[str, Any], first: str | None) -> Cell:
    ratio = float(entry["ratio"])
    place = "".join(f" {key} {entry[key]}" for key in ("step", "row") if entry.get(key) is not None)
    sizes = "".join(f", {key} {number(entry[key])}" for key in ("error", "band") if entry.get(key) is not None)
    limit = f"the limit on its {entry['test']}" if "test" in entry else "its band"
    tip = f"{entry['tap']}{place}: {number(ratio)} of {limit}{sizes}"
    return Cell(ratio if ratio == ratio else float("inf"), tip, entry["tap"] == first and not ratio <= 1)


def _merged(orders: Iterable[Sequence[str]]) -> list[str]:
    """One order that keeps each layer's own: a new op goes just before the next op that is already placed."""
    merged: list[str] = []
    for order in orders:
        at = len(merged)
        for op in reversed(order):
            if op in merged:
                at = merged.index(op)
            else:
                merged.insert(at, op)
    return merged


def _heat_map(title: str, entries: Sequence[Mapping[str, Any]], layers: int | None, first: str | None) -> HeatMap:
    trunk: dict[int, dict[str, Cell]] = {}
    ends, draft = {}, {}
    cells = [_cell(entry, first) for entry in entries]
    for entry, cell in zip(entries, cells, strict=True):
        match = re.fullmatch(r"(.+)-(\d{1,4})", entry["tap"])
        if is_draft(entry["tap"]) or (match and int(match[2]) == layers):
            draft[match[1] if match else entry["tap"]] = cell
        elif match:
            trunk.setdefault(int(match[2]), {})[match[1]] = cell
        else:
            ends[entry["tap"]] = cell
    for layer, ops in trunk.items():  # llama.cpp gives the delta rule's output the name of attention's projection
        if any(op.startswith(_ATTENTION) for op in ops):
            trunk[layer] = {"attn_output (proj.)" if op == "attn_output" else op: cell for op, cell in ops.items()}
    rows = {
        op: {layer: ops[op] for layer, ops in trunk.items() if op in ops}
        for op in _merged(list(trunk[layer]) for layer in sorted(trunk))
    }
    ratios = [cell.ratio for cell in cells]
    columns = range(max(layers or 0, max(trunk, default=-1) + 1))
    return HeatMap(title, columns, rows, ends, draft, len(cells), sum(ratio > 1 for ratio in ratios), max(ratios))


def heat_maps(result: GateResult, layers: int | None) -> list[HeatMap]:
    first = result.first_failure.tap if result.first_failure else None
    return [_heat_map(title, taps, layers, first) for title, taps in result.data.get("heat", {}).items() if taps]
