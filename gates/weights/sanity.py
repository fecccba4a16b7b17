"""What a model can show with no checkpoint to compare it with."""

from collections.abc import Collection

import torch

from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, Failure, Finding
from tapgate.gates.weights.blocks import Progress, place, row_blocks
from tapgate.model.arch.architecture import split_name
from tapgate.model.file import Saved, Stored


def values_are_finite(request: Request, proven: Collection[str]) -> Clause:
    """A scale that is not finite shows in the weights that it scales. Tensors in `proven` equal finite sources."""
    model = request.model
    names = [name for name, tensor in model.tensors.items() if tensor.name == name]
    unproven = [model.tensors[name] for name in names if name not in proven]
    progress = Progress(unproven, request.progress)
    findings = [found for tensor in unproven if (found := _not_finite(tensor, request.device.name, progress))]
    failure = Failure(findings[0].message, tap=findings[0].tap) if findings else None
    detail = f"{len(names)} tensors" + (f"; {len(findings)} failed" if findings else "")
    return Clause.judged("values_are_finite", len(names), detail, failure, findings)


def _not_finite(tensor: Stored | Saved, device: str, progress: Progress) -> Finding | None:
    first, count = None, 0
    for block in progress.count(row_blocks(tensor, device)):
        bad = ~block.values.isfinite()
        count += int(bad.sum())
        if count and first is None:
            row, column = bad.nonzero()[0].tolist()
            where = place(tensor.name, block.expert, block.start + row, column=column)
            first = f"{where} ({tensor.type}) decodes to {float(block.values[row, column])}"
    if first is None:
        return None
    message = f"{first}; weights of this tensor that are not finite: {count:,}"
    return Finding(message, tensor.name, "values_are_finite", count, layers_of([tensor.name]))


def states_never_grow(request: Request) -> Clause:
    """`ssm_a` is -exp(A_log). Where it is positive, a head's state is multiplied by more than 1 at each token."""
    tensors = [tensor for name, tensor in request.model.tensors.items() if split_name(name)[1] == "ssm_a"]
    if not tensors:
        return Clause.not_run("states_never_grow", "the model has no delta layer")
    values = {tensor.name: next(row_blocks(tensor, "cpu")).values[0] for tensor in tensors}
    growing = [name for name, decays in values.items() if (decays > 0).any()]
    failure, findings = None, []
    if growing:
        decays = values[growing[0]].nan_to_num(0.0, torch.inf)
        message = f"{growing[0]} is {float(decays.max()):.3g} for head {int(decays.argmax())}, and must not be positive"
        failure = Failure(f"{message}: it should hold -exp(A_log)", tap=growing[0])
        findings = [Finding(failure.message, growing[0], "states_never_grow", None, layers_of(growing))]
    return Clause.judged("states_never_grow", len(tensors), f"ssm_a of {len(tensors)} layers", failure, findings)


def layers_of(names: list[str]) -> tuple[int, ...]:
    return tuple(sorted({layer for layer, _ in map(split_name, names) if layer is not None}))
