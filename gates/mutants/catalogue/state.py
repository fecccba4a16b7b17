"""Faults in what one step leaves to the next, as recorded taps of several steps show them."""

from collections.abc import Callable
from typing import Any

from tapgate.gates.mutants import tap_trials as trials
from tapgate.gates.mutants.catalogue.schedule import Rings
from tapgate.gates.mutants.inject import Original
from tapgate.gates.mutants.mutant import Mutant, Plant, wrapping
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.prefill_pass import PrefillPass
from tapgate.model.taps.stepper import Tapper


def _forget_the_last_chunk(original: Original, p: PrefillPass, layer: Any) -> None:
    layer.history.zero_()
    layer.states.zero_()
    original(p, layer)


def _after_commit(fault: Callable[[Engine, int, int, int], None]) -> Plant:
    """Call `fault(engine, last kept position, rows kept, rows rejected)` after each commit of slot 0."""

    def commit(original: Original, tapper: Tapper, keep: int) -> None:
        original(tapper, keep)
        engine = tapper.engine
        fault(engine, int(engine.caches.lengths[0]) - 1, keep, engine.rows.count - keep)

    return wrapping(Tapper, "commit", commit)


def _keep_the_last_state(engine: Engine, last: int, kept: int, rejected: int) -> None:
    Rings(engine.caches.state, 0).put(last, last + rejected)


def _keep_the_last_window(engine: Engine, last: int, kept: int, rejected: int) -> None:
    rings = Rings(engine.caches.conv, 0)
    for position in range(last, last - engine.spec.conv_width + 1, -1):
        rings.put(position, position + rejected)


def _keep_the_first_state(engine: Engine, last: int, kept: int, rejected: int) -> None:
    if rejected:
        Rings(engine.caches.state, 0).put(last, last - kept + 1)


MUTANTS = (
    Mutant(
        "second_chunk_ignores_carried_state", "second prompt chunk ignores the carried state",
        "conv_output_silu-0", wrapping(PrefillPass, "delta", _forget_the_last_chunk), trials.TWO_CHUNKS,
        "huggingface/transformers#45513", step=1,
    ),
    Mutant(
        "rejected_rows_stay_in_state_taps", "rejected rows stay in the recurrent state",
        "state_predelta-0", _after_commit(_keep_the_last_state), trials.ROLLBACKS, "z-lab/dflash#172", step=2,
    ),
    Mutant(
        "conv_window_not_rolled_back_taps", "state rolled back, conv window not",
        "conv_states-0", _after_commit(_keep_the_last_window), trials.ROLLBACKS, "ggml-org/llama.cpp#28123", step=2,
    ),
    Mutant(
        "plain_pass_reads_first_snapshot_taps", "plain pass after a multi-row keep reads the first snapshot",
        "state_predelta-0", _after_commit(_keep_the_first_state), trials.ROLLBACKS, "vllm-project/vllm#56531", step=3,
    ),
)  # fmt: skip
