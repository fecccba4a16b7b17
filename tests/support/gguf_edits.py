"""Read a small GGUF file with the gguf package, change it, and write it again."""

from dataclasses import dataclass

import gguf
import numpy as np

from tapgate.tools.fixture import tiny_model

Q = gguf.GGMLQuantizationType
V = gguf.GGUFValueType


@dataclass
class Editable:
    keys: dict  # name: value, or (value, type)
    tensors: dict  # name: (packed uint8 rows, type name)

    @staticmethod
    def read(path):
        reader = gguf.GGUFReader(path)
        keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        return Editable(keys, {t.name: (np.array(t.data).view(np.uint8), t.tensor_type.name) for t in reader.tensors})

    @staticmethod
    def tiny(path, *args, **kwargs):
        return Editable.read(tiny_model(path, *args, **kwargs).path)

    def copy(self):
        return Editable(dict(self.keys), dict(self.tensors))

    def set(self, key, value):
        """Set one of the architecture's own keys; None removes it."""
        key = f"{self.keys['general.architecture']}.{key}"
        if value is None:
            del self.keys[key]
        else:
            self.keys[key] = value

    def put(self, name, values, kind="F32"):
        self.tensors[name] = (gguf.quants.quantize(np.asarray(values, np.float32), Q[kind]).view(np.uint8), kind)

    def values(self, name):
        packed, kind = self.tensors[name]
        return np.array(gguf.quants.dequantize(packed, Q[kind]))

    def drop(self, prefix):
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefix)}

    def fuse(self, name, *parts):
        taken = [self.tensors.pop(part) for part in parts]
        self.tensors[name] = (np.concatenate([packed for packed, _ in taken], axis=-2), taken[0][1])

    def write(self, path):
        writer = gguf.GGUFWriter(path, "")
        writer.kv_data[0].clear()
        for key, value in self.keys.items():
            if isinstance(value, list) and any(type(item) is int and item >= 1 << 31 for item in value):
                value = value, V.ARRAY, V.UINT64
            writer.add_key_value(key, *(value if isinstance(value, tuple) else (value, V.get_type(value))))
        writer.data_alignment = self.keys.get("general.alignment", (32,))[0]
        for name, (packed, kind) in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(packed), raw_dtype=Q[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def write_shards(self, stem, *sizes):
        """As llama-gguf-split does: every key in the first shard. The last shard takes the remaining tensors."""
        items, count, paths = list(self.tensors.items()), len(sizes) + 1, []
        for index, size in enumerate((*sizes, len(items))):
            split = {
                "split.no": (index, V.UINT16),
                "split.count": (count, V.UINT16),
                "split.tensors.count": len(self.tensors),
            }
            shard, items = Editable(split if index else self.keys | split, dict(items[:size])), items[size:]
            paths.append(shard.write(stem.with_name(f"{stem.name}-{index + 1:05}-of-{count:05}.gguf")))
        return paths


def fuse_all(file):
    for name in list(file.tensors):
        block = name.rsplit(".", 2)[0]
        if name.endswith("ffn_gate_exps.weight"):
            file.fuse(f"{block}.ffn_gate_up_exps.weight", name, f"{block}.ffn_up_exps.weight")
        if name.endswith("attn_q.weight"):
            file.fuse(f"{block}.attn_qkv.weight", name, f"{block}.attn_k.weight", f"{block}.attn_v.weight")


def as_ollama(file):
    """The two-layer tiny model as Ollama exports one."""
    file.set("attention.recurrent_layers", None)
    file.set("full_attention_interval", None)
    file.set("attention.head_count_kv", [0, 2, 2])
    file.set("rope.dimension_sections", [3, 3, 2])
    file.set("feed_forward_length", 0)
    file.set("ssm.v_head_reordered", True)
    file.tensors["blk.0.ssm_dt"] = file.tensors.pop("blk.0.ssm_dt.bias")
    file.put("v.blk.0.attn_q.weight", np.ones((8, 8)), "F16")
    file.put("v.patch_embed.weight", np.ones((2, 2, 2, 2)), "F16")


def without_draft(file):
    """What the converter's --no-mtp writes."""
    file.drop("blk.2.")
    file.set("nextn_predict_layers", None)
    file.set("block_count", 2)
    file.set("attention.recurrent_layers", [True, False])


def draft_only(file):
    """What the converter's --mtp writes."""
    file.drop(("blk.0.", "blk.1."))
