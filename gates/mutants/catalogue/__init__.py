"""Every mutant."""

from tapgate.gates.mutants import tap_sensitivity
from tapgate.gates.mutants.catalogue import (
    bitwise,
    draft,
    kernels,
    placement,
    reference,
    sampling,
    schedule,
    state,
    trunk,
)

KNOWN = (*trunk.MUTANTS, *draft.MUTANTS, *state.MUTANTS)
AT_TAPS = (*KNOWN, *tap_sensitivity.mutants(KNOWN))
MUTANTS = (
    *schedule.MUTANTS,  # the slowest come first, so that the processes end together
    *sampling.MUTANTS,
    *placement.MUTANTS,
    *kernels.MUTANTS,
    *reference.MUTANTS,
    *bitwise.MUTANTS,
    *AT_TAPS,
)
