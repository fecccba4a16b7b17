"""The parts of the dumper that need no llama.cpp."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner
from small_sets import install, tree

from tapgate.model.errors import BadInput
from tapgate.refsets.steps import Step, check_order
from tapgate.tools.cli import main
from tapgate.tools.dump.dumper import Collector
from tapgate.tools.dump.script import Greedy
from tapgate.tools.dump.selection import parse_indices
from tapgate.tools.fixture import PRESETS

SPEC = PRESETS["tiny"].spec


def collector():
    return Collector(Step("trunk", 0, (1, 2), (0, 1), 2), SPEC, {"l_out-0"}, lambda name, tap: None, finite=True)


def rows():
    return np.zeros((2, SPEC.width), np.float32)


def test_an_ambiguous_tap_stops_the_dump():
    taking = collector()
    taking.offer("l_out-0", rows)
    with pytest.raises(BadInput, match="l_out-0 is ambiguous"):
        taking.offer("l_out-0", rows)


def test_missing_logits_stop_the_dump():
    taking = collector()
    taking.offer("h_nextn", rows)
    assert taking.kept == set()
    with pytest.raises(BadInput, match="gave no result_output"):
        _ = taking.logits


def test_a_tap_of_another_size_stops_the_dump():
    with pytest.raises(BadInput, match=r"should have the shape \[2, 256\]"):
        collector().offer("l_out-0", lambda: rows()[1])


@pytest.mark.parametrize(
    ("text", "indices"), [("0, 3-4,4", (0, 3, 4)), ("4-", (4, 5)), ("last", (5,)), ("last9", (0, 1, 2, 3, 4, 5))]
)
def test_lists_of_layers_and_steps(text, indices):
    assert parse_indices(text, 6, "step") == indices


@pytest.mark.parametrize("length", [1, 2, 3, 511, 1025, 5000])
def test_a_prompt_is_covered_by_at_least_two_chunks_of_bounded_size(length):
    steps = Greedy([1] * length, draft=True).steps
    check_order(steps)
    chunks = [step.rows for step in steps if step.graph == "trunk" and step.start < length]
    assert sum(chunks) == length and len(chunks) >= min(2, length) and max(chunks) <= 512


def test_steps_can_be_listed():
    result = CliRunner().invoke(main, ["dump", "--tokens", "1,2,3", "--steps", "last2", "--list-steps", "--json"])
    assert [step["tapped"] for step in json.loads(result.stdout)["steps"]] == [False] * 11 + [True] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dest set", "takes --replace"),
        ("--dest . --replace", "not a set's own files"),
        ("--dest set/manifest.json --replace", "is a file"),
        ("--dest set/ --replace --like set", "would be lost"),
        ("--dest=", "no destination"),
        ("--dest new --tokens 1,5000", "outside the vocabulary"),
        ("--dest new --prompt=", "prompt is empty"),
        ("--dest new --tokens 1,2,3 -c 4", "the steps take 8 positions"),
        ("--dest new --layers 5", "there is no layer 5"),
        ("--dest new --steps 3-1", "is empty"),
        ("--dest new --steps x", "not a step or a range"),
        ("--dest new --like set -p x", "leave out -p"),
        ("--dest new --pairing shifted", "--like"),
        ("--dest new --device cpu -ngl 9", "contradicts"),
        ("--dest new --device tpu", "unknown device"),
        ("--dest new --llama nowhere", "nowhere is not a folder"),
        ("--dest new --llama set", "has no shared libllama"),
        ("--dest new --dtype f32", "--dtype is for --engine transformers and mlx"),
        ("--dest new --engine mlx -ngl 0", "not for --engine mlx"),
    ],
)
def test_a_refusal_comes_before_the_work_and_changes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    install("set", None)
    before = tree(tmp_path)
    result = CliRunner().invoke(main, ["dump", *arguments.split()])
    assert (result.exit_code, tree(tmp_path)) == (2, before)
    assert cause in result.stderr and "llama.cpp (" not in result.stderr


def test_without_llama_cpp_the_exit_code_is_69(tmp_path):
    command = ["dump", "--dest", str(tmp_path / "set")]
    result = CliRunner().invoke(main, command, env={"LLAMA_CPP_LIB_PATH": str(tmp_path)})
    assert (result.exit_code, os.listdir(tmp_path)) == (69, [])
    assert "cannot load llama.cpp" in result.stderr
