"""Every mutant."""

from tapgate.gates.mutants import bits, carried, draft, every_tap, placement, sampling, schedule, trunk

_SHIPPED = (*trunk.MUTANTS, *draft.MUTANTS, *carried.MUTANTS)

AT_TAPS = (*_SHIPPED, *every_tap.mutants(_SHIPPED))
MUTANTS = (*AT_TAPS, *bits.MUTANTS, *schedule.MUTANTS, *sampling.MUTANTS, *placement.MUTANTS)
