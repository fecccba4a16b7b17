"""Each scheme's decoder against the library that writes it, on files that the library wrote."""

from pathlib import Path

import checkpoint_writers as write
import numpy as np
import pytest
import torch
from checkpoints import MOE_CONFIG, random_checkpoint, read_saved, save
from safetensors.torch import load_file

from tapgate.gates.oracle.weights import Weights
from tapgate.gates.oracle.weights.schemes import decode
from tapgate.gates.oracle.weights.small_floats import E4M3
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.files.hf.checkpoint import Checkpoint

SAMPLES = Path(__file__).with_name("samples")


def assert_decodes_as(checkpoint, theirs, kind):
    """Within one rounding of the type that the library decodes to, and the same for any choice of rows."""
    quantized = {name: weight for name, weight in checkpoint.weights.items() if weight.scheme != "float"}
    assert kind in {weight.type for weight in quantized.values()}
    for name, weight in quantized.items():
        ours, expected = read_saved(checkpoint, name), theirs.get(name, theirs.get(name.removesuffix(".weight")))
        eps = torch.finfo(expected.dtype).eps
        torch.testing.assert_close(ours, expected.float(), rtol=eps, atol=1e-7, msg=lambda why: f"{name}: {why}")  # noqa: B023
        rows, place = np.arange(weight.shape[-2])[::-3].copy(), 1 if ours.ndim == 3 else None
        assert torch.equal(decode(weight, rows, place), (ours if place is None else ours[place])[rows])


@pytest.mark.parametrize(
    ("preset", "arguments", "kind"),
    [
        ("FP8", {}, "FP8_TENSOR"),
        ("FP8_DYNAMIC", {}, "FP8_ROW"),
        ("FP8_BLOCK", {}, "FP8_BLOCK"),  # 320 rows and 192 columns end in short blocks
        ("NVFP4", {}, "NVFP4"),
        ("W4A16", {"group_size": 32}, "INT4"),
        ("W4A16_ASYM", {"group_size": 64}, "INT4"),
        ("W8A16", {"group_size": None, "strategy": "channel"}, "INT8"),
    ],
)
def test_compressed_tensors(tmp_path, preset, arguments, kind):
    tensors = write.separate_experts(random_checkpoint())
    network = write.compressed_tensors(tensors, tmp_path, MOE_CONFIG, preset, **arguments)
    model = open_model(tmp_path)
    assert model.spec.has_draft
    assert_decodes_as(model.checkpoint, network.state_dict(), kind)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_transformers_fp8(tmp_path, scale_fmt):
    decoded = write.transformers_fp8(random_checkpoint(), tmp_path, MOE_CONFIG, scale_fmt=scale_fmt)
    assert_decodes_as(open_model(tmp_path).checkpoint, decoded, "FP8_BLOCK")


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 64), (5, 32), (6, 64), (8, 32)])
def test_mlx_affine(tmp_path, bits, group):
    source = save(random_checkpoint(), tmp_path / "hf", MOE_CONFIG)
    decoded = write.mlx_lm(source, tmp_path / "mlx", bits=bits, group_size=group)
    model = open_model(tmp_path / "mlx")
    assert (model.format, model.tensors["blk.0.ffn_gate_inp.weight"].type) == ("mlx", "MLX8")
    assert_decodes_as(model.checkpoint, decoded, f"MLX{bits}")


def test_mlx_layout_holds_the_same_model_with_its_gains_rounded(tmp_path):
    source = save(random_checkpoint(), tmp_path / "hf", MOE_CONFIG)
    write.mlx_lm(source, tmp_path / "mlx")
    plain, converted = (Weights(open_model(folder), "cpu") for folder in (source, tmp_path / "mlx"))
    for name in converted.model.tensors:
        expected = plain.whole(name).bfloat16().double() if "norm" in name else plain.whole(name)
        assert torch.equal(converted.whole(name), expected), name


@pytest.mark.parametrize(
    ("sample", "kind"),
    [
        ("modelopt-nvfp4", "NVFP4"),
        ("modelopt-fp8", "FP8_TENSOR"),
        ("modelopt-fp8-rows", "FP8_ROW"),
        ("auto-round-gptq", "GPTQ4"),
        ("auto-round-gptq-8", "GPTQ8"),
        ("auto-round-own", "GPTQ4"),
        ("auto-round-gptqmodel", "GPTQ4"),
        ("auto-round-awq", "AWQ4"),
        ("autoawq", "AWQ4"),
    ],
)
def test_samples_of_the_heavy_libraries(sample, kind):
    assert_decodes_as(Checkpoint(SAMPLES / sample), load_file(SAMPLES / sample / "decoded.tensors"), kind)


def test_gptq_takes_each_columns_group_from_g_idx(tmp_path):
    sample = Checkpoint(SAMPLES / "auto-round-gptq")
    (name,) = sample.weights
    tensors, stem = load_file(sample.shards[0]), name.removesuffix("weight")
    tensors[f"{stem}qweight"] = tensors[f"{stem}qweight"].flip(0)  # as activation order moves columns, eight at a time
    order = torch.arange(sample.weights[name].shape[1]).reshape(-1, 8).flip(0).flatten()
    tensors[f"{stem}g_idx"] = (order // sample.weights[name].block[1]).int()
    moved = Checkpoint(save(tensors, tmp_path / "a", sample.config))
    assert torch.equal(read_saved(moved, name), read_saved(sample, name)[:, order])
    tensors[f"{stem}g_idx"][3] = 99
    with pytest.raises(BadInput, match="g_idx names a group that has no scale"):
        read_saved(Checkpoint(save(tensors, tmp_path / "b", sample.config)), name)


def test_e4m3_rounds_as_torch_does():
    values = torch.arange(1 << 16).short().view(torch.bfloat16).double()
    values = values[values.abs() <= 448]
    assert torch.equal(E4M3.nearest(values), values.to(torch.float8_e4m3fn).double())
