"""`--llama DIR` on real builds: conda-forge's b9222, and those in llama-cpp-python 0.3.36 and 0.3.38."""

import os
import shutil
import signal

import numpy as np
import pytest
from foreign_runs import faults_in, report_of, tapgate, tokens
from llama_builds import llama_build

from tapgate.gates.judge.diagnose.signatures import KNOWN_FAULTS
from tapgate.model.file import open_model
from tapgate.refsets.defaults import MODEL
from tapgate.refsets.store.reader import open_set
from tapgate.tools.dump.catalog import all_taps
from tapgate.tools.dump.llama.build import compiled_shim, find_build
from tapgate.tools.dump.llama.naming import Namer
from tapgate.tools.dump.llama.shim import Command, Shim

SHORT = (*tokens(range(40, 58)), "-ub", 17, "-t", 1)  # a chunk of over 16 rows keeps only its last logits
B9222_BUGS = {
    "l2_norm_clamps": "q_conv_predelta-0",
    "draft_fed_before_the_final_norm": "mtp_h_input-4",
    "chain_fed_unnormed_output": "mtp_h_input-4",  # the same bug, in the draft's own output
}


def copy_of(name, folder, libraries="lib", headers="include"):
    """A build laid out in another way, with headers that may be changed."""
    build = find_build(llama_build(name))
    (folder / libraries).mkdir(parents=True, exist_ok=True)
    (folder / headers).mkdir(parents=True, exist_ok=True)
    for stem in ("llama", "ggml", "gguf"):
        for library in build.libraries.glob(f"lib{stem}*"):
            (folder / libraries / library.name).symlink_to(library)
        for header in (path for include in build.includes for path in include.glob(f"{stem}*.h")):
            shutil.copy(header, folder / headers)
    return folder


@pytest.mark.parametrize("name", ["0.3.36", "0.3.38"])
def test_a_right_build_passes_in_one_command(name):
    assert faults_in("--llama", llama_build(name), *SHORT) == []


def test_one_run_names_both_bugs_of_b9222():
    findings = report_of("--llama", llama_build("b9222"))["findings"]
    assert [(finding["tap"], finding["matches"]) for finding in findings] == [
        (tap, [KNOWN_FAULTS[fault].title]) for fault, tap in B9222_BUGS.items()
    ]


def test_b9222_passes_once_its_bugs_are_waived():
    waivers = [f"--waive={fault}" for fault in B9222_BUGS]
    assert tapgate("compare", "--llama", llama_build("b9222"), *SHORT, *waivers, "--no-blind-spots").exit_code == 0


@pytest.mark.parametrize(
    ("name", "tensor", "layer", "tap"),
    [
        ("0.3.36", "blk.3.attn_k_norm.weight", 3, "Kcur_normed-3"),
        ("0.3.38", "blk.1.ssm_norm.weight", 1, "final_output-1"),  # a tap that this build does not name
        ("b9222", "blk.4.nextn.shared_head_norm.weight", 4, "draft.h_nextn"),  # and one that it names otherwise
    ],
)
def test_a_misread_tensor_fails_at_its_op(misread, name, tensor, layer, tap):
    misread(MODEL, tensor, 1.01)
    own_bugs = B9222_BUGS.values() if name == "b9222" else ()
    found = faults_in("--llama", llama_build(name), *SHORT, "--layers", layer)
    assert [first for first in found if first not in own_bugs] == [tap]


def test_a_nan_is_a_verdict_in_compare(misread):
    misread(MODEL, "output_norm.weight", np.nan)
    assert report_of("--llama", llama_build("0.3.38"), *SHORT, "--layers", 3)["first_failure"]["tap"] == "h_nextn"


@pytest.mark.parametrize("name", ["b9222", "0.3.38"])
def test_other_builds_give_every_tap(tmp_path, name):
    result = tapgate("dump", "--llama", llama_build(name), "--dest", tmp_path / "set", *SHORT)
    assert result.exit_code == 0 and "spanned" not in result.stderr
    taps, spec = open_set(tmp_path / "set"), open_model(MODEL).spec
    assert any(step.graph == "trunk" and step.keep < step.rows for step in taps.steps)
    for index, step in enumerate(taps.steps):
        assert set(taps.names(index)) == set(all_taps(spec, step.graph))


def test_a_tap_that_the_build_does_not_name_is_spanned_with_a_note(monkeypatch):
    named = Namer.taps_of
    monkeypatch.setattr(Namer, "taps_of", lambda namer, node: () if node.stem == "beta_sigmoid" else named(namer, node))
    result = tapgate("compare", "--llama", llama_build("0.3.38"), "--no-blind-spots", *SHORT, "--layers", "0")
    assert result.exit_code == 0 and "spanned, because llama.cpp does not name them: beta_sigmoid\n" in result.stderr


def test_a_build_with_no_mtp_gives_the_trunk(tmp_path):
    """Under other names the fields keep their places, so the library still fits its header."""
    header = copy_of("0.3.38", tmp_path / "old") / "include" / "llama.h"
    header.write_text(header.read_text().replace(" ctx_type;", " unused;").replace(" n_rs_seq;", " unused_too;"))
    result = tapgate("dump", "--llama", tmp_path / "old", "--dest", tmp_path / "set", *SHORT, "--layers", 0)
    assert result.exit_code == 0, result.output
    assert "does not run the MTP layer" in result.stderr
    steps = open_set(tmp_path / "set").steps
    assert [(step.graph, step.keep) for step in steps] == [("trunk", rows) for rows in (17, 1, 1, 0, 2, 1)]
    assert faults_in(tmp_path / "set") == []


def test_a_build_folder_finds_its_headers_through_cmake_and_its_shim_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    copy_of("0.3.38", tmp_path, libraries="out, é/bin", headers="my source/include")
    folder = tmp_path / "out, é"
    assert "has no llama.h" in tapgate("compare", "--llama", folder).stderr
    (folder / "CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={tmp_path / 'my source'}\n")
    assert find_build(folder) == find_build(folder / "bin")
    assert tapgate("dump", "--llama", folder, "--dest", tmp_path / "set", *SHORT, "--layers", 0).exit_code == 0

    monkeypatch.setenv("CC", "no-such-compiler")
    assert os.listdir(tmp_path / "cache" / "tapgate") == [compiled_shim(find_build(folder)).name]
    header = tmp_path / "my source" / "include" / "llama.h"
    header.write_text(header.read_text() + "#error a newer header\n")
    result = tapgate("compare", "--llama", folder)
    assert result.exit_code == 69 and "needs a C compiler" in result.stderr
    result = tapgate("compare", "--llama", folder, CC=None)
    assert result.exit_code == 2 and "cannot compile" in result.stderr and "a newer header" in result.stderr


def test_the_dump_extra_may_be_0_3_38(tmp_path, monkeypatch):
    site = copy_of("0.3.38", tmp_path / "site", libraries="llama_cpp/lib")
    (site / "llama_cpp_python-0.3.38.dist-info").mkdir()
    (site / "llama_cpp_python-0.3.38.dist-info" / "METADATA").write_text("Name: llama_cpp_python\nVersion: 0.3.38\n")
    monkeypatch.syspath_prepend(site)
    assert tapgate("dump", "--dest", tmp_path / "set", *SHORT, "--layers", 0).exit_code == 0
    assert open_set(tmp_path / "set").info.producer.build.startswith("llama-cpp-python 0.3.38, ggml 1.0.0")


def test_llama_cpp_lib_path_selects_the_libraries(tmp_path):
    libraries = find_build(llama_build("b9222")).libraries
    result = tapgate("dump", "--dest", tmp_path / "set", *SHORT, "--layers", 0, LLAMA_CPP_LIB_PATH=str(libraries))
    assert result.exit_code == 0 and open_set(tmp_path / "set").info.producer.build.startswith("ggml 0.12.0")


def test_a_crash_inside_llama_cpp_is_an_error_that_names_the_step(tmp_path, monkeypatch):
    send = Shim.send

    def crash_in_decode(shim, command, *arguments):
        if command == Command.READ:
            shim._process.send_signal(signal.SIGKILL)
            shim._process.wait()
        send(shim, command, *arguments)

    monkeypatch.setattr(Shim, "send", crash_in_decode)
    result = tapgate("dump", "--llama", llama_build("0.3.38"), "--dest", tmp_path / "set", *SHORT)
    assert (result.exit_code, os.listdir(tmp_path)) == (2, [])
    assert "step 0 (trunk, positions 0-16): llama.cpp stopped (Killed" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "nothing to judge"),
        (("taps", "--llama", "."), "already recorded"),
        (("taps", "-p", "x"), "already recorded"),
    ],
)
def test_compare_takes_taps_or_an_engine(arguments, cause):
    result = tapgate("compare", *arguments)
    assert result.exit_code == 2 and cause in result.stderr
