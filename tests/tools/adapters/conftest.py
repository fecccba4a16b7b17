"""The embedded model as checkpoints, written by transformers and converted by mlx-lm."""

import importlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tapgate.model.file import open_model
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.refsets.defaults import MODEL


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """In bf16, with the experts fused as the released checkpoints have them."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("checkpoint")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "docs" / "examples")
        network = importlib.import_module("gguf_in_transformers").load(MODEL, torch.bfloat16)
    network.config.save_pretrained(folder)
    save_file(
        {name: tensor.contiguous() for name, tensor in network.state_dict().items()}, folder / "model.safetensors"
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(open_model(MODEL).metadata)._bpe).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="session")
def mlx_checkpoints(checkpoint, tmp_path_factory):
    """`mlx_lm.convert`'s output, by its type."""
    mlx_lm = pytest.importorskip("mlx_lm")
    folder = tmp_path_factory.mktemp("mlx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(mlx_lm.utils.MODEL_REMAPPING, "qwen3_5_moe_text", "qwen3_5_moe")
        mlx_lm.convert(str(checkpoint), str(folder / "bf16"))
        mlx_lm.convert(str(checkpoint), str(folder / "4-bit"), quantize=True)
    return {name: folder / name for name in ("bf16", "4-bit")}
