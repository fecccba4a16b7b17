"""ggml's tensor types: their ids and block sizes."""

from typing import NamedTuple


class TensorType(NamedTuple):
    """A row is a run of blocks, each of `weights` values in `nbytes` bytes."""

    id: int
    weights: int
    nbytes: int


TYPES = {
    "F32": TensorType(0, 1, 4),
    "F16": TensorType(1, 1, 2),
    "BF16": TensorType(30, 1, 2),
    "Q8_0": TensorType(8, 32, 34),
    "Q5_1": TensorType(7, 32, 24),
    "Q5_0": TensorType(6, 32, 22),
    "Q4_1": TensorType(3, 32, 20),
    "Q4_0": TensorType(2, 32, 18),
    "Q6_K": TensorType(14, 256, 210),
    "Q5_K": TensorType(13, 256, 176),
    "Q4_K": TensorType(12, 256, 144),
    "Q3_K": TensorType(11, 256, 110),
    "Q2_K": TensorType(10, 256, 84),
    "IQ4_NL": TensorType(20, 32, 18),
    "IQ4_XS": TensorType(23, 256, 136),
    "IQ3_S": TensorType(21, 256, 110),
    "IQ3_XXS": TensorType(18, 256, 98),
    "IQ2_S": TensorType(22, 256, 82),
    "IQ2_XS": TensorType(17, 256, 74),
    "IQ2_XXS": TensorType(16, 256, 66),
    "IQ1_M": TensorType(29, 256, 56),
    "IQ1_S": TensorType(19, 256, 50),
    "MXFP4": TensorType(39, 32, 17),
}
FLOAT_TYPES = ("F32", "F16", "BF16")

_NAMES = {kind.id: name for name, kind in TYPES.items()} | {
    # Known only so that a refusal can name them.
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
}


def type_name(type_id: int) -> str:
    return _NAMES.get(type_id, f"unknown type {type_id}")


def row_bytes(kind: str, length: int) -> int:
    """Bytes in a row of `length` weights."""
    block = TYPES[kind]
    return length // block.weights * block.nbytes
