"""Programs and files of release 9a97415 keep working."""

import importlib
import json
import pkgutil
import sys
from pathlib import Path

import pytest
import torch
from ci_support import History
from click.testing import CliRunner

from tapgate.gates import assert_taps
from tapgate.gates.verdict import Clause
from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli import main

HERE = Path(__file__).parent
IDENTITY = "43146635454ac2c42f0b8a91f7360e2aee52117e5ad86dcb2f03a0d88f593d56"
GROUPED = {"value_heads": "grouped"}


def tapgate(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture
def example(monkeypatch):
    """Today's examples have the same module names, so neither set may stay imported."""
    pytest.importorskip("transformers")
    names = [path.stem for path in (HERE / "examples").glob("*.py")]
    monkeypatch.syspath_prepend(HERE / "examples")
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield importlib.import_module
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "name",
    [
        "gates:assert_taps",
        "gates.mutants.catalogue:MUTANTS",
        "gates.mutants.gate:try_mutants",
        "gates.mutants.models:embedded",
        "gates.mutants.mutant:Plant",
        "gates.mutants.mutant:wrapping",
        "gates.mutants.plants:loading_rows",
        "gates.request:Request",
        "model.device:select_device",
        "model.file:ModelFile",
        "model.file:open_model",
        "model.spec:Spec",
        "refsets:Recorder",
        "refsets.defaults:MODEL",
        "tools.cards.plugin",
        "tools.cli:main",
        "tools.compile_check",
        "tools.false_alarms:clauses_by_prompt",
        "tools.fixture:tiny_model",
    ],
)
def test_documented_import(name):
    assert pkgutil.resolve_name(f"tapgate.{name}")


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_hook_example(example, precision):
    hooked = example("hook_transformers")
    assert assert_taps(hooked.record(precision), MODEL, names=hooked.ORDERS).passed


def test_rollback_example(example):
    recorded = example("record_rollbacks")
    assert assert_taps(recorded.record(), MODEL, names=recorded.ORDERS).passed


def test_recorder_and_assert_taps_take_their_arguments():
    recorder = Recorder("f32", "f32", "f16", "zero-row", "mine")
    with recorder.step([1, 2], graph="trunk", slot=0, start=None, keep=None, chained=False, precision=None):
        recorder.tap("attn_norm-0", torch.ones(2, 256))
    recorder.keep(2, slot=0)
    options = {"precision": "f32", "state": "f32", "kv": "f16", "pairing": "zero-row", "refset": None, "names": None}
    with pytest.raises(AssertionError, match="attn_norm-0"):
        assert_taps(recorder, MODEL, device="cpu", **options)


def test_not_run_takes_needs_card():
    assert Clause.not_run("graphs", "no GPU", needs_card=True).needs_card


def test_dumped_set_opens_whole():
    code, verified = tapgate("verify", HERE / "dumped-set")
    assert (code, verified["identity"]) == (0, "9fc012a5d3efc024b9afd28977716a5b9288ab20259d78581e4c26020dc5ee38")
    code, report = tapgate("compare", HERE / "dumped-set", "--refset", HERE / "dumped-set", "--device", "cpu")
    assert (code, report["verdict"], report["first_failure"]) == (0, "pass", None)
    assert report["provenance"]["model"]["identity"] == IDENTITY
    assert {"name", "verdict", "gate", "detail", "failure", "needs_card"} <= report["clauses"][0].keys()


def test_recorded_set_opens_whole():
    assert tapgate("verify", HERE / "recorded-set")[0] == 0
    assert assert_taps(HERE / "recorded-set", MODEL, names=GROUPED).passed


def test_evidence_record_still_speaks_for_its_gates(tmp_path, monkeypatch):
    history = History(tmp_path)
    monkeypatch.chdir(tmp_path)

    def states(kernel):
        history.write({"kernels/norm.py": kernel})
        findings = tapgate("evidence", "check", HERE / "record.json")[1]["findings"]
        return {findings[gate]["state"] for gate in ("taps", "schedule", "sampling", "placement", "mutants")}

    assert (states("x = 2\n"), states("x = 3\n")) == ({"pass"}, {"missing"})


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (
            "gate",
            "-m --model -md --model-draft -hf --hf-repo --refset --checkpoint --device --demand-card -c "
            "--ctx-size -np --parallel --mtp --room --host-room -ncmoe --n-cpu-moe --seed --wait --time-limit "
            "--evidence --json --junit --html",
        ),
        (
            "compare",
            "-m --model -md --model-draft -hf --hf-repo --refset --precision --state-precision --kv-precision "
            "--pairing --names --blind-spots --no-blind-spots --device --json --junit --html",
        ),
        (
            "dump",
            "-m --model -md --model-draft -hf --hf-repo --dest --replace -p --prompt -f --file --tokens -ub "
            "--chunk --like --names --pairing --layers --steps --list-steps -c --ctx-size --device -ngl "
            "--n-gpu-layers -ncmoe --n-cpu-moe -fa --flash-attn -t --threads --json",
        ),
        ("verify", "-m --model -md --model-draft --json"),
        ("check", "-hf --hf-repo --json"),
        (
            "plan",
            "-m --model -md --model-draft -hf --hf-repo --device -c --ctx-size -np --parallel --mtp --room "
            "--host-room -ncmoe --n-cpu-moe --json",
        ),
        (
            "generate",
            "-m --model -md --model-draft -hf --hf-repo -p --prompt -f --file --tokens --chat -n --n-predict "
            "--ignore-eos --mtp -c --ctx-size -np --parallel --temp --top-k --top-p --min-p --repeat-penalty "
            "--frequency-penalty --presence-penalty --repeat-last-n -s --seed --room --host-room -ncmoe "
            "--n-cpu-moe --device --json",
        ),
        (
            "bench",
            "-m --model -md --model-draft -hf --hf-repo --device -d --contexts --mtp --prefill -np --parallel -n "
            "--n-gen -r --repetitions -p --prompt -f --file --tokens --room --host-room -ncmoe --n-cpu-moe "
            "--profile --types --llama --llama-contexts --llama-mtp --chart --save --json",
        ),
        ("fixture", "--preset --layers --experts --vocab --type --outliers --yarn --no-mtp -s --seed --replace --json"),
    ],
)
def test_flags_remain(command, flags):
    offered = {name for param in main.get_command(None, command).params for name in param.opts + param.secondary_opts}
    assert set(flags.split()) - offered == set()
