import numpy as np
import pytest
import torch
from checkpoint_export import export, tensors_of
from click.testing import CliRunner
from gguf_edits import Editable, V

from tapgate.gates.oracle.forward import forward
from tapgate.gates.request import Request
from tapgate.gates.taps.gate import gate_set
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.taps.stepper import Tapper
from tapgate.refsets.store.reader import open_set
from tapgate.tools.cli import main

TOKENS = list(range(200, 212))


@pytest.fixture(scope="module")
def logits(qwen3next):
    return forward(qwen3next, TOKENS)["result_output"].float()


@pytest.fixture(scope="module")
def older(qwen3next):
    """As the converter wrote it before it split the checkpoint's in_proj_qkvz."""
    file = Editable.read(qwen3next.path)
    file.keys |= {key: (value, V.UINT32) for key, value in file.keys.items() if type(value) is int}  # for llama.cpp
    file.drop(("blk.0.attn_qkv.", "blk.0.attn_gate."))
    file.put("blk.0.ssm_in.weight", tensors_of(qwen3next)["model.layers.0.linear_attn.in_proj_qkvz.weight"])
    return file


def test_an_older_file_is_the_same_model(qwen3next, older, tmp_path):
    assert open_model(older.write(tmp_path / "m")).identity() == qwen3next.identity()


@pytest.mark.parametrize("is_older", [False, True])
def test_the_oracle_agrees_with_llama_cpp(qwen3next, older, logits, tmp_path, is_older):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = older.write(tmp_path / "m") if is_older else qwen3next.path
    llama = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    llama.eval(TOKENS)
    assert np.abs(llama.scores[: len(TOKENS)] - logits.numpy()).max() < 2e-3  # its KV cache is f16


def test_the_oracle_agrees_with_transformers_from_either_format(qwen3next, logits, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = export(qwen3next, tmp_path / "hf")
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    checkpoint = open_model(folder)
    assert checkpoint.spec == qwen3next.spec
    torch.testing.assert_close(logits, theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(forward(checkpoint, TOKENS)["result_output"].float(), theirs, atol=1e-4, rtol=0)


def test_our_engine_agrees_with_the_oracle_in_prefill_and_decode(qwen3next, logits, device):
    tapper = Tapper(Engine(qwen3next, EngineConfig(ctx=16, depth=1, chunk=16), device))
    for path, rows in {"prefill": slice(0, 11), "decode": slice(11, 12)}.items():
        found = tapper.trunk(0, TOKENS[rows], path, tapped=False)["result_output"].cpu()
        torch.testing.assert_close(found[-1], logits[rows][-1], atol=5e-3, rtol=0)
        tapper.commit(len(TOKENS[rows]))


def test_our_engine_is_held_to_a_set_in_which_llama_cpp_drops_a_whole_step(qwen3next, device, tmp_path):
    """It keeps no state for each row of this architecture, so it rolls back by running the accepted rows again."""
    pytest.importorskip("llama_cpp")
    flags = ["--tokens", "5,9,200", "--layers", "0", "-t", "1", "--dest", str(tmp_path / "set")]
    assert CliRunner().invoke(main, ["dump", "-m", str(qwen3next.path), *flags]).exit_code == 0
    reference = open_set(tmp_path / "set", qwen3next.identity())
    assert any(step.graph == "trunk" and not step.keep for step in reference.steps)
    clauses = gate_set(Request(qwen3next, device), reference)
    assert [clause.verdict for clause in clauses] == ["pass"] * 4


def test_a_projection_that_is_both_fused_and_split_is_refused(older, tmp_path):
    file = older.copy()
    file.put("blk.0.attn_gate.weight", np.zeros((96, 128)))
    with pytest.raises(BadInput, match=r"ssm_in\.weight is there both fused and in parts"):
        open_model(file.write(tmp_path / "m"))


def test_a_fused_projection_of_the_wrong_height_is_refused(older, tmp_path):
    file = older.copy()
    file.put("blk.0.ssm_ba.weight", np.zeros((6, 128)))
    with pytest.raises(BadInput, match=r"ssm_ba\.weight contradicts the metadata.*should be \[12, 128\]"):
        open_model(file.write(tmp_path / "m"))
