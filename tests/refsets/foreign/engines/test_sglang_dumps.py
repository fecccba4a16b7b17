"""SGLang's own two dumper modules write these files, from a stand-in engine that has SGLang's module names.

The modules are read from SGLang's wheel: `pip download --no-deps sglang==0.5.23 -d DIR`, and set TAPGATE_SGLANG to DIR.
"""

import ast
import json
import os
import re
import shutil
import sys
import types
import zipfile
from pathlib import Path

import pytest
import serving_engine
import torch
from click.testing import CliRunner
from serving_engine import PASSES, Rows, inject_fault, serve

from tapgate.gates.compare import compare
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.engines.presets import PRESETS
from tapgate.refsets.foreign.open import input_files, open_taps
from tapgate.tools.cli import main

WHEELS = sorted(Path(os.environ["TAPGATE_SGLANG"]).glob("sglang-*.whl")) if "TAPGATE_SGLANG" in os.environ else []
pytestmark = pytest.mark.skipif(not WHEELS, reason="TAPGATE_SGLANG names no folder with SGLang's wheel")

QKVZ = "model.layers.0.linear_attn.in_proj_qkvz"


def source_of(name):
    with zipfile.ZipFile(WHEELS[-1]) as wheel:
        return wheel.read(f"sglang/srt/{name}.py").decode()


@pytest.fixture(scope="module")
def load():
    """Runs one of SGLang's modules. What it imports from the rest of SGLang, and zmq, are stand-ins."""
    imported = {
        "zmq": {},
        "sglang.srt": {"distributed": None},
        "sglang.srt.layers": {"dp_attention": None},
        "sglang.srt.utils": {"get_device": lambda: "cpu"},
        "sglang.srt.managers.io_struct": dict.fromkeys(["sock_recv", "sock_send", "wrap_as_pickle"]),
        "sglang.srt.runtime_context": dict.fromkeys(["get_parallel", "get_server_args", "get_serving"], lambda: None),
        "sglang.srt.layers.logits_processor": {"LogitsProcessorOutput": serving_engine.LogitsProcessorOutput},
        "sglang.srt.model_executor.forward_batch_info": {
            "ForwardBatch": serving_engine.ForwardBatch,
            "PPProxyTensors": (),
        },
        "sglang.srt.layers.layer_boundary.output": {"UnreducedOutput": ()},
        "sglang.srt.layers.layer_boundary.residual.stream": {"OwedOutput": ()},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, contents in ({"sglang": {}} | imported).items():
            patch.setitem(sys.modules, name, types.ModuleType(name))
            vars(sys.modules[name]).update(contents)

        def run(name, rank):
            patch.setitem(sys.modules, f"{name}_{rank}", module := types.ModuleType(f"{name}_{rank}"))
            exec(source_of(f"debug_utils/{name}"), vars(module))
            return module

        yield run


@pytest.fixture(scope="module")
def dump(load, served):
    def tensor_dump(folder, rank, layers=None, **_):
        module = load("tensor_dump_forward_hook", rank.index)
        module.register_forward_hook_for_model(rank.trunk, folder, layers, rank.size, rank.index, 0)

    def dumper(folder, rank, filter=None, **_):
        module = load("dumper", rank.index)
        module._get_rank = lambda: rank.index
        module.get_parallel = lambda: types.SimpleNamespace(tp_rank=rank.index, tp_size=rank.size)
        settings = {"enable": True, "non_intrusive_mode": "all", "enable_output_console": False, "filter": filter}
        module.dumper.configure(dir=str(folder), exp_name="run", **settings)
        for model in (rank.trunk, rank.draft):
            module.dumper.register_non_intrusive_dumper(model)
        run = rank.run
        rank.run = lambda *args: (run(*args), module.dumper.step())[0]

    def write(form, folder, ranks=1, fault=None, passes=PASSES, draft=False, bypass=False, **options):
        def work(rank):
            if fault:
                inject_fault(rank, fault)
            {"tensor dump": tensor_dump, "dumper": dumper}[form](folder, rank, **options)
            for rows, padding in passes:
                rank.step(rows, padding, draft)

        serve(served, "sglang", work, ranks, bypass)
        return folder

    return write


def verdict(folder, model):
    arguments = [
        "compare",
        folder,
        "-m",
        model.path,
        "--names",
        "sglang",
        "--no-blind-spots",
        "--device",
        "cpu",
        "--json",
    ]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    return result.exit_code, json.loads(result.stdout)


def stems(taps, step):
    return {name.partition("-")[0] for name in taps.names(step)}


def test_a_right_engine_passes_from_a_tensor_dump_of_two_ranks(dump, served, tmp_path):
    code, report = verdict(dump("tensor dump", tmp_path, ranks=2), served)
    assert (code, report["verdict"]) == (0, "pass"), report["first_failure"]
    taps = open_taps(tmp_path, served.spec)
    assert [(step.slot, step.start, step.keep, step.prefix_from) for step in taps.steps] == [
        ("abc".index(r.request), r.start, r.kept, r.prefix_of and 0) for rows, _ in PASSES for r in rows
    ]
    assert stems(taps, 0) >= {
        "z",
        "alpha",
        "Vcur",
        "attn_pregate",
        "ffn_moe_topk",
        "ffn_shexp",
        "l_out",
        "result_output",
    }
    assert "result_output" not in taps.names(len(taps.steps) - 1)  # no later file holds them
    assert set(input_files(tmp_path, "sglang")) == set(tmp_path.glob("*/*.pt"))


def test_a_right_engine_and_its_draft_pass_from_the_dumper(dump, served, tmp_path):
    code, report = verdict(dump("dumper", tmp_path, draft=True, bypass=True), served)
    assert (code, report["verdict"]) == (0, "pass"), report["first_failure"]
    taps = open_taps(tmp_path / "run", served.spec)
    assert [(step.graph, step.chained) for step in taps.steps[:6:2]] == [
        ("trunk", False),
        ("draft", False),
        ("draft", True),
    ]
    for index, step in enumerate(taps.steps):  # the projections' hooks were bypassed, in prefill and in decode
        wanted = {"z", "beta", "linear_attn_qkv_mixed", "Qcur", "result_output"}
        assert stems(taps, index) >= (wanted if step.graph == "trunk" else {"mtp_h_input", "mtp_Kcur", "mtp_post_ffn"})


@pytest.mark.parametrize("form", ["tensor dump", "dumper"])
@pytest.mark.parametrize(("module", "tap"), [(QKVZ, "z-0"), ("model.layers.1.qkv_proj", "Vcur-1")])
def test_a_fault_on_one_rank_fails_at_its_op(dump, served, tmp_path, form, module, tap):
    code, report = verdict(dump(form, tmp_path, 2, module, PASSES[:1]), served)
    assert (code, [finding["tap"] for finding in report["findings"]]) == (1, [tap])


def test_a_prefix_from_the_wrong_request_fails(dump, served, tmp_path):
    passes = [([Rows("a", 0, 20), Rows("b", 0, 15)], 0), ([Rows("c", 16, 4, prefix_of="b")], 0)]
    result = compare(dump("tensor dump", tmp_path, passes=passes), served, blind_spots=False)
    assert (result.first_failure.tap, result.first_failure.step) == ("attn_output-0", 2)


@pytest.mark.parametrize(
    ("form", "options"), [("tensor dump", {"layers": [1]}), ("dumper", {"filter": "layer_id in (None, 1)"})]
)
def test_a_dump_of_some_layers_is_judged_on_those(dump, served, tmp_path, form, options):
    result = compare(dump(form, tmp_path, passes=PASSES[:2], **options), served, blind_spots=False)
    assert result.passed
    assert any("not judged" in notice and "l_out-0" in notice for notice in result.notices)


def test_a_manifest_gives_the_tokens_that_a_tensor_dump_lacks(dump, served, tmp_path):
    [file] = dump("tensor dump", tmp_path, passes=[([Rows("a", 0, 20)], 0)]).glob("*/*.pt")
    torch.save({name: value for name, value in torch.load(file).items() if "forward_batch" not in name}, file)
    with pytest.raises(TapSetError, match="has no tokens"):
        open_taps(tmp_path, served.spec)
    steps = [{"tokens": Rows("a", 0, 20).tokens, "file": str(file.relative_to(tmp_path))}]
    (tmp_path / "manifest.json").write_text(json.dumps({"steps": steps}))
    assert compare(tmp_path, served, names="sglang", precision="bf16", blind_spots=False).passed


def test_what_a_tensor_dump_cannot_show_is_named(dump, served, tmp_path):
    def opened(folder):
        return open_taps(folder, served.spec)

    alike = [([Rows("a", 0, 5), Rows("b", 0, 5)], 0), ([Rows("b", 5, 1)], 0)]
    with pytest.raises(TapSetError, match="no request ids"):
        opened(dump("tensor dump", tmp_path / "alike", passes=alike))
    with pytest.raises(TapSetError, match="which of 2 earlier"):
        opened(dump("tensor dump", tmp_path / "hit", passes=[alike[0], ([Rows("c", 3, 4, prefix_of="a")], 0)]))

    first, second = sorted(dump("tensor dump", tmp_path / "mtp" / "target", 2, passes=PASSES[:2]).iterdir())
    (tmp_path / "mtp" / "draft").mkdir()
    assert "draft's passes were not judged" in opened(tmp_path / "mtp").notices[0]
    (second / "Pass00001.pt").unlink()
    with pytest.raises(TapSetError, match=r"Pass00001\.pt: No such file"):
        opened(tmp_path / "mtp")
    shutil.rmtree(second)
    with pytest.raises(TapSetError, match="every tensor-parallel rank"):
        compare(tmp_path / "mtp", served)
    for name, cause in {"TP0_PP0_Rank0_pid1": "different runs", "TP0_PP1_Rank1_pid1": "pipeline"}.items():
        shutil.copytree(first, first.with_name(name))
        with pytest.raises(TapSetError, match=cause):
            opened(tmp_path / "mtp")
        shutil.rmtree(first.with_name(name))


def test_what_the_dumper_left_out_is_named(dump, served, tmp_path):
    with pytest.raises(TapSetError, match="no positions"):
        open_taps(dump("dumper", tmp_path / "a", passes=PASSES[1:2], filter="name != 'positions'"), served.spec)
    core = dump("dumper", tmp_path / "b", passes=PASSES[:1], filter="'non_intrusive' not in name")
    assert any("DUMPER_NON_INTRUSIVE_MODE=all" in notice for notice in open_taps(core, served.spec).notices)
    for file in dump("dumper", tmp_path / "c", 2, passes=PASSES[:1]).glob("*/*rank=1*"):
        file.unlink()
    with pytest.raises(TapSetError, match="rank 1 are missing"):
        open_taps(tmp_path / "c", served.spec)


def test_every_module_in_the_preset_is_one_of_sglangs():
    files = ("qwen3_5", "qwen3_5_text", "qwen3_5_mtp", "qwen2_moe")
    nodes = [node for file in files for node in ast.walk(ast.parse(source_of(f"models/{file}")))]
    known = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    paths = [re.search(r"non_intrusive__(.*?)\.(output|inputs)", name) for name in PRESETS["sglang"]["names"]]
    used = {part for path in filter(None, paths) for part in path[1].split(".")} - {"{n}", "0"}
    assert len(used) > 20
    assert used <= known
