"""The default run's second model, whose sizes reach the kernels' branches that the embedded model's do not."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause
from tapgate.model.device import Device
from tapgate.model.file import open_model
from tapgate.model.spec import Spec, Yarn

TAPS_CLAUSE = "engine_passes_at_awkward_sizes"
CONTEXT = 164  # of its long run: the first model answers for length

# Few widths or counts are powers of two, there are three value heads to a key head, and no scale is 1.
_SIZES = {"expert_width": 96, "ffn_width": 160, "expert_scale": 1.5, "yarn": Yarn(4.0, 4096)}
_INTERPRETED = {
    "types": "Q8_0", "width": 96, "heads": 3, "kv_heads": 1, "head_dim": 32, "rope_dims": 16,
    "key_heads": 2, "value_heads": 6, "delta_dim": 16, "experts": 7, "experts_used": 3, "vocab": 1027,
}  # fmt: skip
# A GPU's GEMV takes a row's columns a span at a time. These are part of a span (768), a span and a part (1,536, in the
# draft), several spans (3,072), and one span of four warps (4,096). Past 128 experts, a warp ranks them in parts.
# Most token ids are too large for float16 to hold.
_COMPILED = {
    "width": 768, "heads": 16, "kv_heads": 2, "head_dim": 256, "rope_dims": 64,
    "key_heads": 8, "value_heads": 24, "delta_dim": 128, "experts": 131, "experts_used": 5, "vocab": 8195,
}  # fmt: skip


def sizes(device: Device) -> dict[str, Any]:
    """As `tapgate.tools.fixture.tiny_model` takes them."""
    return _SIZES | (_COMPILED if device.is_gpu else _INTERPRETED)


def request(path: Path, device: Device, seed: int = 0) -> Request:
    """The user's other flags are for the first model."""
    return Request(open_model(path), device, ctx=CONTEXT, seed=seed)


def one_clause(spec: Spec, clauses: Sequence[Clause], name: str = TAPS_CLAUSE) -> Clause:
    """That model's clauses as one, with the first of their failures."""
    ran = [clause for clause in clauses if clause.verdict != "not_run"]
    sizes = f"width {spec.width}, {spec.value_heads} value heads on {spec.key_heads} key heads, {spec.experts} experts"
    failure = None
    if failed := next((clause for clause in ran if clause.failure), None):
        assert failed.failure
        failure = replace(failed.failure, message=f"{failed.failure.message}; in {failed.name} on the awkward model")
    return Clause.judged(name, len(ran), f"{len(ran)} of these clauses on the awkward model: {sizes}", failure)
