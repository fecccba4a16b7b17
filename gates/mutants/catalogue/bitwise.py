"""Faults of one unit in the last place. No band can see them, so the bit-for-bit clauses must."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.mutants.inject import Original
from tapgate.gates.mutants.mutant import Mutant, Plant, wrapping
from tapgate.gates.mutants.tap_trials import BitTrial
from tapgate.gates.taps import bitwise as bits
from tapgate.model.engine.decode_pass import DecodePass
from tapgate.model.engine.passes import Pass
from tapgate.model.engine.prefill_pass import PrefillPass


def _rounds_otherwise(when: Callable[[Pass], bool], kind: type[Pass] = DecodePass) -> Plant:
    """Each projection comes out one unit in the last place larger, as from another order of summation."""

    def project(original: Original, p: Pass, stack: Any, out: Tensor, tapped: bool) -> None:
        original(p, stack, out, tapped)
        if when(p):
            out.mul_(1 + 2**-23)

    return wrapping(kind, "project", project)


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
        BitTrial(bits.tapped_equals_untapped), model="two layers",
    ),
    Mutant(
        "captured_kernel_rounds_otherwise", "a graph captures a variant of a kernel that sums in another order",
        "graph_equals_eager", _rounds_otherwise(lambda p: torch.cuda.is_current_stream_capturing()),
        BitTrial(bits.graph_equals_eager), model="two layers", needs_card=True,
    ),
    Mutant(
        "summation_depends_on_row_count", "the order of summation depends on the number of rows",
        "row_alone_equals_row_in_batch", _rounds_otherwise(lambda p: p.s.count > 1),
        BitTrial(bits.row_alone_equals_row_in_batch), model="two layers",
    ),
    Mutant(
        "store_only_walk_rounds_otherwise", "a store-only walk rounds one channel of its keys the other way",
        "store_only_walk_equals_full_walk", wrapping(Pass, "store", _round_a_key_otherwise),
        BitTrial(bits.store_only_walk_equals_full_walk), model="two layers",
    ),
    Mutant(
        "prompt_loop_rounds_otherwise", "untapped prefill sums in another order",
        "prefill_equals_its_tapped_chunks", _rounds_otherwise(_is_untapped, PrefillPass),
        BitTrial(bits.prefill_equals_its_tapped_chunks), model="two layers",
    ),
)  # fmt: skip
