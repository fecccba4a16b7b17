"""The default run's awkward model."""

import pytest
from mutant_coverage import COVERED

from tapgate.gates import awkward
from tapgate.gates.mutants.models import embedded
from tapgate.gates.verdict import Clause, Failure
from tapgate.kernels.linear import gemv_inner
from tapgate.kernels.runtime.launch import pow2
from tapgate.model.device import Device
from tapgate.tools.fixture import PRESETS, resized


def branches(spec):
    """The branches on sizes that a model takes in the kernels, as they are compiled for a GPU."""
    widths = [spec.width, 2 * spec.width, spec.value_heads * spec.delta_dim, spec.heads * spec.head_dim]
    for columns in widths + [spec.ffn_width] * (not spec.experts):
        units, span = columns // 32, gemv_inner.span_for(columns // 32)
        yield "loops over spans, has a ragged span", units > span, units % span > 0
        yield "several warps", span > 32
        yield "four warps", span == 128
    yield "ragged norm", pow2(spec.width) > spec.width
    yield "ragged value heads", pow2(spec.value_heads) > spec.value_heads
    if spec.experts:
        yield "experts ranked in several loads", spec.experts > 128
        for name in ("experts", "experts_used", "expert_width", "ffn_width"):
            yield f"ragged {name}", pow2(getattr(spec, name)) > getattr(spec, name)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_default_models_take_every_branch_that_a_released_size_takes(preset, monkeypatch):
    monkeypatch.setattr(gemv_inner, "INTERPRETED", False)
    generated = resized(PRESETS["tiny"].spec, **awkward.sizes(Device("cuda:0", "a GPU")))
    missed = set(branches(PRESETS[preset].spec)) - set(branches(embedded().spec)) - set(branches(generated))
    assert missed <= {("ragged experts", False)}  # which is only a mask that is always true


def test_its_clause_carries_the_first_failure_and_counts_only_what_ran():
    passed, skipped = Clause.judged("a", 1, ""), Clause.not_run("b", "no set")
    failed = [Clause.judged(name, 1, "", Failure("z-0 is off", "z-0")) for name in "cd"]
    failure = awkward.one_clause(embedded().spec, [passed, skipped, *failed]).failure
    assert (failure.tap, failure.message) == ("z-0", "z-0 is off; in c on the awkward model")
    assert [awkward.one_clause(embedded().spec, [each]).verdict for each in (passed, skipped)] == ["pass", "fail"]
    assert awkward.TAPS_CLAUSE in COVERED
