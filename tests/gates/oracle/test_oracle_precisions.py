"""Each precision that can be declared, through `compare`: a right engine passes, and a faulty one still fails."""

from dataclasses import replace

import pytest
import torch
from emulated_engine import BF16, GGML, compared, only_finding, run_engine, text, times
from oracle_support import embedded, embedded_judge, step

from tapgate.gates.judge import Run
from tapgate.gates.oracle.error.precision import Precision
from tapgate.refsets.source import DeclaredPrecision, Info, MemoryTaps
from tapgate.tools.dump.dumper import record_script
from tapgate.tools.dump.llama.runtime import LlamaCpp
from tapgate.tools.dump.script import Script
from tapgate.tools.fixture import tiny_model

ATTENTION = ["l_out-2", "Qcur-3", "Kcur-3", "Vcur-3", "attn_pregate-3"]


def half_of_head_1(x):
    x = x.clone()
    x[:, 384:512] = 0
    return x


@pytest.mark.parametrize(("kv", "gain"), [("q8_0", 0.98), ("fp8", 0.95), ("q4_0", 0.85)])
def test_a_coarse_cache_passes_if_it_is_declared_and_hides_no_fault(kv, gain):
    precision = replace(BF16, kv=kv)
    right = run_engine(precision, ATTENTION, rows=128, layers=(3,))
    assert compared(right).passed
    for fault in (times(gain), half_of_head_1):
        faulty = run_engine(precision, ATTENTION, {"attn_pregate": fault}, rows=128, layers=(3,))
        assert only_finding(faulty).tap == "attn_pregate-3"


@pytest.mark.parametrize("kv", ["fp8", "q4_0"])
def test_a_coarse_cache_fails_if_it_is_not_declared(kv):
    taps = run_engine(Precision(kv=kv), ATTENTION, layers=(3,))
    assert f"--kv-precision {kv}" in only_finding(taps, kv="f16").message


def test_f16_sums_pass_at_a_released_width_without_being_declared(tmp_path):
    model = tiny_model(tmp_path / "wide.gguf", "Q8_0", width=2048, experts=0, ffn_width=32, vocab=1024, delta_dim=16)
    names = ["model.input_embed", "attn_norm-0", "linear_attn_qkv_mixed-0", "z-0", "alpha-0", "beta-0"]
    taps = run_engine(Precision("f16", accumulation="f16"), names, rows=128, model=model)
    assert compared(taps, model).passed
    taps.info = Info(precision=DeclaredPrecision("f16"))
    undeclared = compared(taps, model)
    assert undeclared.passed and max(test["share"] for test in undeclared.data["margins"].values()) < 0.5


def test_a_precision_for_one_op_leaves_the_other_bands_narrow():
    mixed, names = Precision(ops=(("z", "f16"),)), ["model.input_embed", "attn_norm-0", "z-0", "beta-0"]
    assert only_finding(run_engine(mixed, names, rows=8)).tap == "z-0"
    assert compared(run_engine(mixed, names, rows=8), op_precision=["z=f16"]).passed
    faulty = run_engine(mixed, names, {"beta": times(1.0001)}, rows=8)
    assert only_finding(faulty, op_precision=["z=f16"]).tap == "beta-0"
    assert compared(faulty, precision="f16").passed


@pytest.mark.parametrize(
    ("precision", "distinct"), [(BF16, 64), (GGML, 64), (GGML, 1)], ids=["bf16", "ggml", "one token"]
)
def test_half_of_one_head_fails_one_row_after_a_long_prompt(precision, distinct):
    """The prompt's keys and values are those of a short run, repeated, and are taken as given."""
    rows, short = 16_384, run_engine(precision, ATTENTION, rows=distinct, layers=(3,))
    repeats = torch.arange(rows) % distinct
    tokens, q = torch.tensor(text(distinct))[repeats].tolist(), short.read(0, "Qcur-3")[-1:]
    k, v = (short.read(0, name)[repeats] for name in ("Kcur-3", "Vcur-3"))
    heads = (x.unflatten(1, (-1, 256)).transpose(0, 1) for x in (q, k, v))
    right = torch.nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True).reshape(1, -1)

    def failing(out):
        last = {"Qcur-3": q, "Kcur-3": k[-1:], "Vcur-3": v[-1:]}
        taps = MemoryTaps(short.info)
        taps.add(step("trunk", 0, tokens[:-1], tapped=False), {"Kcur-3": k[:-1], "Vcur-3": v[:-1]})
        taps.add(step("trunk", rows - 1, tokens[-1:]), last | {"attn_pregate-3": out})
        failure = embedded_judge().judge(Run(taps, precision, spans=False))[0].failure
        return failure and failure.tap

    assert failing(half_of_head_1(right)) == "attn_pregate-3" and failing(right) is None


def test_llama_cpps_flash_attention_passes_on_one_token_repeated_only_by_the_allowance_for_f16_sums():
    pytest.importorskip("llama_cpp")
    steps = [step("trunk", start, [819] * 420, tapped=False) for start in range(0, 2100, 420)]
    script = Script([*steps, step("trunk", 2100, [819])])
    taps = record_script(embedded(), script, LlamaCpp(device="cpu", flash_attention=True, threads=1))
    assert compared(taps).passed
    assert only_finding(taps, accumulation="f32").tap == "attn_pregate-3"
