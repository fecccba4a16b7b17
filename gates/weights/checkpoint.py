"""A Hugging Face checkpoint folder, read a slice at a time."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.header import not_a_download, shown

_INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "F16", "BF16", "F64")
_VISION = ("model.visual.", "visual.", "vision_tower.")
# Multimodal checkpoints nest the text model. These bring each name to the text-only form.
_PREFIXES = (
    (r"^model\.language_model\.", "model."),
    (r"^language_model\.", ""),
    (r"^model\.(?=mtp\.|lm_head\.)", ""),
    (r"(?<=\.experts\.)(gate_up_proj|down_proj)\.weight$", r"\1"),
)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {shown(error)}") from None
    if not isinstance(document, dict):
        raise BadInput(f"{path} does not hold a JSON object")
    return document


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BadInput(f"--checkpoint {folder}: {'not a folder' if folder.exists() else 'no such folder'}")
    if not (folder / _INDEX).exists():
        if files := sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith(".")):
            return files
        raise BadInput(f"{folder} holds no .safetensors file")
    places = _read_object(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise BadInput(f"{folder / _INDEX} has no weight_map of file names")
    names = sorted(set(places.values()))
    for name in names:
        if Path(name).name != name:
            raise BadInput(f"{folder / _INDEX} names a file outside its folder: {shown(name)}")
        if not (folder / name).is_file():
            raise BadInput(f"{folder} lacks {shown(name)}, which its index lists")
    return [folder / name for name in names]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            cause = not_a_download(file.read(256)) or f"truncated, or not a safetensors file ({shown(error)})"
        raise BadInput(f"{path}: {cause}") from None


class Checkpoint:
    """The text model's tensors under their text-only names, and its configuration if the folder has one."""

    def __init__(self, folder: Path) -> None:
        self._slices: dict[str, Any] = {}
        self.vision_tensors = 0
        for path in _files(folder):
            file = _open(path)
            for name in file.keys():  # noqa: SIM118
                self._add(path, name, file.get_slice(name))
        self.shapes = {name: tuple(part.get_shape()) for name, part in self._slices.items()}
        self.config: dict[str, Any] | None = None
        if (folder / "config.json").exists():
            config = _read_object(folder / "config.json")
            self.config = config | text if isinstance(text := config.get("text_config"), dict) else config

    def _add(self, path: Path, saved_as: str, part: Any) -> None:
        if saved_as.startswith(_VISION):
            self.vision_tensors += 1
            return
        if part.get_dtype() not in _FLOATS:
            raise BadInput(
                f"{path}: {shown(saved_as)} is {part.get_dtype()}; quantized checkpoints are not supported, "
                "so give the BF16 one"
            )
        name = saved_as
        for pattern, replacement in _PREFIXES:
            name = re.sub(pattern, replacement, name)
        if name in self._slices:
            raise BadInput(f"{path}: the checkpoint has {shown(name)} twice")
        self._slices[name] = part

    def read(self, name: str, *index: int | slice) -> torch.Tensor:
        part: torch.Tensor = self._slices[name][index or slice(None)]
        return part
