"""Run llama.cpp's converter on each checkpoint, to `FOLDER.gguf`: convert.py LLAMA_CPP FOLDER..."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
main = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]
base = sys.modules["conversion.base"]
# It knows tokenizers by hash, and so not ours.
base.TextModel.get_vocab_base_pre = lambda model, _: "qwen2" if model.model_arch.name == "QWEN3NEXT" else "qwen35"
through_transformers = base.ModelBase.load_hparams

for folder in folders:
    # transformers renames qwen4exp's layer types, and the converter then writes dense attention.
    raw = json.loads((folder / "config.json").read_text())
    load = through_transformers if folder.name == "as-shipped" else lambda *_, raw=raw, **__: dict(raw)
    sys.argv[1:] = [str(folder), "--outtype", "q8_0", "--outfile", f"{folder}.gguf"]
    with patch.object(base.ModelBase, "load_hparams", staticmethod(load)):
        main()
