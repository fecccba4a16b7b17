from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tapgate.gates.mutants.catalogue.placement import MUTANTS
from tapgate.gates.placement import floors, gate, memory
from tapgate.gates.placement.floors import gpu_interval
from tapgate.gates.placement.measure import measured_run, peak_within
from tapgate.gates.request import Request
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.generate.speculative import Decoder
from tapgate.model.memory import placement
from tapgate.model.memory.placement import MemoryBudget, UnderFloor
from tapgate.tools.fixture import tiny_model

MIB = 1 << 20


@pytest.fixture
def asked(small, device):
    return Request(small, device)


def verdicts(clauses):
    return {clause.name: clause.verdict for clause in clauses}


def run_with(request, n_cpu_moe):
    return measured_run(
        request, placement.fit(request.model, gate.run_setup(request), MemoryBudget(n_cpu_moe=n_cpu_moe))
    )


def test_passes_with_every_clause_run(asked):
    result = gate.run(asked)
    assert set(verdicts(result.clauses).values()) == {"pass"}, result.first_failure
    assert len(result.clauses) == 15
    assert sum(interval["midpoint"] is not None for interval in result.data["bands"]) == 2
    assert all(item["measured"] > 0 for item in result.data["items"]) and len(result.data["items"]) == 6


def test_a_dense_file_without_a_draft_passes_at_one_position(tmp_path, device):
    dense = tiny_model(tmp_path / "dense.gguf", "F16", recurrent=(False,), experts=0, has_draft=False)
    result = gate.run(Request(dense, device, ctx=1))
    assert result.passed, result.first_failure
    assert verdicts(result.clauses)["host_band_is_not_empty"] == "not_run"


def test_a_budget_under_the_floor_is_refused(asked):
    with pytest.raises(UnderFloor):
        gate.run(replace(asked, gpu_memory=MIB))


def test_a_run_that_the_machine_cannot_hold_is_not_run(asked):
    interval = gpu_interval(asked.model, gate.run_setup(asked))
    clause = gate.RunCache(replace(asked, host_memory=0)).one_slot_runs("runs", interval, interval.low)
    assert clause.verdict == "not_run" and "host floor" in clause.detail


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_each_mutant_fails_its_clause(asked, mutant):
    with mutant.plant():
        assert verdicts(mutant.trial(asked))[mutant.expected] == "fail"


def test_the_peak_sees_a_passing_tensor_and_not_an_older_one(device):
    older = torch.empty(8 * MIB, dtype=torch.uint8, device=device.name)
    with peak_within(64 * MIB, device) as peak:
        torch.empty(3 * MIB, dtype=torch.uint8, device=device.name)
        torch.empty_like(older[:MIB])
    assert peak.requested == 3 * MIB


def test_an_unplanned_tensor_in_a_pass_breaks_the_floor_and_the_plan(asked, monkeypatch):
    step = Decoder.step

    def wasteful(self, kinds):
        torch.empty(100 * MIB, dtype=torch.uint8, device=asked.device.name)
        return step(self, kinds)

    monkeypatch.setattr(Decoder, "step", wasteful)
    runs, interval = gate.RunCache(asked), gpu_interval(asked.model, gate.run_setup(asked))
    assert runs.one_slot_runs("runs", interval, interval.low).verdict == "fail"
    assert memory.plan_covers_peak(list(runs.done.values()), asked.device, list(runs.failed.values())).failure


def test_slack_cannot_hide_a_missing_item_nor_offload_a_changed_bit(asked, monkeypatch):
    clean = run_with(asked, 0)
    items = clean.placed.plan.items()

    def judged(**changes):
        monkeypatch.setattr(
            type(clean.placed.plan),
            "items",
            lambda _, host=False: {k: v * (not host) for k, v in (items | changes).items()},
        )
        checks = (memory.plan_covers_peak, memory.plan_is_tight, memory.plan_matches_each_item)
        return [check([clean], asked.device).verdict for check in checks]

    assert judged(rollback=0, scratch=items["scratch"] + items["rollback"]) == ["pass", "pass", "fail"]
    assert judged(scratch=2 * items["scratch"] + MIB)[:2] == ["pass", "fail"]
    monkeypatch.undo()

    load = Engine.__init__

    def flipping(self, *args):
        load(self, *args)
        self.blocks[0].experts.down.words[:, 0] ^= 1

    monkeypatch.setattr(Engine, "__init__", flipping)
    assert memory.offload_keeps_bits([clean, run_with(asked, 1)]).verdict == "fail"


def test_a_floor_that_is_not_enforced_or_that_falls_is_caught(asked, monkeypatch):
    model, setup = asked.model, gate.run_setup(asked)
    interval = gpu_interval(model, setup)
    assert floors.byte_under_floor_is_refused(model, "GPU", [replace(interval, low=interval.low + 1)]).verdict == "fail"
    floor = placement.gpu_floor
    monkeypatch.setattr(
        placement, "gpu_floor", lambda model, setup: floor(model, replace(setup, ctx=setup.ctx % 4096 + 1))
    )
    assert floors.floors_never_fall(model, setup, interval.high).verdict == "fail"


@pytest.mark.needs_gpu
def test_a_shorter_chunk_and_offload_change_no_bit(small, device):
    """A small budget changes both. The interpreter's matmul is numpy's, whose bits depend on a row's place."""
    least = placement.LEAST_CHUNK
    prompt = [token % small.spec.vocab for token in range(least + 9)]

    def logits(chunk, n_cpu_moe):
        with closing(Engine(small, EngineConfig(ctx=2 * least, chunk=chunk, n_cpu_moe=n_cpu_moe), device)) as engine:
            return engine.prefill(0, prompt).clone()

    assert torch.equal(logits(least, 2), logits(2 * least, 0))
