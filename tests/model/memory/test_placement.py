import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapgate.model.device import INTERPRETER, Device
from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.memory import available
from tapgate.model.memory.placement import (
    OFFLOAD_CHUNK,
    MemoryBudget,
    UnderFloor,
    fit,
    gpu_floor,
    gpu_need,
    host_floor,
    place,
)
from tapgate.tools.fixture import tiny_model

GIB = 1 << 30
CONFIGS = st.builds(EngineConfig, st.integers(1, 300_000) | st.integers(1, 600), st.integers(1, 9), st.integers(0, 7))
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@seeded
@given(CONFIGS, st.sampled_from(["ctx", "slots", "depth"]), st.integers(1, 5000), st.integers(0, 4 << 20))
def test_floors_never_fall(small, config, axis, growth, spare):
    larger = replace(config, **{axis: getattr(config, axis) + (growth if axis == "ctx" else 1)})
    gpu_budget = gpu_floor(small, config) + spare
    assert gpu_floor(small, larger) >= gpu_floor(small, config)
    assert host_floor(small, larger, gpu_budget) >= host_floor(small, config, gpu_budget)


@seeded
@given(CONFIGS, st.integers(0, 2 << 20) | st.integers(0, 300 << 20), st.integers(0, 1 << 20), st.integers(0, 1 << 20))
def test_a_placement_fits_its_budget_and_keeps_what_was_asked(small, config, spare, host_spare, reserve):
    gpu_budget = gpu_floor(small, config) + spare
    host_budget = host_floor(small, config, gpu_budget) + host_spare
    placed = fit(small, config, MemoryBudget(gpu_budget + reserve, host_budget), reserve)
    assert gpu_need(placed.plan) <= gpu_budget and placed.plan.host_bytes <= host_budget
    assert replace(placed.config, chunk=config.chunk, n_cpu_moe=0) == config
    assert (placed.config.n_cpu_moe == 0) == (gpu_budget >= gpu_floor(small, config, 0))
    assert (placed.notice is None) == (
        placed.config.n_cpu_moe == 0 and placed.config.prefill_rows == config.prefill_rows
    )


def remedied(config, budget, remedy):
    flags = {flag: int(value) for flag, value in re.findall(r"(-[-a-z]+) (\d+)", remedy)}
    assert flags
    names = {"-c": "ctx", "--parallel": "slots", "--mtp": "depth"}
    rest = {
        flag[2:].removesuffix("-memory").replace("-", "_"): value for flag, value in flags.items() if flag not in names
    }
    return replace(config, **{names[f]: value for f, value in flags.items() if f in names}), replace(budget, **rest)


@seeded
@given(CONFIGS, st.floats(0, 1), st.none() | st.integers(0, 2 << 20), st.none() | st.integers(0, 4))
def test_all_that_a_refusal_offers_fits(small, config, share, host_budget, n_cpu_moe):
    floor = gpu_floor(small, config, n_cpu_moe)
    budget = MemoryBudget(min(floor - 1, int(floor * share**0.1)), host_budget, n_cpu_moe)
    with pytest.raises(UnderFloor) as refusal:
        fit(small, config, budget)
    assert f"({floor} bytes)" in str(refusal.value)
    for remedy in str(refusal.value).partition("What would fit: ")[2].split("; "):
        fit(small, *remedied(config, budget, remedy))


def test_less_memory_offloads_more_of_the_full_model(full_size_path):
    model = open_model(full_size_path)
    placed = [fit(model, EngineConfig(depth=3), MemoryBudget(size * GIB)) for size in (32, 24, 16, 12, 8)]
    offloads = [each.config.n_cpu_moe for each in placed]
    assert offloads[0] == offloads[1] == 0 < offloads[2] < offloads[3] < offloads[4]
    assert placed[0].config.chunk == 4096 and all(each.config.chunk >= 1024 for each in placed)


def test_offload_by_hand_is_kept_and_stops_at_the_last_block(small):
    counts = [fit(small, EngineConfig(depth=1), MemoryBudget(n_cpu_moe=n)).config.n_cpu_moe for n in (0, 1, 999)]
    assert counts == [0, 1, small.spec.layers + 1]
    with pytest.raises(UnderFloor, match="What would fit: --n-cpu-moe 2"):
        fit(small, EngineConfig(), MemoryBudget(gpu_floor(small, EngineConfig()), n_cpu_moe=0))


def test_a_dense_model_has_nothing_to_offload(tmp_path):
    dense = tiny_model(tmp_path / "dense.gguf", experts=0)
    assert (
        fit(dense, EngineConfig(), MemoryBudget(gpu_floor(dense, EngineConfig()), 0, n_cpu_moe=5)).plan.host_bytes == 0
    )


def test_the_machine_sets_the_budgets_that_are_not_given(small, monkeypatch):
    gpu, floor = Device("cuda:0", "a GPU"), gpu_floor(small, EngineConfig())
    monkeypatch.setattr(available, "free_gpu_memory", lambda device: floor)
    assert place(small, EngineConfig(), MemoryBudget(), gpu).config.n_cpu_moe == 2
    assert place(small, EngineConfig(), MemoryBudget(gpu=80 * GIB), gpu) == fit(
        small, EngineConfig(), MemoryBudget(gpu=floor)
    )
    monkeypatch.setattr(available, "free_host_memory", lambda: 1000)
    with pytest.raises(UnderFloor, match="host floor"):
        place(small, EngineConfig(), MemoryBudget(), gpu)
    with pytest.raises(BadInput, match="on the CPU"):
        place(small, EngineConfig(), MemoryBudget(), INTERPRETER)
    with pytest.raises(BadInput, match="with unified memory"):
        place(small, EngineConfig(), MemoryBudget(host=GIB), replace(gpu, unified=True))


@seeded
@given(
    CONFIGS, st.integers(0, 2 << 20) | st.integers(0, 300 << 20), st.integers(0, 2 << 20), st.none() | st.integers(0, 4)
)
def test_an_expert_cache_fits_wherever_a_run_without_one_does(small, config, spare, host_spare, n_cpu_moe):
    gpu_budget = gpu_floor(small, config, n_cpu_moe) + spare
    budget = MemoryBudget(gpu_budget, host_floor(small, config, gpu_budget, n_cpu_moe) + host_spare, n_cpu_moe)
    plain, cached = (fit(small, config, replace(budget, expert_cache=wanted)) for wanted in (False, True))
    assert gpu_need(cached.plan) <= budget.gpu and cached.plan.host_bytes <= budget.host
    if entries := cached.config.cached_experts:
        assert small.spec.experts <= entries <= small.spec.experts * cached.config.n_cpu_moe
        assert n_cpu_moe is None or cached.config.n_cpu_moe == plain.config.n_cpu_moe
    else:
        assert cached.config == plain.config
        assert "no expert cache" in cached.notice
        assert ("no experts are offloaded" in cached.notice) == (not plain.config.n_cpu_moe)
    assert cached.config.chunk >= min(plain.config.chunk, OFFLOAD_CHUNK)


def test_the_full_models_cache_takes_the_spare_memory(full_size_path):
    model, config = open_model(full_size_path), EngineConfig(depth=3)

    def cached(gpu, host=None):
        return fit(model, config, MemoryBudget(int(gpu * GIB), host and host * GIB, expert_cache=True))

    for gpu in (8, 11.25, 15.25, 21):
        assert 0 <= gpu * GIB - gpu_need(cached(gpu).plan) < 3 << 20  # less than one more expert
    assert [cached(11.25, host).config.chunk for host in (16, 18)] == [2048, 1024]
    assert cached(11.25).config.n_cpu_moe == 41 and cached(21).config.n_cpu_moe < 20
    assert cached(11.25, host=20).plan.host_bytes <= 15 * GIB
    assert cached(32).config == config


@pytest.mark.parametrize("config", [EngineConfig(cached_experts=64), EngineConfig(n_cpu_moe=1, cached_experts=1)])
def test_a_cache_that_could_not_serve_a_pass_is_refused(small, config):
    with pytest.raises(BadInput, match="an expert cache needs"):
        gpu_floor(small, config)
