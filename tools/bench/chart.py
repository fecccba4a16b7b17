"""Decode and prefill speed by context, as one SVG."""

import math
from dataclasses import dataclass
from html import escape

from tapgate.gates.report.text import printable
from tapgate.tools.bench.results import LLAMA_BENCH, LLAMA_SERVER, OURS, Figure, Results

COLOURS = {OURS: "#1565c0", LLAMA_BENCH: "#d2691e", LLAMA_SERVER: "#6d6d6d"}
WIDTH, HEIGHT = 960, 420
PLOT_WIDTH, PLOT_TOP, PLOT_BOTTOM = 380, 80, 310
DASHED = ' stroke-dasharray="6 4"'


@dataclass(frozen=True)
class Series:
    engine: str
    draft: bool
    points: dict[int, Figure]


def render_chart(results: Results) -> str:
    """A line for each engine, plain and at its best draft depth. Whiskers span the samples."""
    contexts = sorted({case.context for case in results.decode})
    lengths = sorted({case.tokens for case in results.prefill})
    decode, prefill = [], []
    for engine in COLOURS:
        for draft in (False, True):
            cases = [
                results.best_drafted(engine, c) if draft else results.one(engine, context=c, depth=0) for c in contexts
            ]
            decode.append(Series(engine, draft, {case.context: case.tokens_per_s for case in cases if case}))
            prompts = [results.best_prefill(engine, length, draft) for length in lengths]
            prefill.append(Series(engine, draft, {case.tokens: case.tokens_per_s for case in prompts if case}))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        _text(WIDTH / 2, 26, f"{results.model} on {results.device}", size=16),
        *_panel(70, "Decode, tokens/s", "context", contexts, decode),
        *_panel(550, "Prefill, tokens/s", "prompt tokens", lengths, prefill),
        *_legend([series for series, other in zip(decode, prefill, strict=True) if series.points or other.points]),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 13) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">{escape(printable(text))}</text>'


def _stroke(series: Series) -> str:
    return f'fill="none" stroke="{COLOURS[series.engine]}" stroke-width="2"{DASHED * series.draft}'


def _panel(left: int, title: str, axis: str, places: list[int], lines: list[Series]) -> list[str]:
    if not places:
        return []
    highest = max(figure.high for series in lines for figure in series.points.values())
    decade = 10 ** math.floor(math.log10(highest / 5))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade * 5 >= highest)
    ticks = math.ceil(highest / step)

    def x(place: int) -> float:
        return left + (places.index(place) + 0.5) * PLOT_WIDTH / len(places)

    def y(rate: float) -> float:
        return PLOT_BOTTOM - rate / (ticks * step) * (PLOT_BOTTOM - PLOT_TOP)

    parts = [_text(left + PLOT_WIDTH / 2, PLOT_TOP - 18, title), _text(left + PLOT_WIDTH / 2, PLOT_BOTTOM + 40, axis)]
    for rate in (tick * step for tick in range(ticks + 1)):
        parts.append(f'<path d="M{left} {y(rate):.1f}h{PLOT_WIDTH}" stroke="#ddd"/>')
        parts.append(_text(left - 8, y(rate) + 4, f"{rate:,g}", "end"))
    parts += [_text(x(p), PLOT_BOTTOM + 20, f"{p // 1024}k" if p and p % 1024 == 0 else f"{p:,}") for p in places]
    for series in (series for series in lines if series.points):
        colour = COLOURS[series.engine]
        points = " ".join(f"{x(place):.1f},{y(figure.median):.1f}" for place, figure in series.points.items())
        parts.append(f'<polyline points="{points}" {_stroke(series)}/>')
        for place, figure in series.points.items():
            parts.append(f'<path d="M{x(place):.1f} {y(figure.low):.1f}V{y(figure.high):.1f}" stroke="{colour}"/>')
            parts.append(
                f'<circle cx="{x(place):.1f}" cy="{y(figure.median):.1f}" r="3.5" stroke="{colour}" '
                f'fill="{"white" if series.draft else colour}"/>'
            )
    return parts


def _legend(lines: list[Series]) -> list[str]:
    parts = []
    for series in lines:
        x, y = 70 + 300 * list(COLOURS).index(series.engine), 378 + 22 * series.draft
        parts.append(f'<path d="M{x} {y}h32" {_stroke(series)}/>')
        parts.append(
            _text(x + 40, y + 4, f"{series.engine}, {'best draft depth' if series.draft else 'plain'}", "start")
        )
    return parts
