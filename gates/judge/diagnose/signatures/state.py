"""Faults in what a step takes over: each starts from the state after other rows than those last kept."""

from collections.abc import Callable

import torch

from tapgate.gates.judge.diagnose.signatures.fault import Fault, instead, rewired
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.history import committed
from tapgate.gates.oracle.graph.nodes import Context, Op
from tapgate.gates.oracle.graph.timeline import RowChunk, RowSpan

Before = Callable[[RowChunk], RowSpan | None]

_CONV, _STATE, _BOTH = ("conv_states",), ("state_predelta",), ("conv_states", "state_predelta")
_NO_CARRY = "second_chunk_ignores_carried_state"


def after_rejected_rows(chunk: RowChunk) -> RowSpan | None:
    rows = committed(chunk)
    return rows and RowSpan(rows.chunk, 0, rows.chunk.rows)


def _verified_pass(chunk: RowChunk) -> RowChunk | None:
    """The step before this one, if it had several rows and did not start the slot."""
    rows = committed(chunk)
    if rows and chunk.offset == rows.chunk.offset == 0 and rows.chunk.rows > 1 and rows.chunk.start > 0:
        return rows.chunk
    return None


def _first_snapshot(chunk: RowChunk) -> RowSpan | None:
    verified = _verified_pass(chunk)
    return RowSpan(verified, 0, 1) if verified and chunk.rows == 1 else committed(chunk)


def _before_verified_pass(chunk: RowChunk) -> RowSpan | None:
    return committed(_verified_pass(chunk) or chunk)


def _afresh_for_a_chunk(chunk: RowChunk) -> RowSpan | None:
    return None if chunk.rows > 1 and chunk.offset == 0 else committed(chunk)


def _from_zeros_for_a_chunk(right: Op, c: Context, carried: Estimate, *rows: Estimate) -> Estimate:
    """The state is there, and its tap is right, but the op does not read it."""
    return right(c, carried if _afresh_for_a_chunk(c.chunks[0]) else carried.map(torch.zeros_like), *rows)


def _inherited(chunk: RowChunk) -> RowSpan | None:
    return committed(chunk) or chunk.replaces


def _differs(before: Before) -> Callable[[RowChunk], bool]:
    return lambda chunk: before(chunk) != committed(chunk)


def _forms(fault: str, before: Before, *forms: tuple[str, ...]) -> list[Fault]:
    change = rewired(lambda spec: {"before": before})
    return [Fault(fault, ops, change, applies=_differs(before)) for ops in forms]


FAULTS = (
    *_forms("rejected_rows_stay_in_state", after_rejected_rows, _STATE, _BOTH),
    *_forms("conv_window_not_rolled_back", after_rejected_rows, _CONV),
    *_forms("plain_pass_reads_first_snapshot", _first_snapshot, _STATE, _BOTH),
    *_forms("verified_state_never_committed", _before_verified_pass, _STATE, _BOTH),
    *_forms(_NO_CARRY, _afresh_for_a_chunk, _BOTH),
    Fault(
        _NO_CARRY,
        ("conv_output_raw", "delta_rule"),
        instead(_from_zeros_for_a_chunk),
        applies=_differs(_afresh_for_a_chunk),
    ),
    *_forms("reused_slot_inherits_state", _inherited, _STATE, _BOTH),
)
