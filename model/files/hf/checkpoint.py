"""A checkpoint's folder: its configuration, and its weights under their text-only names."""

import os
import re
from pathlib import Path
from typing import Literal

from tapgate.model.errors import BadInput
from tapgate.model.files.hf.jsonfile import Json, read_object, section
from tapgate.model.files.hf.quant_config import GPTQ_FILE, MODELOPT_FILE, read_quant_config
from tapgate.model.files.hf.schemes import gather_weights
from tapgate.model.files.hf.tensor_file import ListedTensor, read_entries
from tapgate.model.files.limits import MAX_INTEGERS, MAX_SHARDS, MAX_TENSORS
from tapgate.model.messages import naming, shown

_INDEX = "model.safetensors.index.json"
_SIDE_FILES = (
    *("config.json", "generation_config.json", _INDEX, MODELOPT_FILE, GPTQ_FILE),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "vocab.json", "merges.txt"),
)
_VISION = ("model.visual.", "visual.", "vision_tower.", "model.language_model.visual.")
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale")
_HASH_CONSTANTS = (".layer_multipliers", ".ngram_heads_offsets", ".ngram_heads_vocab_sizes")
_TABLE_SHARD = re.compile(r"(.*)\.shard_\d+\.weight")
# These bring each name to one form: text-only, and with `.weight` on fused experts as on any other matrix.
_RENAMES = (
    (re.compile(r"^model\.language_model\."), "model."),
    (re.compile(r"^language_model\."), ""),
    (re.compile(r"^model\.(?=mtp\.|lm_head\.)"), ""),
    (re.compile(r"(\.experts\.(?:gate_up|down)_proj)(_scale_inv)?$"), r"\1.weight\2"),
)


class Checkpoint:
    """Errors give the cause, and leave naming the folder to the caller."""

    def __init__(self, folder: Path) -> None:
        if not os.path.isdir(folder):
            raise BadInput("not a folder" if os.path.exists(folder) else "no such folder")
        self.folder = folder
        self.shards = self._find_shards()
        self.paths = (*self.shards, *(folder / name for name in _SIDE_FILES if self.has(name)))
        self.config = _text_config(self.read("config.json")) if self.has("config.json") else None
        self.quantization = read_quant_config(self.config or {}, self.read(MODELOPT_FILE), self.read(GPTQ_FILE))
        self.vision_tensors = self.cache_scales = 0
        self.integers: dict[str, list[int]] = {}  # an n-gram embedding's constants, by the last word of their names
        entries = _with_shared_scales(self._read_shards())
        # mlx-lm saves the conv as [channels, width, 1], and by that shape knows that the gains hold their 1 already.
        convs = (entry.shape for name, entry in entries.items() if name.endswith("conv1d.weight"))
        self.format: Literal["hf", "mlx"] = "mlx" if any(shape[2:] == (1,) for shape in convs) else "hf"
        self.weights = gather_weights(entries, self.quantization)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def read(self, name: str) -> Json:
        """One of the folder's JSON files, or nothing if it is absent."""
        return read_object(self.folder / name) if self.has(name) else {}

    def _find_shards(self) -> list[Path]:
        if self.has(_INDEX):
            names = self._indexed_shards()
        else:
            names = sorted(path.name for path in self.folder.glob("*.safetensors") if not path.name.startswith("."))
        if not names:
            raise BadInput(f"a folder that holds no .safetensors file{self._other_weights()}")
        if len(names) > MAX_SHARDS:
            raise BadInput(f"it has {len(names):,} shards, and the limit is {MAX_SHARDS:,}")
        for name in names:
            if not os.path.isfile(self.folder / name):
                raise BadInput(f"the folder lacks {shown(name)}; download it again")
        return [self.folder / name for name in names]

    def _indexed_shards(self) -> list[str]:
        places = self.read(_INDEX).get("weight_map")
        if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
            raise BadInput(f"{_INDEX} has no weight_map of file names")
        names = sorted(set(places.values()))
        for name in names[:MAX_SHARDS]:
            if Path(name).name != name:
                raise BadInput(f"{_INDEX} names a file outside its folder: {shown(name)}")
        return names

    def _other_weights(self) -> str:
        if any(self.folder.glob("*.gguf")):
            return ": to open a GGUF file, name the file itself"
        if any(self.folder.glob("pytorch_model*.bin")):
            return ": pickled weights can run code, so they are not read"
        return ""

    def _read_shards(self) -> dict[str, ListedTensor]:
        entries: dict[str, ListedTensor] = {}
        spent = 0
        for path in self.shards:
            with naming(shown(path.name, 255)):
                listed, header_bytes = read_entries(path, spent)
                spent += header_bytes
                if len(entries) + len(listed) > MAX_TENSORS:
                    raise BadInput(f"the shards hold more than the limit of {MAX_TENSORS:,} tensors")
                for entry in listed:
                    self._add(entries, entry)
        return entries

    def _add(self, entries: dict[str, ListedTensor], entry: ListedTensor) -> None:
        name = entry.name
        if name.startswith(_VISION):
            self.vision_tensors += 1
        elif name.endswith(_CACHE_SCALES):
            self.cache_scales += 1
        elif name.endswith(_HASH_CONSTANTS):
            if entry.dtype != "I64" or entry.size > MAX_INTEGERS:
                raise BadInput(f"{shown(name)} must hold at most {MAX_INTEGERS:,} integers of 64 bits")
            self.integers[name.rpartition(".")[2]] = entry.bits().ravel().tolist()
        else:
            for pattern, replacement in _RENAMES:
                name = pattern.sub(replacement, name)
            if entries.setdefault(name, entry) is not entry:
                raise BadInput(f"the checkpoint has {shown(name)} twice")


def _with_shared_scales(entries: dict[str, ListedTensor]) -> dict[str, ListedTensor]:
    """The shards of an FP8 table share one scale, saved under the table's name. Give it to each of them."""
    scales = {name: f"{shard[1]}.weight_scale" for name in entries if (shard := _TABLE_SHARD.fullmatch(name))}
    own = {f"{name}_scale": entries[scale] for name, scale in scales.items() if scale in entries}
    for scale in scales.values():
        entries.pop(scale, None)
    return own | entries


def _text_config(config: Json) -> Json:
    """The text model's settings, with RoPE's on top, wherever this version of transformers put them."""
    text = section(config, "text_config")
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings") or text.get("tie_word_embeddings")}
    flat = config | {key: value for key, value in text.items() if value is not None} | tied
    for key in ("rope_parameters", "rope_scaling"):
        if rope := section(flat, key):
            flat |= rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    return flat
