"""Write `samples/`: one small matrix as each heavy library saves it, beside that library's own decoding of it.

    pip install nvidia-modelopt==0.49.0 auto-round==0.16.1 autoawq==0.2.9
    PYTHONPATH=tests/support python tests/gates/oracle/weights/write_samples.py [SAMPLE...]

ModelOpt and AutoRound quantize and export a whole small model. This script first checks that tapgate opens that
export and decodes all of it near the original, and then keeps one module of it and the quantization settings.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from checkpoints import MOE_CONFIG, save
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tapgate.gates.oracle.weights import Weights
from tapgate.model.file import open_model

SAMPLES = Path(__file__).with_name("samples")
MODULE = "model.layers.0.mlp.shared_expert.up_proj"
_MODULE = MODULE.removeprefix("model.")  # exports differ in their prefix
ROWS, COLUMNS, GROUP = 32, 64, 32
CONFIG = MOE_CONFIG | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": COLUMNS,
    "shared_expert_intermediate_size": ROWS,
}


def modelopt(preset, source, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(network, getattr(mtq, preset), lambda network: network(torch.arange(128)[None]))
    export_hf_checkpoint(network, export_dir=out)
    parts = parts_of(out)
    if "weight_scale_2" in parts:
        tensor = NVFP4QTensor(torch.Size([ROWS, COLUMNS]), torch.float32, parts["weight"])
        return tensor.dequantize(
            scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
    tensor = FP8QTensor(parts["weight"].shape, torch.float32, parts["weight"])
    return tensor.dequantize(scale=parts["weight_scale"].reshape(-1, 1))


def auto_round(form, bits, symmetric, source, out):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from tokenizers import Tokenizer, models

    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    rounder = AutoRound(network, tokenizer, bits=bits, group_size=GROUP, sym=symmetric, iters=0, disable_opt_rtn=True)
    rounder.quantize_and_save(str(out), format=form)
    parts = parts_of(out)
    if "awq" in form:
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], bits, GROUP).T
    packed = (qlinear_torch if "gptqmodel" in form else qlinear_torch_zp).QuantLinear(bits, GROUP, COLUMNS, ROWS, False)
    packed.load_state_dict({part: parts[part] for part in ("qweight", "qzeros", "scales")})
    return packed(torch.eye(COLUMNS, dtype=torch.float16)).T


def autoawq(source, out):
    """AutoAWQ predates this architecture, so only its quantizer and its packed module run, on one matrix."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = AwqConfig(zero_point=True, q_group_size=GROUP, w_bit=4, version="gemm")
    quantizer = object.__new__(AwqQuantizer)
    quantizer.group_size, quantizer.zero_point, quantizer.w_bit = GROUP, True, 4
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(parts_of(source)["weight"].half())
    packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T.contiguous(), zeros.T.contiguous())
    tensors = {f"{MODULE}.{part}": values for part, values in packed.state_dict().items()}
    others = {name: values for name, values in load_file(source / "model.safetensors").items() if _MODULE not in name}
    save(others | tensors, out, CONFIG | {"quantization_config": settings.to_transformers_dict()})
    return dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T


WRITERS = {
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-rows": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "auto-round-gptq": partial(auto_round, "auto_gptq", 4, False),
    "auto-round-gptq-8": partial(auto_round, "auto_gptq", 8, True),
    "auto-round-own": partial(auto_round, "auto_round", 4, True),
    "auto-round-gptqmodel": partial(auto_round, "auto_round:gptqmodel", 4, False),
    "auto-round-awq": partial(auto_round, "auto_awq", 4, False),
    "autoawq": autoawq,
}


def export_in(folder):
    return next(folder.rglob("config.json")).parent


def parts_of(folder):
    tensors = {name: t for shard in export_in(folder).glob("*.safetensors") for name, t in load_file(shard).items()}
    return {name.rpartition(".")[2]: t for name, t in tensors.items() if _MODULE in name}


def check_whole(source, export):
    original, quantized = (Weights(open_model(folder), "cpu") for folder in (source, export))
    pairs = [(quantized.whole(name), original.whole(name)) for name in original.model.tensors]
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in pairs]
    print(sorted({tensor.type for tensor in quantized.model.tensors.values()}), f"worst error {max(errors):.3f}")
    assert max(errors) < 0.15


def write(sample, scratch):
    torch.manual_seed(0)
    source = scratch / "source"
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.bfloat16).save_pretrained(source)
    decoded = WRITERS[sample](source, scratch / "out")
    export, kept = export_in(scratch / "out"), SAMPLES / sample
    check_whole(source, export)
    settings = {"quantization_config": json.loads((export / "config.json").read_text())["quantization_config"]}
    save({f"{MODULE}.{part}": values for part, values in parts_of(export).items()}, kept, settings)
    save_file({f"{MODULE}.weight": decoded.detach().contiguous()}, kept / "decoded.tensors")
    if (export / "hf_quant_config.json").exists():
        (kept / "hf_quant_config.json").write_bytes((export / "hf_quant_config.json").read_bytes())


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    for name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))
