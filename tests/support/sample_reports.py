"""Made-up results in the shape of a 41-layer run, with data for every figure of the page."""

import random

from tapgate.gates.report import Report
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.device import Device

DELTA = ["attn_norm", "linear_attn_qkv_mixed", "z", "conv_output_silu", "attn_output", "new_state", "linear_attn_out"]
ATTENTION = ["attn_norm", "Qcur_full", "Qcur", "attn_pregate", "attn_output"]
FFN = ["attn_residual", "ffn_moe_topk", "ffn_moe_down", "l_out"]
TAPS = [
    "model.input_embed",
    *(f"{op}-{layer}" for layer in range(40) for op in (ATTENTION if layer % 4 == 3 else DELTA) + FFN),
    *("h_nextn", "result_output", "mtp_hnorm-40", "ffn_moe_down-40", "draft.result_output"),
]


def sample_report(bad_tap=None, ratio=3e4, text="some text"):
    """`text` goes wherever a user's file could put its own."""
    rng = random.Random(0)
    heat = [
        {"tap": tap, "ratio": ratio if tap == bad_tap else 10 ** rng.uniform(-2.5, -0.3), "step": 3, "row": 0}
        for tap in TAPS
    ]
    failure = bad_tap and Failure(f"{bad_tap} step 3 row 0: {text}", bad_tap, 3, 0, ratio * 4e-7, 4e-7, ("a fault",))
    taps = GateResult(
        "taps",
        [Clause.judged("engine_is_exact", len(heat), text, failure), Clause.not_run("graph_equals_eager", text)],
        [text],
        {
            "heat": {"The engine is exact": heat, text: heat[:9]},
            "drift": [{"tap": f"l_out-{layer}", "error": 0.004 * (layer + 1)} for layer in range(40)],
            "ties": [{"tap": f"ffn_moe_topk-{layer}", "rows": 48, "ties": rng.randrange(5)} for layer in range(41)],
        },
    )
    passes = [
        [{"slot": 0, "kind": "prefill", "rows": 7, "keep": 7}],
        [{"slot": 0, "kind": "drafted", "rows": 4, "keep": 3}, {"slot": 1, "kind": "plain", "rows": 1, "keep": 1}],
        [{"slot": 1, "kind": "drafted", "rows": 4, "keep": 1}],
        [{"slot": 0, "kind": "plain", "rows": 1, "keep": 1}],
    ]
    mutant = {"name": "m", "fault": text, "expected": "z", "found": "z-0", "report": None, "note": None}
    others = {
        "schedule": {"schedule": [{"title": text, "passes": passes}], "cases": {"keep 3": 1, "keep 4": 0}},
        "placement": {
            "bands": [{"title": text, "low": 21 << 30, "high": 22 << 30, "midpoint": 43 << 29}],
            "items": [{"item": "kv_cache", "planned": 4096, "measured": 4096}],
        },
        "mutants": {
            "mutants": [
                {**mutant, "status": "caught", "margin": 1.2e3},
                {**mutant, "status": "caught", "margin": float("inf")},
                {**mutant, "status": "not_run", "margin": None},
            ]
        },
    }
    results = [taps, *(GateResult(gate, [Clause.judged("holds", 1, text)], [], data) for gate, data in others.items())]
    return Report(Device("cpu", "CPU (Triton interpreter)"), results, {"model": {"file": text, "layers": 40}})
