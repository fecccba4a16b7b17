from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tapgate.gates.mutants.catalogue.placement import MUTANTS
from tapgate.gates.placement import floors, gate, measure, memory, runs
from tapgate.gates.placement.floors import gpu_interval, host_interval
from tapgate.gates.placement.measure import measured_run, peak_within
from tapgate.gates.request import Request
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.memory import placement
from tapgate.model.memory.available import CannotPin
from tapgate.model.memory.placement import MemoryBudget, UnderFloor
from tapgate.tools.fixture import tiny_model

MIB = 1 << 20


@pytest.fixture
def asked(small, device):
    return Request(small, device)


@pytest.fixture
def no_passes(monkeypatch):
    """Runs only load. They allocate all that they would, and the interpreter is slow."""
    monkeypatch.setattr(measure, "_exercise", lambda engine, seed: [b""])


def verdicts(clauses):
    return {clause.name: clause.verdict for clause in clauses}


def test_passes_with_every_clause_run(asked):
    result = gate.run(asked)
    assert set(verdicts(result.clauses).values()) == {"pass"}, result.first_failure
    assert len(result.clauses) == 16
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


def test_a_run_that_the_machine_cannot_hold_is_not_run(asked, no_passes):
    interval = gpu_interval(asked.model, runs.run_config(asked))
    clause = runs.RunCache(replace(asked, host_memory=0)).one_slot_runs("runs", interval, interval.low)
    assert clause.verdict == "not_run" and "host floor" in clause.detail


def test_a_run_whose_experts_cannot_be_pinned_is_not_run(asked, no_passes, monkeypatch):
    load = Engine.__init__

    def as_on_wsl2(self, model, config, device):
        if config.n_cpu_moe > 2:
            raise CannotPin("the driver cannot pin so much")
        load(self, model, config, device)

    monkeypatch.setattr(Engine, "__init__", as_on_wsl2)
    result = gate.run(asked)
    skipped = {clause.name: clause.detail for clause in result.clauses if clause.verdict == "not_run"}
    assert result.passed and "cannot pin" in skipped["card_floor_runs"] and "host_floor_runs" not in skipped


def test_refusals_of_two_slots_are_not_passed_unless_two_were_measured(asked, no_passes):
    floor = gpu_interval(asked.model, runs.run_config(asked)).low
    found = verdicts(gate.run(replace(asked, gpu_memory=floor)).clauses)
    assert found["card_midpoint_refuses_two_slots"] == found["host_midpoint_refuses_two_slots"] == "not_run"
    assert found["byte_under_card_floor_is_refused"] == "pass" and "fail" not in found.values()


def test_the_host_floor_run_offloads_at_a_gpus_context_too(asked, no_passes):
    """There a second slot is larger than all of a small model's experts."""
    cache = runs.RunCache(replace(asked, ctx=runs.GPU_CONFIG.ctx, depth=runs.GPU_CONFIG.depth))
    assert set(verdicts(gate.host_floor_clauses(cache)).values()) == {"pass"}
    run = cache.with_slots(1)
    assert run.held.host == run.held.experts[0] == host_interval(asked.model, cache.config).low > 0


def test_every_clause_has_a_mutant(asked, no_passes):
    clauses = gate.run(asked).clauses
    assert {mutant.expected for mutant in MUTANTS} == set(verdicts(clauses))


def test_an_expert_cache_is_held_to_the_bits_and_to_the_plan(asked):
    cache = runs.RunCache(replace(asked, parallel=1, n_cpu_moe=1))
    clauses = [gate.expert_cache_clause(cache), *gate.plan_clauses(cache)]
    assert verdicts(clauses)["expert_cache_keeps_bits"] == verdicts(clauses)["plan_matches_each_item"] == "pass"
    plain, cached = cache.done.values()
    assert not plain.held.items["expert_cache", False] and cached.held.items["expert_cache", False]


@pytest.mark.parametrize(
    "mutant", [each for each in MUTANTS if each.expected != memory.CACHE_KEEPS_BITS], ids=lambda mutant: mutant.name
)  # the mutants gate runs the others
def test_each_mutant_fails_its_clause(asked, mutant, request):
    if mutant.name not in ("pass_allocates", "offloaded_experts_differ"):
        request.getfixturevalue("no_passes")
    with mutant.plant():
        found = verdicts(mutant.trial(asked))
    assert found[mutant.expected] == "fail"
    assert mutant.name != "pass_allocates" or found["plan_covers_peak"] == "fail"


def test_the_peak_sees_a_passing_tensor_and_not_an_older_one(device):
    older = torch.empty(8 * MIB, dtype=torch.uint8, device=device.name)
    with peak_within(64 * MIB, device) as peak:
        torch.empty(3 * MIB, dtype=torch.uint8, device=device.name)
        torch.empty_like(older[:MIB])
    assert peak.requested == 3 * MIB


def test_slack_cannot_hide_a_missing_item(asked, no_passes, monkeypatch):
    clean = measured_run(asked, placement.fit(asked.model, runs.run_config(asked), MemoryBudget()))
    items = clean.placed.plan.items()

    def judged(**changes):
        monkeypatch.setattr(
            type(clean.placed.plan),
            "items",
            lambda _, host=False: {k: v * (not host) for k, v in (items | changes).items()},
        )
        checks = (memory.plan_covers_peak, memory.plan_is_tight, memory.plan_matches_each_item)
        return [check([clean]).verdict for check in checks]

    assert judged(rollback=0, scratch=items["scratch"] + items["rollback"]) == ["pass", "pass", "fail"]
    assert judged(scratch=2 * items["scratch"] + MIB)[:2] == ["pass", "fail"]


def test_a_floor_under_what_a_run_took_is_caught_though_the_planner_enforces_it(asked, no_passes, monkeypatch):
    need = placement.gpu_need
    monkeypatch.setattr(placement, "gpu_need", lambda plan: need(plan) - MIB)
    found = {clause.name: clause for clause in gate.gpu_floor_clauses(runs.RunCache(asked))}
    assert "by a run's measure" in found["byte_under_card_floor_is_refused"].failure.message
    assert "was let through" in found["card_midpoint_refuses_two_slots"].failure.message


def test_a_floor_that_is_not_enforced_is_caught(asked):
    interval = gpu_interval(asked.model, runs.run_config(asked))
    raised = replace(interval, low=interval.low + 1)
    assert floors.byte_under_floor_is_refused(asked.model, [raised], raised, {}).verdict == "fail"


@pytest.mark.needs_gpu
def test_a_shorter_chunk_and_offload_change_no_bit(small, device):
    """A small budget changes both. The interpreter's matmul is numpy's, whose bits depend on a row's place."""
    least = placement.LEAST_CHUNK
    prompt = [token % small.spec.vocab for token in range(least + 9)]

    def logits(chunk, n_cpu_moe):
        with closing(Engine(small, EngineConfig(ctx=2 * least, chunk=chunk, n_cpu_moe=n_cpu_moe), device)) as engine:
            return engine.prefill(0, prompt).clone()

    assert torch.equal(logits(least, 2), logits(2 * least, 0))
