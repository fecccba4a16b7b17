import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapgate.model.device import INTERPRETER, Device
from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.memory import available as rooms
from tapgate.model.memory.placement import MemoryBudget, UnderFloor, card_floor, card_need, fit, host_floor, place
from tapgate.tools.fixture import tiny_model

GIB = 1 << 30
SETUPS = st.builds(EngineConfig, st.integers(1, 300_000) | st.integers(1, 600), st.integers(1, 9), st.integers(0, 7))
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@seeded
@given(SETUPS, st.sampled_from(["ctx", "slots", "depth"]), st.integers(1, 5000), st.integers(0, 4 << 20))
def test_floors_never_fall(small, setup, axis, growth, spare):
    larger = replace(setup, **{axis: getattr(setup, axis) + (growth if axis == "ctx" else 1)})
    room = card_floor(small, setup) + spare
    assert card_floor(small, larger) >= card_floor(small, setup)
    assert host_floor(small, larger, room) >= host_floor(small, setup, room)


@seeded
@given(SETUPS, st.integers(0, 2 << 20) | st.integers(0, 300 << 20), st.integers(0, 1 << 20), st.integers(0, 1 << 20))
def test_a_placement_fits_its_rooms_and_keeps_what_was_asked(small, setup, spare, host_spare, reserve):
    room = card_floor(small, setup) + spare
    host_room = host_floor(small, setup, room) + host_spare
    placed = fit(small, setup, MemoryBudget(room + reserve, host_room), reserve)
    assert card_need(placed.plan) <= room and placed.plan.host_bytes <= host_room
    assert replace(placed.setup, chunk=setup.chunk, n_cpu_moe=0) == setup
    assert (placed.setup.n_cpu_moe == 0) == (room >= card_floor(small, setup, 0))
    assert (placed.notice is None) == (placed.setup.n_cpu_moe == 0 and placed.setup.prefill_rows == setup.prefill_rows)


def remedied(setup, limits, remedy):
    flags = {flag: int(value) for flag, value in re.findall(r"(-[-a-z]+) (\d+)", remedy)}
    assert flags
    names = {"-c": "ctx", "--parallel": "slots", "--mtp": "depth"}
    rest = {flag[2:].replace("-", "_"): value for flag, value in flags.items() if flag not in names}
    return replace(setup, **{names[f]: value for f, value in flags.items() if f in names}), replace(limits, **rest)


@seeded
@given(SETUPS, st.floats(0, 1), st.none() | st.integers(0, 2 << 20), st.none() | st.integers(0, 4))
def test_all_that_a_refusal_offers_fits(small, setup, share, host_room, n_cpu_moe):
    floor = card_floor(small, setup, n_cpu_moe)
    limits = MemoryBudget(min(floor - 1, int(floor * share**0.1)), host_room, n_cpu_moe)
    with pytest.raises(UnderFloor) as refusal:
        fit(small, setup, limits)
    assert f"({floor} bytes)" in str(refusal.value)
    for remedy in str(refusal.value).partition("What would fit: ")[2].split("; "):
        fit(small, *remedied(setup, limits, remedy))


def test_less_room_offloads_more_of_the_full_model(full_size_path):
    model = open_model(full_size_path)
    placed = [fit(model, EngineConfig(depth=3), MemoryBudget(size * GIB)) for size in (32, 24, 16, 12, 8)]
    offloads = [each.setup.n_cpu_moe for each in placed]
    assert offloads[0] == offloads[1] == 0 < offloads[2] < offloads[3] < offloads[4]
    assert placed[0].setup.chunk == 4096 and all(each.setup.chunk >= 1024 for each in placed)


def test_offload_by_hand_is_kept_and_stops_at_the_last_block(small):
    counts = [fit(small, EngineConfig(depth=1), MemoryBudget(n_cpu_moe=n)).setup.n_cpu_moe for n in (0, 1, 999)]
    assert counts == [0, 1, small.spec.layers + 1]
    with pytest.raises(UnderFloor, match="What would fit: --n-cpu-moe 2"):
        fit(small, EngineConfig(), MemoryBudget(card_floor(small, EngineConfig()), n_cpu_moe=0))


def test_a_dense_model_has_nothing_to_offload(tmp_path):
    dense = tiny_model(tmp_path / "dense.gguf", experts=0)
    assert (
        fit(dense, EngineConfig(), MemoryBudget(card_floor(dense, EngineConfig()), 0, n_cpu_moe=5)).plan.host_bytes == 0
    )


def test_the_machine_sets_the_rooms_that_are_not_given(small, monkeypatch):
    card, floor = Device("cuda:0", "a GPU"), card_floor(small, EngineConfig())
    monkeypatch.setattr(rooms, "card_room", lambda device: floor)
    assert place(small, EngineConfig(), MemoryBudget(), card).setup.n_cpu_moe == 2
    assert place(small, EngineConfig(), MemoryBudget(room=80 * GIB), card).room == floor
    monkeypatch.setattr(rooms, "host_room", lambda: 1000)
    with pytest.raises(UnderFloor, match="host floor"):
        place(small, EngineConfig(), MemoryBudget(), card)
    with pytest.raises(BadInput, match="on the CPU"):
        place(small, EngineConfig(), MemoryBudget(), INTERPRETER)
