"""Failures that look like noise: the engine rounds more than it declares."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from tapgate.gates.judge.checks import Check
from tapgate.gates.judge.diagnose.hypotheses import Explanation, Hypotheses
from tapgate.gates.judge.diagnose.symptoms import main_fit
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.nodes import Key, OpKind, Role
from tapgate.refsets.source import stem_of

FLAGS = {
    "activations": "--precision",
    "state": "--state-precision",
    "kv": "--kv-precision",
    "accumulation": "--accumulation",
}
_LADDERS = {
    "kv": ("f32", "f16", "bf16", "q8_0", "fp8", "q4_0"),
    "state": ("f32", "f16", "bf16"),
    "activations": ("f32", "f16", "bf16"),
    "accumulation": ("f32", "f16"),
}

# These decide only which advice is given.
SYSTEMATIC_SHARE = 0.25  # of the squared error: if a gain accounts for more, it is no rounding
EVERY_ROW = 2.0  # deviations that the median row must err by: rounding spares no row
SPARED = 0.05  # of the median row's error
LIKE_ROUNDING = (0.1, 1.3)  # the RMS error, in deviations, under a precision that explains it
REPEATED = 2.0  # `Pattern.repeats` above this points to the weights


def looks_like_noise(check: Check, name: str) -> bool:
    if name not in check.pooled or not (pattern := check.pooled[name].pattern):
        return False
    return (
        pattern.gain_share < SYSTEMATIC_SHARE and pattern.typical_error > EVERY_ROW and not main_fit(check.pooled[name])
    )


def coarser_precision(hypotheses: Hypotheses, key: Key, failing: Collection[str]) -> Explanation | None:
    """The precisions, each coarser than the run's in one respect, whose rounding would leave just such an error."""
    right, name = hypotheses.right, key[0]
    if not looks_like_noise(right, name):
        return None
    checks = {
        (field, value): hypotheses.check(key.__eq__, replace(right.run, precision=precision))
        for field, value, precision in _coarser(right, key)
        if not (field == "activations" and _passes_elsewhere(right, name))
        and not (field == "kv" and _spans_a_choice_of_blocks(right, key))
    }
    hypotheses.runner(list(checks.values()))
    fits: dict[tuple[str, bool], str] = {}
    for (field, value), check in checks.items():
        if _rounds_so(check, name) and not (field == "kv" and _spares_a_row(check, name)):
            fits.setdefault((field, value == "ggml"), value)
    if not fits:
        return None
    flags = tuple(f"{FLAGS[field]} {value}" for (field, _), value in fits.items())
    (field, _), value = next(iter(fits.items()))
    noisy = [other for other in failing if looks_like_noise(right, other)]
    retried = hypotheses.retry(noisy, checks[field, value].run)
    taps = {other for other in noisy if _rounds_so(retried, other)}
    hint = f"it fits a coarser precision than declared: {' or '.join(flags)}"
    return Explanation(
        taps, hint=hint, advice=_for_single_ops(right, taps, value) * (field == "activations"), flags=flags
    )


def _coarser(check: Check, key: Key) -> Iterator[tuple[str, str, Precision]]:
    declared = check.run.precision
    for field, ladder in _LADDERS.items():
        now = getattr(declared, field)  # `ggml`, or an undeclared accumulation, is on no ladder
        for value in ladder[ladder.index(now if now in ladder else ladder[0]) + 1 :]:
            yield field, value, replace(declared, **{field: value})  # type: ignore[arg-type]
    # ggml keeps f32 results, and rounds activations afresh in each row.
    tap, pattern = check.plan.taps.read(*key).value, check.pooled[key[0]].pattern
    in_16_bits = any(tap.to(dtype).double().equal(tap) for dtype in (torch.bfloat16, torch.float16))
    if declared.activations != "ggml" and not in_16_bits and pattern and pattern.repeats < REPEATED:
        yield "activations", "ggml", replace(declared, activations="ggml")


def _passes_elsewhere(check: Check, name: str) -> bool:
    """An op is rounded alike in every layer, so where one layer passes, the activations' type is not the cause."""
    node, nodes = check.plan.nodes[name], check.plan.nodes
    return any((nodes[other].op, nodes[other].kind) == (node.op, node.kind) for other in filter(check.passes, nodes))


def _spans_a_choice_of_blocks(check: Check, key: Key) -> bool:
    """With a coarse cache nearly every choice is a tie, so a wrong indexer would fit too."""
    return any(check.plan.nodes[name].role is Role.BLOCKS for name, _ in check.plan.own_span(key))


def _spares_a_row(check: Check, name: str) -> bool:
    """Every row reads the cache, so its rounding shows in all of them."""
    pattern = check.pooled[name].pattern
    return pattern is not None and pattern.least_error < SPARED * pattern.typical_error


def _rounds_so(check: Check, name: str) -> bool:
    pattern = check.pooled[name].pattern if name in check.pooled else None
    return check.passes(name) and pattern is not None and LIKE_ROUNDING[0] < pattern.scaled_error < LIKE_ROUNDING[1]


def _for_single_ops(check: Check, taps: Collection[str], precision: str) -> tuple[str, ...]:
    """Where other ops pass as declared, a coarser type for all would hide their faults."""
    others = [
        name for name in check.totals if check.passes(name) and check.plan.nodes[name].kind is not OpKind.EMBEDDING
    ]
    spanned = {name for name, _ in check.plan.needed_for(key for key in check.scores if key[0] in taps)}
    stems = dict.fromkeys(stem_of(name) for name in check.totals if name in taps)
    if not others or not stems or spanned != set(taps):
        return ()
    flags = " ".join(f"--op-precision {stem}={precision}" for stem in stems)
    return (f"other ops pass as declared; to keep their bands narrow, declare only these: {flags}",)
