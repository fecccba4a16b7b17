"""Each type's repacking and decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tapgate.kernels.formats import floats, iq4_mxfp4, iq_grids, k_quants, q4_q5, q8_0, small_k_quants


@dataclass(frozen=True)
class Format:
    repack: Callable[[Tensor], Tensor]  # uint8 [rows, GGUF bytes] to uint8 [rows, packed bytes], before padding
    decode: Any
    table: Callable[[], Tensor] | None = None  # the codebook, as int32 words


def _on_grid(type: str, decode: Any, sizes: tuple[int, ...], first: int = 1) -> Format:
    return Format(partial(iq_grids.repack_fields, sizes=sizes, first=first), decode, partial(iq_grids.grid, type))


FORMATS = {
    "F32": Format(floats.repack_32, floats.decode_f32),
    "F16": Format(floats.repack_16, floats.decode_f16),
    "BF16": Format(floats.repack_16, floats.decode_bf16),
    "Q8_0": Format(q8_0.repack_q8_0, q8_0.decode_q8_0),
    "Q4_K": Format(k_quants.repack_q4_k, k_quants.decode_q4_k),
    "Q5_K": Format(k_quants.repack_q5_k, k_quants.decode_q5_k),
    "Q6_K": Format(k_quants.repack_q6_k, k_quants.decode_q6_k),
    "Q4_0": Format(partial(q4_q5.repack_q4, head=2), q4_q5.decode_q4_0),
    "Q4_1": Format(partial(q4_q5.repack_q4, head=4), q4_q5.decode_q4_1),
    "Q5_0": Format(partial(q4_q5.repack_q5, head=2), q4_q5.decode_q5_0),
    "Q5_1": Format(partial(q4_q5.repack_q5, head=4), q4_q5.decode_q5_1),
    "Q2_K": Format(small_k_quants.repack_q2_k, small_k_quants.decode_q2_k),
    "Q3_K": Format(small_k_quants.repack_q3_k, small_k_quants.decode_q3_k),
    "IQ4_NL": Format(
        partial(iq4_mxfp4.repack_levels, head=2), iq4_mxfp4.decode_iq4_nl, partial(iq4_mxfp4.levels, "IQ4_NL")
    ),
    "IQ4_XS": Format(iq4_mxfp4.repack_iq4_xs, iq4_mxfp4.decode_iq4_xs, partial(iq4_mxfp4.levels, "IQ4_NL")),
    "MXFP4": Format(
        partial(iq4_mxfp4.repack_levels, head=1), iq4_mxfp4.decode_mxfp4, partial(iq4_mxfp4.levels, "MXFP4")
    ),
    "IQ1_S": _on_grid("IQ1_S", iq_grids.decode_iq1_s, (2, 32, 16)),
    "IQ1_M": _on_grid("IQ1_M", iq_grids.decode_iq1_m, (32, 16, 8), first=2),
    "IQ2_XXS": _on_grid("IQ2_XXS", iq_grids.decode_iq2_xxs, (2, 64)),
    "IQ2_XS": _on_grid("IQ2_XS", iq_grids.decode_iq2_xs, (2, 64, 8)),
    "IQ2_S": _on_grid("IQ2_S", iq_grids.decode_iq2_s, (2, 32, 32, 8, 8)),
    "IQ3_XXS": _on_grid("IQ3_XXS", iq_grids.decode_iq3_xxs, (2, 64, 32)),
    "IQ3_S": _on_grid("IQ3_S", iq_grids.decode_iq3_s, (2, 64, 8, 32, 4)),
}
