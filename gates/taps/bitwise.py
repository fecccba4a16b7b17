"""Claims that hold bit for bit: a row's results do not depend on how it was run."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tapgate.gates.bits import bits_of, differing_bits
from tapgate.gates.taps.scenarios import StepWriter, tile_crossing_rows
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.tile_edges import tile_edges
from tapgate.model.taps.stepper import INCOMING, OUTGOING, CopyingProbe, KernelPath, Tapper, Taps
from tapgate.refsets.source import stem_of

PROMPT_ROWS = 3  # and one more in each further slot, so that no two slots are at the same position
_PATHS: tuple[KernelPath, ...] = ("decode", "prefill")
_OUTPUTS = ("hidden", "logits", "draft.hidden", "draft.logits")


class BitwiseHarness:
    """Slots that hold short prompts, and can be put back so that the same rows are run again another way."""

    def __init__(self, engine: Engine, seed: int = 0) -> None:
        self.engine, self.tapper = engine, Tapper(engine)
        self.writer = StepWriter(engine.spec, seed)
        self.slots = range(max(engine.config.slots - 2, 0), engine.config.slots)[::-1]
        self.lengths = {slot: PROMPT_ROWS + slot % 2 for slot in self.slots}
        wide = engine.config.depth + 1  # the interpreter pays for each row, so there two slots share that many
        counts = (wide if engine.device.is_gpu or len(self.slots) == 1 else max(wide - 2, 2), 2)
        self.tokens = {slot: self.writer.tokens(count) for slot, count in zip(self.slots, counts, strict=False)}
        self.slot = self.slots[0]
        for slot, length in self.lengths.items():
            engine.reset(slot)
            engine.prefill(slot, self.writer.tokens(length))
        self._saved = [(live, live.to("cpu", copy=True)) for slot in self.slots for live in self._committed(slot)]

    def _committed(self, slot: int) -> list[Tensor]:
        caches = self.engine.caches
        states = caches.state_at(slot, self.lengths[slot] - 1).values()
        return [caches.lengths[slot : slot + 1], caches.carry[slot], *states, *(c[slot] for c in caches.conv.values())]

    def rewind(self) -> None:
        """What an earlier run wrote becomes NaN, so that it cannot stand in for what this one fails to write."""
        caches = self.engine.caches
        for name in self.engine.buffers.keys() & set(_OUTPUTS):
            self.engine.buffers[name].fill_(torch.nan)
        for slot, length in self.lengths.items():
            for ring in caches.state.values():
                ring[slot].fill_(torch.nan)
            for cache in (*caches.keys.values(), *caches.values.values()):
                cache[slot, :, length : length + len(self.tokens[slot]) + 1].fill_(torch.nan)
        for live, saved in self._saved:
            live.copy_(saved)

    def memory(self, slot: int, start: int, end: int) -> Taps:
        """What a slot holds after the rows from `start` to `end`."""
        caches = self.engine.caches
        held: Taps = {}
        for layer, (state, window) in self.tapper.states(slot, end).items():
            held |= {f"new_state-{layer}": state, f"conv_state_last-{layer}": window}
        for layer in caches.keys:
            for kind, cache in (("keys", caches.keys), ("values", caches.values)):
                held[f"cached_{kind}-{layer}"] = cache[layer][slot, :, start:end].transpose(0, 1)
        return {name: tensor.contiguous().to("cpu", copy=True) for name, tensor in held.items()}

    def memory_after_run(self, slot: int) -> Taps:
        return self.memory(slot, self.lengths[slot], self.lengths[slot] + len(self.tokens[slot]))

    def run(self, slot: int, path: KernelPath = "decode", tapped: bool = True, rows: int | None = None) -> Taps:
        """Proposals, a pass of several rows and the draft forward: their taps, and what they leave in the slot."""
        self.rewind()
        tokens = self.tokens[slot][:rows]
        taps: Taps = {}
        proposals = 0 if self.engine.draft is None else 2 if self.engine.device.is_gpu else 1
        for draft_step, token in enumerate(tokens[:proposals]):
            proposal = self.tapper.propose(slot, token, draft_step, path, tapped=tapped)
            taps |= {f"{name} of proposal {draft_step}": tap for name, tap in proposal.items()}
        taps |= self.tapper.trunk(slot, tokens, path, tapped=tapped)
        if self.engine.draft:
            taps |= self.tapper.draft(path, tapped=tapped)
        return taps | self.memory(slot, self.lengths[slot], self.lengths[slot] + len(tokens))

    @cached_property
    def untapped(self) -> Taps:
        return self.run(self.slot, tapped=False)


def tapped_equals_untapped(harness: BitwiseHarness) -> Clause:
    pairs = [(harness.untapped, harness.run(harness.slot))]
    return _same("tapped_equals_untapped", pairs, "hidden rows, logits, states and caches", "once it is tapped")


def graph_equals_eager(harness: BitwiseHarness) -> Clause:
    """Each graph is captured in one slot, and replayed in the other too."""
    if not harness.engine.device.is_gpu:
        return Clause.not_run("graph_equals_eager", "CUDA graphs need a GPU", needs_gpu=True)
    rows = min(map(len, harness.tokens.values()))
    runs = [(slot, tapped, rows) for tapped in (True, False) for slot in harness.slots] + [(harness.slot, False, None)]
    pairs = ((harness.run(slot, "decode", *how), harness.run(slot, "graph", *how)) for slot, *how in runs)
    return _same("graph_equals_eager", pairs, "taps, states and caches", "in a graph")


def row_alone_equals_row_in_batch(harness: BitwiseHarness) -> Clause:
    engine, tapper = harness.engine, harness.tapper
    harness.rewind()
    engine.rows.arrange([(slot, len(tokens)) for slot, tokens in harness.tokens.items()])
    engine.rows.write([token for tokens in harness.tokens.values() for token in tokens])
    batch = CopyingProbe(engine.spec, None, None, {})
    engine.forward(probe=batch)
    if engine.draft:
        engine.draft_forward(fill_kv=False, probe=batch)
    together = [batch.taps, *map(harness.memory_after_run, harness.slots)]

    harness.rewind()
    rows, names = [], set(batch.taps)
    for slot, tokens in harness.tokens.items():
        for token in tokens:
            rows.append(tapper.trunk(slot, [token], names=names) | (tapper.draft(names=names) if engine.draft else {}))
            tapper.commit(1)
    by_row = {name: torch.cat([row[name] for row in rows]) for name in batch.taps}
    pairs = zip([by_row, *map(harness.memory_after_run, harness.slots)], together, strict=True)
    what = f"taps, states and caches of {len(rows)} rows in {len(harness.slots)} slot{'s' * (len(harness.slots) > 1)}"
    return _same("row_alone_equals_row_in_batch", pairs, what, "in a batch")


def kv_fill_equals_the_full_draft_forward(harness: BitwiseHarness) -> Clause:
    name, engine = "store_only_walk_equals_full_walk", harness.engine
    if not engine.draft:
        return Clause.not_run(name, f"no draft: {engine.model.no_draft_reason}")
    cached = (f"cached_{kind}-{engine.spec.layers}" for kind in ("keys", "values"))
    full = {key: harness.untapped[key] for key in cached}
    harness.rewind()
    harness.tapper.trunk(harness.slot, harness.tokens[harness.slot], tapped=False)
    harness.tapper.draft(fill_kv=True, tapped=False)
    pairs = [(full, harness.memory_after_run(harness.slot))]
    return _same(name, pairs, "the draft's keys and values", "when it only fills the cache")


def prefill_equals_its_tapped_chunks(harness: BitwiseHarness) -> Clause:
    """Ties the prompt loop that `generate` uses to tapped chunks no longer than those that the oracle judges."""
    engine, tapper, slot = harness.engine, harness.tapper, harness.slot
    chunk = engine.config.prefill_rows
    tokens = harness.writer.tokens(min(chunk + PROMPT_ROWS, engine.config.ctx))
    engine.reset(slot)
    edges = tile_edges(engine.spec)
    judged = min(chunk, tile_crossing_rows(edges))
    if judged < chunk:
        judged -= judged % edges.delta_rows
    for start in range(0, len(tokens), judged):
        logits = tapper.trunk(slot, tokens[start : start + judged], "prefill", names=["result_output"])
        if engine.draft:
            tapper.draft("prefill", fill_kv=True, names=[])
        tapper.commit(engine.rows.count)
    stepwise = harness.memory(slot, 0, len(tokens)) | logits
    for cache in (*engine.caches.keys.values(), *engine.caches.values.values()):
        cache[slot, :, : len(tokens)].fill_(torch.nan)
    engine.reset(slot)
    whole = {"result_output": engine.prefill(slot, tokens).cpu()} | harness.memory(slot, 0, len(tokens))
    what = f"logits, states and caches of {len(tokens)} rows in chunks of {chunk}, and tapped in chunks of {judged}"
    return _same("prefill_equals_its_tapped_chunks", [(stepwise, whole)], what, "in the prompt loop")


def few_programs_equal_many(harness: BitwiseHarness) -> Clause:
    """A small matrix gives each program of a persistent kernel one block. This makes each loop over many."""
    expected = harness.untapped
    with harness.engine.as_on_a_small_gpu():
        pairs = [(expected, harness.run(harness.slot, tapped=False))]
    return _same("few_programs_equal_many", pairs, "hidden rows, logits, states and caches", "with few programs")


def cache_is_used_to_its_last_cell(harness: BitwiseHarness) -> Clause:
    """Among thousands of cells, no band can tell that one is lost. So every other cell is given a value of zero."""
    name, engine, slot = "cache_is_used_to_its_last_cell", harness.engine, harness.slot
    caches, last, token = engine.caches, engine.config.ctx - 1, harness.writer.tokens(1)
    layer = min(caches.keys, default=engine.spec.layers)
    if layer == engine.spec.layers:
        return Clause.not_run(name, "the trunk has no attention layer")
    keys, values = caches.keys[layer][slot], caches.values[layer][slot]

    def last_row(path: KernelPath) -> Taps:
        caches.lengths[slot] = last
        return harness.tapper.trunk(slot, token, path, names=["Kcur", "Vcur", "attn_pregate"])

    caches.fill(slot, 0.0)
    key = last_row("decode")[f"Kcur-{layer}"].view(len(keys), 1, -1)
    pairs, attended = [], []
    for path in _PATHS:
        caches.fill(slot, 0.0)
        keys[:, :last] = key.to(keys)  # equal keys share the attention equally, whatever the query
        taps = last_row(path)
        cells = {f"Kcur-{layer}": keys[:, last].reshape(1, -1), f"Vcur-{layer}": values[:, last].reshape(1, -1)}
        pairs.append(({tap: taps[tap].half() for tap in cells}, {tap: cell.clone() for tap, cell in cells.items()}))
        attended.append(bool(taps[f"attn_pregate-{layer}"].any()))
    clause = _same(name, pairs, f"a decode row and a prefill row at position {last:,}", "in the cache's last cell")
    if clause.failure or all(attended):
        return clause
    tap, path = f"attn_pregate-{layer}", _PATHS[attended.index(False)]
    return Clause.judged(name, 1, clause.detail, Failure(f"{tap}: {path} does not read the cache's last cell", tap))


CLAUSES = (
    tapped_equals_untapped,
    graph_equals_eager,
    row_alone_equals_row_in_batch,
    kv_fill_equals_the_full_draft_forward,
    few_programs_equal_many,
    prefill_equals_its_tapped_chunks,  # this and the next come last, as they overwrite the harness's prompts
    cache_is_used_to_its_last_cell,
)


def clauses(engine: Engine, seed: int) -> Iterator[Clause]:
    harness = BitwiseHarness(engine, seed)
    return (clause(harness) for clause in CLAUSES)


def _same(name: str, pairs: Iterable[Sequence[Mapping[str, Tensor]]], what: str, how: str) -> Clause:
    """Each tensor of a pair's first must be finite, and be in its second with the same bits."""
    values = 0
    for expected, found in pairs:
        for tap, tensor in expected.items():
            if failure := _difference(tap, tensor.cpu(), found[tap].cpu() if tap in found else None, how):
                return Clause.judged(name, values, what, failure)
            values += tensor.numel()
    return Clause.judged(name, values, f"{what}: {values:,} values, bit for bit")


def _difference(tap: str, expected: Tensor, found: Tensor | None, how: str) -> Failure | None:
    name = tap.partition(" ")[0]
    if found is None or found.shape != expected.shape:
        return Failure(f"{tap} is missing or has another shape {how}", name)
    if not all(map(math.isfinite, expected.aminmax())):  # one read, with no mask: these are millions of values
        return Failure(f"{tap} is not finite", name)
    if bits_of(expected).equal(bits_of(found)):
        return None
    differs = differing_bits(expected, found)
    row = None if stem_of(name) in (*INCOMING, *OUTGOING) else int(differs.nonzero()[0, 0])
    error = float((expected.double() - found.double()).abs().max())
    where = tap if row is None else f"{tap} row {row}"
    return Failure(f"{where}: {int(differs.sum()):,} values change {how}, by up to {error:.1e}", name, None, row, error)
