import gguf
import numpy as np
import pytest
import torch

from tapgate.kernels.embed import embed
from tapgate.kernels.formats.packed import pack


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_embedding_equals_the_gguf_package(kind, device):
    qtype = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[qtype]
    raw = np.random.default_rng(0).integers(0, 256, (7, 768 // block * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.quants.dequantize(raw, qtype).copy())
    tokens = torch.tensor([6, 0, 3, 3, 1], dtype=torch.int32)
    out = torch.full((5, 768), torch.nan, device=device.name)
    embed(pack(torch.from_numpy(raw).to(device.name), kind, 768), tokens.to(device.name), out)
    expected = expected[tokens.long()]
    finite = expected.isfinite()
    assert finite.float().mean() > 0.7
    assert torch.equal(out.cpu()[finite], expected[finite])
