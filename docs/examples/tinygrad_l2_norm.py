"""Tap the L2 norm in tinygrad 0.13.0's first delta layer, on the embedded model.

    python docs/examples/tinygrad_l2_norm.py TAPS

tinygrad has no hooks, so this wraps the two methods of its tensors that lie on either side of the norm. Without
clang or a GPU, set DEV=PYTHON.
"""

import sys
from typing import Any
from unittest.mock import patch

from tinygrad import Tensor
from tinygrad.llm.model import Transformer

from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL

TOKENS = [321]


def record() -> Recorder:
    network, _ = Transformer.from_gguf(MODEL, max_context=16)
    layer, split, normalize = network.blk[0], Tensor.split, Tensor.normalize
    recorder = Recorder("f16", name="tinygrad", ops={"[qk]_conv_predelta": "f32"})
    normed = ["q_conv_predelta-0", "k_conv_predelta-0"]

    def tapped_split(conv_output: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
        recorder.tap("conv_output_silu-0", conv_output.numpy())
        return split(conv_output, *arguments, **keywords)

    def tapped_normalize(heads: Tensor, **keywords: Any) -> Tensor:
        result = normalize(heads, **keywords)
        recorder.tap(normed.pop(0), result.numpy())
        return result

    x = layer.attn_norm(network.token_embd(Tensor([TOKENS])).float()).realize()
    layer._init_state(x)
    with recorder.step(TOKENS), patch.multiple(Tensor, split=tapped_split, normalize=tapped_normalize):
        layer._attention(x, 0)
    return recorder


if __name__ == "__main__":
    record().save(sys.argv[1])
