"""Plain torch decoders of GGUF's tensor types, bit-equal to the `gguf` package's, on any device."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tapgate.gates.oracle.weights.dequant import codebook, kquants, simple
from tapgate.model.errors import BadInput

# Each takes blocks [n, bytes] and returns their weights, n first, in any shape.
DECODERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "F32": simple.f32,
    "F16": simple.f16,
    "BF16": simple.bf16,
    "Q4_0": simple.q4_0,
    "Q4_1": simple.q4_1,
    "Q5_0": simple.q5_0,
    "Q5_1": simple.q5_1,
    "Q8_0": simple.q8_0,
    "Q2_K": kquants.q2_k,
    "Q3_K": kquants.q3_k,
    "Q4_K": kquants.q4_k,
    "Q5_K": kquants.q5_k,
    "Q6_K": kquants.q6_k,
    "IQ1_S": codebook.iq1_s,
    "IQ1_M": codebook.iq1_m,
    "IQ2_XXS": codebook.iq2_xxs,
    "IQ2_XS": codebook.iq2_xs,
    "IQ2_S": codebook.iq2_s,
    "IQ3_XXS": codebook.iq3_xxs,
    "IQ3_S": codebook.iq3_s,
    "IQ4_NL": codebook.iq4_nl,
    "IQ4_XS": codebook.iq4_xs,
    "MXFP4": codebook.mxfp4,
}

WEIGHTS_AT_ONCE = 1 << 24  # bounds the temporaries to about 200 MB


def dequantize(raw: torch.Tensor, type: str) -> torch.Tensor:
    """Decode uint8 rows [..., row bytes] of a GGUF type to new float32 rows [..., K] on the same device."""
    if type not in DECODERS:
        raise BadInput(f"cannot decode tensor type {type}: the known types are {', '.join(DECODERS)}")
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[type]]
    if raw.dtype != torch.uint8 or raw.ndim == 0 or raw.shape[-1] % size:
        raise BadInput(f"{type} rows are whole blocks of {size} bytes, not {raw.dtype} {list(raw.shape)}")
    blocks = raw.reshape(-1, size)
    out = torch.empty(len(blocks), weights, dtype=torch.float32, device=raw.device)
    step = WEIGHTS_AT_ONCE // weights
    for start in range(0, len(blocks), step):
        out[start : start + step] = DECODERS[type](blocks[start : start + step]).reshape(-1, weights)
    return out.reshape(*raw.shape[:-1], raw.shape[-1] // size * weights)
