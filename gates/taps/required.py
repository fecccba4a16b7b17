"""Which taps the engine must give, and from which layers."""

from collections.abc import Collection

from tapgate.gates.oracle.taps import cache_taps, layer_stage, nodes_by_name, stages, tap_names
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.source import stem_of
from tapgate.refsets.steps import Graph

# These exist only in the registers of a fused kernel, or are another tap again. The oracle spans them.
FUSED = ("a_softplus", "conv_output_raw", "gate_sigmoid", "ffn_shexp_gated", "mtp_ffn_shexp_gated", "mtp_h_input")


def layer_input(spec: Spec, layer: int) -> str:
    """The tap that a trunk layer reads or, after the last layer, the final norm."""
    _embedding, *later = (stage for stage in stages(spec) if stage.graph == "trunk")
    return later[layer].inputs[0]


def kv_fill_taps(spec: Spec) -> set[str]:
    """All that a draft forward gives when it only fills the KV cache."""
    return set(cache_taps(layer_stage(spec, spec.layers)))


def history_taps(spec: Spec) -> set[str]:
    """What later steps need of an untapped step's rows: their keys, values and hidden rows."""
    return {name for name, (node, _) in nodes_by_name(spec).items() if node.cached or node.op == "h_nextn"}


def engine_taps(spec: Spec, graph: Graph, layers: Collection[int] | None = None) -> set[str]:
    """The taps of a step, or those of some layers with their inputs. The draft is layer `spec.layers`."""
    names = {tap for tap in tap_names(spec, graph) if stem_of(tap) not in FUSED}
    if layers is None:
        return names
    if graph == "draft":
        return names if spec.layers in layers else set()
    suffixes = {"", *map(str, layers)}
    inputs = {layer_input(spec, layer) for layer in (*layers, spec.layers)}
    return {tap for tap in names if tap.partition("-")[2] in suffixes} | inputs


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
