"""Checkpoints that the libraries themselves quantize and write. Each writer also gives the library's own decoding."""

import json
from types import SimpleNamespace

import torch
from checkpoints import save
from safetensors.torch import save_file

LEFT_IN_BF16 = ("lm_head", "embed_tokens", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b")


def is_quantized(name, values):
    return values.ndim == 2 and not name.removesuffix(".weight").endswith(LEFT_IN_BF16)


def linear_modules(tensors):
    """A tree of modules under the checkpoint's names, with a Linear for each matrix that releases quantize."""
    root = torch.nn.Module()
    for name, values in tensors.items():
        if is_quantized(name, values):
            *path, leaf, _ = name.split(".")
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            linear = torch.nn.Linear(*values.shape[::-1], bias=False, dtype=values.dtype)
            linear.weight.data = values.clone()
            parent.add_module(leaf, linear)
    return root


def _blocks(weight, args):
    """[blocks down, blocks across, the weights of a block]"""
    height, width = weight.shape
    tall, wide = args.block_structure or (height if args.strategy == "tensor" else 1, args.group_size or width)
    padded = torch.nn.functional.pad(weight, (0, -width % wide, 0, -height % tall))
    return padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall)).transpose(1, 2).flatten(2)


def _calibrate(linear, input_peak):
    """Minimum and maximum, as llm-compressor's plainest observer takes them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight, whole = linear.quantization_scheme, linear.weight.data, None
    if hasattr(linear, "weight_global_scale"):
        whole = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(*_blocks(weight, scheme.weights).aminmax(dim=-1), scheme.weights, whole)
    linear.weight_scale.data.copy_(scale.reshape(linear.weight_scale.shape))
    if not scheme.weights.symmetric:
        linear.weight_zero_point.data.copy_(zero)
    peak = torch.tensor(input_peak)
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data = generate_gparam(-peak, peak)
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.copy_(calculate_qparams(-peak, peak, scheme.input_activations)[0])


def with_compressed_tensors(network, folder, config, preset, others=None, **weight_args):
    """Quantize and save `network`. It is left decompressed, and quantizes its activations when it runs."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weight_args)
    if block := weight_args.get("block_structure"):
        scheme.input_activations = scheme.input_activations.model_copy(update={"group_size": block[1]})
    ignore = [f"re:.*{name}$" for name in LEFT_IN_BF16]
    apply_quantization_config(network, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore))
    for index, module in enumerate(module for module in network.modules() if hasattr(module, "weight_scale")):
        _calibrate(module, input_peak=5.0 + 0.37 * (index % 7))
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    save((others or {}) | network.state_dict(), folder, config)
    compressor.update_config(folder)
    compressor.decompress_model(network)
    return network


def compressed_tensors(tensors, folder, config, preset, **weight_args):
    others = {name: values for name, values in tensors.items() if not is_quantized(name, values)}
    return with_compressed_tensors(linear_modules(tensors), folder, config, preset, others, **weight_args)


def transformers_fp8(tensors, folder, config, block=(64, 64), scale_fmt="float"):
    """The official releases' format, by transformers' own quantizer, with fused experts left fused."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt))
    saved, decoded = {}, {}
    for name, values in tensors.items():
        parts = {name: values}
        if is_quantized(name, values) or ".experts." in name:
            parts = Fp8Quantize(quantizer).convert(parts)
            decoded[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        saved |= parts
    save(saved, folder, config | {"quantization_config": quantizer.quantization_config.to_dict()})
    return decoded


def mlx_lm(source, folder, **quantization):
    """As `mlx_lm.convert` does, but for copying the tokenizer."""
    import mlx.core as mx
    import numpy as np
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    network, config = utils.load_model(source)
    if quantization:
        network, config = utils.quantize_model(network, config, **quantization)
    utils.save_model(folder, network)
    utils.save_config(config, folder / "config.json")
    network.set_dtype(mx.float32)
    decoded = tree_flatten(utils.dequantize_model(network).parameters())
    return {name.removeprefix("language_model."): torch.tensor(np.array(values)) for name, values in decoded}


def separate_experts(tensors, keep_fused=()):
    """A tensor for each expert, as quantized releases have them."""
    split = {}
    for name, values in tensors.items():
        if ".experts." not in name or any(part in name for part in keep_fused):
            split[name] = values
            continue
        prefix, _, fused = name.rpartition(".")
        parts = fused.split("_")[:-1]
        for expert, matrix in enumerate(values):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                split[f"{prefix}.{expert}.{part}_proj.weight"] = rows.clone()
    return split


def save_shards(tensors, folder, count=3):
    places = {name: f"part-{index % count}.safetensors" for index, name in enumerate(tensors)}
    for place in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == place}, folder / place)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), "utf-8-sig")
