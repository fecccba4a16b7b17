"""Running checks side by side, so that they share each decoding of the weights.

A layer's experts do not fit in memory once decoded, so they cannot be kept from one check for the next. Instead each
check pauses at a matmul, and all that wait for the same weights take each part as it is decoded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tapgate.gates.oracle.error import matmul
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.nodes import Context, Matmul, Node
from tapgate.gates.oracle.graph.timeline import RowChunk


@dataclass
class Call:
    """A node, ready to be computed on the chunks of its context."""

    node: Node
    context: Context
    inputs: tuple[Estimate, ...]
    rows: list[int]  # of each chunk
    result: Estimate | None = None  # if `side_by_side` has computed it

    @property
    def matrix(self) -> str | None:
        """The tensor that it multiplies by, if that is all that it does."""
        return self.context.named(self.node.compute.matrix) if isinstance(self.node.compute, Matmul) else None

    def parts(self) -> Iterator[tuple[RowChunk, Estimate]]:
        result = self.result or self.node.compute(self.context, *self.inputs)
        return zip(self.context.chunks, result.split(self.rows) if len(self.rows) > 1 else [result], strict=True)


Task = Iterator[list[Call]]  # pauses with calls of one matmul, and resumes once they have their results


def side_by_side(tasks: Sequence[Task]) -> None:
    """Run the tasks to their ends."""
    waiting = {task: next(task, []) for task in tasks}
    while waiting := {task: calls for task, calls in waiting.items() if calls}:
        name = next(iter(waiting.values()))[0].matrix
        assert name is not None
        served = [task for task, calls in waiting.items() if calls[0].matrix == name]
        _multiply([call for task in served for call in waiting[task]], name)
        for task in served:
            waiting[task].clear()  # so that the inputs are not held until the next pause
            waiting[task] = next(task, [])


def _multiply(calls: Sequence[Call], name: str) -> None:
    inputs = []
    for call in calls:
        x, *chosen = call.inputs
        inputs.append(matmul.Activations(x, call.context.precision, *(experts.value for experts in chosen)))
    for call, result in zip(calls, matmul.multiply(inputs, calls[0].context.weights, name), strict=True):
        call.result = result
