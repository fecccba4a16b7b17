"""Taps for the judge's tests: llama.cpp's, altered, or those that a graph gives when it runs freely."""

from functools import cache

from tapgate.gates.judge import Judge, Run
from tapgate.gates.oracle.error.precision import LLAMA_CPP, Precision
from tapgate.gates.oracle.forward import Oracle, Variant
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
    return Oracle(model).run(steps, pairing=pairing, variant=Variant(stages=graph))
