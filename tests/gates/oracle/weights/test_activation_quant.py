"""An engine that quantizes activations is held to a band as narrow as one that does not."""

import functools
from dataclasses import replace

import checkpoint_writers as write
import numpy as np
import pytest
import torch
from checkpoints import DENSE_CONFIG, MOE_CONFIG, random_checkpoint, read_saved, save

from tapgate.gates.compare import compare
from tapgate.gates.oracle.arithmetic.rounded import Rounding
from tapgate.gates.oracle.error import matmul
from tapgate.gates.oracle.error.estimate import Estimate, band
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.forward import Oracle, Variant
from tapgate.gates.oracle.weights import Weights
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.files.hf.activation_quant import parse
from tapgate.refsets.source import MemoryTaps
from tapgate.refsets.steps import Step
from tapgate.tools.adapters import hooked

BF16, F32 = Precision("bf16"), Precision()
TOKENS = np.random.default_rng(0).integers(0, 288, 128).tolist()
MATRIX, SAVED = "blk.1.attn_q.weight", "model.layers.1.self_attn.q_proj.weight"


def inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def over_band(theirs, ours):
    return (theirs.double() - ours.value).norm(dim=-1) / band(ours.variance)


def weights_of(folder, words):
    return Weights(replace(open_model(folder), activation_quant=parse(words)), "cpu")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """transformers with compressed-tensors' quantizers, on the checkpoint that they wrote."""
    from transformers import AutoModelForCausalLM

    @functools.cache
    def engine(preset, dtype):
        folder = tmp_path_factory.mktemp(preset)
        source = save(random_checkpoint(dense=True), folder / "bf16", DENSE_CONFIG)
        network = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        arguments = {"block_structure": [64, 64]} if preset == "FP8_BLOCK" else {}
        return write.with_compressed_tensors(network, folder / "out", DENSE_CONFIG, preset, **arguments), folder / "out"

    return engine


def taps_of(network, folder):
    with torch.no_grad(), hooked(network, folder) as recorder, recorder.step(TOKENS):
        network(torch.tensor([TOKENS]))
    return recorder


@pytest.mark.parametrize(
    ("preset", "dtype", "found"),
    [
        ("FP8_BLOCK", torch.float32, "fp8"),
        ("FP8_BLOCK", torch.bfloat16, "fp8,unfused"),
        ("FP8_DYNAMIC", torch.bfloat16, "fp8,unfused"),
        ("FP8", torch.bfloat16, "fp8,unfused"),
        ("NVFP4", torch.bfloat16, "fp4,unfused"),
    ],
)
def test_right_engine_passes_and_a_fault_of_one_percent_does_not(engine, preset, dtype, found):
    network, folder = engine(preset, dtype)
    result = compare(taps_of(network, folder), folder, blind_spots=False)
    assert result.passed, result.first_failure
    assert f"judged with --activation-quant {found}" in "\n".join(result.notices)

    with network.model.layers[1].self_attn.o_proj.register_forward_hook(lambda module, inputs, out: out * 1.01):
        faulty = taps_of(network, folder)
    assert compare(faulty, folder, blind_spots=False).first_failure.tap == "attn_output-1"


def test_an_engine_that_keeps_16_bit_activations_is_told_apart(engine):
    from compressed_tensors.quantization import disable_quantization, enable_quantization

    network, folder = engine("FP8_BLOCK", torch.bfloat16)
    quantized = taps_of(network, folder)
    network.apply(disable_quantization)
    plain = taps_of(network, folder)
    network.apply(enable_quantization)
    for taps, right, wrong in ((plain, "none", "fp8"), (quantized, "fp8", "none")):
        sparse = MemoryTaps(taps.info)
        sparse.add(taps.steps[0], {name: taps.read(0, name) for name in ("l_out-0", "l_out-1")})
        for source in (taps, sparse):
            result = compare(source, folder, blind_spots=False)
            assert result.passed and f"--activation-quant {right}" in "\n".join(result.notices)
        assert not compare(taps, folder, activation_quant=wrong, blind_spots=False).passed


@pytest.mark.parametrize(("preset", "words"), [("FP8_BLOCK", "fp8,ue8m0"), ("NVFP4", "fp4,max-scale")])
def test_the_quantizer_of_routed_experts_is_found(tmp_path, preset, words):
    write.compressed_tensors(write.separate_experts(random_checkpoint()), tmp_path, MOE_CONFIG, preset)
    oracle = Oracle(replace(open_model(tmp_path), activation_quant=parse(words)))
    step = Step("trunk", 0, tuple(TOKENS[:32]), tuple(range(32)), 32)
    taps = oracle.run([step], variant=Variant(Rounding(Precision("bf16", kv="bf16"))))
    result = compare(taps, tmp_path, precision="bf16", blind_spots=False)
    assert result.passed and f"judged with --activation-quant {words}, which" in "\n".join(result.notices)


def quantized_in_f32(x, size, powers_of_two=False):
    """As the serving engines' kernels do it: each group's scale and the division in f32."""
    groups = x.float().unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    return ((groups * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    write.transformers_fp8(random_checkpoint(), folder, MOE_CONFIG)
    return folder


def test_exact_ties_of_bf16_inputs_are_excused_and_cost_little(blocks):
    weights, x = weights_of(blocks, "fp8"), inputs(512, 256)
    ours = matmul.linear(Estimate.exact(x.double()), weights, MATRIX, BF16)
    theirs = (quantized_in_f32(x, 64) @ weights.whole(MATRIX).float().T).bfloat16()
    plain = matmul.linear(Estimate.exact(x.double()), weights_of(blocks, "none"), MATRIX, BF16)
    assert over_band(theirs, ours).max() < 0.5
    assert (band(ours.variance) / band(plain.variance)).median() < 1.1


def test_an_input_that_is_not_tapped_widens_the_band_enough(blocks):
    weights, x = weights_of(blocks, "fp8"), torch.randn(512, 256, generator=torch.Generator().manual_seed(1)).double()
    ours = matmul.linear(Estimate(x, BF16.result(x.square())), weights, MATRIX, BF16)
    theirs = (quantized_in_f32(x.bfloat16(), 64) @ weights.whole(MATRIX).float().T).bfloat16()
    assert over_band(theirs, ours).max() < 0.5


def test_powers_of_two_as_scales_change_the_weights_too(blocks):
    x, matrix = inputs(64, 256), read_saved(open_model(blocks).checkpoint, SAVED)
    tiles = matrix.reshape(8, 64, 4, 64).transpose(1, 2)
    again = quantized_in_f32(tiles.flatten(2), 4096, True).reshape(tiles.shape).transpose(1, 2).reshape(matrix.shape)
    theirs = quantized_in_f32(x, 64, True) @ again.T
    weights = weights_of(blocks, "fp8,ue8m0")
    assert over_band(theirs, matmul.linear(Estimate.exact(x.double()), weights, MATRIX, F32)).max() < 1
    assert torch.equal(weights.rows(MATRIX, torch.tensor([200, 70])), again[[200, 70]].double())


@pytest.mark.parametrize("words", ["fp4,unfused", "fp4,unfused,max-scale"])
def test_each_expert_has_its_own_input_scale_or_all_have_the_largest(tmp_path, words):
    tensors = write.separate_experts(random_checkpoint())
    network = write.compressed_tensors(tensors, tmp_path, MOE_CONFIG, "NVFP4")
    experts = [network.get_submodule(f"model.layers.0.mlp.experts.{expert}.up_proj") for expert in range(4)]
    if "max-scale" in words:
        least = min(expert.input_global_scale.data for expert in experts)  # the scale's reciprocal is saved
        for expert in experts:
            expert.input_global_scale.data = least
    x, chosen = inputs(32, 256), torch.tensor([[row % 4, (row + 1) % 4] for row in range(32)])
    theirs = torch.stack([expert(x[None])[0] for expert in experts], 1)[torch.arange(32)[:, None], chosen].detach()

    def worst(words):
        weights = weights_of(tmp_path, words)
        ours = matmul.routed(Estimate.exact(x.double()), chosen, weights, "blk.0.ffn_up_exps.weight", BF16)
        return over_band(theirs, ours).max()

    assert worst(words) < 1 < worst("fp4,unfused" if "max-scale" in words else "fp4,unfused,max-scale")


@pytest.mark.parametrize("text", ["int8", "ue8m0", "fp8,none", ""])
def test_unknown_words_are_refused(text):
    with pytest.raises(BadInput, match="give auto, none, or a list"):
        parse(text)
