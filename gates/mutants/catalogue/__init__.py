"""Every mutant."""

from tapgate.gates.mutants import tap_sensitivity as every_tap
from tapgate.gates.mutants.catalogue import bitwise as bits
from tapgate.gates.mutants.catalogue import draft, placement, sampling, schedule, trunk
from tapgate.gates.mutants.catalogue import state as carried

_SHIPPED = (*trunk.MUTANTS, *draft.MUTANTS, *carried.MUTANTS)

AT_TAPS = (*_SHIPPED, *every_tap.mutants(_SHIPPED))
MUTANTS = (*AT_TAPS, *bits.MUTANTS, *schedule.MUTANTS, *sampling.MUTANTS, *placement.MUTANTS)
