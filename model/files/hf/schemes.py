"""Recognise how each weight is stored, and gather the tensors that make it up. Decoding is the oracle's job."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from tapgate.model.errors import BadInput
from tapgate.model.files.hf.quant_config import QuantConfig
from tapgate.model.files.hf.tensor_file import ListedTensor
from tapgate.model.messages import shown

Scheme = Literal["float", "fp8", "nvfp4", "compressed_int", "gptq", "awq", "mlx"]

FLOATS = ("F32", "F16", "BF16", "F64")
_WORDS = ("I32", "U32")
_NVFP4_GROUP = 16


@dataclass(frozen=True)
class Weight:
    """A vector, a matrix [N, K] or a stack of experts [E, N, K]. In a stack, each part starts with the experts' axis.

    The parts are `codes`, and whichever the scheme has of: `scales`, `zeros` and `biases`, each with one entry for
    a block; `groups`, the block of each column; `multiplier` or `divisor`, for the whole matrix; and
    `input_multiplier` or `input_divisor`, the same for an engine that quantizes the activations.
    """

    scheme: Scheme
    type: str  # as `check` shows it
    shape: tuple[int, ...]
    parts: dict[str, ListedTensor]
    bits: int = 0
    block: tuple[int, int] = (1, 1)  # rows and columns that share a scale
    zero_offset: int = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


class _Module:
    """The tensors of one module. Those that are taken leave `left`."""

    def __init__(self, stem: str, left: dict[str, ListedTensor], config: QuantConfig) -> None:
        self.stem, self.left, self.config = stem, left, config

    def has(self, suffix: str) -> bool:
        return f"{self.stem}.{suffix}" in self.left

    def take(self, suffix: str, dtypes: tuple[str, ...], axes: tuple[int, ...] | None = None) -> ListedTensor:
        entry = self.left.pop(f"{self.stem}.{suffix}", None)
        if entry is None:
            raise BadInput(f"{shown(self.stem)} is quantized, and the checkpoint lacks its {suffix}")
        if entry.dtype not in dtypes or not entry.size or (axes and len(entry.shape) not in axes):
            raise _unknown(entry)
        return entry

    def scalars(self, experts: list[int], **suffixes: str) -> dict[str, ListedTensor]:
        """Those of the optional parts that are there, each with one number for a matrix."""
        present = {part: self.take(suffix, FLOATS) for part, suffix in suffixes.items() if self.has(suffix)}
        return {part: _reshaped(entry, *experts, 1, 1) for part, entry in present.items()}


def _unknown(entry: ListedTensor) -> BadInput:
    return BadInput(f"{shown(entry.name)} is {entry.dtype} {list(entry.shape)}, which fits no supported quantization")


def _reshaped(entry: ListedTensor, *shape: int) -> ListedTensor:
    if entry.size != math.prod(shape):
        raise _unknown(entry)
    return replace(entry, shape=shape)


def _shaped(entry: ListedTensor, *shape: int) -> ListedTensor:
    if entry.shape != shape:
        raise _unknown(entry)
    return entry


def _block_size(length: int, scales: ListedTensor, axis: int, declared: int = 0) -> int:
    """How many of `length` weights share a scale. Only a declared size may leave a shorter last block."""
    count = scales.shape[axis]
    if declared and -(-length // declared) == count:
        return declared
    if length % count:
        raise _unknown(scales)
    return length // count


def _bits(words: ListedTensor, axis: int, count: int, allowed: tuple[int, ...]) -> int:
    """The width of `count` codes that are packed along an axis of 32-bit words."""
    fitting = [bits for bits in allowed if -(-count * bits // 32) == words.shape[axis]]
    if len(fitting) != 1:
        raise _unknown(words)
    return fitting[0]


def _fp8(module: _Module) -> Weight:
    codes = module.take("weight", ("F8_E4M3",), (2, 3))
    *experts, rows, columns = codes.shape
    suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"  # both multiply
    scales = module.take(suffix, (*FLOATS, "F8_E8M0"))
    grid = scales.shape[len(experts) :]
    grid = grid[::2] if len(grid) == 4 else (*grid, 1, 1)[:2]  # ModelOpt saves blocks as [rows, 1, columns, 1]
    scales = _reshaped(scales, *experts, *grid)
    declared = module.config.block
    block = _block_size(rows, scales, -2, declared[0]), _block_size(columns, scales, -1, declared[1])
    kind = "BLOCK" if block == declared or grid[1] > 1 else "ROW" if grid[0] > 1 else "TENSOR"
    inputs = "activation_scale" if module.has("activation_scale") else "input_scale"
    parts = {"codes": codes, "scales": scales} | module.scalars(experts, input_multiplier=inputs)
    return Weight("fp8", f"FP8_{kind}", codes.shape, parts, 8, block)


def _nvfp4(module: _Module, suffix: str) -> Weight:
    codes = module.take(suffix, ("U8",), (2, 3))
    *experts, rows, pairs = codes.shape
    if 2 * pairs % _NVFP4_GROUP:
        raise _unknown(codes)
    scales = _shaped(module.take("weight_scale", ("F8_E4M3",)), *experts, rows, 2 * pairs // _NVFP4_GROUP)
    if suffix == "weight":  # ModelOpt
        parts = module.scalars(experts, multiplier="weight_scale_2", input_multiplier="input_scale")
    else:
        parts = module.scalars(experts, divisor="weight_global_scale", input_divisor="input_global_scale")
    if not parts.keys() & {"multiplier", "divisor"}:
        raise BadInput(f"{shown(module.stem)} is NVFP4, and the checkpoint lacks its global scale")
    if module.config.of_module(codes.name.rpartition(".")[0]).get("quant_algo") == "W4A16_NVFP4":
        parts.pop("input_multiplier", None)
    parts |= {"codes": codes, "scales": scales}
    return Weight("nvfp4", "NVFP4", (*experts, rows, 2 * pairs), parts, 4, (1, _NVFP4_GROUP))


def _compressed_int(module: _Module) -> Weight:
    codes = module.take("weight_packed", _WORDS, (2, 3))
    *experts, rows, _ = codes.shape
    columns = int(module.take("weight_shape", ("I64", "I32"), (1, 2)).bits().flat[-1])
    bits = _bits(codes, -1, columns, (2, 4, 8))
    scales = module.take("weight_scale", FLOATS, (len(codes.shape),))
    groups = scales.shape[-1]
    parts = {"codes": codes, "scales": _shaped(scales, *experts, rows, groups)}
    if module.has("weight_zero_point"):
        parts["zeros"] = _shaped(module.take("weight_zero_point", _WORDS), *experts, -(-rows * bits // 32), groups)
    if module.has("weight_g_idx"):
        parts["groups"] = _shaped(module.take("weight_g_idx", ("I32", "I64")), *experts, columns)
    block = 1, _block_size(columns, scales, -1)
    return Weight("compressed_int", f"INT{bits}", (*experts, rows, columns), parts, bits, block)


def _gptq_or_awq(module: _Module) -> Weight:
    """Both keep the matrix transposed. GPTQ packs it along K, and AWQ along N."""
    codes, zeros = module.take("qweight", _WORDS, (2,)), module.take("qzeros", _WORDS, (2,))
    if module.config.method not in ("gptq", "awq", "auto-round"):
        raise BadInput(f"{shown(codes.name)} is GPTQ or AWQ, and config.json declares neither")
    scales = module.take("scales", FLOATS, (2,))
    groups, rows = scales.shape
    parts = {"codes": codes, "scales": scales, "zeros": _shaped(zeros, groups, zeros.shape[1])}
    declared = module.config.block[1]
    if codes.shape[1] != rows:
        _shaped(codes, codes.shape[0], zeros.shape[1])
        columns = codes.shape[0]
        block = 1, _block_size(columns, scales, 0, declared)
        return Weight("awq", "AWQ4", (rows, columns), parts, _bits(zeros, 1, rows, (4,)), block)
    bits = _bits(zeros, 1, rows, (2, 4, 8))
    columns = codes.shape[0] * 32 // bits
    if module.has("g_idx"):
        parts["groups"] = _shaped(module.take("g_idx", ("I32", "I64")), columns)
    block = 1, _block_size(columns, scales, 0, declared)
    return Weight("gptq", f"GPTQ{bits}", (rows, columns), parts, bits, block, module.config.zero_offset)


def _mlx(module: _Module) -> Weight:
    codes = module.take("weight", ("U32",), (2, 3))
    scales = module.take("scales", FLOATS, (len(codes.shape),))
    group = module.config.of_module(codes.name.removesuffix(".weight")).get("group_size")
    if module.config.method != "mlx" or type(group) is not int or group < 1:
        raise BadInput(f"{shown(codes.name)} is quantized by MLX, and config.json gives no group_size for it")
    *outer, groups = _shaped(scales, *codes.shape[:-1], scales.shape[-1]).shape
    parts = {"codes": codes, "scales": scales, "biases": _shaped(module.take("biases", FLOATS), *scales.shape)}
    bits = _bits(codes, -1, groups * group, (2, 3, 4, 5, 6, 8))
    return Weight("mlx", f"MLX{bits}", (*outer, groups * group), parts, bits, (1, group))


def _quantized(module: _Module, suffix: str, codes: ListedTensor) -> Weight:
    match suffix, codes.dtype:
        case "weight", "F8_E4M3":
            return _fp8(module)
        case "weight" | "weight_packed", "U8":
            return _nvfp4(module, suffix)
        case "weight", "U32":
            return _mlx(module)
        case "weight_packed", _:
            return _compressed_int(module)
        case "qweight", _:
            return _gptq_or_awq(module)
    raise _unknown(codes)


def gather_weights(entries: dict[str, ListedTensor], config: QuantConfig) -> dict[str, Weight]:
    """Each weight under the name that it has in a checkpoint that is not quantized."""
    left, weights = dict(entries), {}
    for name, entry in entries.items():
        stem, _, suffix = name.rpartition(".")
        if suffix in ("weight_packed", "qweight") or (suffix == "weight" and entry.dtype not in FLOATS):
            weights[f"{stem}.weight"] = _quantized(_Module(stem, left, config), suffix, entry)
    for name, entry in left.items():
        if name in weights or entry.dtype not in FLOATS:
            raise _unknown(entry)
        if name.endswith("conv1d.weight") and len(entry.shape) == 3 and 1 in entry.shape[1:]:
            entry = _reshaped(entry, entry.shape[0], entry.shape[1] * entry.shape[2])
        weights[name] = Weight("float", entry.dtype, entry.shape, {"codes": entry})
    return weights
