"""Dumps from the real libllama."""

import os
import signal

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from foreign_runs import recorded
from gguf import GGUFReader
from gguf_edits import fuse_all
from llama_builds import editable
from small_sets import tree

from tapgate.gates.judge import Judge, Run
from tapgate.gates.oracle.error.precision import LLAMA_CPP
from tapgate.model.file import open_model
from tapgate.refsets import defaults
from tapgate.refsets.store.reader import open_set
from tapgate.tools.cli import main
from tapgate.tools.dump.catalog import all_taps
from tapgate.tools.dump.dumper import Collector
from tapgate.tools.fixture import tiny_model

pytest.importorskip("llama_cpp")

PROMPT = ("--tokens", ",".join(map(str, range(40, 70))))


def run(dest, *arguments):
    return CliRunner().invoke(main, ["dump", "--dest", str(dest), "-t", "1", "--device", "cpu", *map(str, arguments)])


def dumped(dest, *arguments):
    result = run(dest, *arguments)
    assert result.exit_code == 0, result.output
    return open_set(dest)


def assert_same_taps(part, whole):
    assert [(step.tokens, step.positions) for step in part.steps] == [(s.tokens, s.positions) for s in whole.steps]
    for index in range(len(part.steps)):
        for name in part.names(index):
            assert torch.equal(part.read(index, name), whole.read(index, name)), (index, name)


def assert_explained(taps, path=defaults.MODEL):
    """Every tap follows from what the set stores, so the oracle takes none on trust."""
    (outcome,) = Judge(open_model(path)).judge(Run(taps, LLAMA_CPP, pairing=taps.info.pairing, spans=False))
    assert (outcome.clause("explained").verdict, outcome.failure, list(outcome.unjudged)) == ("pass", None, [])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return dumped(tmp_path_factory.mktemp("whole") / "set", *PROMPT, "--chunk", 10)


def test_a_set_covers_every_kind_of_step_and_says_how_it_was_made(whole):
    assert [step.rows for step in whole.steps if step.graph == "trunk"] == [10, 10, 10, 1, 4, 1]
    proposals = [step for step in whole.steps if not step.keep]
    verified = next(step for step in whole.steps if step.rows == 4)
    assert [step.chained for step in proposals] == [False, True, True]
    assert tuple(step.tokens[0] for step in proposals) == verified.tokens[:3]
    assert_explained(whole)
    assert whole.info.model == open_model(defaults.MODEL).identity()
    assert (whole.info.producer.backend, whole.info.producer.settings["flash_attention"]) == ("cpu", False)


def test_repeated_and_missing_node_names_are_told_apart(whole):
    for index, prefix, layer in ((2, "", 3), (3, "mtp_", 4)):
        projected, normed, rotated = (
            whole.read(index, f"{prefix}{stem}-{layer}").view(10, 2, 256)
            for stem in ("Kcur_proj", "Kcur_normed", "Kcur")
        )
        gain = normed / torch.nn.functional.rms_norm(projected, [256], eps=1e-6)
        torch.testing.assert_close(gain, gain[:1, :1].expand_as(gain))
        assert torch.equal(rotated[..., 64:], normed[..., 64:]) and not torch.equal(rotated, normed)


def test_the_embedded_set_is_what_a_dump_gives(tmp_path):
    """Another CPU can flip 8-bit codes, so only the first layer's first ops are held closely."""
    embedded, again = open_set(defaults.REFSET), dumped(tmp_path / "set", "--like", defaults.REFSET)
    assert again.steps == embedded.steps
    for index in range(len(embedded.steps)):
        assert set(again.names(index)) == set(embedded.names(index))
    for name, tolerance in (("attn_norm-0", 1e-5), ("new_state-0", 1e-2), ("h_nextn", 0.2)):
        assert (again.read(2, name) - embedded.read(2, name)).norm() < tolerance * embedded.read(2, name).norm()


def test_some_layers_keep_their_inputs(tmp_path, whole):
    part = dumped(tmp_path / "set", *PROMPT, "--chunk", 10, "--layers", "2")
    assert_same_taps(part, whole)
    assert_explained(part)
    assert part.info.layers == (2,)
    others = {name for name in part.names(0) if not name.endswith("-2")}
    assert others == {"model.input_embed", "l_out-1", "l_out-3", "h_nextn", "result_output"}
    assert not any(step.tapped or part.names(i) for i, step in enumerate(part.steps) if step.graph == "draft")


def test_some_steps_keep_the_history_that_they_need(tmp_path, whole):
    part = dumped(tmp_path / "set", *PROMPT, "--chunk", 10, "--steps", "4,5,10")
    assert_same_taps(part, whole)
    states = {f"{stem}-{layer}" for stem in ("new_state", "conv_state_last") for layer in range(3)}
    assert set(part.names(0)) == {"Kcur-3", "Vcur-3"}
    assert set(part.names(2)) == {"Kcur-3", "Vcur-3", "h_nextn"} | states
    assert set(part.names(3)) == {"mtp_Kcur-4", "mtp_Vcur-4"}
    assert set(part.names(4)) == set(whole.names(4))
    assert set(part.names(9)) == {"mtp_Kcur-4", "mtp_Vcur-4", "draft.h_nextn"}
    assert not part.names(11)
    assert_explained(part)


@pytest.mark.parametrize(
    "shape", [{"experts": 0, "tied": True}, {"has_draft": False}, {"value_heads": 6, "experts_used": 1, "types": "F16"}]
)
def test_other_models_give_all_of_their_taps(tmp_path, shape):
    model = tiny_model(tmp_path / "model.gguf", **shape)
    result = run(tmp_path / "set", "-m", model.path, "--tokens", "7", "-fa", "on")
    assert ("the draft is not dumped" in result.stderr) == (not model.spec.has_draft)
    taps = open_set(tmp_path / "set", model.identity())
    assert any(step.graph == "draft" for step in taps.steps) == model.spec.has_draft
    for index, step in enumerate(taps.steps):
        assert set(taps.names(index)) == set(all_taps(model.spec, step.graph))


def test_a_draft_from_its_own_file_is_the_one_dumped(tmp_path):
    trunk, other = tiny_model(tmp_path / "trunk.gguf", has_draft=False), tiny_model(tmp_path / "draft.gguf", seed=1)
    both = dumped(tmp_path / "both", "-m", trunk.path, "-md", other.path, *PROMPT)
    assert both.info.model == open_model(trunk.path, other.path).identity()
    for alone, index, name in ((trunk, 0, "h_nextn"), (other, 1, "mtp_enorm-2")):
        taps = dumped(tmp_path / name, "-m", alone.path, *PROMPT)
        assert torch.equal(both.read(index, name), taps.read(index, name))


def test_fused_tensors_give_the_same_taps(tmp_path):
    file = editable(tiny_model(tmp_path / "plain.gguf", types="F32").path)
    fuse_all(file)
    file.write(tmp_path / "fused.gguf")
    plain, fused = (dumped(tmp_path / name, "-m", tmp_path / f"{name}.gguf", *PROMPT) for name in ("plain", "fused"))
    for index in range(4):
        assert set(fused.names(index)) == set(plain.names(index))
        for name in plain.names(index):
            torch.testing.assert_close(fused.read(index, name), plain.read(index, name), rtol=1e-3, atol=1e-3)


def test_like_follows_slots_rollbacks_and_restarts(tmp_path):
    steps = [
        ([1, 2, 3], {"slot": 7}),
        ([9, 8], {"slot": 2}),
        ([4, 5, 6, 7], {"slot": 7, "keep": 1}),
        ([8, 9], {"slot": 2, "keep": 0}),
        ([5, 6], {"slot": 7, "keep": 0}),
        ([10], {"slot": 7}),
        ([10], {"slot": 2}),
        ([1, 2, 3], {"slot": 2, "start": 0}),
        ([4, 10], {"slot": 2}),
    ]
    model = tiny_model(tmp_path / "model.gguf", types="F32")
    recorder = recorded(tmp_path / "taps", steps)
    taps = dumped(tmp_path / "set", "-m", model.path, "--like", tmp_path / "taps")
    assert taps.steps == recorder.steps
    assert_explained(taps, model.path)
    assert torch.equal(taps.read(6, "state_predelta-0"), taps.read(1, "new_state-0"))
    assert torch.equal(taps.read(7, "h_nextn"), taps.read(0, "h_nextn"))
    for name in ("new_state-0", "conv_state_last-0"):  # the same five tokens, with and without detours
        torch.testing.assert_close(taps.read(5, name), taps.read(8, name), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(taps.read(5, "attn_pregate-1")[0], taps.read(8, "attn_pregate-1")[1], rtol=0, atol=2e-2)


@pytest.mark.parametrize("pairing", ["zero-row", "shifted"])
def test_like_feeds_the_draft_by_the_declared_pairing(tmp_path, pairing):
    draft = {"graph": "draft"}
    drafted = [2, 3, 4] if pairing == "shifted" else [1, 2, 3]
    steps = [([1, 2, 3], {}), (drafted, draft | {"keep": 2}), ([5], draft | {"chained": True})]
    recorded(tmp_path / "taps", steps, pairing)
    taps = dumped(tmp_path / "set", "--like", tmp_path / "taps")
    hidden = taps.read(0, "h_nextn")
    fed = hidden if pairing == "shifted" else torch.cat([torch.zeros(1, 256), hidden[:2]])
    assert taps.info.pairing == pairing
    assert_explained(taps)
    assert torch.equal(taps.read(1, "mtp_h_input-4"), fed)
    assert torch.equal(taps.read(2, "mtp_h_input-4"), taps.read(1, "draft.h_nextn")[1:2])


def test_like_refuses_a_draft_row_that_no_trunk_row_feeds(tmp_path):
    recorded(tmp_path / "taps", [([1], {}), ([1, 2, 3], {"graph": "draft"})])
    result = run(tmp_path / "set", "--like", tmp_path / "taps")
    assert result.exit_code == 2 and "hidden row 1" in result.stderr


def test_like_refuses_a_step_that_resumes_from_a_prefix(tmp_path):
    recorded(tmp_path / "taps", [([1, 2, 3], {}), ([4], {"slot": 1, "start": 2, "prefix_from": 0})])
    result = run(tmp_path / "set", "--like", tmp_path / "taps")
    assert result.exit_code == 2 and "step 1 (trunk, position 2, slot 1) resumes from a cached prefix" in result.stderr


def test_a_non_finite_tap_stops_the_dump_and_the_old_set_stays(tmp_path):
    path = tiny_model(tmp_path / "model.gguf").path
    dumped(tmp_path / "sets" / "set", "-m", path, *PROMPT)
    before = tree(tmp_path / "sets")
    next(t for t in GGUFReader(path, "r+").tensors if t.name == "blk.1.attn_k_norm.weight").data[3] = np.nan
    result = run(tmp_path / "sets" / "set", "-m", path, *PROMPT, "--replace")
    assert (result.exit_code, tree(tmp_path / "sets")) == (2, before)
    assert "step 0 (trunk, positions 0-15): the tap Kcur_normed-1 is not finite: nan at [0, 3]" in result.stderr


def test_ctrl_c_inside_llama_cpp_ends_the_dump_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Collector, "offer", lambda self, name, read: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert (run(tmp_path / "set", *PROMPT).exit_code, os.listdir(tmp_path)) == (130, [])
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_gpu_that_llama_cpp_lacks_is_exit_69(tmp_path):
    result = run(tmp_path / "set", "--device", "cuda:99")
    assert result.exit_code == 69 and "no GPU" in result.stderr
