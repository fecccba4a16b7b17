"""What the taps gate's checks share when they are judged together, and that sharing changes no figure."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from oracle_support import F32, embedded, llama_taps, run_graph

from tapgate.gates.judge import Judge, Run, VersusReference, judge, tap_reader
from tapgate.gates.judge.pooled.probes import Probes
from tapgate.gates.oracle.error.precision import LLAMA_CPP
from tapgate.gates.oracle.weights import Weights, decoded
from tapgate.gates.taps.scenarios import steps_of_set


@pytest.fixture(scope="module")
def jobs():
    """The gate's three on a set's steps, in the first layer. As ours does, the engine prefills in f16."""
    theirs = llama_taps(lambda name: name.endswith(("-0", "input_embed")))
    ours = run_graph(embedded(), steps_of_set(theirs))
    ours.taps = [{name: taps[name] for name in theirs.names(index)} for index, taps in enumerate(ours.taps)]
    run, reference = Run(ours, replace(F32, operands_only=True), spans=False), Run(theirs, LLAMA_CPP, spans=False)
    return run, VersusReference(run, reference), reference


@pytest.fixture
def decodings(monkeypatch):
    """How many times over each matrix is decoded, when none is small enough to keep. Probes decode for themselves."""
    counts, matrix = Counter(), Weights._matrix

    def counted(self, name, values):
        if name.startswith("blk.0.") and values.ndim > 1 and "conv" not in name:
            counts[name] += values.numel() / math.prod(self.model.tensors[name].shape)
        return matrix(self, name, values)

    monkeypatch.setattr(Weights, "_matrix", counted)
    monkeypatch.setattr(Probes, "directions", lambda self, index: ())
    monkeypatch.setitem(decoded.AT_ONCE, "cpu", 1 << 14)
    monkeypatch.setattr(decoded, "KEPT", 0)
    return counts


def test_each_matrix_is_decoded_once_for_all_checks(jobs, decodings):
    assert all(outcome.compared and not outcome.failure for outcome in Judge(embedded()).judge(*jobs))
    assert {"blk.0.attn_qkv.weight", "blk.0.ffn_down_exps.weight"} <= set(decodings)
    assert max(decodings.values()) == 1


def test_checks_that_do_not_fit_together_take_turns(jobs, decodings, monkeypatch):
    rows = sum(step.rows for step in jobs[0].source.steps if step.graph == "trunk")
    monkeypatch.setattr(judge, "rows_at_once", lambda stage, device: rows)
    Judge(embedded()).judge(*jobs)
    assert max(decodings.values()) == 2


def test_figures_are_those_of_each_check_alone(jobs):
    for job, together in zip(jobs, Judge(embedded()).judge(*jobs), strict=True):
        [alone] = Judge(embedded()).judge(job)
        assert together.clause("").detail == alone.clause("").detail
        assert [score.band for score in together.by_step.values()] == pytest.approx(
            [score.band for score in alone.by_step.values()], rel=1e-6, abs=0
        )


def test_a_tap_is_uploaded_once_for_all_its_steps(jobs, monkeypatch):
    run, widths = jobs[0], Counter()
    rows = sum(step.rows for step in run.source.steps if step.graph == "trunk")
    monkeypatch.setattr(tap_reader, "upload", lambda tap, device: widths.update([tuple(tap.shape)]) or tap)
    Judge(embedded()).scores(run)
    spec = embedded().spec
    per_expert = {shape: count for shape, count in widths.items() if shape[1:] == (spec.experts_used, spec.width)}
    assert {shape[0] for shape in per_expert} == {rows} and sum(per_expert.values()) <= 4  # gate, up, SwiGLU and down
