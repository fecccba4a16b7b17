"""Hook transformers' Qwen3.5 model and gate its taps.

    python docs/examples/hook_transformers.py [f32|bf16]

The weights come from the embedded GGUF file, so this needs only transformers.
"""

import sys

import torch
from gguf_in_transformers import load

from tapgate.gates import assert_taps
from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TOKENS = [321, 754, 360, 14, 631, 314, 261, 336, 294, 16, 400, 455, 631, 16, 400, 201]

# transformers keeps the value heads of one key head together, and a GGUF file tiles them.
ORDERS = {"value_heads": "grouped"}

# For each layer, the taps that a module returns...
OUTPUTS = {
    "input_layernorm": "attn_norm",
    "linear_attn.in_proj_qkv": "linear_attn_qkv_mixed",
    "linear_attn.in_proj_z": "z",
    "linear_attn.in_proj_b": "beta",
    "linear_attn.in_proj_a": "alpha",
    "linear_attn.norm": "final_output",
    "linear_attn.out_proj": "linear_attn_out",
    "self_attn.q_proj": "Qcur_full",
    "self_attn.k_proj": "Kcur_proj",
    "self_attn.v_proj": "Vcur",
    "self_attn.q_norm": "Qcur_normed",
    "self_attn.k_norm": "Kcur_normed",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "attn_post_norm",
    "mlp.gate": "ffn_moe_logits",
    "mlp.experts": "ffn_moe_out",
    "mlp.shared_expert.gate_proj": "ffn_gate",
    "mlp.shared_expert.up_proj": "ffn_up",
    "mlp.shared_expert": "ffn_shexp",
    "mlp.shared_expert_gate": "shared_expert_gate",
    "mlp": "ffn_out",
}
# ...and those that it is given, by argument.
INPUTS = {
    "linear_attn.norm": {0: "attn_output"},
    "self_attn.o_proj": {0: "attn_gated"},
    "post_attention_layernorm": {0: "attn_residual"},
    "mlp.experts": {1: "ffn_moe_topk", 2: "ffn_moe_weights_norm"},
    "mlp.shared_expert.down_proj": {0: "ffn_swiglu"},
}


def hook(model: torch.nn.Module, recorder: Recorder) -> None:
    def hook_input(module: torch.nn.Module, index: int, tap: str) -> None:
        def record(_module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
            recorder.tap(tap, arguments[index])

        module.register_forward_pre_hook(record)

    recorder.hook(model.model.embed_tokens, "model.input_embed")
    for number, layer in enumerate(model.model.layers):
        for name, module in layer.named_modules():
            if name in OUTPUTS:
                recorder.hook(module, f"{OUTPUTS[name]}-{number}")
            for index, tap in INPUTS.get(name, {}).items():
                hook_input(module, index, f"{tap}-{number}")
        recorder.hook(layer, f"l_out-{number}")
    recorder.hook(model.model.norm, "h_nextn")
    recorder.hook(model.lm_head, "result_output")


@torch.no_grad()
def record(precision: str) -> Recorder:
    model = load(MODEL, DTYPES[precision])
    recorder = Recorder(precision, state="f32", kv=precision, name="transformers")
    hook(model, recorder)
    with recorder.step(TOKENS):
        model(torch.tensor([TOKENS]), use_cache=False)
    return recorder


if __name__ == "__main__":
    for precision in sys.argv[1:] or DTYPES:
        assert_taps(record(precision), MODEL, names=ORDERS)
        print(f"transformers in {precision}: pass")
