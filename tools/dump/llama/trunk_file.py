"""A model without its MTP layer. Builds from before MTP take that layer for the trunk's, and refuse the file."""

from pathlib import Path

from gguf import GGUFReader, GGUFValueType, GGUFWriter

from tapgate.model.file import ModelFile
from tapgate.model.files.gguf.shards import read_shards

_FOR_EACH_LAYER = (".attention.recurrent_layers", ".attention.compress_ratios")


def declares_draft(model: ModelFile) -> bool:
    return bool(model.metadata[f"{model.spec.architecture}.block_count"] > model.spec.layers)


def write_trunk(model: ModelFile, path: Path) -> Path:
    """Copy the trunk's keys and tensors, as the file has them."""
    architecture, layers = model.spec.architecture, model.spec.layers
    left_out = ("GGUF.", "split.", "general.architecture", "general.alignment", f"{architecture}.nextn_predict_layers")
    writer = GGUFWriter(path, architecture)
    for key, field in GGUFReader(model.path).fields.items():
        if key == f"{architecture}.block_count":
            writer.add_block_count(layers)
        elif not key.startswith(left_out):
            item_type = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            value = field.contents(slice(layers) if key.endswith(_FOR_EACH_LAYER) else slice(None))
            writer.add_key_value(key, value, field.types[0], item_type)
    for tensor in (tensor for shard in read_shards(model.path).paths for tensor in GGUFReader(shard).tensors):
        if not tensor.name.startswith(f"blk.{layers}."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
