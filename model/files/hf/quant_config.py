"""What a checkpoint's configuration says of its quantization, beyond what its tensors show."""

from dataclasses import dataclass, field
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.model.files.hf.jsonfile import Json, section
from tapgate.model.messages import shown

# Where the libraries that do not write into config.json keep their settings.
MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"

_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", None)
_COMPRESSED_FORMATS = ("dense", "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
_GPTQ_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
_AUTO_ROUND_ZERO_OFFSETS = {
    "auto_round:auto_gptq": 1,
    "auto_round": 0,
    "auto_round:gptqmodel": 0,
    "auto_round:auto_awq": 0,
}


@dataclass(frozen=True)
class QuantConfig:
    method: str | None = None  # the library or format that the configuration names
    block: tuple[int, int] = (0, 0)  # rows and columns that share a scale, where declared
    zero_offset: int = 0  # GPTQ's first format stores each zero point less 1
    modules: Json = field(default_factory=dict)  # settings by the saved name of a module
    defaults: Json = field(default_factory=dict)

    def of_module(self, name: str) -> Json:
        own = self.modules.get(name)
        return own if isinstance(own, dict) else self.defaults


def read_quant_config(config: Json, modelopt: Json, gptq: Json) -> QuantConfig:
    """From config.json, and from the two side files. A scheme that we cannot decode is refused by name."""
    if mlx := section(config, "quantization"):
        return _mlx(mlx)
    if modelopt:
        return _modelopt(modelopt)
    settings = section(config, "quantization_config") or ({"quant_method": "gptq"} | gptq if gptq else {})
    if not settings:
        return QuantConfig()
    return _READERS[_one_of(settings.get("quant_method"), tuple(_READERS), "quantization method")](settings)


def _one_of(value: Any, known: tuple[Any, ...], what: str) -> Any:
    if value not in known:
        names = ", ".join(str(name) for name in known if name is not None)
        raise BadInput(f"{what} '{shown(value)}' is not supported; these are: {names}")
    return value


def _block(sizes: Any) -> tuple[int, int]:
    match sizes:
        case [int(rows), int(columns)] if rows >= 0 and columns > 0 and max(rows, columns) < 1 << 31:
            return rows, columns
    return 0, 0


def _mlx(settings: Json) -> QuantConfig:
    for module in (settings, *settings.values()):
        if isinstance(module, dict):
            _one_of(module.get("mode", "affine"), ("affine",), "MLX quantization mode")
    return QuantConfig("mlx", modules=settings, defaults=settings)


def _modelopt(document: Json) -> QuantConfig:
    settings = section(document, "quantization") or document
    layers = section(settings, "quantized_layers")
    mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    for layer in [section(layers, name) for name in layers] if mixed else [settings]:
        _one_of(layer.get("quant_algo"), _MODELOPT_ALGORITHMS, "ModelOpt algorithm")
    return QuantConfig("modelopt", modules=layers, defaults=settings)


def _fp8(settings: Json) -> QuantConfig:
    _one_of(settings.get("fmt", "e4m3"), ("e4m3",), "FP8 format")
    return QuantConfig("fp8", _block(settings.get("weight_block_size")))


def _compressed_tensors(settings: Json) -> QuantConfig:
    if section(settings, "transform_config"):
        raise BadInput("compressed-tensors transforms, such as Hadamard rotation, are not supported")
    groups, block = section(settings, "config_groups"), (0, 0)
    for group in (section(groups, name) for name in groups):
        _one_of(group.get("format") or settings.get("format"), _COMPRESSED_FORMATS, "compressed-tensors format")
        if inputs := section(group, "input_activations"):
            _one_of(inputs.get("type"), ("float",), "quantization of activations to type")
        block = max(block, _block(section(group, "weights").get("block_structure")))
    return QuantConfig("compressed-tensors", block)


def _gptq(settings: Json) -> QuantConfig:
    given = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    offset = _GPTQ_ZERO_OFFSETS[_one_of(given, tuple(_GPTQ_ZERO_OFFSETS), "GPTQ checkpoint format")]
    return QuantConfig("gptq", _block([1, settings.get("group_size")]), offset)


def _auto_round(settings: Json) -> QuantConfig:
    given = settings.get("packing_format", "auto_round:auto_gptq")
    offset = _AUTO_ROUND_ZERO_OFFSETS[_one_of(given, tuple(_AUTO_ROUND_ZERO_OFFSETS), "AutoRound packing format")]
    return QuantConfig("auto-round", _block([1, settings.get("group_size")]), offset)


def _awq(settings: Json) -> QuantConfig:
    _one_of(str(settings.get("version") or settings.get("format") or "gemm").lower(), ("gemm",), "AWQ version")
    return QuantConfig("awq", _block([1, settings.get("group_size")]))


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _awq,
}
