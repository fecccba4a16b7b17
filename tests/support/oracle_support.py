"""Taps for the judge's tests: llama.cpp's, altered, or those that a graph gives when it runs freely."""

from functools import cache

import torch

from tapgate.gates.judge import Judge, Run
from tapgate.gates.judge.dependencies import Plan
from tapgate.gates.judge.evaluate import Evaluator, batches
from tapgate.gates.judge.tap_reader import Taps
from tapgate.gates.oracle.error.precision import LLAMA_CPP, Precision
from tapgate.gates.oracle.graph.nodes import Role
from tapgate.gates.oracle.graph.timeline import Timeline
from tapgate.gates.oracle.qwen35 import stages
from tapgate.gates.oracle.weights import Weights
from tapgate.model.file import open_model
from tapgate.refsets import defaults
from tapgate.refsets.source import MemoryTaps
from tapgate.refsets.steps import Step
from tapgate.refsets.store.reader import open_set

F32 = Precision(kv="f32")


@cache
def embedded():
    return open_model(defaults.MODEL)


@cache
def embedded_judge():
    return Judge(embedded())


@cache
def reference():
    return Run(open_set(defaults.REFSET, embedded().identity()), LLAMA_CPP, spans=False)


def copy_of(source, keep=lambda name: True, steps=None):
    copy = MemoryTaps(source.info)
    for index, step in enumerate(source.steps[:steps]):
        copy.add(step, {name: source.read(index, name).clone() for name in source.names(index) if keep(name)})
    return copy


def llama_taps(keep=lambda name: True, steps=None):
    return copy_of(reference().source, keep, steps)


def step(graph, start, tokens, keep=None, slot=0, **options):
    tokens = tuple(tokens)
    positions = tuple(range(start, start + len(tokens)))
    return Step(graph, slot, tokens, positions, len(tokens) if keep is None else keep, **options)


def run_graph(model, steps, graph=None, pairing="zero-row"):
    """Every tap, in float64, of an engine that computes `graph`."""
    taps, graph = MemoryTaps(), graph or stages(model.spec)
    for each in steps:
        taps.add(each, {})
    pieces = Timeline(steps, pairing, model.spec.vocab).pieces
    plan = Plan(graph, pieces, Taps(taps, model.spec, torch.device("cpu")), spans=True)
    plan.aim(plan.inputs)
    walk = Evaluator(Run(taps, F32), plan, Weights(model, "cpu"))
    for stage in graph:
        for node, together in batches(stage, pieces, [walk], "cpu"):
            for piece, result in walk.evaluate(stage, node, together).items():
                if piece.step is not None and node.role is not Role.HIDDEN:
                    found = taps.taps[piece.step]
                    if node.state and node.role is Role.CARRIED:
                        found.setdefault(node.name, result.value)
                    elif node.state or piece.offset == 0:
                        found[node.name] = result.value
                    else:
                        found[node.name] = torch.cat([found[node.name], result.value])
    return taps
