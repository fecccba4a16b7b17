"""Faults in what one step leaves to the next, as recorded taps of several steps show them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tapgate.gates.mutants.catalogue.known import known_fault
from tapgate.gates.mutants.gate_parts import PROMPT, RESTART, ROLLBACK
from tapgate.gates.mutants.inject import (
    Injection,
    Original,
    Snapshot,
    keep_rejected_state,
    keep_rejected_window,
    together,
    wrap_method,
)
from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.prefill_pass import PrefillPass
from tapgate.model.taps.stepper import Tapper


def _forget_the_last_chunk(original: Original, p: PrefillPass, stack: Any, layer: Any, tapped: bool) -> None:
    layer.history.zero_()
    layer.states.zero_()
    original(p, stack, layer, tapped)


def _after_rejection(fault: Callable[[Engine, int, int, int], None]) -> Injection:
    """Call `fault(engine, slot, last kept position, rows rejected)` after each commit that rejects some."""

    def commit(original: Original, tapper: Tapper, keep: int) -> None:
        original(tapper, keep)
        ((slot, rows),) = tapper.engine.rows.layout
        if keep < rows:
            fault(tapper.engine, slot, int(tapper.engine.caches.lengths[slot]) - 1, rows - keep)

    return wrap_method(Tapper, "commit", commit)


def _keep_state_after(rows: int, engine: Engine, slot: int, last: int, rejected: int) -> None:
    """Commit the state after the pass's first `rows` rows, however many it kept."""
    first = last + rejected + 1 - engine.rows.count
    Snapshot(engine.caches.state_at, slot, first + rows - 1).put(last)


def _leave_the_state_for_position_0(original: Original, engine: Engine, slot: int) -> None:
    Snapshot(engine.caches.state_at, slot, int(engine.caches.lengths[slot]) - 1).put(-1)
    original(engine, slot)


def _tap_the_state_as_it_is(original: Original, tapper: Tapper, slot: int, length: int) -> Any:
    held = tapper.engine.caches.state_at(slot, length - 1)
    return {
        layer: (held[layer].transpose(1, 2), window) for layer, (_, window) in original(tapper, slot, length).items()
    }


MUTANTS = (
    known_fault(
        "second_chunk_ignores_carried_state", "conv_output_silu-0",
        wrap_method(PrefillPass, "delta", _forget_the_last_chunk), PROMPT, "huggingface/transformers#45513", step=2,
    ),
    known_fault(
        "rejected_rows_stay_in_state_taps", "state_predelta-0",
        _after_rejection(keep_rejected_state), ROLLBACK, "z-lab/dflash#172", step=11,
    ),
    known_fault(
        "conv_window_not_rolled_back_taps", "conv_states-0",
        _after_rejection(keep_rejected_window), ROLLBACK, "ggml-org/llama.cpp#28123", step=11,
    ),
    known_fault(
        "plain_pass_reads_first_snapshot_taps", "state_predelta-0",
        _after_rejection(partial(_keep_state_after, 1)), ROLLBACK, "vllm-project/vllm#56531", step=11,
    ),
    known_fault(
        "verified_state_never_committed_taps", "state_predelta-0",
        _after_rejection(partial(_keep_state_after, 0)), ROLLBACK, "sgl-project/sglang#26351", step=11,
    ),
    known_fault(
        "reused_slot_inherits_state_taps", "state_predelta-0",
        together(
            wrap_method(Engine, "reset", _leave_the_state_for_position_0),
            edit_kernel("delta_scan_kernel", "spread(start, cell) > 0", "spread(start, cell) >= 0"),
            wrap_method(Tapper, "states", _tap_the_state_as_it_is),
        ),
        RESTART, "vllm-project/vllm#51565", model="dense", step=9,
    ),
)  # fmt: skip
