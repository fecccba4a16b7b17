"""How an engine quantizes the inputs of a checkpoint's matmuls. The checkpoint allows it, and the engine decides."""

from tapgate.model.errors import BadInput
from tapgate.model.files.hf.schemes import Weight
from tapgate.model.messages import shown

# The words of --activation-quant.
FP8 = "fp8"  # the inputs of FP8 weights are e4m3
FP4 = "fp4"  # the inputs of NVFP4 weights are NVFP4
UE8M0 = "ue8m0"  # FP8 blocks have powers of two as scales, and their weights are quantized again to match
MAX_SCALE = "max-scale"  # a layer's experts all take the largest of their input scales
UNFUSED = "unfused"  # each step of the quantizer is rounded to the activations' type, as in plain PyTorch
WORDS = (UE8M0, MAX_SCALE, UNFUSED, FP4, FP8)

ActivationQuant = frozenset[str]
AS_THE_CHECKPOINT_ASKS: ActivationQuant = frozenset({FP8, FP4})


def parse(text: str) -> ActivationQuant:
    words = frozenset(word.strip() for word in text.lower().split(","))
    if words == {"none"}:
        return frozenset()
    if not words <= set(WORDS) or not words & {FP8, FP4}:
        raise BadInput(
            f"--activation-quant is '{shown(text)}': give auto, none, or a list such as fp8,ue8m0 that has "
            f"{FP8} or {FP4}, and any of {UE8M0}, {MAX_SCALE} and {UNFUSED}"
        )
    return words


def describe(words: ActivationQuant) -> str:
    return ",".join(word for word in reversed(WORDS) if word in words) or "none"


def has_input_scale(weight: Weight) -> bool:
    return "input_multiplier" in weight.parts or "input_divisor" in weight.parts


def in_effect(words: ActivationQuant, weight: Weight, routed: bool) -> ActivationQuant:
    """Those of `words` that change a matmul with this weight."""
    static = has_input_scale(weight)
    kind = FP8 if weight.scheme == "fp8" else FP4 if weight.scheme == "nvfp4" and static else None
    if kind not in words:
        return frozenset()
    blocks = weight.type == "FP8_BLOCK" and not static
    exact = blocks and UE8M0 in words  # dividing by a power of two rounds nothing
    applies = {kind: True, UNFUSED: not exact, MAX_SCALE: static and routed, UE8M0: blocks}
    return frozenset(word for word in words if applies.get(word))
