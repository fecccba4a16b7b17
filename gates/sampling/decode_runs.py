"""Sampled texts through the decoder, with the draft on and off, and every row that they drew from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tapgate.gates.instrumented import Drawn, InstrumentedDecoder, host_copy
from tapgate.gates.sampling.reference import Draw
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.sequence import Completion, Generation


@dataclass(frozen=True)
class Case:
    name: str
    prompt: list[int]
    sampling: Sampling

    def reseeded(self, seed: int) -> "Case":
        return replace(self, sampling=replace(self.sampling, seed=seed % 2**63))


@dataclass
class DrawnRows:
    """The rows that the sampler drew from, each with where it was."""

    trunk: list[tuple[str, Draw]] = field(default_factory=list)
    draft: list[tuple[str, Draw]] = field(default_factory=list)


def start(decoder: InstrumentedDecoder, cases: Sequence[Case], count: int, rows: DrawnRows) -> list[Generation]:
    """Begin each case in a slot of its own."""
    decoder.generations.clear()
    texts = []
    for slot, case in enumerate(cases):
        texts.append(decoder.start(slot, case.prompt, case.sampling, count))
        rows.trunk.append((f"{case.name}, the prompt's last row", _draw(decoder.opened, 0, case.sampling, case.prompt)))
    return texts


def as_generate_runs(
    decoder: InstrumentedDecoder, cases: Sequence[Case], count: int, rows: DrawnRows, depth: int
) -> list[Generation]:
    """Leave every choice to the decoder. It runs a pass ahead of its caller, so only the prompts' rows are taken."""
    texts = start(decoder, cases, count, rows)
    for _ in decoder.run(depth):
        pass
    return texts


def inspected(
    decoder: InstrumentedDecoder, cases: Sequence[Case], plain: Sequence[Generation], rows: DrawnRows
) -> list[Generation]:
    """Take every row of every pass. The passes cycle through: all proposals right, the first wrong, the draft's own.

    The scripted ones put accepted and rejected tokens into the penalties' history on any file.
    """
    depth, vocab = decoder.engine.config.depth, decoder.engine.spec.vocab
    texts = start(decoder, cases, len(plain[0].tokens), rows)
    while live := [slot for slot, text in enumerate(texts) if not text.finish]:
        for slot in live:
            text = texts[slot]
            right = (plain[slot].tokens[len(text.tokens) :] + [0] * depth)[:depth]
            script = (right, [(token + 1) % vocab for token in right], [-1] * depth)[text.passes % 3]
            decoder.script(slot, text.position + 1, script)
        first_row, kinds = 0, {slot: decoder.kind_for(slot, depth) for slot in live}
        for entry, completion in enumerate(decoder.step(kinds)):
            _take(decoder, cases[completion.slot], completion, entry, first_row, rows)
            first_row += 1 + len(completion.proposals)
    return texts


def _take(
    decoder: InstrumentedDecoder, case: Case, completion: Completion, entry: int, first_row: int, rows: DrawnRows
) -> None:
    text = decoder.generations[completion.slot]
    before = text.prompt + text.tokens[: -len(completion.tokens)]
    for row in range(len(completion.proposals) + 1):
        history = before + completion.proposals[:row]
        where = f"{case.name}, pass {text.passes} row {row} (position {len(history) - 1})"
        rows.trunk.append((where, _draw(decoder.verified, first_row + row, case.sampling, history)))
        if row < len(completion.proposals):
            rows.draft.append((f"the draft, {where}", _draw(decoder.proposed[row], entry, case.sampling, history)))


def _draw(drawn: Drawn, row: int, sampling: Sampling, history: list[int]) -> Draw:
    logits, scores = (host_copy(tensor[row]).numpy() for tensor in (drawn.logits, drawn.scores))
    return Draw(sampling, history, logits, scores, int(drawn.kept[row]), int(drawn.picked[row]))
