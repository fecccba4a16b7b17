import gguf
import numpy as np
import pytest
import torch

from tapgate.gates.placement.measure import peak_within
from tapgate.kernels.formats.layouts import LAYOUTS
from tapgate.kernels.formats.packed import pack
from tapgate.kernels.formats.registry import FORMATS
from tapgate.kernels.linear.embed import embed
from tapgate.model.engine.loader import REPACK_GROWTH
from tapgate.model.files.gguf.types import TYPES, row_bytes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales include infinities


def random_bytes(type, rows, columns):
    return np.random.default_rng(columns).integers(0, 256, (rows, row_bytes(type, columns)), dtype=np.uint8)


def test_every_type_that_a_file_may_have_is_decoded():
    assert set(TYPES) == set(FORMATS) == set(LAYOUTS)


@pytest.mark.parametrize("type", FORMATS)
def test_layout_gives_the_size_of_rows_and_codebook(type):
    layout, format = LAYOUTS[type], FORMATS[type]
    assert format.repack(torch.from_numpy(random_bytes(type, 2, layout.block))).shape == (2, layout.block_bytes)
    assert (format.table().numel() if format.table else 0) == layout.table_words


@pytest.mark.parametrize("type", FORMATS)
def test_repacking_stays_within_what_the_loader_allows(type, device):
    raw = torch.from_numpy(random_bytes(type, 16, 2048))
    with peak_within(1 << 30, device) as peak:
        FORMATS[type].repack(raw.to(device.name, copy=True))
    assert raw.nbytes < peak.requested <= REPACK_GROWTH * raw.nbytes


@pytest.mark.parametrize("blocks", [1, 5])
@pytest.mark.parametrize("type", FORMATS)
def test_embedding_equals_the_gguf_package(type, blocks, device):
    """An odd count of blocks is the worst case for the planes' alignment. Five K-quant blocks take two programs."""
    rows, columns = 256, blocks * LAYOUTS[type].block
    raw = random_bytes(type, rows, columns)
    out = torch.full((rows, columns), torch.nan, device=device.name)
    tokens = torch.arange(rows, dtype=torch.int32, device=device.name)
    embed(pack(torch.from_numpy(raw).to(device.name), type, columns), tokens, out)
    got, want = out.cpu().numpy(), gguf.dequantize(raw, gguf.GGMLQuantizationType[type])
    finite = np.isfinite(want)
    assert finite.mean() > 0.9
    assert not np.isfinite(got[~finite]).any()
    assert np.array_equal(got[finite], want[finite])  # every bit but a zero's sign
