"""The steps and layers that the taps gate chooses."""

from dataclasses import replace

import pytest

from tapgate.gates.mutants.models import embedded
from tapgate.gates.taps import required, scenarios
from tapgate.gates.taps.scenarios import StepWriter
from tapgate.model.engine.tile_edges import TileEdges, tile_edges
from tapgate.model.errors import BadInput
from tapgate.refsets.defaults import REFSET
from tapgate.refsets.source import Info, MemoryTaps
from tapgate.refsets.steps import check_order
from tapgate.refsets.store.reader import open_set
from tapgate.tools.false_alarms import prompts

SPEC = embedded().spec
GPU = TileEdges(decode_rows=4, prefill_rows=512, expert_rows=256, query_rows=128, positions=(64, 4096), delta_rows=32)


@pytest.mark.parametrize("edges", [tile_edges(SPEC), GPU, replace(GPU, prefill_rows=4096)])
def test_tapped_steps_cross_every_boundary(edges):
    steps = scenarios.across_boundaries(StepWriter(SPEC), edges)
    check_order(steps)
    for graph in ("trunk", "draft"):
        tapped = [step for step in steps if step.tapped and step.graph == graph]
        chunks = [step for step in tapped if step.prefill]
        decodes = [step for step in tapped if not step.prefill]
        assert {step.fill_kv for step in chunks} == {False, graph == "draft"}
        assert any(step.rows > edges.prefill_rows and step.rows % edges.query_rows for step in chunks)
        assert any(step.tokens.count(step.tokens[0]) > edges.expert_rows for step in chunks)
        assert any(step.start and step.rows < SPEC.conv_width - 1 for step in chunks)
        for position in edges.positions:
            assert any(step.start < position < step.positions[-1] and step.rows > edges.decode_rows for step in decodes)


@pytest.mark.parametrize("length", [5, 6, 140, 32768])
def test_a_long_run_ends_on_the_last_position_and_taps_few_rows(length):
    steps = scenarios.at_the_end_of(StepWriter(SPEC), GPU, length)
    check_order(steps)
    assert scenarios.end_of(steps) == length
    assert sum(step.rows for step in steps if step.tapped and step.graph == "trunk") < 140


def test_a_sets_prompt_goes_through_prefill_and_the_rest_through_decode():
    steps = scenarios.steps_of_set(open_set(REFSET))
    assert [step.prefill for step in steps] == [True] * 4 + [False] * (len(steps) - 4)


@pytest.mark.parametrize(("dropped", "pairing"), [(1, "zero-row"), (None, "shifted")])
def test_a_set_whose_steps_our_engine_cannot_take_is_refused(dropped, pairing):
    source = MemoryTaps(Info(pairing=pairing))
    source.steps = list(open_set(REFSET).steps)
    if dropped:
        del source.steps[dropped]
    with pytest.raises(BadInput, match="tapgate compare"):
        scenarios.steps_of_set(source)


def test_each_weight_type_gets_a_layer():
    assert required.one_layer_of_each_kind(embedded()) == (0, 2, 3, 4)  # layer 2's experts are Q6_K


def test_the_false_alarm_prompts_differ():
    assert len(set(map(tuple, prompts(embedded(), 20, 0)))) == 20
