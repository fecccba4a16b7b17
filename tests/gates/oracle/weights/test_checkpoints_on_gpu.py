"""The oracle's checkpoint code on a GPU, and against a GPU's own FP8 matmul."""

from pathlib import Path

import pytest
import torch
from checkpoints import MOE_CONFIG, random_checkpoint, read_saved, save

from tapgate.gates.oracle.error import matmul
from tapgate.gates.oracle.error.estimate import Estimate, band
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.weights import Weights
from tapgate.model.file import open_model
from tapgate.model.files.hf.checkpoint import Checkpoint

pytestmark = pytest.mark.needs_gpu


@pytest.mark.parametrize("sample", sorted(Path(__file__).with_name("samples").iterdir()), ids=lambda path: path.name)
def test_a_gpu_decodes_the_same_bits(sample):
    checkpoint = Checkpoint(sample)
    (name,) = checkpoint.weights
    assert torch.equal(read_saved(checkpoint, name, "cuda").cpu(), read_saved(checkpoint, name))


def by_rows(values):
    scales = values.float().abs().amax(-1, keepdim=True) / 448
    return (values / scales).to(torch.float8_e4m3fn), scales


def test_tensor_cores_in_fp8_are_within_a_narrow_band(tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    tensors, name = random_checkpoint(), "model.layers.1.self_attn.q_proj.weight"
    tensors[name], tensors[f"{name}_scale"] = codes, scales = by_rows(tensors[name])
    weights = Weights(open_model(save(tensors, tmp_path, MOE_CONFIG)), "cuda")
    x = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    x_codes, x_scales = by_rows(x)
    theirs = torch._scaled_mm(x_codes, codes.cuda().T, x_scales, scales.cuda().T, out_dtype=torch.bfloat16)
    ours = matmul.linear(Estimate.exact(x.double()), weights, "blk.1.attn_q.weight", Precision("bf16"))
    errors = (theirs - ours.value).norm(dim=-1)
    assert (errors < band(ours.variance)).all()
    assert (errors / ours.value.norm(dim=-1)).median() < 0.004
    assert torch.equal(
        weights.whole("blk.0.ssm_out.weight").cpu(), Weights(weights.model, "cpu").whole("blk.0.ssm_out.weight")
    )
