"""The geometry of the page's charts. The templates draw them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 560, 190
LEFT, TOP, BOTTOM = 46, 10, 160
MOST_LABELS = 14


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str  # under the axis; empty where labels would crowd
    tip: str
    draft: bool


@dataclass(frozen=True)
class Chart:
    marks: list[Mark]
    grid: list[tuple[float, str]]  # height and label
    step: float


def number(value: Any) -> str:
    """Two digits, written as the terminal writes them."""
    if value is None:
        return ""
    value = float(value)
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    if 0.01 <= abs(value) < 1000:
        return f"{value:.0f}" if abs(value) >= 10 else f"{value:.2g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def is_draft(tap: str) -> bool:
    return tap.startswith(("mtp_", "draft."))


def _chart(taps: Sequence[str], heights: Sequence[float], tips: Sequence[str], grid: Mapping[float, str]) -> Chart:
    """Heights run from 0 to 1."""

    def y(height: float) -> float:
        return round(BOTTOM - height * (BOTTOM - TOP), 1)

    step = (WIDTH - LEFT - 10) / len(taps)
    every = math.ceil(len(taps) / MOST_LABELS)
    marks: list[Mark] = []
    for index, (tap, height, tip) in enumerate(zip(taps, heights, tips, strict=True)):
        layer = tap.rpartition("-")[2]
        label = layer if layer.isdigit() else "draft" if is_draft(tap) else "head"
        shown = index % every == 0 and not (marks and not layer.isdigit() and label == marks[-1].label)
        x = round(LEFT + (index + 0.5) * step, 1)
        marks.append(Mark(x, y(height), label if shown else "", f"{tap}: {tip}", is_draft(tap)))
    return Chart(marks, [(y(height), label) for height, label in grid.items()], step)


def drift(entries: Sequence[Mapping[str, Any]]) -> Chart:
    """On a log scale. Zero sits on the axis, and what is not finite at the top."""
    errors = [float(entry["error"]) for entry in entries]
    logs = [math.log10(error) for error in errors if 0 < error < math.inf] or [0.0]
    low = math.floor(min(logs))
    span = max(math.ceil(max(logs)) - low, 1)
    heights = [(math.log10(e) - low) / span if 0 < e < math.inf else float(e != 0) for e in errors]
    grid = {decade / span: f"1e{low + decade}" for decade in range(0, span + 1, math.ceil(span / 6))}
    return _chart([entry["tap"] for entry in entries], heights, list(map(number, errors)), grid)


def ties(entries: Sequence[Mapping[str, Any]]) -> Chart:
    most = max(2, 2 * math.ceil(max(entry["ties"] for entry in entries) / 2))
    tips = [f"{entry['ties']} of {entry['rows']} rows" for entry in entries]
    grid = {0.0: "0", 0.5: str(most // 2), 1.0: str(most)}
    return _chart([entry["tap"] for entry in entries], [entry["ties"] / most for entry in entries], tips, grid)


def lanes(passes: Sequence[Sequence[Mapping[str, Any]]]) -> dict[int, list[Mapping[str, Any] | None]]:
    """For each slot, its part in each pass."""
    by_slot = [{part["slot"]: part for part in parts} for parts in passes]
    return {slot: [parts.get(slot) for parts in by_slot] for slot in sorted({s for parts in by_slot for s in parts})}


def pass_tip(index: int, part: Mapping[str, Any]) -> str:
    kind = f"{part['kind']} with scripted proposals" if part.get("scripted") else part["kind"]
    where = f" at position {part['position']}" if "position" in part else ""
    return "; ".join([f"pass {index}: {kind}{where}, kept {part['keep']} of {part['rows']}", *part.get("cases", ())])


def margin_width(margin: Any) -> int:
    """A bar's length in per cent: a decade for every tenth."""
    margin = float(margin)
    return 0 if margin <= 1 else round(10 * math.log10(margin)) if margin < 1e10 else 100
