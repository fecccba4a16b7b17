"""Runs of an engine that really rounds, with any ops edited, as `compare` takes them."""

import random
from functools import cache

from oracle_support import embedded, step

from tapgate.gates.compare import compare
from tapgate.gates.judge.diagnose.signatures.fault import then, with_nodes
from tapgate.gates.oracle.arithmetic.rounded import Casts, Rounding
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.forward import Oracle, Variant
from tapgate.gates.oracle.taps import nodes_by_name, stages
from tapgate.refsets.source import DeclaredPrecision, Info, MemoryTaps
from tapgate.tools.dev.false_alarms.cases import LEVELS, source_tokens

BF16, GGML, F32 = Precision("bf16", kv="bf16"), Precision("ggml"), Precision(kv="f32")
ALL, MODULES, LAYERS = "all taps", "module taps", "layer outputs"

_oracle = cache(Oracle)


def text(rows, start=0):
    return source_tokens(embedded())[3000 + start : 3000 + start + rows]


def times(factor):
    return lambda x: x * factor


def run_engine(precision, level, edits=None, rows=48, layers=None, model=None, steps=None, graph=None, rounding=None):
    """`level` names a set of taps, or lists them. `edits` change the results of ops, by tap or by op in every layer.

    With `layers`, only those are tapped and judged, which is quicker.
    """
    model, edits = model or embedded(), edits or {}
    nodes = nodes_by_name(model.spec)
    changed = {
        name: then(edit)(node, stage, model)
        for name, (node, stage) in nodes.items()
        if (edit := edits.get(name) or edits.get(node.op))
    }
    names = LEVELS[level](model.spec, random.Random()) if isinstance(level, str) else set(level)
    if layers and isinstance(level, str):
        own = [stage for stage in stages(model.spec) if stage.layer in layers]
        names &= {name for stage in own for name in (*stage.inputs, *(node.name for node in stage.nodes))}
    variant = Variant(rounding or Rounding(precision, casts=Casts()), with_nodes(graph or stages(model.spec), changed))
    run = _oracle(model).run(steps or [step("trunk", 0, text(rows))], names, variant=variant)
    declared = DeclaredPrecision(precision.activations, precision.state, precision.kv, precision.accumulation)
    taps = MemoryTaps(Info(precision=declared, layers=layers))
    for own_step, own_taps in zip(run.steps, run.taps, strict=True):
        taps.add(own_step, {name: tap.float() if tap.is_floating_point() else tap for name, tap in own_taps.items()})
    return taps


def compared(taps, model=None, **options):
    return compare(taps, model or embedded(), **{"blind_spots": False} | options)


def only_finding(taps, model=None, **options):
    result = compared(taps, model, **options)
    [finding] = result.findings
    assert not result.passed
    return finding


def said(finding):
    return "\n".join(finding.lines())
