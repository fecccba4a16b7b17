"""Find each canonical tensor in a checkpoint, and refuse whatever is left over."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tapgate.model.arch.architecture import Architecture, Shapes
from tapgate.model.errors import BadInput
from tapgate.model.files.hf.activation_quant import WORDS, in_effect
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.config import architecture_of, read_spec
from tapgate.model.files.hf.schemes import Weight
from tapgate.model.files.hf.sources import Source, source_of
from tapgate.model.messages import some_of
from tapgate.model.spec import Spec

DRAFT_PREFIX = "mtp."


@dataclass(frozen=True)
class Saved:
    """A tensor of a checkpoint, rows first. An alias, such as a tied head, carries the `name` of the one it shares."""

    name: str
    type: str
    shape: tuple[int, ...]
    source: Source = field(repr=False, compare=False)
    checkpoint: Checkpoint = field(repr=False, compare=False)

    @property
    def weight(self) -> Weight:
        """How it is stored. Of separate experts, the first speaks for all."""
        return self.checkpoint.weights[self.source.names[0]]

    @property
    def experts(self) -> int:
        """How many matrices it has."""
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def nbytes(self) -> int:
        saved = sum(self.checkpoint.weights[name].nbytes for name in self.source.names)
        if picked := self.source.picked:
            return saved * self.shape[0] // picked.height
        return saved if self.source.half is None else saved // 2

    def raw_parts(self, expert: int) -> Iterator[np.ndarray]:
        """One matrix's codes, scales and so on, each as rows of bytes."""
        weight, place = self.source.locate(self.checkpoint, expert)
        weights = [self.checkpoint.weights[name] for name in self.source.names] if self.source.join else [weight]
        for part in (part for weight in weights for _, part in sorted(weight.parts.items())):
            raw = part.bits() if place is None else part.bits()[place]
            if self.source.half is not None and len(raw) % 2 == 0:
                raw = np.split(raw, 2)[self.source.half]
            yield raw.view(np.uint8)


@dataclass(frozen=True)
class CheckpointContents:
    spec: Spec
    tensors: dict[str, Saved]
    no_draft_reason: str | None
    notices: list[str]


def spec_of(checkpoint: Checkpoint) -> Spec:
    """What config.json describes, whatever the weights are. `has_draft` is false."""
    return read_spec(architecture_of(checkpoint.config), checkpoint.config or {}, checkpoint.integers)


def find_tensors(checkpoint: Checkpoint) -> CheckpointContents:
    """Account for every weight of a checkpoint."""
    arch, config, spec = architecture_of(checkpoint.config), checkpoint.config or {}, spec_of(checkpoint)
    tensors = _take(checkpoint, spec, arch.outer_shapes(spec) | arch.layer_shapes(spec), {})
    if tensors["output.weight"] is tensors["token_embd.weight"] and not config["tie_word_embeddings"]:
        raise BadInput("the checkpoint has no lm_head.weight, and config.json does not tie it to the embedding")
    try:
        tensors, no_draft_reason = _with_draft(checkpoint, arch, spec, tensors), None
    except BadInput as error:
        no_draft_reason = str(error)
    _refuse_unused(checkpoint, tensors, draft=False)
    spec = replace(spec, has_draft=no_draft_reason is None)
    return CheckpointContents(spec, tensors, no_draft_reason, _notices(checkpoint, spec))


def _take(checkpoint: Checkpoint, spec: Spec, shapes: Shapes, found: dict[str, Saved]) -> dict[str, Saved]:
    """`found`, and the tensors of `shapes`."""
    tensors, by_source = dict(found), {saved.source: saved for saved in found.values()}
    for name, shape in shapes.items():
        source = source_of(name, shape, spec, checkpoint)
        if misfit := source.misfit(checkpoint):
            raise BadInput(misfit)
        weights = [checkpoint.weights[saved] for saved in source.names]
        if len({in_effect(frozenset(WORDS), weight, routed=True) for weight in weights}) > 1:
            raise BadInput(f"{source.label} differ in how their inputs are quantized, which is not supported")
        tensors[name] = by_source.setdefault(source, Saved(name, weights[0].type, shape, source, checkpoint))
    return tensors


def _with_draft(checkpoint: Checkpoint, arch: Architecture, spec: Spec, trunk: dict[str, Saved]) -> dict[str, Saved]:
    if not any(name.startswith(DRAFT_PREFIX) for name in checkpoint.weights):
        raise BadInput("the checkpoint has no mtp.* tensors")
    shared = {name: trunk[outer].shape for name, outer in arch.draft_fallbacks(spec).items()}
    tensors = _take(checkpoint, spec, arch.draft_shapes(spec) | shared, trunk)
    _refuse_unused(checkpoint, tensors, draft=True)
    return tensors


def _refuse_unused(checkpoint: Checkpoint, tensors: dict[str, Saved], draft: bool) -> None:
    used = {name for saved in tensors.values() for name in saved.source.names}
    if unused := [name for name in checkpoint.weights if name not in used and name.startswith(DRAFT_PREFIX) == draft]:
        raise BadInput(f"tensors that are no part of the model as we compute it: {some_of(unused)}")


def _notices(checkpoint: Checkpoint, spec: Spec) -> list[str]:
    notices = []
    if checkpoint.vision_tensors:
        notices.append(f"{checkpoint.vision_tensors} vision tensors are ignored")
    if checkpoint.cache_scales:
        notices.append(f"{checkpoint.cache_scales} scales of an FP8 KV cache are ignored; see --kv-precision fp8")
    if checkpoint.format == "mlx" and spec.has_draft:
        notices.append("the draft's norm gains are taken to include their 1, as the trunk's do in MLX's layout")
    return notices
