"""Faults that the two clauses on a reference set must catch."""

from torch import Tensor

from tapgate.gates.mutants.gate_parts import TapsPart
from tapgate.gates.mutants.inject import Original, wrap_method
from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.taps.suite import EXPLAINED, HELD
from tapgate.refsets.source import TapSource
from tapgate.refsets.store.reader import StoredTaps


def _scale_a_norm(original: Original, source: TapSource, step: int, name: str) -> Tensor:
    tap: Tensor = original(source, step, name)
    return tap * 1.001 if name == "attn_post_norm-1" else tap


MUTANTS = (
    Mutant(
        "reference_norm_too_large", "one norm of the reference set is 0.1% too large",
        "attn_post_norm-1", wrap_method(StoredTaps, "read", _scale_a_norm), TapsPart(EXPLAINED), edits_a_tap=True,
    ),
    Mutant(
        "q5_k_fifth_bits_misplaced", "half of Q5_K's codes take another code's fifth bit",
        HELD, edit_kernel("decode_q5_k", "top << 3", "top << 4"), TapsPart(HELD),
    ),
)  # fmt: skip
