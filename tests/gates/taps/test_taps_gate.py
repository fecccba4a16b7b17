"""The taps gate from end to end, on small models."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from mutant_coverage import without_a_mutant

from tapgate.gates.judge import Judge
from tapgate.gates.mutants.inject import wrap_method
from tapgate.gates.mutants.tap_sensitivity import stray_value
from tapgate.gates.request import Request
from tapgate.gates.taps import bitwise, clauses, gate, replay, scenarios, suite
from tapgate.gates.taps.scenarios import Scenario, StepWriter
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.tile_edges import TileEdges
from tapgate.model.taps.stepper import Tapper
from tapgate.refsets.defaults import REFSET
from tapgate.refsets.source import Info, MemoryTaps
from tapgate.refsets.steps import Step
from tapgate.refsets.store.reader import open_set
from tapgate.tools.cli import main
from tapgate.tools.fixture import tiny_model

SMALL = {"width": 64, "vocab": 288, "head_dim": 32, "rope_dims": 16, "delta_dim": 32, "types": "Q8_0"}
EDGES = TileEdges(decode_rows=2, prefill_rows=4, expert_rows=2, query_rows=2, positions=(8, 16), delta_rows=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("taps") / "m.gguf", expert_width=32, ffn_width=32, **SMALL)


@pytest.fixture(scope="module")
def engine(model, device):
    with closing(Engine(model, EngineConfig(ctx=32, slots=2, depth=3, chunk=4), device)) as engine:
        yield engine


def judged(model, taps):
    return Judge(model).judge(clauses.engine_run(model.spec, taps))[0]


def test_a_file_with_no_draft_and_no_set_has_its_trunk_gated(tmp_path, device, monkeypatch):
    monkeypatch.setattr(suite, "tile_edges", lambda spec: EDGES)
    dense = tiny_model(tmp_path / "m.gguf", experts=0, has_draft=False, outliers=True, ffn_width=32, **SMALL)
    result = gate.run(Request(dense, device, ctx=40, parallel=1))
    verdicts = {clause.name: clause.verdict for clause in result.clauses if not clause.needs_card}
    skipped = {gate.EXPLAINED, gate.HELD, "store_only_walk_equals_full_walk"}
    assert result.passed
    assert not without_a_mutant(result)
    assert {name for name, verdict in verdicts.items() if verdict == "not_run"} == skipped
    assert any("the draft was not" in notice for notice in result.notices)
    assert any("not to llama.cpp" in notice for notice in result.notices)
    json.dumps(result.data)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--refset", str(REFSET)], "another model"), (["--gpu-memory", "1000"], "floor"), (["--mtp", "9"], "8")],
)
def test_bad_input_is_refused_before_any_work(model, flags, cause):
    result = CliRunner().invoke(main, ["gate", "taps", "-m", str(model.path), *flags])
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "loading" not in result.stderr


def test_a_long_run_is_judged_from_its_history_and_may_spill_to_files(model, engine, monkeypatch):
    monkeypatch.setattr(replay, "MEMORY_BYTES", 1000)
    steps = scenarios.at_the_end_of(StepWriter(model.spec, slot=1), EDGES, 13)
    taps = replay.replay(engine, Scenario("long", steps, layers=(1, 2)))
    assert not steps[0].tapped and steps[0].rows > engine.config.chunk < steps[2].rows
    assert set(taps.names(0)) == {"Kcur-1", "Vcur-1", "h_nextn"}
    assert clauses.every_tap_fits("long", judged(model, taps)).verdict == "pass"

    taps.taps[0]["Vcur-1"] = taps.read(0, "Vcur-1").roll(1, 0)
    assert judged(model, taps).failure.tap == "attn_pregate-1"
    del taps.taps[0]["Vcur-1"]
    assert "could not be judged" in clauses.every_tap_fits("long", judged(model, taps)).failure.message
    del taps.taps[2]["attn_norm-1"]
    assert "missing" in judged(model, taps).failure.message


def test_a_set_may_drop_a_whole_step_and_take_its_rows_again(model, device):
    """llama.cpp rolls qwen3next back like this."""
    writer = StepWriter(model.spec)
    writer.prefill(2)
    dropped = Step("trunk", 0, (7, 8), (2, 3), keep=0)
    writer.decode()
    reference = MemoryTaps(Info(pairing="zero-row"))
    reference.steps = [*writer.steps[:2], dropped, *writer.steps[2:]]
    reference.steps = [Step(s.graph, s.slot, s.tokens, s.positions, s.keep) for s in reference.steps]
    scenario = suite.scenarios_of_set(reference)[suite.EXACT]
    with closing(suite.load(Request(model, device), [scenario])) as engine:
        assert clauses.every_tap_fits("again", judged(model, replay.replay(engine, scenario))).verdict == "pass"


def test_the_decode_bound_fails_on_an_error_of_its_own_size(model, engine):
    writer = StepWriter(model.spec, draft=False)
    writer.decode()
    taps = replay.replay(engine, Scenario("a row", writer.steps))
    with stray_value("ffn_out-1", 1e-4)():
        failure = clauses.decode_is_within_its_bound(model.spec, [(taps, judged(model, taps))]).failure
    assert failure.tap == "ffn_out-1"
    assert 1e-5 < failure.error < 1e-4


def test_graph_clause_sees_a_replay_that_differs(engine, monkeypatch):
    """The graph path is made to differ from outside, so that the clause's own logic is tested without a GPU."""

    def trunk(original, tapper, slot, tokens, path, **options):
        taps = original(tapper, slot, tokens, "decode", **options)
        return taps | {"h_nextn": taps["h_nextn"] * (1 + 2**-23)} if path == "graph" else taps

    monkeypatch.setattr(engine, "draft", None)
    monkeypatch.setattr(engine.caches, "keys", {1: engine.caches.keys[1]})
    harness = bitwise.BitwiseHarness(engine)
    monkeypatch.setattr(engine, "device", replace(engine.device, name="cuda:0"))
    with wrap_method(Tapper, "trunk", trunk)():
        assert bitwise.graph_equals_eager(harness).failure.tap == "h_nextn"


def test_a_value_that_is_never_written_is_not_equal_to_itself():
    taps = {"l_out-0": torch.tensor([[torch.nan]])}
    assert "not finite" in bitwise._same("same", [(taps, taps)], "taps", "again").failure.message


def test_live_dumps_raise_no_alarm_and_a_fault_raises_one(model, device, tmp_path):
    pytest.importorskip("llama_cpp")
    flags = ["--tokens", "5,9,200,31,7", "--layers", "1,2", "--steps", "2-", "-t", "1", "--dest", str(tmp_path / "set")]
    assert CliRunner().invoke(main, ["dump", "-m", str(model.path), *flags]).exit_code == 0
    reference = open_set(tmp_path / "set", model.identity())
    clean = gate.gate_set(Request(model, device), reference)
    assert [clause.verdict for clause in clean] == ["pass"] * 4

    def trunk(original, tapper, slot, tokens, path, inputs=None, **options):
        return original(tapper, slot, tokens, path, {n: x.flip(-1) for n, x in inputs.items()}, **options)

    reference.steps = reference.steps[:4]
    steps = scenarios.steps_of_set(reference)
    with closing(Engine(model, EngineConfig(ctx=8, depth=1), device)) as engine, wrap_method(Tapper, "trunk", trunk)():
        forced = replay.replay(engine, Scenario("forced", steps, (1, 2), reference))
    (held,) = Judge(model).judge(clauses.held_to_set(model.spec, forced, reference))
    assert held.failure.tap == "attn_norm-1"


def test_a_set_of_some_layers_may_be_longer_than_the_gates_own_runs(model, device, tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setattr(suite, "tile_edges", lambda spec: EDGES)
    flags = ["--tokens", ",".join(map(str, range(1, 51))), "--layers", "1", "--steps", "last9", "-t", "1"]
    assert CliRunner().invoke(main, ["dump", "-m", str(model.path), *flags, "--dest", str(tmp_path)]).exit_code == 0
    result = gate.run(Request(model, device, tmp_path, ctx=24))
    assert result.passed
    assert {clause.name: clause.verdict for clause in result.clauses}[gate.HELD] == "pass"


@pytest.mark.needs_gpu
def test_the_embedded_model_passes_every_clause_on_a_gpu():
    result = CliRunner().invoke(main, ["gate", "taps", "--require-gpu", "--json"])
    assert {clause["verdict"] for clause in json.loads(result.stdout)["clauses"]} == {"pass"}
