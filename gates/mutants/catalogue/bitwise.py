"""Faults of one unit in the last place. No band can see them, so the bit-for-bit clauses must."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.mutants.gate_parts import BitwisePart
from tapgate.gates.mutants.inject import Injection, Original, wrap_method
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.taps import bitwise
from tapgate.model.engine import forward
from tapgate.model.engine.decode_pass import DecodePass
from tapgate.model.engine.forward import Pass
from tapgate.model.engine.prefill_pass import PrefillPass


def _rounds_otherwise(when: Callable[[Pass], bool], kind: type[Pass] = DecodePass) -> Injection:
    """Each projection comes out one unit in the last place larger, as from another order of summation."""

    def project(original: Original, p: Pass, stack: Any, out: Tensor, tapped: bool) -> None:
        original(p, stack, out, tapped)
        if when(p):
            out.mul_(1 + 2**-23)

    return wrap_method(kind, "project", project)


def _is_untapped(p: Pass) -> bool:
    return not p.probe.wants(0)


def _round_a_key_otherwise(original: Original, p: Pass, block: Any) -> None:
    original(p, block)
    slots, positions = p.batch.slots.long(), p.batch.positions.long()
    block.mixer.keys[slots, 0, positions, 0] *= 1 + 2**-10


MUTANTS = (
    Mutant(
        "untapped_kernel_rounds_otherwise", "the untapped variant of a kernel sums in another order",
        "tapped_equals_untapped", _rounds_otherwise(_is_untapped),
        BitwisePart(bitwise.tapped_equals_untapped), model="dense",
    ),
    Mutant(
        "captured_kernel_rounds_otherwise", "a graph captures a variant of a kernel that sums in another order",
        "graph_equals_eager", _rounds_otherwise(lambda p: torch.cuda.is_current_stream_capturing()),
        BitwisePart(bitwise.graph_equals_eager), model="dense", needs_card=True,
    ),
    Mutant(
        "summation_depends_on_row_count", "the order of summation depends on the number of rows",
        "row_alone_equals_row_in_batch", _rounds_otherwise(lambda p: p.s.count > 1),
        BitwisePart(bitwise.row_alone_equals_row_in_batch), model="dense",
    ),
    Mutant(
        "store_only_walk_rounds_otherwise", "filling only the draft's cache rounds a key's channel the other way",
        "store_only_walk_equals_full_walk", wrap_method(forward, "write_kv", _round_a_key_otherwise),
        BitwisePart(bitwise.kv_fill_equals_the_full_draft_forward), model="dense",
    ),
    Mutant(
        "prompt_loop_rounds_otherwise", "untapped prefill sums in another order",
        "prefill_equals_its_tapped_chunks", _rounds_otherwise(_is_untapped, PrefillPass),
        BitwisePart(bitwise.prefill_equals_its_tapped_chunks), model="dense",
    ),
)  # fmt: skip
