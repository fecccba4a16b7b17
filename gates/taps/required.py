"""Which taps the engine must give, and from which layers."""

from collections.abc import Collection

from tapgate.gates.oracle.qwen35 import tap_names
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.steps import Graph

# These exist only in the registers of a fused kernel, or are another tap again. The oracle spans them.
FUSED = ("a_softplus", "conv_output_raw", "gate_sigmoid", "ffn_shexp_gated", "mtp_ffn_shexp_gated", "mtp_h_input")
INCOMING = ("state_predelta", "conv_states")
OUTGOING = ("new_state", "conv_state_last")
CACHED = ("Kcur", "Vcur", "mtp_Kcur", "mtp_Vcur")
STORED = (  # all that a store-only walk gives
    *("mtp_tok_embd", "mtp_enorm", "mtp_hnorm", "mtp_concat", "mtp_eh_proj", "mtp_attn_norm"),
    *("mtp_Kcur_proj", "mtp_Kcur_normed", "mtp_Kcur", "mtp_Vcur"),
)


def stem_of(tap: str) -> str:
    return tap.partition("-")[0]


def layer_input(layer: int) -> str:
    """The tap that a trunk layer reads or, after the last layer, the final norm."""
    return f"l_out-{layer - 1}" if layer else "model.input_embed"


def engine_taps(spec: Spec, graph: Graph, layers: Collection[int] | None = None) -> set[str]:
    """The taps of a step, or those of some layers with their inputs. The draft is layer `spec.layers`."""
    names = {tap for tap in tap_names(spec, graph) if stem_of(tap) not in FUSED}
    if layers is None:
        return names
    if graph == "draft":
        return names if spec.layers in layers else set()
    suffixes = {"", *map(str, layers)}
    return {tap for tap in names if tap.partition("-")[2] in suffixes} | set(map(layer_input, (*layers, spec.layers)))


def one_layer_of_each_kind(model: ModelFile) -> tuple[int, ...]:
    """Layers that between them run every compiled kernel: each has a tensor in a type that no earlier one has."""
    seen: set[tuple[str, str]] = set()
    layers = []
    for layer in range(model.spec.layers):
        prefix = f"blk.{layer}."
        own = {(name[len(prefix) :], stored.type) for name, stored in model.tensors.items() if name.startswith(prefix)}
        if own - seen:
            layers.append(layer)
        seen |= own
    return (*layers, model.spec.layers) if model.spec.has_draft else tuple(layers)


def last_layer_of_each_mixer(spec: Spec) -> tuple[int, ...]:
    layers = sorted({recurrent: layer for layer, recurrent in enumerate(spec.recurrent)}.values())
    return (*layers, spec.layers) if spec.has_draft else tuple(layers)
