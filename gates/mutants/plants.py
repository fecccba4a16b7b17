"""The ways to inject a fault, as version 0.1 names them. They are defined in `inject` and `kernel_edit`."""

from tapgate.gates.mutants.inject import corrupt_weights, misread_model
from tapgate.gates.mutants.kernel_edit import replace_kernel_fn

swapping, loading, loading_rows = replace_kernel_fn, misread_model, corrupt_weights
